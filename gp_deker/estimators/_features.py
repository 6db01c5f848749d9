"""The features of one column. Among them, one wild cell is no more than one odd row."""

from typing import NamedTuple, TypeAlias

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._table import Array, Mask, Places

#: It stands for a missing number. No cell is infinite, and unlike NaN it equals itself.
MISSING = np.inf
# Beyond this many deviations from the median, a value grows only as a logarithm.
_REACH = 7.0
_QUANTILES = np.union1d(np.linspace(0, 1, 13), [0.01, 0.03, 0.97, 0.99])
# A trend is measured on one of this many parts of a column's range, and goes on for at most one range.
_TREND_PARTS = 8
_DAY = 86_400.0
_PERIODS = (365.2425 * _DAY, 7 * _DAY, _DAY)
# Added to the variance that a part is scaled by, so that a rare level does not lie far from everything.
_LEAST_VARIANCE = 0.05
# The most of the labels' entropy that rules may leave.
_UNDECIDED = 0.15


@saved_as("value")
class SoftValue(NamedTuple):
    """A number in robust deviations from the median, with soft tails."""

    median: float
    scale: float
    reach: float = _REACH

    @classmethod
    def of(cls, values: Array) -> "SoftValue":
        ordered, median = np.sort(values), float(np.median(values))
        trimmed = min(len(values) // 20 + 1, (len(values) - 1) // 2)
        # The middle 90% of a Gaussian span 3.3 deviations. If they are all one value, the others set the scale.
        span, others = ordered[-1 - trimmed] / 3.3 - ordered[trimmed] / 3.3, np.abs(values[values != median] - median)
        return cls(median, float(span or (np.median(others) if len(others) else 1.0)))

    def __call__(self, cells: Array) -> Array:
        with np.errstate(over="ignore"):
            deviations = ((cells - self.median) / self.scale).clip(-1e300, 1e300)
        inside = deviations.clip(-self.reach, self.reach)
        return (inside + np.sign(inside) * np.log1p(np.abs(deviations - inside)))[:, None]

    def softened(self, values: Array) -> Array:
        """In their own units."""
        return np.where(self.is_far(values), self.median + self.scale * self(values)[:, 0], values)

    def is_far(self, values: Array) -> Mask:
        return np.abs(values - self.median) > self.reach * self.scale


@saved_as("steps")
class Steps(NamedTuple):
    """Each rises from 0 to 1 between two values. They let a kernel find thresholds, and undo a column's skew."""

    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array) -> "Steps":
        edges = np.quantile(values, _QUANTILES)
        # A step between two near copies would tell them apart.
        is_wide = np.diff(edges) > 0.002 * SoftValue.of(values).scale
        return cls(edges[:-1][is_wide], edges[1:][is_wide])

    def __call__(self, cells: Array) -> Array:
        return (cells[:, None].clip(self.low, self.high) - self.low) / (self.high - self.low)

    def trend(self, cells: Array) -> Array:
        """What they would gain beyond the ends, if they went on as in the last part of their range."""
        first, last = self.low[0], self.high[-1]
        inside, width = cells.clip(first, last), (last - first) / _TREND_PARTS
        widths = (cells.clip(first - _TREND_PARTS * width, last + _TREND_PARTS * width) - inside) / width
        return np.abs(widths)[:, None] * (self(inside) - self(inside - np.sign(widths) * width))


@saved_as("season")
class Season(NamedTuple):
    """A date's phase in a period of seconds."""

    period: float

    def __call__(self, cells: Array) -> Array:
        angle = 2 * np.pi * (cells % self.period) / self.period
        return np.column_stack([np.cos(angle), np.sin(angle)])


@saved_as("indicators")
class Indicators(NamedTuple):
    """Whether a cell is each of these."""

    values: Array

    def __call__(self, cells: Array) -> Array:
        return (cells[:, None] == self.values).astype(float)


View: TypeAlias = SoftValue | Steps | Season | Indicators


@saved_as("part")
class FeatureSet(NamedTuple):
    """Some features of one column, which share a lengthscale. Their variances add up to about 1."""

    column: int
    view: View
    #: What a missing cell is read as.
    fill: float
    center: Array
    scale: float

    @classmethod
    def of(cls, column: int, view: View, fill: float, cells: Array) -> "FeatureSet":
        features = cls(column, view, fill, np.zeros(1), 1.0)(cells)
        # Centred on their mean, the rows would add up to zero, and a wide table would give a left-out row away.
        return cls(column, view, fill, np.median(features, axis=0), (features.var(0).sum() + _LEAST_VARIANCE) ** 0.5)

    def __call__(self, cells: Array) -> Array:
        return (self.view(self._filled(cells)) - self.center) / self.scale

    @property
    def has_steps(self) -> bool:
        return isinstance(self.view, Steps)

    def trend(self, cells: Array) -> Array:
        if isinstance(self.view, Steps) and len(self.center):
            return self.view.trend(self._filled(cells)) / self.scale
        return np.zeros((len(cells), len(self.center)))

    def _filled(self, cells: Array) -> Array:
        return np.where(cells[:, self.column] == MISSING, self.fill, cells[:, self.column])


def features_of(parts: list[FeatureSet], cells: Array) -> Array:
    return np.hstack([part(cells) for part in parts])


def seasons_of(dates: Array) -> list[Season]:
    """A season shows once the dates span its period, and differ in their phase."""
    seasons = [Season(period) for period in _PERIODS if np.ptp(dates) > period]
    return [each for each in seasons if each(dates).var(0).sum() > _LEAST_VARIANCE]


def thresholds_of(cells: Array, labels: Places) -> dict[int, Steps]:
    """By column, those of a small decision tree, if its rules all but decide the labels.

    Otherwise the thresholds would fit the labels' noise, and make left-out predictions look better than they are.
    """
    present = np.ma.masked_equal(cells, MISSING)
    filled = np.where(cells == MISSING, np.ma.median(present, axis=0).filled(0), cells)
    # A tree computes in float32, which keeps ranks apart.
    values, ranks = zip(*(np.unique(column, return_inverse=True) for column in filled.T), strict=True)
    # A split must gain more bits than it takes to name it.
    gain = np.log2(cells.size) / len(cells)
    tree = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=12, min_impurity_decrease=gain, random_state=0)
    with GLOBAL_STATE_LOCK:
        nodes = tree.fit(np.column_stack(ranks), labels).tree_
    bits, found = nodes.impurity * nodes.n_node_samples, {}
    if bits[nodes.feature < 0].sum() < _UNDECIDED * bits[0]:
        for column in np.unique(nodes.feature[nodes.feature >= 0]):
            below = np.unique(nodes.threshold[nodes.feature == column].astype(int))
            found[int(column)] = Steps(values[column][below], values[column][below + 1])
    return found
