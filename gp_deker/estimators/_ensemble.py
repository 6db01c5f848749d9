"""Several GPs as one Gaussian prediction, on standardised data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from .._saved import saved_as
from .._solvers.posterior import Spread
from .._support.threads import GLOBAL_STATE_LOCK
from ._member import Member, Moments
from ._noise import VarianceFactor
from ._outcomes import variances_of
from ._rows import keys_of, snapped
from ._table import Array


class Gaussian(NamedTuple):
    mean: Array
    #: The variances or the covariance matrix of the function, if one was asked for.
    signal: Array | None
    noise: Array

    def spread(self, include_noise: bool) -> Array:
        assert self.signal is not None
        return plus_diagonal(self.signal, self.noise * include_noise)


class Mixed(NamedTuple):
    """The members' moments along a first axis, and their mixture's."""

    means: Array
    spreads: Array
    mean: Array
    signal: Array | None

    @classmethod
    def of(cls, weights: Array, parts: list[Moments]) -> "Mixed":
        means, spreads = np.array([part.mean for part in parts]), np.array([part.spread for part in parts])
        return cls(means, spreads, weights @ means, None if parts[0].spread is None else mix(weights, means, spreads))


@saved_as("repeat")
class Repeat(NamedTuple):
    """Inputs that were measured several times. Those rows tell what the kernels miss there."""

    y: float
    #: The share of the mean's noise that a new measurement there has too, and the variance of the rest.
    pull: float
    variance: float
    #: Of one more measurement.
    noise: float


@saved_as("mixture")
@dataclass(frozen=True)
class Mixture:
    members: list[Member]
    weights: Array
    #: Of a typical new row.
    noise: float
    repeats: dict[bytes, Repeat]
    #: ``None`` leaves the variances uncalibrated.
    factor: VarianceFactor | None
    #: For each member, the largest variance of the function that the calibration has been tried on.
    familiar: Array

    def predict(self, x: Array, spread: Spread, t: float | None, trends: Array | None) -> Gaussian:
        """At a time t there is no calibration and no use of repeated rows, since both describe the end of training.

        :param trends: The encoding's. The means do not need them.
        """
        means, spreads, mean, signal = Mixed.of(self.weights, [each.predict(x, spread, t) for each in self.members])
        factors = np.ones(len(x))
        if t is not None:
            return Gaussian(mean, signal, self.noise * factors)
        repeats = [self.repeats.get(key) for key in keys_of(snapped(x))]
        if signal is not None and trends is not None and self.factor is not None:
            factors = np.where([each is None for each in repeats], self.factor(x, mean), 1.0)
            level = np.array([means, [variances_of(each) for each in spreads]])
            means, variances = np.hstack([level, self._with_trends(x, trends, level)])
            signal = doubted(scaled(signal, np.sqrt(factors)), means, variances, np.tile(self.familiar, 2))
        y, pull, variance, noise = np.array([each or Repeat(0.0, 0.0, 0.0, self.noise) for each in repeats]).T
        if signal is not None:
            signal = plus_diagonal(scaled(signal, 1 - pull), pull * variance)
        return Gaussian(mean + pull * (y - mean), signal, noise * factors)

    def _with_trends(self, x: Array, trends: Array, level: Array) -> Array:
        """``2 x members x rows``, as ``level`` is: the means and the variances if the steps went on beyond the data."""
        moved = level.copy()
        if (beyond := trends.any(1)).any():
            for place, member in enumerate(self.members):
                moved[:, place, beyond] = member.predict(x[beyond] + trends[beyond], "variance", None)
        return moved


def doubted(signal: Array, means: Array, spreads: Array, familiar: Array) -> Array:
    """Away from the data nothing says which member is right. Each may be off by as much as any two differ."""
    variances = np.array([variances_of(each) for each in spreads])
    novelty = (variances / familiar[:, None] - 1).clip(0, 1).max(0)
    own, widest = variances_of(signal).clip(np.finfo(float).tiny), variances.max(0) + np.ptp(means, axis=0) ** 2
    return scaled(signal, np.sqrt(1 + novelty * (widest / own - 1).clip(0)))


def scaled(spread: Array, factors: Array) -> Array:
    """The variances or the covariance matrix after each variable is multiplied by its factor."""
    return spread * (factors**2 if spread.ndim == 1 else np.outer(factors, factors))


def plus_diagonal(spread: Array, variances: Array) -> Array:
    return spread + (variances if spread.ndim == 1 else np.diag(variances))


def mix(weights: Array, means: Array, spreads: Array) -> Array:
    """The variances, or the covariance matrix, of a mixture whose components are along the first axis."""
    offsets = means - weights @ means
    between = weights @ offsets**2 if spreads.ndim == 2 else (offsets.T * weights) @ offsets
    return np.tensordot(weights, spreads, 1) + between


def stacking_weights(errors: Array, variances: Array) -> Array:
    """The weights that make the mixture's standardised errors least, each kept off 0 by a prior.

    A log score would trade a worse mean for a better variance, but the calibration sets the variance afterwards.
    """
    standardised = errors / np.sqrt(variances.mean(0))
    products = standardised @ standardised.T

    def loss_and_gradient(logits: Array) -> tuple[float, Array]:
        weights, rows = softmax(logits), errors.shape[1]
        squares = weights @ products @ weights + 1e-12
        in_logs = weights * (products @ weights) / squares - 1 / rows
        return np.log(squares) / 2 - log_softmax(logits).sum() / rows, in_logs - weights * in_logs.sum()

    with GLOBAL_STATE_LOCK:
        return softmax(minimize(loss_and_gradient, np.zeros(len(errors)), method="BFGS", jac=True, tol=1e-8).x)
