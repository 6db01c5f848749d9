"""From a Gaussian for the transformed target to the target: its shape, its bounds and a value that many share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import expit, factorial, ndtr, ndtri, roots_hermitenorm
from scipy.stats import t as student
from sklearn.linear_model import LogisticRegression

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._table import Array
from ._transform import PowerTransform, bent_above_zero

_NODES, _WEIGHTS = roots_hermitenorm(96)
_WEIGHTS /= _WEIGHTS.sum()
# The Hermite polynomials from degree 1 on, with a variance of 1, at the nodes.
_POLYNOMIALS = (hermevander(_NODES, 24) / np.sqrt(factorial(np.arange(25))))[:, 1:]
# The normal scores at which a shape is stored.
_SCORES = np.linspace(-8, 8, 129)
# Predictions of an untransformed positive target bend away from 0 below this fraction of its least value.
_BEND = 0.1
# The prior shape counts as this many errors.
_PRIOR_ERRORS = 30
# A value keeps its mass if this share of the targets have it, and at least this many.
_ATOM_SHARE, _ATOM_COUNT = 0.05, 5
# The extreme target is a bound if this many left-out rows should have passed it.
_MISSED_PASSES = 6


class Residuals(NamedTuple):
    """Each measurement beside its left-out prediction."""

    y: Array
    #: Of the transformed target.
    mean: Array
    std: Array
    #: Over ``std``, and bounded.
    errors: Array
    counts: Array


@saved_as("atom")
class Atom(NamedTuple):
    """A value that many targets share. Its chance is logistic in the standardised distance from the prediction."""

    value: float
    transformed: float
    coefficients: Array
    #: The likelier it is, the further the other values lie from the mean. This is their standardised slope.
    slope: float = 0.0

    def distances(self, mean: Array, std: Array) -> Array:
        distance = np.arcsinh((mean - self.transformed) / std)
        return np.column_stack([np.ones(len(mean)), distance, np.abs(distance)])

    def chance(self, mean: Array, std: Array) -> Array:
        return expit(self.distances(mean, std) @ self.coefficients).clip(max=1 - 1e-9)


@saved_as("outcomes")
@dataclass(frozen=True)
class Outcomes:
    transform: PowerTransform | None
    #: Where the predictions of an untransformed target bend so as not to pass 0, if they do.
    bend: float | None
    low: float = -np.inf
    high: float = np.inf
    #: The quantiles of the standardised error at ``_SCORES``, unless it is Gaussian.
    shape: Array | None = None
    atom: Atom | None = None
    #: The deviation of the transformed target that comes from wild errors, which may strike any row. A shape has them.
    wild_std: float = 0.0

    @classmethod
    def of(cls, transform: PowerTransform | None, y: Array) -> "Outcomes":
        """Positive targets stay positive, and shares stay below 1."""
        if y.min() < 0:
            return cls(transform, None)
        return cls(transform, _BEND * float(y.min()), high=1.0 if y.max() <= 1 else np.inf)

    def calibrated(self, residuals: Residuals, atom: float | None) -> "Outcomes":
        """:param atom: A value that keeps its mass."""
        (y, mean, std, errors, counts), fitted = residuals, None
        if atom is not None and 0 < (others := y != atom).sum() < len(y):
            fitted = Atom(atom, self.transformed(atom), np.zeros(3))
            with GLOBAL_STATE_LOCK:
                logistic = LogisticRegression(C=10, solver="newton-cholesky")
                logistic.fit(fitted.distances(mean, std)[:, 1:], ~others, counts)
            fitted = fitted._replace(coefficients=np.r_[logistic.intercept_, logistic.coef_[0]])
            mean, std, errors, counts = mean[others], std[others], errors[others], counts[others]
            offsets = (chances := fitted.chance(mean, std)) - np.average(chances, weights=counts)
            fitted = fitted._replace(slope=float(counts @ (offsets * errors) / (counts @ offsets**2 + 0.1)))
            errors = errors - fitted.slope * chances
        shape = _shape_of(errors, counts)
        least, greatest = (self.transformed(each) for each in (y.min(), y.max()))
        below, above = (ndtr(np.interp((each - mean) / std, shape, _SCORES)) for each in (least, greatest))
        low = y.min() if counts @ below > _MISSED_PASSES else self.low
        high = y.max() if counts @ (1 - above) > _MISSED_PASSES else self.high
        return replace(self, low=float(low), high=float(high), shape=shape, atom=fitted)

    def transformed(self, value: float) -> float:
        return value if self.transform is None else float(self.transform(np.array(value)))

    def inverse(self, values: Array) -> Array:
        if self.transform is not None:
            values = self.transform.inverse(values)
        elif self.bend is not None:
            values = bent_above_zero(values, self.bend)
        return values.clip(self.low, self.high)

    def at_scores(self, mean: Array, std: Array, scores: Array, *, is_shaped: bool) -> Array:
        """``rows x scores``: the quantiles that have these normal scores.

        :param is_shaped: Whether they are of new observations after training, which the left-out errors describe.
        """
        shape, atom, centre, width = self.shape, self.atom, mean[:, None], std[:, None]
        if shape is None or not is_shaped:
            return self.inverse(centre + np.hypot(width, is_shaped * self.wild_std) * scores)
        if atom is None:
            return self.inverse(centre + width * np.interp(scores, _SCORES, shape))
        chance = atom.chance(mean, std)[:, None]

        def others(levels: Array) -> Array:
            errors = np.interp(ndtri(levels.clip(0, 1)), _SCORES, shape) + atom.slope * chance
            return np.where(levels <= 0, -np.inf, np.where(levels > 1, np.inf, self.inverse(centre + width * errors)))

        # A quantile below the atom has none of its mass beneath it, and one above has all.
        levels = ndtr(scores).clip(np.finfo(float).tiny)
        return np.clip(atom.value, others((levels - chance) / (1 - chance)), others(levels / (1 - chance)))

    def mean(self, mean: Array, spread: Array) -> Array:
        """Of the inverse of a Gaussian with this mean, and these variances or this covariance matrix."""
        return self._at_nodes(mean, spread) @ _WEIGHTS

    def spread(self, mean: Array, spread: Array) -> Array:
        """The variances or the covariance matrix of the same. Without a transform they stay as they are."""
        if self.transform is None:
            return spread
        values = self._at_nodes(mean, spread)
        values -= (values @ _WEIGHTS)[:, None]
        variances = values**2 @ _WEIGHTS
        if spread.ndim == 1:
            return variances
        # Mehler's formula: polynomials of one degree are correlated by that power of the Gaussians' correlation.
        std = np.sqrt(np.where(spread.diagonal() > 0, spread.diagonal(), 1.0))
        correlation, covariance = spread / np.outer(std, std), np.zeros_like(spread)
        for coefficients in ((values * _WEIGHTS) @ _POLYNOMIALS).T[::-1]:
            covariance = (covariance + np.outer(coefficients, coefficients)) * correlation
        np.fill_diagonal(covariance, variances)
        return covariance

    def _at_nodes(self, mean: Array, spread: Array) -> Array:
        return self.inverse(mean[:, None] + np.sqrt(variances_of(spread))[:, None] * _NODES)


def variances_of(spread: Array) -> Array:
    return spread if spread.ndim == 1 else spread.diagonal()


def shared_value(y: Array, counts: Array) -> float | None:
    """A value that many targets have: the least, or else the greatest, or else the commonest."""
    values, places = np.unique(y, return_inverse=True)
    totals = np.bincount(places, counts)
    enough = max(_ATOM_SHARE * totals.sum(), _ATOM_COUNT)
    return next((float(values[i]) for i in (0, -1, totals.argmax()) if totals[i] >= enough and len(values) > 1), None)


def _shape_of(errors: Array, counts: Array) -> Array:
    """The errors' quantiles as conformal prediction ranks them, drawn a little towards a Student-t's."""
    order, total = errors.argsort(), counts.sum()
    ranks = counts[order].cumsum() - (counts[order] - 1) / 2
    scores, prior = ndtri(ranks / (total + 1)), np.sign(_SCORES) * student.isf(ndtr(-np.abs(_SCORES)), total / 2 + 1)
    # Beyond the extreme errors, the tails go on as the prior's.
    beyond = prior - np.interp(_SCORES.clip(scores[0], scores[-1]), _SCORES, prior)
    observed = np.interp(_SCORES, scores, errors[order]) + beyond
    return (total * observed + _PRIOR_ERRORS * (prior + np.average(errors, weights=counts))) / (total + _PRIOR_ERRORS)
