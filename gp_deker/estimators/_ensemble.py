"""Several GPs as one calibrated Gaussian prediction, on standardised data."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from .._saved import saved_as
from .._solvers.posterior import Spread
from .._support.threads import GLOBAL_STATE_LOCK
from ._kernels import relevances
from ._member import Member, Noise
from ._repeats import MergedRows, Repeats
from ._table import Array
from ._variance_scale import VarianceScale

# A new row counts as far from the data if a GP's variance there exceeds this quantile of its left-out variances.
_FAMILIAR = 0.98


class Gaussian(NamedTuple):
    mean: Array
    #: The variances or the covariance matrix of the function, if one was asked for.
    signal: Array | None
    noise: Array

    def spread(self, include_noise: bool) -> Array:
        assert self.signal is not None
        return _plus_diagonal(self.signal, self.noise * include_noise)


@saved_as("ensemble")
class Ensemble:
    """Weighs conditioned members and scales their variance, both by their leave-one-out predictions.

    :param is_scored: Which rows' predictions count.
    :param loudness: The factors on the rows' noise that came from an earlier ensemble's :meth:`loudness`.
    """

    def __init__(
        self,
        members: list[Member],
        rows: MergedRows,
        is_scored: NDArray[np.bool_],
        varies: NDArray[np.bool_],
        loudness: Array | float = 1.0,
    ) -> None:
        self.members, self._rows, left_out = members, rows, members[0].left_out.rows.numpy()
        kept = is_scored[left_out]
        self._scored = scored = left_out[kept]
        errors = np.array([member.left_out.error.numpy()[kept] for member in members])
        variances = np.array([member.left_out.variance.numpy()[kept] for member in members])
        noises = np.array([member.left_out_noise[scored] for member in members])
        self.weights = stacking_weights(errors, variances)
        self.relevances = self.weights @ np.array([relevances(member.kernel, varies) for member in members])
        #: For each member, the largest variance of the function that the weights and the scale have been tried on.
        self._familiar = np.quantile((variances - noises).clip(0), _FAMILIAR, axis=1)

        # Training rows have noises of their own, but a new row gets the usual one, so the scale is relative to that.
        usual = variances + noises * (1 / np.broadcast_to(loudness, len(rows.x))[scored] - 1)
        error = self.weights @ errors
        learned = max(member.hyperparameter_count for member in members)
        self._scale: VarianceScale | None = VarianceScale.of(
            self._coordinates(rows.x[scored], rows.y[scored] - error),
            error**2 / mix(self.weights, errors, usual),
            learned / len(rows.x),
        )

    def without_calibration(self) -> "Ensemble":
        self._scale = None
        return self

    def loudness(self, x: Array, own: NDArray[np.intp]) -> Array | None:
        """Each row's noise over the usual one, as the residuals show it. ``None`` if they show no difference.

        :param own: Where this ensemble's training rows are in ``x``.
        """
        if self._scale is None or not self._scale.local_weight:
            return None
        factors, others = np.empty(len(x)), np.setdiff1d(np.arange(len(x)), own[self._scored])
        factors[own[self._scored]] = self._scale.left_out()
        if len(others):
            factors[others] = self._scale(self._coordinates(x[others], self._mean(x[others])))
        return factors / factors.mean()

    def predict(self, x: Array, spread: Spread, t: float | None) -> Gaussian:
        """At a time t there is no calibration and no use of repeated rows, since both describe the end of training."""
        parts = [member.predict(x, spread, t) for member in self.members]
        means, spreads = np.array([part.mean for part in parts]), np.array([part.spread for part in parts])
        signal = mix(self.weights, means, spreads) if spread else None
        prediction = Gaussian(self.weights @ means, signal, np.full(len(x), sum(self._noise)))
        if t is not None:
            return prediction
        if spread and self._scale is not None:
            prediction = self._calibrated(prediction, self._scale(self._coordinates(x, prediction.mean)))
            prediction = self._doubted(prediction, means, np.array([_variances(each) for each in spreads]))
        return self._with_repeats(prediction, x)

    @property
    def _noise(self) -> Noise:
        return Noise(*(self.weights @ np.array([member.noise for member in self.members])))

    def _calibrated(self, prediction: Gaussian, factors: Array) -> Gaussian:
        # The residuals are those of repeated rows' means. Scatter within repeats is not in them, so is not scaled.
        unseen = self._noise.scatter * np.mean(1 - 1 / self._rows.counts)
        noise = factors * prediction.noise + (1 - factors) * unseen
        return Gaussian(prediction.mean, _scaled(prediction.signal, np.sqrt(factors)), noise)

    def _doubted(self, prediction: Gaussian, means: Array, variances: Array) -> Gaussian:
        """Away from the data nothing says which member is right. Each may be off by as much as any two differ."""
        least = 0.1 * np.array([sum(member.noise) for member in self.members])
        novelty = (variances / (self._familiar + least)[:, None] - 1).clip(0, 1).max(0)
        own = _variances(prediction.spread(include_noise=False)).clip(np.finfo(float).tiny)
        widest = variances.max(0) + np.ptp(means, axis=0) ** 2
        return prediction._replace(signal=_scaled(prediction.signal, np.sqrt(1 + novelty * (widest / own - 1).clip(0))))

    def _with_repeats(self, prediction: Gaussian, x: Array) -> Gaussian:
        """Where a place was measured several times, those rows tell its scatter and what the kernels miss there."""
        near = Repeats.find(self._rows, x)
        if not near.nnz:
            return prediction
        residuals, used = np.zeros(len(self._rows.x)), np.unique(near.indices)
        residuals[used] = self._rows.y[used] - self._mean(self._rows.x[used])
        repeats = Repeats.of(self._rows, near, residuals, sum(self._noise))
        shared, of_mean = repeats.trust * self._noise.shared, repeats.blend(sum(self._noise)) / repeats.counts
        pull, signal = shared / (shared + of_mean), prediction.signal
        if signal is not None:
            signal = _plus_diagonal(_scaled(signal, 1 - pull), pull * of_mean)
        return Gaussian(prediction.mean + pull * repeats.residual, signal, repeats.blend(prediction.noise))

    def _mean(self, x: Array) -> Array:
        return self.weights @ np.array([member.predict(x, None, None).mean for member in self.members])

    def _coordinates(self, x: Array, mean: Array) -> Array:
        """Rows are near each other if they agree in the relevant columns and in their prediction."""
        return np.column_stack([x * self.relevances / (np.linalg.norm(self.relevances) or 1.0), mean / 2])


def _variances(spread: Array) -> Array:
    return spread if spread.ndim == 1 else spread.diagonal()


def _scaled(spread: Array | None, factors: Array) -> Array:
    """The variances or the covariance matrix after each variable is multiplied by its factor."""
    assert spread is not None
    return spread * (factors**2 if spread.ndim == 1 else np.outer(factors, factors))


def _plus_diagonal(spread: Array, variances: Array) -> Array:
    return spread + (variances if spread.ndim == 1 else np.diag(variances))


def mix(weights: Array, means: Array, spreads: Array) -> Array:
    """The variances, or the covariance matrix, of a mixture whose components are along the first axis."""
    offsets = means - weights @ means
    between = weights @ offsets**2 if spreads.ndim == 2 else (offsets.T * weights) @ offsets
    return np.tensordot(weights, spreads, 1) + between


def stacking_weights(errors: Array, variances: Array) -> Array:
    """The weights under which the mixture's mean and variance give the best log score, each kept off 0 by a prior."""

    def loss(logits: Array) -> float:
        weights = softmax(logits)
        variance = mix(weights, errors, variances)
        misfit = (np.log(variance) + (weights @ errors) ** 2 / variance).sum() / 2
        return (misfit - log_softmax(logits).sum()) / errors.shape[1]

    with GLOBAL_STATE_LOCK:
        return softmax(minimize(loss, np.zeros(len(errors)), method="BFGS", jac="3-point", tol=1e-8).x)
