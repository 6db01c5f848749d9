"""The GPyTorch kernels."""

from ._deker import DEKERKernel
from ._network import NNGPKernel, NTKernel

__all__ = ["DEKERKernel", "NNGPKernel", "NTKernel"]
