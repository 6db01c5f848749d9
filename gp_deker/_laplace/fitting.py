"""From a network and its training rows to a posterior."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._jacobians.factors import Jacobian
from .._saved import saved_as
from .curvature import Curvature, Route, choose_route, find_curvature
from .data import Batches
from .examples import Examples
from .likelihoods import Classification, Likelihood, Regression, curvature_root
from .network import TrainedNetwork
from .tuning import tune_classification, tune_regression, tune_temperature

LikelihoodName = Literal["regression", "classification"]


@saved_as("laplace settings")
class LaplaceSettings(NamedTuple):
    """What is ``None`` is chosen."""

    likelihood: LikelihoodName
    prior_precision: float | None
    noise: list[float] | None
    route: Route
    rank: int | None


@saved_as("weight posterior")
class WeightPosterior(NamedTuple):
    network: TrainedNetwork
    curvature: Curvature
    route: Route
    prior_precision: float
    #: A variance for each output. For logits it is zero.
    noise: Tensor
    #: What the logits are divided by for probabilities.
    temperature: float = 1.0


def fit_posterior(
    network: TrainedNetwork, rows: Batches, held_out_rows: Batches | None, settings: LaplaceSettings, progress: bool
) -> WeightPosterior:
    is_regression, like = settings.likelihood == "regression", network.linearization.like
    likelihood: Likelihood = Regression if is_regression else Classification
    training = Examples("training", rows, network, likelihood, progress)
    held_out = None if held_out_rows is None else Examples("held-out", held_out_rows, network, likelihood, progress)
    outputs = training.plan.outputs
    if held_out is not None and held_out.plan.outputs != outputs:
        raise ValueError(f"The held-out rows have {held_out.plan.outputs} outputs, and the training rows {outputs}.")
    gradients = training.count * (outputs if is_regression else max(1, outputs - 1))
    choice = choose_route(settings.route, settings.rank, gradients, sum(network.sizes), training.plan, like)

    if not is_regression:

        def weighted_logits(job: str) -> Iterator[Jacobian]:
            return (block.jacobian.mixed(curvature_root(block.outputs)) for block in training.blocks(job))

        curvature = find_curvature(choice, weighted_logits, network.sizes)
        precision = settings.prior_precision or tune_classification(curvature, training, held_out)
        temperature = 1.0
        if held_out is not None and settings.prior_precision is None:
            temperature = tune_temperature(curvature, held_out, precision)
        noise = curvature.values.new_zeros(outputs)
        return WeightPosterior(network, curvature, choice.route, precision, noise, temperature)

    noise = _first_noise(settings.noise, training, like)

    def weighted_outputs(job: str) -> Iterator[Jacobian]:
        return (block.jacobian.mixed(noise.rsqrt().diag()) for block in training.blocks(job))

    curvature = find_curvature(choice, weighted_outputs, network.sizes)
    if settings.noise is None and outputs == 1:
        noise = _training_errors(training, like)
        curvature = curvature.scaled(1 / float(noise))
    is_fixed = settings.noise is not None
    precision, factor = tune_regression(curvature, training, held_out, settings.prior_precision, noise, is_fixed)
    return WeightPosterior(network, curvature.scaled(1 / factor), choice.route, precision, noise * factor)


def _first_noise(given: list[float] | None, training: Examples, like: Tensor) -> Tensor:
    """The curvature needs only the outputs' noises relative to each other, so a single output takes no pass."""
    outputs = training.plan.outputs
    if given is None and outputs > 1:
        return _training_errors(training, like)
    if given is not None and len(given) not in (1, outputs):
        raise ValueError(
            f"noise has {len(given)} variances, and the module has {outputs} outputs. Pass one, or one each."
        )
    return like.new_tensor(given or [1.0], dtype=torch.float64).expand(outputs)


def _training_errors(training: Examples, like: Tensor) -> Tensor:
    """Each output's mean square error, or at least its rounding."""
    summary = training.summary()
    size = summary.y.square().mean(0)
    return (summary.y - summary.outputs).square().mean(0) + torch.finfo(like.dtype).eps ** 2 * size.where(size > 0, 1)
