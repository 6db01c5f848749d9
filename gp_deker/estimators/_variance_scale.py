"""How far leave-one-out predictions say that a GP's variances can be trusted."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import chi2
from sklearn.neighbors import NearestNeighbors

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._table import Array

_NEIGHBORS = 30
# The shares of a row's factor that may come from its neighbours. The rest comes from all rows, since an outlier can
# appear where the neighbours had none, and would then cost more log score than the narrow intervals there have gained.
_LOCAL_WEIGHTS = (0.0, 1 / 3, 2 / 3)
# For the same reason, the least weight is taken that comes within this many nats a row of the best.
_SLIGHT_GAIN = 0.01
_LEVEL = 0.95
# Most errors may be 0, or a few enormous, and neither should set the width of all intervals.
_CORRECTIONS = 0.5, 2.0


@saved_as("variance scale")
@dataclass(frozen=True)
class VarianceScale:
    """A factor on a predictive variance: the mean squared standardised residual of nearby training rows.

    :param coordinates: The rows, in the space in which nearness is measured.
    :param squares: Their squared leave-one-out errors over the variances that were predicted.
    """

    coordinates: Array
    squares: Array
    local_weight: float
    correction: float = 1.0

    @classmethod
    def of(cls, coordinates: Array, squares: Array, hyperparameters_per_row: float) -> "VarianceScale":
        """Takes a local weight by its log score, corrected so that 95% intervals cover 95% of the rows.

        :param hyperparameters_per_row: Each left-out row helped to choose them, which makes its error a little too
            small.
        """
        candidates = [cls(coordinates, squares, weight) for weight in _LOCAL_WEIGHTS]
        factors = [candidate.left_out() for candidate in candidates]
        losses = np.array([np.log(each).mean() + np.log((squares / each).mean() + 1e-12) for each in factors]) / 2
        best = np.argmax(losses <= losses.min() + _SLIGHT_GAIN)
        scores = np.sort(squares / factors[best])
        rank = math.ceil(_LEVEL * (len(scores) + 1))
        # A small table has no 95% quantile, and the worst residual alone is too poor an estimate of it.
        quantile = scores[min(rank, len(scores) - 1) - 1] / chi2.ppf(_LEVEL, 1) if rank <= len(scores) else 1.0
        quantile = np.clip(quantile, *_CORRECTIONS)
        return replace(candidates[best], correction=quantile / (1 - min(hyperparameters_per_row, 0.5)))

    def __call__(self, coordinates: Array) -> Array:
        return self.correction * self._local_mean(coordinates)

    def left_out(self) -> Array:
        """The factors at the training rows, without each one's own residual."""
        return self.correction * self._local_mean(None)

    def _local_mean(self, coordinates: Array | None) -> Array:
        # One more residual, of the size that the GP expects, keeps a perfect fit from claiming no uncertainty.
        total, rows = self.squares.sum() + 1, len(self.squares)
        overall = (
            (total - self.squares) / rows if coordinates is None else np.full(len(coordinates), total / (rows + 1))
        )
        count = min(_NEIGHBORS + 1, rows - 1)
        if count < 2 or not self.local_weight:
            return overall
        with GLOBAL_STATE_LOCK:
            distances, nearest = NearestNeighbors(n_neighbors=count).fit(self.coordinates).kneighbors(coordinates)
        # The farthest neighbour has no weight, so the factor is continuous. If all are equally far, the overall mean
        # takes over.
        weights = 1 - ((distances + 1e-6) / (distances[:, -1:] + 1e-6)) ** 2
        local = ((weights * self.squares[nearest]).sum(1) + 1e-3 * overall) / (weights.sum(1) + 1e-3)
        return self.local_weight * local + (1 - self.local_weight) * overall
