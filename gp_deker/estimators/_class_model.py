"""Class probabilities from one kernel: two Gaussian processes, blended by their left-out predictions.

A regression on one-hot labels suits classes that are far apart, and a logistic likelihood suits those that overlap or
are rare.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._saved import saved_as
from .._solvers.ridge import FunctionSpace, WeightSpace
from .._support.threads import GLOBAL_STATE_LOCK

Space: TypeAlias = FunctionSpace | WeightSpace

# The noises of the regression and the variances of the logits that are tried, until one is worse than the one before.
_NOISES, _LOGIT_VARIANCES = 10.0 ** np.arange(1, -6, -1), 0.5 * 7.0 ** np.arange(5)
# Each class's logistic likelihood takes factorisations of its own.
_MOST_LOGISTIC_CLASSES = 8
# Newton's method ends once no logit moves by more than the first, and moves none by more than the second.
_LEAST_STEP, _LARGEST_STEP, _NEWTON_STEPS = 0.3, 4.0, 100
# The prior deviations of the blend's factors on the two GPs, and of its offsets.
_FACTOR_STDS, _OFFSET_STD = (10.0, 0.5), 0.25


class LabelledRows(NamedTuple):
    """Distinct training rows."""

    #: ``rows x classes``: each label's share of the row's weight.
    shares: Tensor
    weights: Tensor
    #: Numbers from 0. A group's rows are left out together.
    groups: Tensor
    frequencies: Tensor

    @property
    def counts(self) -> Tensor:
        return self.weights.unsqueeze(-1) * self.shares

    def select(self, rows: Tensor) -> "LabelledRows":
        return LabelledRows(self.shares[rows], self.weights[rows], self.groups[rows], self.frequencies)


class ClassFit(NamedTuple):
    """Of one Gaussian process, as ``rows x outputs``."""

    #: Its mean is the kernel times these.
    coefficients: Tensor
    left_out: Tensor


@saved_as("class model")
class ClassModel:
    """:param space: The kernel at the examples."""

    def __init__(self, space: Space, examples: LabelledRows) -> None:
        self._least_variance, self._scales = space.least_variance, space.scales
        self._frequencies, counts = examples.frequencies, examples.counts

        def misalignment(each: ClassFit) -> Tensor:
            """It ignores the scale, which the blend sets."""
            products = examples.weights @ (each.left_out * (examples.shares - examples.frequencies))
            return -products.sum() / (examples.weights @ each.left_out.square()).sum().sqrt().clamp_min(1e-300)

        def log_loss(each: ClassFit) -> Tensor:
            return -(counts * (self._log_ratios(each.left_out) + self._frequencies.log()).log_softmax(1)).sum()

        solutions = [_until_worse(_regressions(space, examples), misalignment)]
        if len(self._frequencies) <= _MOST_LOGISTIC_CLASSES:
            solutions.append(_until_worse(_logistic_fits(space, examples), log_loss))
        self._coefficients = [each.coefficients for each in solutions]
        scores = self._scores([each.left_out for each in solutions])
        self._factors, self._offsets = _blend(scores, examples)
        #: Log probabilities.
        self.left_out = self._blended(scores)

    def log_probabilities(self, cross: Tensor, prior_variance: Tensor) -> np.ndarray:
        """:param cross: The covariances with the examples, or the features."""
        cross = cross / self._scales / prior_variance.double().clamp_min(self._least_variance).sqrt().unsqueeze(-1)
        return self._blended(self._scores([cross @ each for each in self._coefficients]))

    def _scores(self, means: list[Tensor]) -> Tensor:
        """``rows x classes x GPs``. They are 0 where the columns say nothing."""
        return torch.stack([means[0], *map(self._log_ratios, means[1:])], -1)

    def _log_ratios(self, logits: Tensor) -> Tensor:
        logits = torch.cat([-logits, logits], 1) if logits.size(1) == 1 else logits
        return logsigmoid(logits + self._frequencies.logit()) - self._frequencies.log()

    def _blended(self, scores: Tensor) -> np.ndarray:
        return (scores @ self._factors + self._offsets).log_softmax(1).cpu().numpy()


def _until_worse(candidates: Iterator[ClassFit], loss: Callable[[ClassFit], Tensor]) -> ClassFit:
    best = next(candidates)
    for each in candidates:
        if loss(each) > loss(best):
            break
        best = each
    return best


def _regressions(space: Space, examples: LabelledRows) -> Iterator[ClassFit]:
    for noise in _NOISES:
        own = space.condition(noise / examples.weights, examples.shares - examples.frequencies)
        yield ClassFit(own.coefficients, own.left_out(examples.groups))


def _logistic_fits(space: Space, examples: LabelledRows) -> Iterator[ClassFit]:
    """Each class against the rest, by Laplace's approximation around its frequency."""
    shares = examples.shares[:, 1:] if len(examples.frequencies) == 2 else examples.shares
    priors, modes = examples.frequencies[-shares.size(1) :].logit(), torch.zeros_like(shares)
    for variance in _LOGIT_VARIANCES:
        parts = []
        for share, prior, mode in zip(shares.T, priors, modes.T, strict=True):
            for _ in range(_NEWTON_STEPS):
                chances = (mode + prior).sigmoid()
                slopes = (chances * (1 - chances)).clamp_min(1e-9)
                targets = (mode + (share - chances) / slopes).unsqueeze(-1)
                own = space.condition(1 / (variance * slopes * examples.weights), targets)
                step = own.fitted.squeeze(-1) - mode
                mode.add_(step * (_LARGEST_STEP / step.abs().max()).clamp_max(1))
                if step.abs().max() < _LEAST_STEP:
                    break
            else:
                # The variances before this one have converged.
                return
            parts.append(ClassFit(own.coefficients, own.left_out(examples.groups)))
        yield ClassFit(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


class Blend(NamedTuple):
    factors: Tensor
    offsets: Tensor


def _blend(scores: Tensor, examples: LabelledRows) -> Blend:
    """The likeliest softmax of the left-out scores, under priors that keep it finite where none is wrong."""
    _, classes, count = scores.shape
    # The only example of a class is bound to be missed once it is left out, and says nothing of new rows.
    counts = examples.counts * ((examples.shares > 0).sum(0) > 1)
    start = torch.cat([scores.new_tensor([0.0, 1.0] if count == 2 else [4.0]), examples.frequencies.log()])
    stds = scores.new_tensor([*_FACTOR_STDS[:count], *[_OFFSET_STD] * classes])

    def loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            point = scores.new_tensor(position).requires_grad_()
            fit = (counts * (scores @ point[:count] + point[count:]).log_softmax(1)).sum()
            loss = ((point - start) / stds).square().sum() / 2 - fit
            return loss.item(), torch.autograd.grad(loss, point)[0].cpu().numpy()

    bounds = [(0, None)] * count + [(None, None)] * classes
    with GLOBAL_STATE_LOCK:
        best = minimize(loss_and_gradient, start.cpu().numpy(), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12)
    return Blend(*scores.new_tensor(best.x).split([count, classes]))
