"""Starting variances that keep a network kernel informative at its depth."""

import math

import torch

from .._numerics.pair import GaussianPair
from ..activations import Activation

_ROUNDS = 4


def default_bias_variance(activation: Activation, depth: int | float) -> float:
    """The bias accumulates from layer to layer, so a fixed total is divided among the layers."""
    shared = 0.1 if depth == math.inf else 0.4 / (depth + 1)
    if activation._homogeneous:
        return shared
    # An activation like GELU passes on less of a small variance than of a large one. Unless the bias makes up for
    # that, every variance either dies out or explodes.
    variance = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    passed = activation.product(GaussianPair.identical(variance.sqrt()))
    shortfall = (variance - passed * variance[-1] / passed[-1])[variance < 100].max()
    return max(shared, round(float(shortfall), 2))


def critical_weight_variance(activation: Activation, depth: int, residual: float) -> float:
    """The weight variance at which many layers neither shrink nor amplify a small change of a unit-size input.

    This is the edge of chaos, where the activation has one.
    """
    # A skip connection of 1 or more grows by itself; all layers together then add one more factor of e.
    target = max(1 - residual**2, 1 / (depth + 1))
    if activation._homogeneous:
        return target / activation._gain

    bias_variance = default_bias_variance(activation, depth)
    lower, upper = 1e-4, 1e4
    for _ in range(_ROUNDS):
        weights = torch.logspace(math.log10(lower), math.log10(upper), 17, dtype=torch.float64, device="cpu")
        variance, log_gain = weights + bias_variance, torch.zeros_like(weights)
        # Over this many layers the variance settles, if it ever does.
        for _ in range(min(max(depth, 12), 50)):
            pair = GaussianPair.identical(variance.clamp_max(1e100).sqrt())
            log_gain += (weights * activation.derivative_product(pair) / target).log()
            variance = residual**2 * variance + weights * activation.product(pair) + bias_variance
        crossing = int((log_gain[1:-1] < 0).cumprod(0).sum())
        lower, upper = float(weights[crossing]), float(weights[crossing + 1])
    return float(f"{lower:.3g}")
