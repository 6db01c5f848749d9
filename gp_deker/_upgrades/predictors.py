"""How estimators that were fitted in formats 1 to 3 predict. Nothing here can fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_softmax
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from .._saved import saved_as
from .._solvers.posterior import Spread
from .._support.threads import GLOBAL_STATE_LOCK
from ..estimators._ensemble import Gaussian, Mixed, doubted, plus_diagonal, scaled
from ..estimators._member import Member
from ..estimators._table import Array

# The distance over which a new row counts as one more repeat of a training row.
_SAME = 1e-4
# Repeats whose variance is less than this share of the noise are copies, and say nothing of a new measurement.
_COPIES = 0.0025


@saved_as("noise")
class NoiseOfRepeats(NamedTuple):
    shared: float
    scatter: float


@saved_as("merged rows")
@dataclass(frozen=True)
class MergedRows:
    x: Array
    y: Array
    weights: Array
    counts: Array
    #: The weighted mean squared deviation of a row's measurements from ``y``.
    deviations: Array


@saved_as("variance scale")
@dataclass(frozen=True)
class VarianceScale:
    """A factor on a variance: the mean squared standardised error of the 30 nearest training rows, and of all."""

    coordinates: Array
    squares: Array
    local_weight: float
    correction: float

    def __call__(self, coordinates: Array) -> Array:
        overall = np.full(len(coordinates), (self.squares.sum() + 1) / (len(self.squares) + 1))
        if (count := min(31, len(self.squares) - 1)) < 2 or not self.local_weight:
            return self.correction * overall
        with GLOBAL_STATE_LOCK:
            distances, nearest = NearestNeighbors(n_neighbors=count).fit(self.coordinates).kneighbors(coordinates)
        weights = 1 - ((distances + 1e-6) / (distances[:, -1:] + 1e-6)) ** 2
        local = ((weights * self.squares[nearest]).sum(1) + 1e-3 * overall) / (weights.sum(1) + 1e-3)
        return self.correction * (self.local_weight * local + (1 - self.local_weight) * overall)


@saved_as("ensemble")
class NeighborEnsemble:
    members: list[Member]
    weights: Array
    relevances: Array
    _rows: MergedRows
    _scale: VarianceScale | None
    _familiar: Array

    def predict(self, x: Array, spread: Spread, t: float | None, trends: Array | None) -> Gaussian:
        means, spreads, mean, signal = Mixed.of(self.weights, [each.predict(x, spread, t) for each in self.members])
        noises = np.array([vars(member)["noise"] for member in self.members])
        usual = NoiseOfRepeats(*(self.weights @ noises))
        noise = np.full(len(x), sum(usual))
        if t is not None:
            return Gaussian(mean, signal, noise)
        if signal is not None and self._scale is not None:
            direction = self.relevances / (np.linalg.norm(self.relevances) or 1.0)
            factors = self._scale(np.column_stack([x * direction, mean / 2]))
            noise = factors * noise + (1 - factors) * usual.scatter * np.mean(1 - 1 / self._rows.counts)
            signal = doubted(scaled(signal, np.sqrt(factors)), means, spreads, self._familiar + 0.1 * noises.sum(1))
        return self._with_repeats(Gaussian(mean, signal, noise), x, usual)

    def _with_repeats(self, prediction: Gaussian, x: Array, usual: NoiseOfRepeats) -> Gaussian:
        rows, (mean, signal, noise) = self._rows, prediction
        with GLOBAL_STATE_LOCK:
            search = NearestNeighbors(n_neighbors=min(64, len(rows.x))).fit(rows.x)
            near = csr_array(search.kneighbors_graph(x, mode="distance"))
        near.data = np.where(near.data < 6 * _SAME, np.exp(-np.square(near.data / _SAME) / 2), 0.0)
        near = csr_array(near * (near @ rows.counts > 1)[:, None])
        near.eliminate_zeros()
        if not near.nnz:
            return prediction
        residuals, used = np.zeros(len(rows.x)), np.unique(near.indices)
        residuals[used] = rows.y[used] - self.weights @ [
            each.predict(rows.x[used], None, None).mean for each in self.members
        ]
        count, total = (near @ rows.counts).clip(1), (near @ rows.weights).clip(np.finfo(float).tiny)
        residual = near @ (rows.weights * residuals) / total
        deviation = (near @ (rows.weights * (rows.deviations + residuals**2)) / total - residual**2).clip(0)
        freedom = (count - 1) * deviation / (deviation + _COPIES * sum(usual))
        trust = freedom / (freedom + 4)
        own = np.maximum(deviation * count / (count - 1).clip(1), _COPIES * sum(usual)) ** trust
        of_mean = own * sum(usual) ** (1 - trust) / count
        pull = trust * usual.shared / (trust * usual.shared + of_mean)
        signal = None if signal is None else plus_diagonal(scaled(signal, 1 - pull), pull * of_mean)
        return Gaussian(mean + pull * residual, signal, own * noise ** (1 - trust))


@saved_as("calibration")
class Calibration(NamedTuple):
    """The logits are the scores times ``exp(sharpness)·(typical_variance/variance)^power``."""

    sharpness: float
    power: float
    typical_variance: float


@saved_as("one-hot regression")
class OneHotRegression:
    """A GP on the kernel's correlations plus 1, by their eigendecomposition."""

    noise: float
    _least_variance: float
    _calibration: Calibration
    _stds: Tensor
    _values: Tensor
    _vectors: Tensor
    _weights: Tensor

    def log_probabilities(self, cross: Tensor, prior_variance: Tensor) -> Array:
        stds = prior_variance.double().clamp_min(self._least_variance).sqrt()
        cross = cross / stds.unsqueeze(-1) / self._stds + 1
        explained = (cross @ self._vectors).square() @ (self._values + self.noise).reciprocal()
        variance = (prior_variance / stds / stds + 1 - explained).clamp_min(0).unsqueeze(-1) + self.noise
        sharpness, power, typical = self._calibration
        logits = cross @ self._weights * np.exp(sharpness) * (typical / variance).clip(1e-2, 1e2) ** power
        return log_softmax(logits.cpu().numpy(), axis=1)
