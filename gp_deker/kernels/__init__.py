"""The GPyTorch kernels."""

from ._deker import DEKERKernel
from ._empirical import EmpiricalNTKernel
from ._network import NNGPKernel, NTKernel

__all__ = ["DEKERKernel", "EmpiricalNTKernel", "NNGPKernel", "NTKernel"]
