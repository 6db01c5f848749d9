"""The exact log marginal likelihood of a model, with a closed-form gradient in the covariance."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    MaskedLinearOperator,
)
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from .._memory import require_memory
from .._models import check_targets

#: What a trial point may raise, and an optimiser backs off from.
NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError)


class Evidence(NamedTuple):
    """Log densities, summed over points and batches."""

    data: Tensor
    with_priors: Tensor


#: ``log N(residual; 0, covariance)``, summed over batches, from the covariance and the residual.
Density = Callable[[LinearOperator, Tensor], Tensor]


def evidence(model: ExactGP, density: Density | None = None) -> Evidence:
    """``n`` times GPyTorch's ``ExactMarginalLogLikelihood``, by default by Cholesky. The model is in training mode."""
    with settings.fast_computations(False, False, False):
        prior = model(*model.train_inputs)
        check_targets("model.train_targets", model.train_targets, prior.mean.shape, len(prior.event_shape))
        marginal = model.likelihood(prior, *model.train_inputs)
        data = _log_density(marginal, model.train_targets, density or exact_log_density)
        total = data + sum(term.loss(*model.train_inputs).sum() for term in model.added_loss_terms())
    for name, module, hyperprior, closure, _ in model.named_priors():
        # Outside its support a prior raises or gives -inf, depending on torch's validation setting.
        try:
            log_prior = hyperprior.log_prob(closure(module)).sum()
        except ValueError:
            log_prior = torch.tensor(-math.inf)
        if not log_prior.isfinite():
            raise NanError(f"The parameter lies outside the support of {name}.")
        total = total + log_prior
    if not total.isfinite():
        raise NanError(f"The log marginal likelihood is {total.item()}.")
    return Evidence(data, total)


def _log_density(marginal: MultivariateNormal, targets: Tensor, density: Density) -> Tensor:
    covariance: LinearOperator = marginal.lazy_covariance_matrix
    if isinstance(marginal, MultitaskMultivariateNormal) and not targets.isnan().any():
        return marginal.log_prob(targets).sum()
    residual = (targets - marginal.mean).flatten(-len(marginal.event_shape))
    if targets.isnan().any():
        observed = ~residual.isnan().reshape(-1, residual.size(-1)).any(0)
        covariance, residual = MaskedLinearOperator(covariance, observed, observed), residual[..., observed]
    return density(covariance, residual)


def exact_log_density(covariance: LinearOperator, residual: Tensor) -> Tensor:
    covariance = covariance.evaluate_kernel()
    if isinstance(covariance, LowRankRootAddedDiagLinearOperator):
        # Inducing points: the operator's own Woodbury solve is exact and far cheaper than a dense one.
        with settings.fast_computations(False, True, False):
            return MultivariateNormal(torch.zeros_like(residual), covariance).log_prob(residual).sum()
    remedy = "Use one of gp_deker's kernels with matrix_free=True, inducing points, or fewer points."
    what = f"The exact likelihood of {covariance.size(-1)} points"
    require_memory(3 * covariance.numel() * covariance.dtype.itemsize, covariance.device, what, remedy)
    if type(covariance) is AddedDiagLinearOperator:
        signal, noise = covariance.linear_ops
        return _GaussianLogDensity.apply(signal.to_dense(), noise.diagonal(dim1=-2, dim2=-1), residual)
    return _GaussianLogDensity.apply(covariance.to_dense(), residual.new_zeros(1), residual)


class _GaussianLogDensity(torch.autograd.Function):
    """``log N(residual; 0, K)`` with ``K = signal + diag(noise)``, summed over batches.

    Its gradient in K is ``(ααᵀ - K⁻¹)/2``, at a fraction of the cost of autograd through the factorisation.
    """

    @staticmethod
    def forward(ctx: Any, signal: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
        # LAPACK works on columns: given the transpose of this symmetric copy, it needs no copy of its own.
        factor = signal.clone(memory_format=torch.contiguous_format).mT
        factor.diagonal(dim1=-2, dim2=-1).add_(noise)
        info = torch.empty(factor.shape[:-2], dtype=torch.int32, device=factor.device)
        torch.linalg.cholesky_ex(factor, out=(factor, info))
        if info.any():
            raise NotPSDError("The training covariance, noise included, is not positive definite.")
        whitened = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
        ctx.save_for_backward(factor, whitened)
        ctx.shapes = (noise.shape, residual.shape)
        ctx.repeats = whitened.shape[:-2].numel() // factor.shape[:-2].numel()
        half_log_determinant = factor.diagonal(dim1=-2, dim2=-1).log().sum() * ctx.repeats
        return -whitened.square().sum() / 2 - half_log_determinant - whitened.numel() * math.log(2 * math.pi) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor, whitened = ctx.saved_tensors
        alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        of_covariance = torch.cholesky_inverse(factor).mT.mul_(-gradient * ctx.repeats / 2)
        if ctx.repeats == 1:
            alpha_in_batch = alpha.reshape(*factor.shape[:-1], 1)
            of_covariance.addcmul_(alpha_in_batch * (gradient / 2), alpha_in_batch.mT)
        else:
            of_covariance += (alpha * (gradient / 2) * alpha.mT).sum_to_size(factor.shape)
        of_noise = of_covariance.diagonal(dim1=-2, dim2=-1).sum_to_size(ctx.shapes[0]).clone()
        return of_covariance, of_noise, (-gradient * alpha.squeeze(-1)).sum_to_size(ctx.shapes[1])
