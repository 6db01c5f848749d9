"""Fitting an exact GP by marginal likelihood."""

import warnings
from dataclasses import dataclass

import torch
from gpytorch.models import ExactGP
from sklearn.exceptions import ConvergenceWarning

from .._engine.policy import BY_SIZE_ALONE
from .._saved import saved_as
from .._support.checks import check_count
from .._support.model_checks import check_model
from .._support.precision import full_precision
from .._support.reporting import NO_BARS
from .diagnostics import calls_everything_noise, warn_if_inducing_points_round
from .likelihood import evidence
from .optimize import Optimizer
from .search import THOROUGH


@saved_as("fit result")
@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` reached."""

    #: Whether the search ended at a stationary point.
    converged: bool
    #: Quasi-Newton iterations from the start that won.
    iterations: int
    #: The total over all points and batches, with the log density of any priors for each member of a batch.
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
    :return: A record with ``converged``, ``iterations``, the ``log_marginal_likelihood`` of all points and batches, and
        its ``standard_error``, which is 0 unless the kernel is matrix-free.

    Example::

        result = fit(model, progress=False)
        print(result.converged, result.log_marginal_likelihood)
    """
    check_model(model, "fit")
    max_iter = check_count("max_iter", max_iter)
    if any(tensor.is_inference() for tensor in (*model.parameters(), *model.train_inputs)):
        raise RuntimeError(
            "model or its inputs were made in inference mode, and cannot be fitted. Make them outside it."
        )
    with (
        torch.inference_mode(False),
        full_precision(model.train_targets.device),
        BY_SIZE_ALONE.on(),
        NO_BARS.on(not progress),
    ):
        model.train()
        try:
            optimizer = Optimizer(model, max_iter, progress)
            search = optimizer.run(optimizer.starts(), THOROUGH)
            with torch.no_grad():
                final = evidence(model, optimizer.density)
                collapsed = calls_everything_noise(model, final.data.item())
                warn_if_inducing_points_round(model)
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
