"""Class probabilities from a regression on one-hot targets, calibrated by its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

from .._saved import saved_as
from ._table import Array

# The noises that are tried, beside a kernel's variance of 1. The least is raised to the matrix's rounding errors.
_NOISES = np.logspace(-8, 1, 19)
# Rows are scaled to a prior variance of 1, except those below this share of the mean variance, such as a blank image.
_LEAST_VARIANCE = 1e-6
# Gaussian priors keep a calibration finite where no left-out row is wrong, or there are next to none.
_START, _PRIOR_STDS = np.array([1.5, 0.0]), np.array([1.5, 0.5])


class Scores(NamedTuple):
    #: ``rows x classes``.
    mean: Array
    #: ``rows x 1``, with the noise.
    variance: Array


@saved_as("calibration")
class Calibration(NamedTuple):
    """The logits are the scores times ``exp(sharpness)·(typical_variance/variance)^power``."""

    sharpness: float
    power: float
    typical_variance: float

    def log_probabilities(self, scores: Scores) -> Array:
        return log_softmax(self.logits(scores), axis=1)

    def logits(self, scores: Scores) -> Array:
        return scores.mean * np.exp(self.sharpness) * self.ratio(scores) ** self.power

    def ratio(self, scores: Scores) -> Array:
        # A row that is unlike all others has an extreme variance, which must not make its logits extreme.
        return (self.typical_variance / scores.variance).clip(1e-2, 1e2)


class _Candidate(NamedTuple):
    loss: float
    noise: float
    calibration: Calibration


@saved_as("one-hot regression")
class OneHotRegression:
    """One eigendecomposition serves all classes, and every noise that is tried.

    :param labels: Numbers from 0, each of which occurs.
    """

    def __init__(self, gram: Tensor, labels: Tensor) -> None:
        rounding = torch.finfo(gram.dtype).eps * len(gram) ** 0.5
        self._least_variance = _LEAST_VARIANCE * (gram.diagonal().mean().item() or 1.0)
        self._stds = self._std(gram.diagonal())
        values, self._vectors = torch.linalg.eigh(_normalized(gram, self._stds.unsqueeze(-1), self._stds))
        self._values, targets = values.clamp_min(0), one_hot(labels)
        rotated, squares = self._vectors.T @ targets, self._vectors.square()

        def weights(noise: float) -> Tensor:
            return self._vectors @ (rotated / (self._values + noise).unsqueeze(-1))

        def left_out(noise: float) -> Scores:
            precision = squares @ (self._values + noise).reciprocal().unsqueeze(-1)
            return Scores((targets - weights(noise) / precision).cpu().numpy(), precision.reciprocal().cpu().numpy())

        classes = labels.cpu().numpy()
        noises = _NOISES[max(rounding, -2 * values[0].item()) <= _NOISES].tolist() or [-2 * values[0].item()]
        _, self.noise, self._calibration = min(_calibrated(noise, left_out(noise), classes) for noise in noises)
        self._weights = weights(self.noise)
        self.left_out = self._calibration.log_probabilities(left_out(self.noise))

    def log_probabilities(self, cross: Tensor, prior_variance: Tensor) -> Array:
        stds = self._std(prior_variance)
        cross = _normalized(cross, stds.unsqueeze(-1), self._stds)
        explained = (cross @ self._vectors).square() @ (self._values + self.noise).reciprocal()
        variance = (_normalized(prior_variance, stds, stds) - explained).clamp_min(0).unsqueeze(-1) + self.noise
        return self._calibration.log_probabilities(
            Scores((cross @ self._weights).cpu().numpy(), variance.cpu().numpy())
        )

    def _std(self, variance: Tensor) -> Tensor:
        return variance.double().clamp_min(self._least_variance).sqrt()


def _normalized(covariance: Tensor, left_std: Tensor, right_std: Tensor) -> Tensor:
    """A correlation, since one-hot targets do not grow with their rows. The added 1 learns the class frequencies."""
    return covariance / left_std / right_std + 1


def one_hot(labels: Tensor) -> Tensor:
    """``rows x classes``, where each row adds up to 0."""
    targets = torch.nn.functional.one_hot(labels).double()
    return targets - 1 / targets.size(-1)


def _calibrated(noise: float, scores: Scores, labels: np.ndarray) -> _Candidate:
    # The only example of a class is bound to be missed once it is left out, and says nothing of new rows.
    rows = np.bincount(labels)[labels] > 1
    typical, is_label = float(np.median(scores.variance)), labels[rows, None] == np.arange(scores.mean.shape[1])
    scores = Scores(scores.mean[rows], scores.variance[rows])

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        calibration, offset = Calibration(point[0], point[1], typical), (point - _START) / _PRIOR_STDS
        logits = calibration.logits(scores)
        log_probabilities = log_softmax(logits, axis=1)
        # Each row's slope in the logarithm of the factor on its logits.
        slopes = ((np.exp(log_probabilities) - is_label) * logits).sum(1)
        gradient = np.array([slopes.sum(), slopes @ np.log(calibration.ratio(scores))[:, 0]])
        return offset @ offset / 2 - log_probabilities[is_label].sum(), offset / _PRIOR_STDS + gradient

    best = minimize(loss_and_gradient, _START, jac=True, method="L-BFGS-B", bounds=[(-10, 10), (0, 1)])
    return _Candidate(best.fun, noise, Calibration(best.x[0], best.x[1], typical))
