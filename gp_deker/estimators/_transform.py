"""Power transforms of the target, and the moments of a Gaussian that is sent back through one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import boxcox, factorial, inv_boxcox, roots_hermitenorm

from .._saved import saved_as
from ._table import Array

#: What the transform's inverse stays above.
Floor = Literal["positive", "zero", "none"]

_NODES, _WEIGHTS = roots_hermitenorm(96)
_WEIGHTS /= _WEIGHTS.sum()
# The Hermite polynomials from degree 1 on, with a variance of 1, at the nodes.
_POLYNOMIALS = (hermevander(_NODES, 24) / np.sqrt(factorial(np.arange(25))))[:, 1:]


def bent_above_zero(values: Array, bend: float) -> Array:
    """Below ``bend``, values approach 0 exponentially in place of passing it. With a bend at 0 they stop there."""
    if not bend:
        return values.clip(0)
    return np.where(values < bend, (bend * np.exp(values.clip(max=bend) / bend - 1)).clip(np.finfo(float).tiny), values)


class Moments(NamedTuple):
    """A mean, with variances or a covariance matrix if one was asked for."""

    mean: Array
    spread: Array | None


@saved_as("power transform")
@dataclass(frozen=True)
class PowerTransform:
    """Box and Cox's transform of ``(y + shift)/scale``, while y is from ``low`` to ``high``.

    Above, it goes on as a straight line, so that no mean overflows. Below, it does too, or as the logarithm does if
    the target is positive.
    """

    power: float
    shift: float
    scale: float
    low: float
    high: float
    floor: Floor

    def __call__(self, y: Array) -> Array:
        """For targets from ``low`` to ``high``."""
        return boxcox((y + self.shift) / self.scale, self.power)

    def slope(self, y: Array) -> Array:
        return ((y + self.shift) / self.scale) ** (self.power - 1) / self.scale

    def inverse(self, z: Array) -> Array:
        ends = np.array([self.low, self.high])
        (first, last), (first_slope, last_slope) = self(ends), self.slope(ends)
        inside = (inv_boxcox(z.clip(first, last), self.power) * self.scale - self.shift).clip(self.low, self.high)
        below, above = (z - first).clip(max=0) / first_slope, (z - last).clip(0) / last_slope
        straight = inside + below + above
        return straight if self.floor == "none" else bent_above_zero(straight, self.low)

    def moments(self, mean: Array, spread: Array) -> Moments:
        """Of the inverse of a Gaussian with this mean, and these variances or this covariance matrix."""
        std = np.sqrt(spread if spread.ndim == 1 else spread.diagonal())
        values = self.inverse(mean[:, None] + std[:, None] * _NODES)
        result = values @ _WEIGHTS
        variances = (values - result[:, None]) ** 2 @ _WEIGHTS
        if spread.ndim == 1:
            return Moments(result, variances)
        # Mehler's formula: polynomials of one degree are correlated by that power of the Gaussians' correlation.
        std = np.where(std > 0, std, 1.0)
        correlation, covariance = spread / np.outer(std, std), np.zeros_like(spread)
        for coefficients in (((values - result[:, None]) * _WEIGHTS) @ _POLYNOMIALS).T[::-1]:
            covariance = (covariance + np.outer(coefficients, coefficients)) * correlation
        np.fill_diagonal(covariance, variances)
        return Moments(result, covariance)
