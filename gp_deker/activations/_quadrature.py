"""One-dimensional Gaussian quadrature that tolerates a kink at zero and a large variance."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A Hermite polynomial times the normal density is below exp(-z²/4), which is rounding level here.
_REACH = 12.0


@functools.cache
def _rule(nodes_per_side: int, terms: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    # Gauss-Legendre nodes crowd towards zero, where φ(std·z) changes fastest; Gauss-Hermite nodes do not.
    points, weights = np.polynomial.legendre.leggauss(nodes_per_side)
    half = (points + 1) * _REACH / 2
    nodes = np.concatenate([-half, half])
    weights = np.tile(weights * _REACH / 2, 2) * np.exp(-(nodes**2) / 2) / math.sqrt(2 * math.pi)
    norms = np.sqrt(np.cumprod(np.arange(terms, dtype=np.float64).clip(min=1)))
    return nodes, weights[:, None] * np.polynomial.hermite_e.hermevander(nodes, terms - 1) / norms


def hermite_rule(like: Tensor, terms: int = 1, nodes_per_side: int = 128) -> tuple[Tensor, Tensor]:
    """Nodes ``z`` and a matrix ``W`` such that ``f(z) @ W`` holds f's orthonormal Hermite coefficients.

    The first column is the quadrature weights, so the first coefficient is ``E[f(Z)]``.
    """
    nodes, projection = _rule(nodes_per_side, terms)
    return (
        torch.tensor(nodes, dtype=like.dtype, device=like.device),
        torch.tensor(projection, dtype=like.dtype, device=like.device),
    )
