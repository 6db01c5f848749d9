"""How the variance of left-out errors changes from row to row."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from .._saved import saved_as
from ._features import Steps
from ._rows import DistinctRows
from ._table import Array, Places

# The log variance is spanned by its likeness to this many rows.
_CENTRES = 100
_ITERATIONS, _FOLDS = 15, 10
# Each set of functions starts with this variance, which counts as one more of its coefficients.
_PRIOR_VARIANCE = 0.03
# The errors are taken for a Student-t's, so that no one of them has much say.
_FREEDOM = 8
# No variance is below this share of the mean one, since an outlier can come where the noise is low. More rows than
# this would likely have shown one, so they lower the floor in proportion.
_FLOOR, _FLOOR_ROWS = 0.15, 2000


@saved_as("noise basis")
class Basis(NamedTuple):
    """Three sets of functions: linear in the features, bumps in the relevant ones, and steps in the predicted mean."""

    centres: Array
    inverse_lengthscales: Array
    steps: Steps

    def __call__(self, x: Array, mean: Array) -> list[Array]:
        distances = cdist(x * self.inverse_lengthscales, self.centres * self.inverse_lengthscales, "sqeuclidean")
        return [x @ self.centres.T, np.exp(-distances), self.steps(mean)]


@saved_as("variance factor")
class VarianceFactor(NamedTuple):
    """On the variance that a GP predicts. Its logarithm is smooth, and stays in the range that it has in training."""

    basis: Basis
    coefficients: Array
    offset: float
    low: float
    high: float
    scale: float = 1.0

    def __call__(self, x: Array, mean: Array) -> Array:
        logs = np.hstack(self.basis(x, mean)) @ self.coefficients + self.offset
        return self.scale * np.exp(logs.clip(self.low, self.high))


class FittedFactor(NamedTuple):
    function: VarianceFactor
    #: At each row, as the other folds give it, and without the floor.
    left_out: Array


def fit_variance_factor(rows: DistinctRows, mean: Array, relevances: Array, squares: Array) -> FittedFactor:
    """:param squares: Each row's mean squared error, over the variance that was predicted."""
    # Going by the predictions, the centres and the folds do not depend on the order of the table.
    order, sizes = mean.argsort(), np.bincount(rows.groups)
    chosen, folds = order[:: len(mean) // _CENTRES + 1], np.bincount(rows.groups, mean).argsort().argsort() % _FOLDS
    spread = np.sqrt(2 * (rows.x * relevances).var(0).sum()) or 1.0
    basis = Basis(rows.x[chosen], relevances / spread, Steps.of(mean))
    # Nyström's features of the first two sets, and each set with a variance of 1.
    *kernels, steps = functions = basis(rows.x, mean)
    maps = [*(_inverse_root(each[chosen]) for each in kernels), np.eye(steps.shape[1])]
    maps = [own / np.sqrt((each @ own).var(0).sum() + 1e-9) for each, own in zip(functions, maps, strict=True)]
    sets = [np.ones((len(mean), 1)), *map(np.matmul, functions, maps)]
    # The errors of one group may be much alike.
    counts = rows.counts / sizes[rows.groups]
    (offset, *others), logs, left_out = _regress_log_variance(sets, squares, counts, folds[rows.groups])
    coefficients = np.concatenate([*map(np.matmul, maps, others)])
    floor = np.log(_FLOOR * min(1, _FLOOR_ROWS / len(mean)) * np.exp(logs).mean())
    function = VarianceFactor(basis, coefficients, float(offset[0]), max(logs.min(), floor), logs.max())
    return FittedFactor(function, np.exp(left_out))


class _Regression(NamedTuple):
    #: For each set.
    coefficients: list[Array]
    logs: Array
    left_out: Array


def _regress_log_variance(sets: list[Array], squares: Array, counts: Array, folds: Places) -> _Regression:
    """By Fisher's scoring. Each set but the first, which is the constant, gets the prior with the most evidence."""
    features, sizes = np.hstack(sets), [each.shape[1] for each in sets]
    labels, precisions = np.repeat(np.arange(len(sets)), sizes), counts * _FREEDOM / (2 * _FREEDOM + 6)
    variances, gram = np.array([100.0, *[_PRIOR_VARIANCE] * (len(sets) - 1)]), (features.T * precisions) @ features

    def step(logs: Array, covariance: Array, weights: Array) -> Array:
        """The next coefficients, of one regression or of a stack of them."""
        slopes = _FREEDOM - _FREEDOM * (_FREEDOM + 1) / (_FREEDOM + squares / np.exp(logs))
        return np.einsum("...ij,...j", covariance, weights * (logs + slopes * (1 + 3 / _FREEDOM)) @ features)

    logs = start = np.full(len(squares), np.log(np.quantile(squares, 0.8) + 1e-3))
    for _ in range(_ITERATIONS):
        coefficients = step(logs, covariance := np.linalg.inv(gram + np.diag(1 / variances[labels])), precisions)
        logs = (features @ coefficients).clip(logs - 2, logs + 2)
        # MacKay's update.
        fixed = np.bincount(labels, 1 - covariance.diagonal() / variances[labels], len(sets))
        variances[1:] = (np.bincount(labels, coefficients**2, len(sets)) + _PRIOR_VARIANCE)[1:] / (fixed[1:] + 1)

    is_out, refitted = folds == np.unique(folds)[:, None], start
    own = np.array([(features[each].T * precisions[each]) @ features[each] for each in is_out])
    covariances = np.linalg.inv(gram - own + np.diag(1 / variances[labels]))
    for _ in range(_ITERATIONS):
        refitted = (step(refitted, covariances, precisions * ~is_out) @ features.T).clip(refitted - 2, refitted + 2)
    left_out = refitted.sum(0, where=is_out).clip(logs.min(), logs.max())
    return _Regression(np.split(coefficients, np.cumsum(sizes)[:-1]), logs, left_out)


def _inverse_root(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > 1e-8 * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])
