"""NNGP, neural tangent and deep equilibrium kernels for GPyTorch."""

import importlib
from types import ModuleType

from . import _upgrades as _upgrades
from . import activations, data_maps, families
from . import distributed as distributed
from . import estimators as estimators
from . import finite as finite
from . import metrics as metrics
from ._fitting import fit
from ._flow import GradientFlow
from ._laplace import LinearizedLaplace
from ._saved import publish as _publish
from ._support.settings import move_defaults as _move_defaults
from .kernels import DEKERKernel, EmpiricalNTKernel, MonteCarloKernel, NNGPKernel, NTKernel

__version__ = "0.2.0"
__all__ = [
    "DEKERKernel",
    "EmpiricalNTKernel",
    "GradientFlow",
    "LinearizedLaplace",
    "MonteCarloKernel",
    "NNGPKernel",
    "NTKernel",
    "activations",
    "data_maps",
    "families",
    "fit",
]

_publish(globals())
_move_defaults()


def __getattr__(name: str) -> ModuleType:
    # These need optional packages, so they are imported at their first use.
    if name in ("botorch", "plotting"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
