"""Choosing the prior precision and the noise. The curvature is diagonal, so a whole grid of them costs little."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .curvature import Curvature, Projected
from .examples import Examples
from .likelihoods import curvature_root, log_probabilities, logit_variances, residuals

# The candidates reach this many decades below and above their centre, with this many in each decade.
_DECADES_BELOW, _DECADES_ABOVE, _IN_A_DECADE = 14, 5, 12
# A loss in nats a row that is too small to matter.
_NEGLIGIBLE = 1e-3
# Without held-out rows, up to this many training rows stand in for them.
_STAND_INS = 2000
# The nats that a temperature must gain: more than it would by chance.
_TEMPERATURE_COST = 3.0
# For targets that the network gives exactly.
_LEAST_NOISE_FACTOR = 1e-6


class PriorAndNoise(NamedTuple):
    prior_precision: float
    #: On the noise that the curvature was found with.
    noise_factor: float


def tune_regression(
    curvature: Curvature,
    training: Examples,
    held_out: Examples | None,
    prior_precision: float | None,
    noise: Tensor,
    is_noise_fixed: bool,
) -> PriorAndNoise:
    """By the held-out rows' likelihood, or else by the evidence.

    The covariance depends on the ridge, which is the prior precision times the noise factor, and grows with the factor.

    :param noise: For each output, the variance that the curvature was found with.
    """
    if prior_precision is not None and is_noise_fixed:
        return PriorAndNoise(prior_precision, 1.0)
    summary = training.summary()
    if prior_precision is None:
        ridges = _around((summary.square_norms / noise).mean())
        factors = torch.ones_like(ridges)
    else:
        factors = _around(noise.new_ones(())).reciprocal()
        ridges = prior_precision * factors

    def scored(misfit: Tensor, log_spread: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each ridge's factor, and the mean negative log density of Gaussian errors."""
        own = factors if prior_precision or is_noise_fixed else (misfit / count).clamp_min(_LEAST_NOISE_FACTOR)
        return own, ((misfit / own + log_spread) / count + own.log()) / 2

    squares = ((summary.y - summary.outputs).square() / noise).sum() + ridges * _seen_size(curvature, training, ridges)
    fitted, losses = scored(squares, curvature.log_determinants(ridges), summary.y.numel())
    best = int(losses.argmin())
    if held_out is not None:
        misfit, log_spread = torch.zeros_like(ridges), torch.zeros_like(ridges)
        for block in held_out.blocks("held-out rows"):
            spread = noise + curvature.variances(curvature.project(block.jacobian), ridges)
            misfit += ((block.y - block.outputs).square() / spread).sum((1, 2))
            log_spread += spread.log().sum((1, 2))
        fitted, losses = scored(misfit, log_spread, held_out.count * len(noise))
        best = _best_near(best, losses)
    return PriorAndNoise(prior_precision or float(ridges[best] / fitted[best]), float(fitted[best]))


def tune_classification(curvature: Curvature, training: Examples, held_out: Examples | None) -> float:
    """The prior precision with the least log loss on held-out rows, or else on training rows that stand in for them."""
    precisions = _around(training.summary().square_norms.mean())
    by_evidence = int((precisions * training.weights.square_norms[0] + curvature.log_determinants(precisions)).argmin())
    if held_out is None:
        rows = _stand_ins(curvature, training, _precision_in_training(curvature, training, precisions))
        # The evidence errs towards too much doubt, so these rows may only raise its choice.
        precisions, by_evidence = precisions[by_evidence:], 0
    else:
        blocks = held_out.blocks("held-out rows")
        rows = (_Scored(block.outputs, curvature.project(block.jacobian), block.y) for block in blocks)
    count, losses = 0, torch.zeros_like(precisions)
    for logits, projection, labels in rows:
        losses += _log_losses(logits, logit_variances(curvature, projection, precisions), labels)
        count += len(labels)
    return float(precisions[_best_near(by_evidence, losses / count)])


def tune_temperature(curvature: Curvature, held_out: Examples, precision: float) -> float:
    """Many rows fix the few weights of a last layer, and no prior can then undo the body's overconfidence."""
    temperatures = 2 ** torch.linspace(0, 5, 101).to(curvature.values)
    losses = _TEMPERATURE_COST * (temperatures > 1).to(temperatures)
    for block in held_out.blocks("temperature"):
        variances = logit_variances(curvature, curvature.project(block.jacobian), temperatures.new_tensor([precision]))
        losses += _log_losses(block.outputs / temperatures.view(-1, 1, 1), variances, block.y)
    return float(temperatures[losses.argmin()])


def _log_losses(logits: Tensor, variances: Tensor, labels: Tensor) -> Tensor:
    """Summed over the rows, for each candidate along the first dimension."""
    return -log_probabilities(logits, variances).take_along_dim(labels.view(1, -1, 1), -1).sum((1, 2))


class _Scored(NamedTuple):
    logits: Tensor
    projection: Projected
    labels: Tensor


def _stand_ins(curvature: Curvature, training: Examples, precision: float) -> Iterator[_Scored]:
    """Training rows, with logits halfway to where a Newton step would take them if the row were left out.

    The whole step overshoots, since the other rows resist more as the logits near a boundary.
    """
    for block in training.blocks("prior precision", stride=-(-training.count // _STAND_INS)):
        projection, root = curvature.project(block.jacobian), curvature_root(block.outputs)
        covariance = curvature.covariances(projection, precision)
        unexplained = torch.eye(covariance.size(1)).to(root) - root.mT @ root @ covariance
        pull = torch.linalg.solve_ex(unexplained, residuals(block.outputs, block.y).unsqueeze(-1)).result
        yield _Scored(block.outputs - (covariance @ pull).squeeze(-1).nan_to_num(0, 0, 0) / 2, projection, block.y)


def _precision_in_training(curvature: Curvature, training: Examples, precisions: Tensor) -> float:
    """That of the weight decay which would balance the data's pull to larger weights. Early stopping acts as one."""
    summary = training.summary()
    pull = (residuals(summary.outputs, summary.y) * summary.growth).sum().abs()
    return float(precisions[(precisions * _seen_size(curvature, training, precisions) - pull).abs().argmin()])


def _seen_size(curvature: Curvature, training: Examples, ridges: Tensor) -> Tensor:
    """The weights' square norm, as far as the data fix them. The rest is left over from the initialisation."""
    coordinates = curvature.coordinates(training.weights).flatten()
    return (curvature.values / (curvature.values + ridges.unsqueeze(-1))) @ coordinates.square()


def _around(centre: Tensor) -> Tensor:
    steps = torch.arange(-_DECADES_BELOW * _IN_A_DECADE, _DECADES_ABOVE * _IN_A_DECADE + 1).to(centre)
    return 10 ** (steps / _IN_A_DECADE) * (centre if centre > 0 else 1)


def _best_near(preferred: int, losses: Tensor) -> int:
    """The evidence breaks ties. Else a calibrated network would get no doubt at all, even far from its data."""
    good = (losses <= losses.min() + _NEGLIGIBLE).nonzero().flatten()
    return int(good[(good - preferred).abs().argmin()])
