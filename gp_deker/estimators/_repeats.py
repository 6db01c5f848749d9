"""Rows with equal or nearly equal inputs.

Such rows are often copies, or measurements of one sample. Taken as independent they would predict each other, which
drives the fitted noise to zero and makes leave-one-out residuals far too small. So their *scatter* around their own
mean is kept apart from the noise of that mean. Nearness is a matter of degree, and merging equal rows only saves work.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.neighbors import NearestNeighbors

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._table import Array

#: The least noise, as a fraction of the targets' variance.
NOISE_FLOOR = 1e-6
#: The distance, between standardised rows, over which the fit allows for noise that they share.
NEAR = 0.03
# The distance over which a new row counts as one more repeat of a training row.
_SAME = 1e-4
_MAX_NEIGHBORS = 64
# With this many repeats beyond the first, their own scatter and the fitted noise count equally at their inputs.
_HALF_TRUSTED = 4
# Repeats whose variance is less than this share of the noise are copies, and say nothing of a new measurement.
_COPIES = 0.0025


class Measurements(NamedTuple):
    """Distinct pairs of inputs and target. Exact copies add up their weights, so a weight is a number of copies."""

    x: Array
    y: Array
    weights: Array
    #: Variances of noise that the user knows of.
    known: Array

    def distinct(self) -> "Measurements":
        first, labels = _equal_rows(np.column_stack([self.x, self.y, self.known]))
        return self.select(first)._replace(weights=_sums(labels, self.weights))

    def select(self, rows: NDArray[np.intp]) -> "Measurements":
        return Measurements(*(each[rows] for each in self))


@saved_as("merged rows")
@dataclass(frozen=True)
class MergedRows:
    """The distinct rows of a table, each with the weighted mean of its targets."""

    x: Array
    y: Array
    #: A typical single measurement has a weight of 1.
    weights: Array
    known: Array
    #: The number of measurements. Copies of a single one count once.
    counts: Array
    #: Their weighted mean squared deviation from ``y``.
    deviations: Array
    #: How many times as large as usual the noise is here.
    loudness: Array

    @classmethod
    def of(cls, measured: Measurements) -> "MergedRows":
        # Rows whose noise the user gave are merged only if their targets are equal too, since each has its own noise.
        first, labels = _equal_rows(
            np.column_stack([measured.x, measured.y if measured.known.any() else measured.known])
        )
        weights, distinct = _sums(labels, measured.weights), np.bincount(labels)
        means = _sums(labels, measured.weights * measured.y) / weights
        deviations = _sums(labels, measured.weights * (measured.y - means[labels]) ** 2) / weights
        # If a row's targets differ, equal ones among them are separate measurements that agree, as whole numbers do.
        counts = np.where(distinct > 1, np.maximum(weights, distinct), 1.0)
        squares, freedom = deviations * counts, counts - 1
        own, pooled = squares / freedom.clip(1) + NOISE_FLOOR, squares.sum() / max(freedom.sum(), 1) + NOISE_FLOOR
        loudness = (own / pooled).clip(_COPIES) ** _trust(freedom)
        weights /= np.median(weights / counts)
        return cls(measured.x[first], means, weights, measured.known[first], counts, deviations, loudness)

    def select(self, rows: NDArray[np.intp]) -> "MergedRows":
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def louder(self, factors: Array | float) -> "MergedRows":
        return replace(self, loudness=self.loudness * factors)

    def similarities(self, x: Array, width: float) -> csr_array:
        """``x``'s rows by these rows: 1 where they are equal, falling as a Gaussian of their distance."""
        with GLOBAL_STATE_LOCK:
            search = NearestNeighbors(n_neighbors=min(_MAX_NEIGHBORS, len(self.x))).fit(self.x)
            graph = csr_array(search.kneighbors_graph(x, mode="distance"))
        graph.data = np.where(graph.data < 6 * width, np.exp(-np.square(graph.data / width) / 2), 0.0)
        graph.eliminate_zeros()
        return graph


class Groups(NamedTuple):
    """Near training rows, as far as they share their noise."""

    #: Sparse: how much each row belongs to each row's group.
    members: torch.Tensor
    #: Whether a row stands for its group, so that copies are scored once.
    is_first: NDArray[np.bool_]
    #: The weight of a typical group, and that of one measurement in it.
    weight: float
    measurement_weight: float

    @classmethod
    def of(cls, rows: MergedRows, noise_correlation: float) -> "Groups":
        near = rows.similarities(rows.x, NEAR)
        pairs = near.tocoo()
        degrees = np.where(pairs.row == pairs.col, 1.0, noise_correlation * pairs.data)
        places = torch.tensor(np.array([pairs.row, pairs.col]))
        members = torch.sparse_coo_tensor(places, torch.tensor(degrees), near.shape, check_invariants=True)
        is_first = np.ones(len(rows.x), dtype=bool)
        for row, other in zip(pairs.row[degrees > 0.5], pairs.col[degrees > 0.5], strict=True):
            is_first[row] &= other >= row or not is_first[other]
        weights, counts = (near @ rows.weights)[is_first], (near @ rows.counts)[is_first]
        return cls(members.coalesce(), is_first, np.median(weights), np.median(weights / counts))


class Repeats(NamedTuple):
    """For each new row, what the training rows at its place say. Where there are none, ``trust`` is 0."""

    trust: Array
    counts: Array
    #: Their mean residual, and their variance around it.
    residual: Array
    scatter: Array

    @staticmethod
    def find(rows: MergedRows, x: Array) -> csr_array:
        """The similarities of the new rows that have more than one measurement at their place."""
        near = rows.similarities(x, _SAME)
        near = csr_array(near * (near @ rows.counts > 1)[:, None])
        near.eliminate_zeros()
        return near

    @classmethod
    def of(cls, rows: MergedRows, near: csr_array, residuals: Array, noise: float) -> "Repeats":
        count, total = (near @ rows.counts).clip(1), (near @ rows.weights).clip(np.finfo(float).tiny)
        residual = near @ (rows.weights * residuals) / total
        deviation = (near @ (rows.weights * (rows.deviations + residuals**2)) / total - residual**2).clip(0)
        trust = _trust((count - 1) * deviation / (deviation + _COPIES * noise))
        return cls(trust, count, residual, np.maximum(deviation * count / (count - 1).clip(1), _COPIES * noise))

    def blend(self, noise: Array | float) -> Array:
        """The noise of one more measurement, given that which was expected."""
        return self.scatter**self.trust * noise ** (1 - self.trust)


def _sums(labels: NDArray[np.intp], values: Array) -> Array:
    return np.bincount(labels, values).astype(np.float64)


def _trust(freedom: Array) -> Array:
    return freedom / (freedom + _HALF_TRUSTED)


def _equal_rows(rows: Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each distinct row first occurs, in order, and each row's place in that list."""
    _, first, labels = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return np.sort(first), first.argsort().argsort()[labels.ravel()]
