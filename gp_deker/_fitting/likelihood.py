"""The exact log marginal likelihood of a model, with a closed-form gradient in the covariance."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch import Module
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import ExactGP
from gpytorch.priors import Prior
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    MaskedLinearOperator,
)
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._engine.columns import Columns
from .._support.lazy_kernels import evaluate
from .._support.memory import require_memory
from .._support.model_checks import check_targets, missing_targets
from .._support.private_names import is_interleaved
from .._support.threads import GLOBAL_STATE_LOCK

#: What a trial point may raise, and an optimiser backs off from. A warning is raised if the user's filters say so.
NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError, NumericalWarning)
# Without noise in the targets the likelihood can rise for ever as the kernel grows, until rounding decides whether its
# matrix can be factorised. A search stops this many times short of that.
_MARGIN_OVER_ROUNDING = 30


class Evidence(NamedTuple):
    """Log densities, summed over points and batches."""

    data: Tensor
    with_priors: Tensor


#: ``log N(residual; 0, covariance)``, summed over batches, from the evaluated covariance and the residual.
Density = Callable[[LinearOperator, Tensor], Tensor]


def training_prior(model: ExactGP) -> MultivariateNormal:
    """The prior at the training inputs, of a model in training mode."""
    with GLOBAL_STATE_LOCK:
        return model(*model.train_inputs)


def evidence(model: ExactGP, density: Density | None = None) -> Evidence:
    """``n`` times GPyTorch's ``ExactMarginalLogLikelihood``, by default by Cholesky. The model is in training mode."""
    prior = training_prior(model)
    check_targets("model.train_targets", model.train_targets, prior.mean.shape, len(prior.event_shape))
    with GLOBAL_STATE_LOCK:
        marginal = model.likelihood(prior, *model.train_inputs)
    covariance, residual = evaluate(marginal.lazy_covariance_matrix), _flat_residual(marginal, model.train_targets)
    batch_shape = torch.broadcast_shapes(covariance.batch_shape, residual.shape[:-1])
    if (missing := missing_targets(residual)) is not None:
        covariance, residual = MaskedLinearOperator(covariance, ~missing, ~missing), residual[..., ~missing]
    data = (density or exact_log_density)(covariance, residual)

    with GLOBAL_STATE_LOCK:
        further_terms = [term.loss(*model.train_inputs) for term in model.added_loss_terms()]
    further_terms += log_priors(model)
    total = data + sum(_sum_over_batch(term, batch_shape) for term in further_terms)
    if not total.isfinite():
        raise NanError(f"The log marginal likelihood is {total.item()}.")
    return Evidence(data, total)


def log_priors(module: Module) -> list[Tensor]:
    return [_log_prior(name, prior, closure(owner)) for name, owner, prior, closure, _ in module.named_priors()]


def _flat_residual(marginal: MultivariateNormal, targets: Tensor) -> Tensor:
    """The targets less their mean, in the order of the covariance's rows."""
    residual = targets - marginal.mean
    if not residual.isnan().equal(targets.isnan().expand_as(residual)):
        raise NanError("The prior mean is NaN.")
    if not isinstance(marginal, MultitaskMultivariateNormal):
        return residual
    return (residual if is_interleaved(marginal) else residual.mT).flatten(-2)


def _log_prior(name: str, prior: Prior, value: Tensor) -> Tensor:
    # Outside its support a prior raises or gives -inf, depending on torch's validation setting.
    with contextlib.suppress(ValueError):
        if (log_prior := prior.log_prob(value)).isfinite().all():
            return log_prior
    raise NanError(f"The parameter lies outside the support of {name}.")


def _sum_over_batch(term: Tensor, batch_shape: torch.Size) -> Tensor:
    """As in GPyTorch, a term that the members of a batch share counts once for each of them."""
    own = term.shape[: len(batch_shape)]
    sizes = itertools.zip_longest(reversed(batch_shape), reversed(own))
    return term.sum() * math.prod(size for size, own_size in sizes if size != own_size)


def exact_log_density(covariance: LinearOperator, residual: Tensor) -> Tensor:
    if isinstance(covariance, LowRankRootAddedDiagLinearOperator):
        # Inducing points: the operator's own Woodbury formulas are exact and far cheaper than a dense solve.
        quadratic = (residual * covariance.solve(residual.unsqueeze(-1)).squeeze(-1)).sum(-1)
        return -(quadratic + covariance.logdet() + residual.size(-1) * math.log(2 * math.pi)).sum() / 2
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
        _diagonal(factor).add_(noise)
        rounding = torch.finfo(torch.float64).eps * math.sqrt(factor.size(-1)) * _diagonal(factor).amax(-1)
        info = torch.empty(factor.shape[:-2], dtype=torch.int32, device=factor.device)
        torch.linalg.cholesky_ex(factor, out=(factor, info))
        if info.any() or (_diagonal(factor).amin(-1).square() < _MARGIN_OVER_ROUNDING * rounding).any():
            raise NotPSDError("The training covariance, noise included, is singular to within rounding.")
        # Targets that share a matrix, as classes do, are the columns of one solve. Broadcasting would copy the factor.
        columns = Columns(factor.shape[:-2], residual.shape[:-1])
        flat = factor.reshape(-1, *factor.shape[-2:])
        whitened = torch.linalg.solve_triangular(flat, columns.fold(residual.unsqueeze(-1)), upper=False)
        ctx.save_for_backward(flat, whitened)
        ctx.columns, ctx.shapes = columns, (signal.shape, noise.shape, residual.shape)
        half_log_determinant = _diagonal(factor).log().sum() * whitened.size(-1)
        return -whitened.square().sum() / 2 - half_log_determinant - whitened.numel() * math.log(2 * math.pi) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor, whitened = ctx.saved_tensors
        signal_shape, noise_shape, residual_shape = ctx.shapes
        alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        of_covariance = torch.cholesky_inverse(factor).mT.mul_(-gradient * alpha.size(-1) / 2)
        of_covariance = of_covariance.baddbmm_(alpha * (gradient / 2), alpha.mT).view(signal_shape)
        of_residual = -gradient * ctx.columns.unfold(alpha, 1).squeeze(-1)
        of_noise = _diagonal(of_covariance).sum_to_size(noise_shape).clone()
        return of_covariance, of_noise, of_residual.sum_to_size(residual_shape)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)
