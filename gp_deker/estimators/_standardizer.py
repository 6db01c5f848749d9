"""Numbers without units."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._saved import saved_as
from ._table import Array

# A relative range that a few thousand roundings can leave, as in the differences of evenly spaced values.
_ROUNDING = 1e-12


@saved_as("scaling")
@dataclass(frozen=True)
class Standardizer:
    """A constant column becomes 0 whatever its later values, since the data say nothing of their effect."""

    center: Array
    scale: Array
    varies: NDArray[np.bool_]

    @classmethod
    def of(cls, values: Array) -> "Standardizer":
        # Dividing first keeps the squares from overflowing.
        size = np.abs(values).max(0)
        size = np.where(size > 0, size, 1.0)
        unit, varying = values / size, varies(values)
        return cls(unit.mean(0) * size, np.where(varying, unit.std(0), 1.0) * size, varying)

    def __call__(self, values: Array) -> Array:
        return np.where(self.varies, (values - self.center) / self.scale, 0.0)


def varies(values: Array) -> NDArray[np.bool_]:
    """Whether each column does so by more than rounding."""
    return values.max(0) / 2 - values.min(0) / 2 > _ROUNDING / 2 * np.abs(values).max(0)
