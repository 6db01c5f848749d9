"""A table's distinct rows, and the groups among them that may share their noise.

Taken as independent, copies and the rows of one patient would predict each other. That would drive the fitted noise to
zero, and make left-out errors far too small.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from ._table import Array, Mask, Places

# Without the user's groups, a row joins the first of this many neighbours that are this near in their features.
_NEIGHBORS, _NEAR = 8, 0.04
_DIMENSIONS = 6
# With this many repeats beyond the first, their own scatter and the usual noise count equally at their inputs.
_HALF_TRUSTED = 4


class Noise(NamedTuple):
    """Two variances."""

    #: Of each measurement by itself.
    own: float
    #: Of what the rows of a group have in common.
    shared: float

    @property
    def total(self) -> float:
        return self.own + self.shared

    @classmethod
    def mixed(cls, weights: Array, noises: "list[Noise]") -> "Noise":
        return cls(*(weights @ np.array(noises)))


class DistinctRows(NamedTuple):
    """Distinct inputs, each with the weighted mean of its targets."""

    x: Array
    #: ``rows x outputs``.
    y: Array
    #: A typical single measurement has a weight of 1.
    weights: Array
    #: The number of measurements, and the weighted sum of their squared deviations from ``y``.
    counts: Array
    scatter: Array
    #: The variance of any noise that the user knows of.
    known: Array
    groups: Places

    def select(self, rows: Places) -> "DistinctRows":
        return DistinctRows(**{name: each[rows] for name, each in self._asdict().items()})

    def own_noises(self, usual: Array | float) -> Array:
        """The variance of one measurement at each input, from the usual one and the scatter there."""
        freedom = self.counts - 1
        return usual * (self.scatter / freedom.clip(1) / usual).clip(1e-3) ** (freedom / (freedom + _HALF_TRUSTED))

    def noises(self, noise: Noise) -> Array:
        """Independent noises under which each group's mean has its right variance."""
        sizes = self.counts * np.bincount(self.groups)[self.groups]
        return (noise.own + noise.shared * sizes) / self.weights + self.known


class Observed(NamedTuple):
    """What the user gave for each row of a table, beside its cells."""

    #: Targets, or the numbers of classes.
    y: Array
    weights: Array
    known: Array
    groups: Places | None


class Measurements(NamedTuple):
    """Distinct pairs of inputs and target. Copies of one add up their weights."""

    #: For each distinct input.
    x: Array
    groups: Places
    #: For each measurement: its input's place, and the rest.
    rows: Places
    y: Array
    weights: Array
    known: Array
    #: How many separate measurements it stands for.
    counts: Array
    #: For each row of the table, its measurement.
    of_table: Places

    @classmethod
    def of(cls, x: Array, observed: Observed, even: Mask | None) -> "Measurements":
        """:param even: The features on whose scale rows can count as near. Only a table has such."""
        y, weights, known, groups = observed
        is_discrete = 2 * len(np.unique(y)) < len(equal_rows(x, y).first)
        if groups is None and even is None:
            groups = equal_rows(x).labels
        elif groups is None:
            first, labels = equal_rows(snapped(x))
            groups = _near_groups(x[first][:, even])[labels]
            if not is_discrete:
                # Near rows do not have the very same target by chance, so they are copies.
                first, labels = equal_rows(groups, y)
                x = x[first][labels]
        keys = x if even is None else snapped(x)
        kept, of_table = equal_rows(keys, groups, y, known)
        x, y, known, groups = x[kept], y[kept], known[kept], groups[kept]
        weights = np.bincount(of_table, weights).astype(float)
        # Where the user gave the noise, each measurement keeps its own.
        first, rows = equal_rows(keys[kept], groups, known, y * known.any())
        # Where a row's whole-numbered targets differ, equal ones among them are separate measurements that agree.
        counts = np.where(is_discrete & (np.bincount(rows)[rows] > 1), copies_in(weights), 1.0)
        # Rounded, they do not depend on their unit even in the last digit.
        weights = np.exp(np.log(weights / np.median(weights / counts)).round(10).clip(-30, 30))
        return cls(x[first], equal_rows(groups[first]).labels, rows, y, weights, known, counts, of_table)

    def merged(self, targets: Array, factors: Array | float = 1.0) -> DistinctRows:
        """:param targets: For each measurement, one or several.
        :param factors: On the weights.
        """
        targets, weights = targets.reshape(len(targets), -1), self.weights * factors
        totals, means = self.sums(weights), np.zeros((len(self.x), targets.shape[1]))
        np.add.at(means, self.rows, targets * (weights / totals[self.rows])[:, None])
        scatter = self.sums(weights * np.square(targets - means[self.rows]).sum(1))
        known = self.sums(self.known) / np.bincount(self.rows)
        return DistinctRows(self.x, means, totals, self.sums(self.counts), scatter, known, self.groups)

    def sums(self, values: Array) -> Array:
        """Over each input's measurements."""
        return np.bincount(self.rows, values, len(self.x)).astype(np.float64)

    def apart(self, chosen: Places) -> "Measurements":
        """Some of them, each as a row of its own."""
        rows, places = self.rows[chosen], np.arange(len(chosen))
        own = self.y[chosen], (self.weights / self.counts)[chosen], self.known[chosen]
        return Measurements(self.x[rows], self.groups[rows], places, *own, np.ones(len(chosen)), places)


class EqualRows(NamedTuple):
    #: Where each distinct row first occurs, in order.
    first: Places
    #: Each row's place among those.
    labels: Places


def equal_rows(*columns: NDArray[Any]) -> EqualRows:
    known: dict[bytes, int] = {}
    labels = np.array([known.setdefault(key, len(known)) for key in keys_of(np.column_stack(columns))])
    return EqualRows(np.unique(labels, return_index=True)[1], labels)


def snapped(x: Array) -> Array:
    """Features that differ only as far as rounding in a file might make them become equal."""
    return (x * 2**13).round()


def keys_of(rows: NDArray[Any]) -> list[bytes]:
    # Adding zero turns -0.0 into 0.0.
    return [row.tobytes() for row in rows + 0]


def copies_in(weights: Array) -> Array:
    """How many copies each weight stands for. Unless all are multiples of the least, they are no copies."""
    ratios = weights / weights.min()
    return ratios.round() if np.allclose(ratios, ratios.round(), rtol=0, atol=1e-6) else np.ones(len(weights))


def _near_groups(x: Array) -> Places:
    # In a random order no long chains form, and one that goes by the rows' values does not depend on the table's.
    random = np.random.default_rng(0)
    order = np.argsort(np.abs(x).sum(1))[random.permutation(len(x))]
    x, leaders = x[order], np.arange(len(x))
    # A tree is quick in a few dimensions only, and rows that are near are so in any of them.
    projected = x @ np.linalg.qr(random.normal(size=(x.shape[1], _DIMENSIONS)))[0]
    _, nearest = KDTree(projected).query(projected, _NEIGHBORS, distance_upper_bound=_NEAR)
    for others in nearest.T:
        rows = np.flatnonzero(others < leaders)
        rows = rows[np.linalg.norm(x[rows] - x[others[rows]], axis=1) < _NEAR]
        leaders[rows] = others[rows]
    while (leaders[leaders] != leaders).any():
        leaders = leaders[leaders]
    return leaders[order.argsort()]
