"""What leave-one-out predictions say about how to combine several GPs, and how far to trust their variances."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import chi2, norm
from sklearn.neighbors import NearestNeighbors

from ._table import Array

_NEIGHBORS = 30
# How much of a factor may come from the neighbours. The rest is kept back for an outlier in a quiet region: it leaves
# no trace in the training rows, and would cost more than all the sharpness there has gained.
_LOCAL_SHARES = (0.0, 1 / 3, 2 / 3)
_LEVEL = 0.95


def mix(weights: Array, means: Array, spreads: Array) -> Array:
    """The variances, or the covariance matrix, of a mixture whose components are along the first axis."""
    offsets = means - weights @ means
    between = weights @ offsets**2 if spreads.ndim == 2 else (offsets.T * weights) @ offsets
    return np.tensordot(weights, spreads, 1) + between


def stacking_weights(errors: Array, variances: Array) -> Array:
    """The weights under which the mixture's mean and variance give the best log score, each kept off 0 by a prior."""

    def loss(logits: Array) -> float:
        weights = softmax(logits)
        deviations = np.sqrt(mix(weights, errors, variances))
        return -(norm.logpdf(weights @ errors, scale=deviations).sum() + log_softmax(logits).sum()) / errors.shape[1]

    return softmax(minimize(loss, np.zeros(len(errors)), method="BFGS", jac="3-point", tol=1e-8).x)


@dataclass(frozen=True)
class VarianceScale:
    """A factor on a predictive variance: the mean squared standardised residual of nearby training rows.

    :param places: Where the rows lie, in whatever coordinates "nearby" is meant.
    :param squares: Their squared leave-one-out errors over the variances that were predicted.
    """

    places: Array
    squares: Array
    local_share: float
    correction: float = 1.0

    @classmethod
    def of(cls, places: Array, squares: Array, hyperparameter_share: float) -> "VarianceScale":
        """The share with the best log score, corrected so that 95% intervals cover 95% of the rows.

        :param hyperparameter_share: Their number over that of the rows. The left-out rows helped to choose them.
        """
        candidates = [cls(places, squares, share) for share in _LOCAL_SHARES]
        factors = [candidate._local_mean(None) for candidate in candidates]
        best = np.argmin([np.log(each).mean() + np.log((squares / each).mean() + 1e-12) for each in factors])
        scores = np.sort(squares / factors[best])
        rank = math.ceil(_LEVEL * (len(scores) + 1))
        # Too few rows have no such quantile. Where most errors are 0, it would make the rest impossible.
        quantile = max(scores[rank - 1] / chi2.ppf(_LEVEL, 1), 0.5) if rank <= len(scores) else 1.0
        return replace(candidates[best], correction=quantile / (1 - min(hyperparameter_share, 0.5)))

    def __call__(self, places: Array) -> Array:
        return self.correction * self._local_mean(places)

    def _local_mean(self, places: Array | None) -> Array:
        """At the training rows, without each one's own residual, if ``places`` is ``None``."""
        # One more residual, of the size that the GP expects, keeps a perfect fit from claiming no uncertainty.
        total, rows = self.squares.sum() + 1, len(self.squares)
        overall = (total - self.squares) / rows if places is None else np.full(len(places), total / (rows + 1))
        count = min(_NEIGHBORS + 1, rows - 1)
        if count < 2 or not self.local_share:
            return overall
        distances, nearest = NearestNeighbors(n_neighbors=count).fit(self.places).kneighbors(places)
        # The farthest neighbour has no weight, so the factor is continuous. If all are as far, none has.
        weights = 1 - ((distances + 1e-6) / (distances[:, -1:] + 1e-6)) ** 2
        local = ((weights * self.squares[nearest]).sum(1) + 1e-3 * overall) / (weights.sum(1) + 1e-3)
        return self.local_share * local + (1 - self.local_share) * overall
