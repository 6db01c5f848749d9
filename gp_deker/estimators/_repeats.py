"""Rows with the same inputs, merged into one.

Left apart, copies of a row predict each other, which drives the fitted noise to zero and makes leave-one-out residuals
far too small. So the noise is split in two: ``y = f(x) + u(x) + e``. The *shared noise* u is the same whenever x
is, and the *scatter* e differs among repeats.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ._table import Array

# Fewer repeats than this say too little about how close the next one will be.
_ENOUGH_REPEATS = 10


@dataclass(frozen=True)
class MergedRows:
    """The distinct rows of a table, each with the mean and the number of its targets."""

    x: Array
    y: Array
    counts: NDArray[np.intp]
    #: How many rows were merged away, and their targets' variance around the means.
    repeats: int
    scatter: float

    @classmethod
    def of(cls, x: Array, y: Array) -> "MergedRows":
        _, first, labels, counts = np.unique(x, axis=0, return_index=True, return_inverse=True, return_counts=True)
        means, repeats = np.bincount(labels, y) / counts, len(y) - len(counts)
        scatter = float(np.square(y - means[labels]).sum() / max(1, repeats))
        return cls(x[first], means, counts, repeats, scatter).select(first.argsort())

    @property
    def measures_scatter(self) -> bool:
        """Whether the repeats say anything about the scatter. A few exact copies do not."""
        return self.repeats >= _ENOUGH_REPEATS or self.scatter > sys.float_info.epsilon

    def select(self, rows: NDArray[np.intp]) -> "MergedRows":
        return replace(self, x=self.x[rows], y=self.y[rows], counts=self.counts[rows])

    def matches(self, x: Array) -> NDArray[np.intp]:
        """For each new row, the training row that it equals and whose shared noise it has, or -1."""
        if self.repeats < _ENOUGH_REPEATS:
            return np.full(len(x), -1)
        labels = np.unique(np.concatenate([self.x, x]), axis=0, return_inverse=True)[1]
        rows = np.full(len(labels), -1)
        rows[labels[: len(self.x)]] = np.arange(len(self.x))
        return rows[labels[len(self.x) :]]
