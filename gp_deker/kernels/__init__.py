"""The GPyTorch kernels."""

from ._deker import DEKERKernel
from ._empirical import EmpiricalNTKernel
from ._monte_carlo import MonteCarloKernel
from ._nngp_and_ntk import NNGPKernel, NTKernel

__all__ = ["DEKERKernel", "EmpiricalNTKernel", "MonteCarloKernel", "NNGPKernel", "NTKernel"]
