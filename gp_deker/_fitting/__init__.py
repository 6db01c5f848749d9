"""Fitting an exact GP by marginal likelihood."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from scipy.optimize import Bounds
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from .._checks import check_count
from .._models import check_model
from .coordinates import Coordinates, Vector
from .likelihood import NUMERICAL_FAILURES, evidence
from .search import Search
from .start import scale_to_data, target_variance


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` reached."""

    #: Whether the search ended at a stationary point.
    converged: bool
    #: Quasi-Newton iterations from the start that won.
    iterations: int
    #: The total over all points and batches, with the log density of any priors.
    log_marginal_likelihood: float


def fit(model: ExactGP, *, max_iter: int = 500, progress: bool = True) -> FitResult:
    """Maximise the exact marginal likelihood of a model with any kernel, priors included, by L-BFGS-B.

    The search runs from a start scaled to the data and from the model's own parameters, and keeps the better end.
    The model is left in eval mode with the best parameters found, also after an exception or an interrupt. A
    ``ConvergenceWarning`` says when the search did not converge, or when the fit calls all the data noise.

    :param model: The model, with its training data. Parameters that do not require a gradient stay as they are.
    :param max_iter: The most iterations from each start.
    :param progress: Whether to show a progress bar.
    """
    check_model(model, allow_missing_targets=True)
    max_iter = check_count("max_iter", max_iter)
    model.train()
    try:
        with torch.enable_grad(), _keeping_active_dims(model):
            search = _optimize(model, max_iter, progress)
        with torch.no_grad():
            final = evidence(model)
            collapsed = _calls_everything_noise(model, final.data.item())
    finally:
        model.eval()

    if not search.converged:
        remedy = "Call fit again or raise max_iter."
        if len(search.history) < max_iter:
            remedy = "No step improves it further: use model.double(), or raise the lower bound of the noise."
        message = f"fit stopped unconverged after {len(search.history)} iterations, with the best parameters found."
        warnings.warn(f"{message} {remedy}", ConvergenceWarning, stacklevel=2)
    if collapsed:
        warnings.warn(
            "The fit has collapsed to noise: the kernel explains next to none of the targets' variance. Check that "
            "inputs and targets are aligned, standardise the inputs, use a ScaleKernel and ARD, or lower the depth.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return FitResult(search.converged, len(search.history), final.with_priors.item())


def _optimize(model: ExactGP, max_iter: int, progress: bool) -> Search:
    points = model.train_targets.numel()
    scale = math.sqrt(target_variance(model.train_targets.double().flatten()))
    coordinates = Coordinates(model, scale)
    originals = [parameter.detach().clone() for parameter in coordinates.parameters]
    failures: list[Exception] = []

    def objective(position: Vector) -> tuple[float, Vector] | None:
        coordinates.write(position)
        try:
            loss = -evidence(model).with_priors / points
            gradient = coordinates.gradient(loss, position) if position.size else position
        except NUMERICAL_FAILURES as failure:
            failures[:] = [failure.with_traceback(None)]
            return None
        return (loss.item() - math.log(scale), gradient) if np.isfinite(gradient).all() else None

    def show(search: Search) -> None:
        bar.set_postfix_str(f"log marginal likelihood {-(search.loss + math.log(scale)) * points:.2f}", refresh=False)
        bar.update()

    searches: list[Search] = []
    scipy_blas = ThreadpoolController().select(prefix="libscipy_openblas")
    try:
        # SciPy's BLAS threads would spin against torch's. Trial points may warn; the final point is checked anew.
        with tqdm(desc="fit", disable=not progress) as bar, scipy_blas.limit(limits=1), warnings.catch_warnings():
            warnings.simplefilter("ignore", NumericalWarning)
            starts = [coordinates.read()]
            with contextlib.suppress(*NUMERICAL_FAILURES):
                scale_to_data(model)
                starts.append(coordinates.read())
            for start in starts:
                searches.append(Search(objective, start, Bounds(coordinates.lower, coordinates.upper), points))
                searches[-1].run(0, None, show)
            # The scaled start goes first and in full; the model's own has to keep up with it.
            rival = None
            for search in reversed(searches):
                search.run(max_iter, rival, show)
                rival = search
    finally:
        best = min(searches, key=lambda search: search.loss, default=None)
        if best is not None and best.loss < math.inf:
            coordinates.write(best.position)
        else:
            for parameter, original in zip(coordinates.parameters, originals, strict=True):
                parameter.data.copy_(original)
    if best is None or best.loss == math.inf:
        reason = failures[0] if failures else "Its gradient is not finite."
        raise NotPSDError(
            f"fit cannot compute the likelihood at any starting point, and left the model unchanged. {reason} Use "
            "model.double(), standardise the data, or start with more noise."
        )
    return best


@contextlib.contextmanager
def _keeping_active_dims(model: ExactGP) -> Iterator[None]:
    """GPyTorch loses ``active_dims`` when an interrupt arrives while a kernel is being evaluated."""
    saved = [(module, module.active_dims) for module in model.modules() if isinstance(module, Kernel)]
    try:
        yield
    finally:
        for kernel, active_dims in saved:
            kernel.active_dims = active_dims


def _calls_everything_noise(model: ExactGP, log_likelihood: float) -> bool:
    prior = model(*model.train_inputs)
    noise = model.likelihood(prior, *model.train_inputs).variance - prior.variance
    residual = (model.train_targets - prior.mean).flatten(-len(prior.event_shape))
    if residual.size(-1) < 3:
        return False
    variance = target_variance(residual)
    # A kernel can also imitate noise, and then scores what independent points score.
    independent = -(residual.size(-1) * (2 * math.pi * math.e * variance).log() / 2).sum()
    too_noisy = noise.flatten(-len(prior.event_shape)).mean(-1) > 0.9 * variance
    return bool(too_noisy.any() or abs(log_likelihood - independent) < 0.01)
