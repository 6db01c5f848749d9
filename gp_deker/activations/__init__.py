"""Activation functions, described by their moments under a Gaussian pair."""

from .._numerics.pair import GaussianPair
from ._base import Activation
from ._elementwise import Elementwise
from ._piecewise_linear import Abs, Identity, LeakyReLU, ReLU
from ._smooth import GELU, Erf, Sigmoid, Sin, Tanh

__all__ = [
    "GELU",
    "Abs",
    "Activation",
    "Elementwise",
    "Erf",
    "GaussianPair",
    "Identity",
    "LeakyReLU",
    "ReLU",
    "Sigmoid",
    "Sin",
    "Tanh",
]
