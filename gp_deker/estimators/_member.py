"""One of the regressor's GPs, conditioned on standardised rows."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import InducingPointKernel

from .._flow import GradientFlow
from .._saved import saved_as
from .._solvers.left_out import LeftOut
from .._solvers.neighbors import NeighborPosterior, NeighborSearch
from .._solvers.posterior import (
    JITTER_TRIES,
    CholeskyPosterior,
    InducingPosterior,
    IterativePosterior,
    Posterior,
    Spread,
)
from .._support.lazy_kernels import lazy_matrix, unscaled
from .._support.settings import SolverOptions
from ..kernels import NTKernel
from ..kernels._fixed_side import FixedSide
from ._hyperparameters import KernelFit
from ._model import RowNoiseLikelihood, TabularGP
from ._routes import RoutePlan, set_matrix_free
from ._rows import DistinctRows
from ._table import Array


class Moments(NamedTuple):
    """A mean, with variances or a covariance matrix if one was asked for."""

    mean: Array
    spread: Array | None


@saved_as("member")
class Member:
    """:param x: The rows' features as a tensor, which the members share."""

    _posterior: Posterior | NeighborPosterior

    @torch.no_grad()
    def __init__(self, fitted: KernelFit, rows: DistinctRows, x: torch.Tensor, plan: RoutePlan) -> None:
        self.kernel, self._device = fitted.kernel, x.device
        set_matrix_free(self.kernel, True if plan.route == "matrix_free" else None)
        y, noises = x.new_tensor(rows.y[:, 0]), x.new_tensor(rows.noises(fitted.noise))
        likelihood = RowNoiseLikelihood(x, noises, fitted.noise.total + float(np.median(rows.known)))
        self.model, groups = TabularGP(self.kernel, x, y, likelihood).eval(), torch.tensor(rows.groups, device=x.device)
        covariance = lazy_matrix(self.kernel, x, x).add_diagonal(noises)
        if plan.route == "exact":
            self._posterior = exact = CholeskyPosterior(covariance, y, JITTER_TRIES)
            left_out = exact.left_out(groups)
        elif plan.route == "neighbors":
            search = NeighborSearch(rows.x, fitted.relevances)
            self._posterior = local = NeighborPosterior(self.kernel, x, y, noises, search, plan.size, JITTER_TRIES)
            scored = np.sort(np.random.default_rng(0).permutation(len(x))[: plan.scored])
            left_out = local.left_out(torch.tensor(scored, device=x.device), groups)
        elif plan.route == "matrix_free":
            self._posterior = iterative = IterativePosterior(covariance, y)
            left_out = iterative.left_out(groups, SolverOptions.from_settings())
        else:
            self._posterior = sparse = InducingPosterior(covariance, y, plan.size, groups)
            self.model.covar_module = InducingPointKernel(self.kernel, x[sparse.pivots], likelihood).eval()
            left_out = sparse.left_out
        #: On the CPU.
        self.left_out = LeftOut(*(each.cpu() for each in left_out))

    def left_out_moments(self) -> Moments:
        """Of the function, at the rows that were left out."""
        rows, error, variance = self.left_out
        signal = variance - self.model.likelihood.training_noise.cpu()[rows]
        return Moments((self.model.train_targets.cpu()[rows] - error).numpy(), signal.clamp_min(0).numpy())

    @property
    def centers(self) -> torch.Tensor:
        """The rows that a test row is compared with."""
        kernel = self.model.covar_module
        return kernel.inducing_points if isinstance(kernel, InducingPointKernel) else self.model.train_inputs[0]

    @torch.no_grad()
    def predict(self, rows: Array, spread: Spread, t: float | None) -> Moments:
        x = torch.tensor(rows, device=self._device)
        if t is not None:
            latent = self._flow(x, t)
            mean, lazy = latent.mean, latent.lazy_covariance_matrix
            result = lazy.diagonal() if spread == "variance" else lazy.to_dense() if spread else None
        elif isinstance(self._posterior, NeighborPosterior):
            mean, result = self._posterior.predict(x, spread)
        else:
            cross, prior = self._covariances(x, with_prior=spread is not None)
            mean, result = self._posterior.predict(cross, prior, spread, SolverOptions.from_settings())
            mean += self.model.mean_module.constant
            if result is not None:
                (result if spread == "variance" else result.diagonal()).clamp_min_(0)
        return Moments(mean.cpu().numpy(), None if result is None else result.cpu().numpy())

    @cached_property
    def _covariances(self) -> FixedSide:
        return FixedSide(self.kernel, self.centers)

    @cached_property
    def _flow(self) -> GradientFlow:
        exact = TabularGP(self.kernel, self.model.train_inputs[0], self.model.train_targets, self.model.likelihood)
        exact.mean_module = self.model.mean_module
        # Train the layers whose tangent kernel is this GP's kernel, so that training ends at this GP's mean.
        return GradientFlow(exact.eval(), "all" if isinstance(unscaled(self.kernel).base, NTKernel) else "readout")

    def __getstate__(self) -> dict[str, Any]:
        # What a user's own calls have cached in the model may hold autograd graphs.
        self.model.train().eval()
        return vars(self)
