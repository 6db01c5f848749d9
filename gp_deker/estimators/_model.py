"""The GPyTorch model and likelihood that a regressor shows its users."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._saved import saved_as


@saved_as("model")
class TabularGP(ExactGP):
    """A constant mean and a kernel."""

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, likelihood: GaussianLikelihood) -> None:
        super().__init__(x, y, likelihood)
        self.mean_module, self.covar_module = ConstantMean(), kernel
        self.to(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


@saved_as("likelihood")
class RowNoiseLikelihood(GaussianLikelihood):
    """``noise`` is that of a new row. Each training row has its own, in ``training_noise``."""

    def __init__(self, x: Tensor, training_noise: Tensor, noise: float) -> None:
        super().__init__(noise_constraint=GreaterThan(0.0))
        self.register_buffer("inputs", x, persistent=False)
        self.register_buffer("training_noise", training_noise, persistent=False)
        self.to(x).noise = x.new_tensor(noise)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> DiagLinearOperator:
        # GPyTorch passes the training inputs, bare or in a list, when it asks for their noise.
        x = params[0][0] if params and isinstance(params[0], list | tuple) else next(iter(params), None)
        is_training = x is not None and torch.equal(x, self.inputs)
        return DiagLinearOperator((self.training_noise if is_training else self.noise).expand(base_shape))
