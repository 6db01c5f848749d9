"""Fitting an exact GP by marginal likelihood."""

import math
import warnings
from dataclasses import dataclass

import torch
from gpytorch.models import ExactGP
from sklearn.exceptions import ConvergenceWarning

from .._checks import check_count
from .._models import check_model
from .likelihood import evidence
from .optimize import Optimizer
from .search import THOROUGH
from .start import target_variance


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` reached."""

    #: Whether the search ended at a stationary point.
    converged: bool
    #: Quasi-Newton iterations from the start that won.
    iterations: int
    #: The total over all points and batches, with the log density of any priors.
    log_marginal_likelihood: float
    #: Of that total, which is an estimate if the kernel is matrix-free. Otherwise 0.
    standard_error: float = 0.0


def fit(model: ExactGP, *, max_iter: int = 500, progress: bool = True) -> FitResult:
    """Maximise the marginal likelihood of a model with any kernel, priors included, by L-BFGS-B.

    The search runs from a start scaled to the data and from the model's own parameters, and keeps the better end.
    The model is left in eval mode with the best parameters found, also after an exception or an interrupt. A
    ``ConvergenceWarning`` says when the search did not converge, or when the fit calls all the data noise.

    With a matrix-free kernel both searches see a subset of the points. A third then maximises a stochastic estimate of
    the likelihood of all of them, by conjugate gradients.

    :param model: The model, with its training data. Parameters that do not require a gradient stay as they are.
    :param max_iter: The most iterations from each start.
    :param progress: Whether to show a progress bar.
    """
    check_model(model, allow_missing_targets=True)
    max_iter = check_count("max_iter", max_iter)
    model.train()
    try:
        optimizer = Optimizer(model, max_iter, progress)
        search = optimizer.run(optimizer.starts(), THOROUGH)
        with torch.no_grad():
            final = evidence(model, optimizer.density)
            collapsed = _calls_everything_noise(model, final.data.item())
    finally:
        model.eval()

    if not search.converged:
        remedy = "Call fit again or raise max_iter."
        if not optimizer.density.converged:
            remedy = "They are those of a subset, since conjugate gradients did not converge on all the points."
        elif len(search.history) < max_iter:
            remedy = (
                "No step improves it further: use model.double(), raise the lower bound of the noise, or move any "
                "inducing points off the data rows."
            )
        message = f"fit stopped unconverged after {len(search.history)} iterations, with the best parameters found."
        warnings.warn(f"{message} {remedy}", ConvergenceWarning, stacklevel=2)
    if collapsed:
        warnings.warn(
            "The fit has collapsed to noise: the kernel explains next to none of the targets' variance. Check that "
            "inputs and targets are aligned, standardise the inputs, use a ScaleKernel and ARD, or lower the depth.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return FitResult(search.converged, len(search.history), final.with_priors.item(), optimizer.density.standard_error)


def _calls_everything_noise(model: ExactGP, log_likelihood: float) -> bool:
    prior = model(*model.train_inputs)
    noise = model.likelihood(prior, *model.train_inputs).variance - prior.variance
    residual = (model.train_targets - prior.mean).flatten(-len(prior.event_shape))
    if residual.size(-1) < 3:
        return False
    variance = target_variance(residual)
    # A kernel can also imitate noise, and then scores what independent points score.
    independent = -(residual.size(-1) * (2 * math.pi * math.e * variance).log() / 2).sum()
    # Where noise is uneven, as in Dirichlet classification, the quiet points carry the signal.
    too_noisy = noise.flatten(-len(prior.event_shape)).amin(-1) > 0.9 * variance
    return bool(too_noisy.any() or abs(log_likelihood - independent) < 0.01)
