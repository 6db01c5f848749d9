"""NNGP, neural tangent and deep equilibrium kernels for GPyTorch."""

from . import activations, data_maps, families
from ._fitting import fit
from ._flow import GradientFlow
from .kernels import DEKERKernel, NNGPKernel, NTKernel

__all__ = ["DEKERKernel", "GradientFlow", "NNGPKernel", "NTKernel", "activations", "data_maps", "families", "fit"]
