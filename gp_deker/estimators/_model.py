"""The GPyTorch models whose likelihoods the estimators maximise."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from gpytorch.priors import GammaPrior
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ._repeats import MergedRows
from ._table import is_wide

# The least noise, as a fraction of the targets' variance.
_NOISE_FLOOR = 1e-6


class TabularGP(ExactGP):
    """A constant mean and a kernel, on merged rows."""

    def __init__(self, kernel: Kernel, rows: MergedRows, device: torch.device) -> None:
        x, y = torch.tensor(rows.x, device=device), torch.tensor(rows.y, device=device)
        likelihood = GaussianLikelihood(noise_constraint=GreaterThan(_NOISE_FLOOR))
        super().__init__(x, y, RepeatedRowsLikelihood(rows, x) if rows.measures_scatter else likelihood)
        self.mean_module, self.covar_module = ConstantMean(), kernel
        # In a wide table one more free parameter can fit the last residual exactly, which sends the noise to zero.
        self.mean_module.requires_grad_(not is_wide(*x.shape))
        self.to(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class OneHotGP(ExactGP):
    """``classes x rows`` targets, which share a kernel and a noise."""

    def __init__(self, kernel: Kernel, x: Tensor, targets: Tensor) -> None:
        super().__init__(
            x, targets - targets.mean(-1, keepdim=True), GaussianLikelihood(noise_constraint=GreaterThan(_NOISE_FLOOR))
        )
        self.covar_module = kernel
        self.to(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.covar_module(x))


class RepeatedRowsLikelihood(GaussianLikelihood):
    """``noise``, which repeats share, plus ``scatter``, which averages out over a training row's repeats."""

    def __init__(self, rows: MergedRows, x: Tensor) -> None:
        super().__init__(noise_constraint=GreaterThan(_NOISE_FLOOR))
        self.register_buffer("inputs", x, persistent=False)
        self.register_buffer("counts", torch.tensor(rows.counts).to(x), persistent=False)
        measured, constraint = x.new_tensor(max(rows.scatter, 2 * _NOISE_FLOOR)), GreaterThan(_NOISE_FLOOR)
        self.register_parameter("raw_scatter", torch.nn.Parameter(constraint.inverse_transform(measured)))
        self.register_constraint("raw_scatter", constraint)
        # As a function of the precision, this is the likelihood of the repeats' deviations from their means.
        half = x.new_tensor(rows.repeats / 2)
        self.register_prior("scatter_prior", GammaPrior(half + 1, half * measured), _scatter_precision)

    @property
    def scatter(self) -> Tensor:
        return self.raw_scatter_constraint.transform(self.raw_scatter)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> DiagLinearOperator:
        # GPyTorch passes the training inputs, bare or in a list, when it asks for their noise.
        x = params[0][0] if params and isinstance(params[0], list | tuple) else next(iter(params), None)
        counts = self.counts if x is not None and torch.equal(x, self.inputs) else 1
        return DiagLinearOperator((self.noise + self.scatter / counts).expand(base_shape))


def _scatter_precision(likelihood: RepeatedRowsLikelihood) -> Tensor:
    return 1 / likelihood.scatter
