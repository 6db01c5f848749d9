"""The GPyTorch models and likelihoods of the estimators."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from gpytorch.priors import GammaPrior
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._saved import saved_as
from ._repeats import NEAR, NOISE_FLOOR, MergedRows

# The prior that near rows have independent noise is as strong as the evidence of this many such rows.
_PRIOR_REPEATS = 3
# Of standardised targets. If near rows scatter by less, the fit starts by taking them partly for copies.
_USUAL_NOISE = 0.03
# Added to the scatter of copies whose inputs are NEAR apart. It falls with the square of the distance.
_BLUR = 0.2


@saved_as("model")
class TabularGP(ExactGP):
    """A constant mean and a kernel."""

    def __init__(
        self, mean: ConstantMean, kernel: Kernel, x: Tensor, y: Tensor, likelihood: GaussianLikelihood
    ) -> None:
        super().__init__(x, y, likelihood)
        self.mean_module, self.covar_module = mean, kernel
        self.to(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class OneHotGP(ExactGP):
    """``classes x rows`` targets, which share a kernel and a noise."""

    def __init__(self, kernel: Kernel, x: Tensor, targets: Tensor) -> None:
        super().__init__(
            x, targets - targets.mean(-1, keepdim=True), GaussianLikelihood(noise_constraint=GreaterThan(NOISE_FLOOR))
        )
        self.covar_module = kernel
        self.to(x)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.covar_module(x))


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


class RepeatsLikelihood(GaussianLikelihood):
    """For fitting. The mean of near rows has a variance of ``noise`` over their weight, and they ``scatter`` around it.

    Independent rows have a scatter equal to the noise, and copies have none.
    """

    noise: Tensor

    def __init__(self, rows: MergedRows, x: Tensor) -> None:
        super().__init__(noise_constraint=GreaterThan(NOISE_FLOOR))
        relative, y = x.new_tensor(rows.loudness / rows.weights), x.new_tensor(rows.y)
        squares = torch.cdist(x, x).div_(NEAR).square_().clamp_max_(100).fill_diagonal_(100)
        nearest = squares.amin(-1)
        # Equal targets at slightly different inputs would force the function to be flat there, unless they may scatter.
        self._blur = _BLUR * nearest[nearest < 4].median().nan_to_num().item()
        near = squares.div_(-2).exp_().fill_diagonal_(1)
        precision = near @ relative.reciprocal()
        self._relative, self._known = relative, x.new_tensor(rows.known)
        # The covariance of the means of near rows. With no near rows it is the diagonal `relative`.
        is_diagonal = (near.sum(-1) < 1 + 1e-6).all()
        self._of_means = None if is_diagonal else near / precision.sqrt().outer(precision.sqrt())

        freedom, squares = (rows.counts - 1).sum(), (rows.weights * rows.deviations / rows.loudness).sum()
        near_freedom = (1 - 1 / (precision * relative)).sum().item()
        near_squares = ((y - near @ (y / relative) / precision).square() / relative).sum().item()
        measured = (squares + near_squares + 1e-3 * _USUAL_NOISE) / (freedom + near_freedom + 1e-3)
        self.register_parameter(
            "raw_independence", torch.nn.Parameter(x.new_tensor(measured / _USUAL_NOISE).clamp(1e-8, 1))
        )
        # The optimiser keeps the bounds. A sigmoid would lose the gradient at 1, where most fits end.
        self.register_constraint("raw_independence", Interval(1e-9, 1.0, transform=None))
        self.register_prior("independence_prior", GammaPrior(1 + _PRIOR_REPEATS / 2, 1e-9), _independence_of_any_size)
        if freedom:
            # As a function of the precision, this is the likelihood of merged rows' deviations from their means.
            prior = GammaPrior(x.new_tensor(freedom / 2 + 1), x.new_tensor(squares / 2 + 1e-30))
            self.register_prior("scatter_prior", prior, _scatter_precision)

    def start_from(self, shared: float, scatter: float) -> None:
        self.noise = self.noise.new_tensor(max(shared + scatter, 1.01 * NOISE_FLOOR))
        self.initialize(raw_independence=self.noise.new_tensor(scatter / (shared + scatter)).clamp(1e-8, 1))

    @property
    def scatter(self) -> Tensor:
        return NOISE_FLOOR + (self.noise - NOISE_FLOOR) * self.raw_independence

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> LinearOperator:
        if self._of_means is None:
            return DiagLinearOperator(self.noise * self._relative + self._known)
        scatter = self.scatter + (1 - self.raw_independence) * self._blur
        matrix = (self.noise - scatter) * self._of_means
        matrix.diagonal().add_(scatter * self._relative + self._known)
        return DenseLinearOperator(matrix)


def _independence_of_any_size(likelihood: RepeatsLikelihood) -> Tensor:
    """The offset flattens the prior below 1%, so that it cannot keep the scatter of exact copies from reaching 0."""
    return likelihood.raw_independence + 0.01


def _scatter_precision(likelihood: RepeatsLikelihood) -> Tensor:
    return 1 / likelihood.scatter
