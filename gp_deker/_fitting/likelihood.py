"""The exact log marginal likelihood of a model, with a closed-form gradient in the covariance."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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

from .._dependencies.lazy_kernels import evaluate
from .._dependencies.private_names import is_interleaved
from .._dependencies.threads import GLOBAL_STATE_LOCK
from .._memory import require_memory
from .._models import check_targets, missing_targets

#: What a trial point may raise, and an optimiser backs off from. A warning is raised if the user's filters say so.
NUMERICAL_FAILURES = (NanError, NotPSDError, torch.linalg.LinAlgError, NumericalWarning)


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
    further_terms += [
        _log_prior(name, prior, closure(module)) for name, module, prior, closure, _ in model.named_priors()
    ]
    total = data + sum(_sum_over_batch(term, batch_shape) for term in further_terms)
    if not total.isfinite():
        raise NanError(f"The log marginal likelihood is {total.item()}.")
    return Evidence(data, total)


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
