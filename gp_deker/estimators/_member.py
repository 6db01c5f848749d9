"""One of the regressor's GPs: its model, its fit and its predictions, all on standardised data."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel, ScaleKernel
from gpytorch.means import ConstantMean

from .._flow import GradientFlow
from .._saved import saved_as
from .._solvers.posterior import CholeskyPosterior, InducingPosterior, IterativePosterior, LeftOut, Posterior, Spread
from .._support.lazy_kernels import lazy_matrix, unscaled
from .._support.settings import SolverOptions
from ..kernels import NTKernel
from ._fitter import Fitter
from ._kernels import tied_lengthscales
from ._model import RepeatsLikelihood, RowNoiseLikelihood, TabularGP
from ._repeats import Groups, MergedRows
from ._routes import Route, set_matrix_free
from ._standardizer import is_wide
from ._table import Array
from ._transform import Moments

# A fit can end with its noise at rounding level, and a table should still get its predictions.
JITTER_TRIES = 8


@saved_as("noise")
class Noise(NamedTuple):
    """The variances of two parts of the noise: what repeats have in common, and what differs among them."""

    shared: float
    scatter: float


@saved_as("member")
class Member:
    """A GP whose hyperparameters are fitted on some rows, and that is then conditioned on all."""

    model: TabularGP
    #: The noise of a typical new row.
    noise: Noise
    #: On the CPU.
    left_out: LeftOut
    #: The part of each row's left-out variance that is noise.
    left_out_noise: Array
    hyperparameter_count: int
    _posterior: Posterior
    # The noise of a measurement of weight 1, once it is fitted.
    _unit_noise: Noise | None = None

    def __init__(self, kernel: ScaleKernel, device: torch.device) -> None:
        self.kernel, self._mean, self._device = kernel.to(device, torch.float64), ConstantMean(), device

    def fit(self, rows: MergedRows, fitter: Fitter) -> int:
        """Returns the number of iterations. A second fit starts where the first ended."""
        # An earlier factorisation would take memory for nothing.
        vars(self).pop("_posterior", None)
        set_matrix_free(self.kernel, False)
        x, y = self._tensors(rows)
        likelihood = RepeatsLikelihood(rows, x).to(x)
        if self._unit_noise is not None:
            likelihood.start_from(*self._unit_noise)
        # In a wide table one more free parameter can fit the last residual exactly, which sends the noise to zero.
        self._mean.requires_grad_(not is_wide(len(x), len(set(fitter.sources))))
        iterations = fitter.run(TabularGP(self._mean, self.kernel, x, y, likelihood), resumes=bool(self._unit_noise))
        tied = sum(len(ties) - int(ties.max()) - 1 for ties in tied_lengthscales(self.kernel, fitter.sources).values())
        # The mean and the noise are two more.
        self.hyperparameter_count = sum(each.numel() for each in self.kernel.parameters()) - tied + 2
        self._unit_noise = Noise((likelihood.noise - likelihood.scatter).item(), likelihood.scatter.item())
        return iterations

    @property
    def noise_correlation(self) -> float:
        """Between two measurements at the same inputs."""
        assert self._unit_noise is not None
        return self._unit_noise.shared / sum(self._unit_noise)

    @torch.no_grad()
    def whiten(self, rows: MergedRows, columns: Array) -> Array:
        """Values at these rows, made independent under the GP with its noise."""
        x, y = self._tensors(rows)
        covariance = lazy_matrix(self.kernel, x, x).add_diagonal(x.new_tensor(self._row_noise(rows)))
        return CholeskyPosterior(covariance, y, JITTER_TRIES).whiten(x.new_tensor(columns)).cpu().numpy()

    @torch.no_grad()
    def condition(self, rows: MergedRows, groups: Groups, route: Route, inducing: int) -> None:
        assert self._unit_noise is not None
        set_matrix_free(self.kernel, True if route == "matrix_free" else None)
        (x, y), (shared, scatter) = self._tensors(rows), self._unit_noise
        self.noise = Noise(shared / groups.weight, scatter / groups.measurement_weight + np.median(rows.known))
        noise = x.new_tensor(self._row_noise(rows))
        self.model = TabularGP(self._mean, self.kernel, x, y, RowNoiseLikelihood(x, noise, sum(self.noise))).eval()
        covariance, residual = lazy_matrix(self.kernel, x, x).add_diagonal(noise), y - self._mean.constant
        members = groups.members.to(self._device)
        if route == "exact":
            self._posterior = exact = CholeskyPosterior(covariance, residual, JITTER_TRIES)
            left_out = exact.left_out(members)
        elif route == "matrix_free":
            self._posterior = iterative = IterativePosterior(covariance, residual)
            left_out = iterative.left_out(members, SolverOptions.from_settings())
        else:
            self._posterior = sparse = InducingPosterior(covariance, residual, inducing, members)
            self.model.covar_module = InducingPointKernel(self.kernel, x[sparse.pivots], self.model.likelihood).eval()
            left_out = sparse.left_out
        self.left_out = LeftOut(*(each.cpu() for each in left_out))
        self.left_out_noise = (members.square() @ noise.reciprocal()).reciprocal().cpu().numpy()

    @property
    def centers(self) -> torch.Tensor:
        """The rows that a test row is compared with."""
        kernel = self.model.covar_module
        return kernel.inducing_points if isinstance(kernel, InducingPointKernel) else self.model.train_inputs[0]

    @torch.no_grad()
    def predict(self, rows: Array, spread: Spread, t: float | None) -> Moments:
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
        return Moments(mean.cpu().numpy(), None if result is None else result.cpu().numpy())

    def _row_noise(self, rows: MergedRows) -> Array:
        assert self._unit_noise is not None
        return sum(self._unit_noise) * rows.loudness / rows.weights + rows.known

    def _tensors(self, rows: MergedRows) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(rows.x, device=self._device), torch.tensor(rows.y, device=self._device)

    @cached_property
    def _flow(self) -> GradientFlow:
        # Train the layers whose tangent kernel is this GP's kernel, so that training ends at this GP's mean.
        return GradientFlow(self.model, "all" if isinstance(unscaled(self.kernel).base, NTKernel) else "readout")

    def __getstate__(self) -> dict[str, Any]:
        # What a user's own calls have cached in the model may hold autograd graphs.
        self.model.train().eval()
        return vars(self)
