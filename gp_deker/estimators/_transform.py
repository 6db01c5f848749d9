"""Power transforms of the target."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import boxcox, inv_boxcox

from .._saved import saved_as
from ._table import Array

#: What the transform's inverse stays above.
Floor = Literal["positive", "zero", "none"]


def bent_above_zero(values: Array, bend: float) -> Array:
    """Below ``bend``, values approach 0 exponentially in place of passing it. With a bend at 0 they stop there."""
    if not bend:
        return values.clip(0)
    return np.where(values < bend, (bend * np.exp(values.clip(max=bend) / bend - 1)).clip(np.finfo(float).tiny), values)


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
        inside = y.clip(self.low, self.high)
        return boxcox((inside + self.shift) / self.scale, self.power) + (y - inside) * self.slope(y)

    def slope(self, y: Array) -> Array:
        return ((y.clip(self.low, self.high) + self.shift) / self.scale) ** (self.power - 1) / self.scale

    def inverse(self, z: Array) -> Array:
        ends = np.array([self.low, self.high])
        (first, last), (first_slope, last_slope) = self(ends), self.slope(ends)
        inside = (inv_boxcox(z.clip(first, last), self.power) * self.scale - self.shift).clip(self.low, self.high)
        below, above = (z - first).clip(max=0) / first_slope, (z - last).clip(0) / last_slope
        straight = inside + below + above
        return straight if self.floor == "none" else bent_above_zero(straight, self.low)
