"""One of the regressor's GPs: its model, its fit and its predictions, all on standardised data."""

import warnings
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel, ScaleKernel
from gpytorch.models import ExactGP
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from .._dependencies.lazy_kernels import lazy_matrix, unscaled
from .._dependencies.settings import SolverOptions
from .._fitting.optimize import Optimizer
from .._fitting.search import Patience
from .._flow import GradientFlow
from .._posterior import CholeskyPosterior, InducingPosterior, IterativePosterior, LeftOut, Posterior, Spread
from ..kernels import NTKernel
from ._model import TabularGP
from ._repeats import MergedRows
from ._routes import Route, set_matrix_free
from ._table import Array

# A fit can end with its noise at rounding level, and a table should still get its predictions.
JITTER_TRIES = 8


class Latent(NamedTuple):
    """A mean, with variances or a covariance matrix if one was asked for."""

    mean: Array
    spread: Array | None


class Noise(NamedTuple):
    """The variances of the two parts of the noise. Without repeated rows all of it counts as shared."""

    shared: float
    scatter: float


def fit_hyperparameters(model: ExactGP, max_iter: int, progress: bool, *, try_own_start: bool) -> int:
    """Returns the number of iterations."""
    optimizer = Optimizer(model.train(), max_iter, progress)
    # The last nats of the likelihood would take half the time, and do not improve predictions.
    patience = Patience(window=3, gain=min(model.train_targets.size(-1) / 400, 2.5))
    iterations = len(optimizer.run(optimizer.starts()[: 1 + try_own_start], patience).history)
    if iterations >= max_iter:
        message = (
            f"The {type(unscaled(model.covar_module).base).__name__} was still improving after {max_iter} iterations."
        )
        warnings.warn(f"{message} Raise max_iter.", ConvergenceWarning, stacklevel=5)
    return iterations


class Member:
    """A GP whose hyperparameters are fitted on ``subset`` of the rows, and that is then conditioned on all."""

    _posterior: Posterior

    def __init__(self, kernel: ScaleKernel, rows: MergedRows, device: torch.device) -> None:
        self.kernel, self._rows, self._device = kernel, rows, device
        self.model = TabularGP(kernel, rows, device)

    def fit(self, subset: NDArray[np.intp], max_iter: int, progress: bool, *, try_own_start: bool) -> int:
        """Returns the number of iterations."""
        set_matrix_free(self.kernel, False)
        model = TabularGP(self.kernel, self._rows.select(subset), self._device)
        iterations = fit_hyperparameters(model, max_iter, progress, try_own_start=try_own_start)
        self.model.load_state_dict(model.state_dict())
        self.model.eval()
        return iterations

    @torch.no_grad()
    def condition(self, route: Route, inducing: int) -> None:
        set_matrix_free(self.kernel, True if route == "matrix_free" else None)
        (x,), model, (shared, scatter) = self.model.train_inputs, self.model, self.noise
        noise = torch.tensor(shared + scatter / self._rows.counts, device=self._device)
        covariance = lazy_matrix(self.kernel, x, x).add_diagonal(noise)
        residual = model.train_targets - model.mean_module.constant
        if route == "exact":
            self._posterior = CholeskyPosterior(covariance, residual, JITTER_TRIES)
        elif route == "matrix_free":
            self._posterior = IterativePosterior(covariance, residual)
        else:
            self._posterior = sparse = InducingPosterior(covariance, residual, inducing)
            model.covar_module = InducingPointKernel(self.kernel, x[sparse.pivots], model.likelihood).eval()

    @property
    def noise(self) -> Noise:
        likelihood = self.model.likelihood
        return Noise(likelihood.noise.item(), likelihood.scatter.item() if self._rows.measures_scatter else 0.0)

    @property
    def centers(self) -> torch.Tensor:
        """The rows that a test row is compared with."""
        kernel = self.model.covar_module
        return kernel.inducing_points if isinstance(kernel, InducingPointKernel) else self.model.train_inputs[0]

    @torch.no_grad()
    def left_out(self) -> LeftOut:
        """On the CPU."""
        return LeftOut(*(each.cpu() for each in self._posterior.left_out(SolverOptions.from_settings())))

    @torch.no_grad()
    def predict(self, rows: Array, spread: Spread, t: float | None) -> Latent:
        x = torch.tensor(rows, device=self._device)
        if t is None:
            cross, prior = lazy_matrix(self.kernel, x, self.centers), lazy_matrix(self.kernel, x, x)
            mean, result = self._posterior.predict(cross, prior, spread, SolverOptions.from_settings())
            mean += self.model.mean_module.constant
            if result is not None:
                (result if spread == "variance" else result.diagonal()).clamp_min_(0)
        else:
            latent = self._flow(x, t)
            mean, lazy = latent.mean, latent.lazy_covariance_matrix
            result = lazy.diagonal() if spread == "variance" else lazy.to_dense() if spread else None
        return Latent(mean.cpu().numpy(), None if result is None else result.cpu().numpy())

    @cached_property
    def _flow(self) -> GradientFlow:
        # The training whose mean ends at this GP's posterior mean.
        return GradientFlow(self.model, "all" if isinstance(unscaled(self.kernel).base, NTKernel) else "readout")

    def __getstate__(self) -> dict[str, Any]:
        # What a user's own calls have cached in the model may hold autograd graphs.
        self.model.train().eval()
        return {name: value for name, value in vars(self).items() if name != "_flow"}
