"""One of the regressor's GPs: its model, its fit and its predictions, all on standardised data."""

import warnings
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel, ScaleKernel
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from .._fitting.optimize import Optimizer
from .._fitting.search import Patience
from .._flow import GradientFlow
from ..kernels import NTKernel
from ..kernels._base import unscaled
from ._model import TabularGP
from ._posteriors import ExactPosterior, MatrixFreePosterior, Posterior, SparsePosterior
from ._repeats import MergedRows
from ._routes import Route, set_matrix_free
from ._table import Array

Spread = Literal["variance", "covariance"] | None


class Latent(NamedTuple):
    """A mean, with variances or a covariance matrix if one was asked for."""

    mean: Array
    spread: Array | None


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
        optimizer = Optimizer(model.train(), max_iter, progress)
        # The last nats of the likelihood would take half the time, and do not improve predictions.
        patience = Patience(window=3, gain=min(len(subset) / 400, 2.5))
        iterations = len(optimizer.run(optimizer.starts()[: 1 + try_own_start], patience).history)
        if iterations >= max_iter:
            message = f"The {type(unscaled(self.kernel)).__name__} was still improving after {max_iter} iterations."
            warnings.warn(f"{message} Raise max_iter.", ConvergenceWarning, stacklevel=4)
        self.model.load_state_dict(model.state_dict())
        self.model.eval()
        return iterations

    @torch.no_grad()
    def condition(self, route: Route, inducing: int) -> None:
        set_matrix_free(self.kernel, True if route == "matrix_free" else None)
        (x,), model, (shared, scatter) = self.model.train_inputs, self.model, self.noise
        noise = torch.tensor(shared + scatter / self._rows.counts, device=self._device)
        data = self.kernel, x, model.train_targets - model.mean_module.constant, noise
        if route == "sparse":
            self._posterior = SparsePosterior(*data, inducing)
            model.covar_module = InducingPointKernel(self.kernel, self._posterior.centers, model.likelihood).eval()
        else:
            self._posterior = (ExactPosterior if route == "exact" else MatrixFreePosterior)(*data)

    @property
    def noise(self) -> tuple[float, float]:
        """The variances of u and e. Without repeats all the noise counts as u."""
        likelihood = self.model.likelihood
        return likelihood.noise.item(), likelihood.scatter.item() if self._rows.measures_scatter else 0.0

    @property
    def centers(self) -> int:
        """How many rows a test row is compared with."""
        return len(self._posterior.centers)

    @property
    def left_out(self) -> list[Any]:
        return [each.cpu().numpy() for each in self._posterior.left_out]

    @torch.no_grad()
    def predict(self, rows: Array, spread: Spread, t: float | None) -> Latent:
        x = torch.tensor(rows, device=self._device)
        if t is None:
            mean, variance, covariance = self._posterior.mean(x), self._posterior.variance, self._posterior.covariance
            result = variance(x) if spread == "variance" else covariance(x) if spread else None
            mean += self.model.mean_module.constant
        else:
            latent = self._flow(x, t)
            mean, lazy = latent.mean, latent.lazy_covariance_matrix
            result = lazy.diagonal() if spread == "variance" else lazy.to_dense() if spread else None
        return Latent(mean.cpu().numpy(), None if result is None else result.cpu().numpy())

    @cached_property
    def _flow(self) -> GradientFlow:
        # The training whose mean ends at this GP's posterior mean.
        return GradientFlow(self.model, "all" if isinstance(unscaled(self.kernel), NTKernel) else "readout")

    def __getstate__(self) -> dict[str, Any]:
        # What a user's own calls have cached in the model may hold autograd graphs.
        self.model.train().eval()
        return {name: value for name, value in vars(self).items() if name != "_flow"}
