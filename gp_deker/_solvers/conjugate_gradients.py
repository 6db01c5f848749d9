"""GPyTorch's conjugate gradients, with a preconditioner and tolerances under which they agree with Cholesky."""

import warnings
from typing import Any

import torch
from gpytorch import settings
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    DiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    LowRankRootLinearOperator,
)
from linear_operator.utils import linear_cg
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._checks import rounding_remedy
from .._engine.columns import Columns
from .._engine.operator import is_matrix_free
from .._engine.policy import CHOLESKY_SIZE
from .._memory import total_bytes
from .low_rank import pivoted_cholesky

_DEFAULT_PRECONDITIONER_SIZE = 15
_MAX_RANK = 2000
# A residual this many times its aim is worth a warning. Less than that is what float32 can reach.
_SLACK = 1e3


def exceeds_cholesky_size(size: int) -> bool:
    """Smaller matrices are stored and factorised. BoTorch raises GPyTorch's limit on import, which does not count."""
    return size > min(settings.max_cholesky_size.value(), CHOLESKY_SIZE)


def is_iterative(covariance: LinearOperator) -> bool:
    """Whether a training covariance is matrix-free with diagonal noise, and too large for GPyTorch's Cholesky."""
    if type(covariance) is not AddedDiagLinearOperator or not exceeds_cholesky_size(covariance.size(-1)):
        return False
    return is_matrix_free(covariance.evaluate_kernel())


class ConjugateGradients:
    """Solves with ``K = signal + noise``. With σ² the least noise and r the residual:

    - a predictive mean is off by at most ``|r|/σ`` of its latent standard deviation;
    - a predictive variance is too high by at most ``|r|²/σ²``, and the true one is about ``σ²/n`` or more.

    :param covariance: An operator that :func:`is_iterative`.
    :param pivots: Those of an earlier preconditioner, so that this one is a smooth function of the kernel.
    """

    def __init__(self, covariance: LinearOperator, pivots: Tensor | None = None) -> None:
        self.covariance = covariance.evaluate_kernel()
        self._constant = self.covariance.detach()
        signal, noise = self._constant.linear_ops
        noise = noise.diagonal(dim1=-2, dim2=-1)
        #: σ, as ``... x 1``.
        self.deviation = noise.amin(-1, keepdim=True).sqrt()
        rank = preconditioner_rank(signal.size(-1), signal.batch_shape.numel(), signal.device)
        self.low_rank = pivoted_cholesky(signal, rank, pivots)
        self.diagonal = noise + self.low_rank.leftover
        self.preconditioner = LowRankRootAddedDiagLinearOperator(
            LowRankRootLinearOperator(self.low_rank.factor), DiagLinearOperator(self.diagonal)
        )
        #: Of the latest solve.
        self.iterations = 0

    def solve_targets(self, rhs: Tensor, *, follow_covariance: bool = False) -> Tensor:
        """``K⁻¹·rhs`` for predictive means to 1e-5 of their standard deviation."""
        return self._solve(rhs, 1e-5 * self.deviation, follow_covariance)

    def solve_kernel_columns(self, rhs: Tensor, *, follow_covariance: bool = False) -> Tensor:
        """``K⁻¹·rhs`` for predictive variances to 1e-5 of their value."""
        return self._solve(rhs, 3e-3 * self.deviation.square() / rhs.size(-2) ** 0.5, follow_covariance)

    def precondition(self, vectors: Tensor) -> Tensor:
        # In float64 whatever the model's dtype: the Woodbury formula cancels.
        batch_shape = self.preconditioner.batch_shape
        columns = Columns(batch_shape, vectors.shape[:-2])
        folded = columns.fold(vectors.double())
        solved = self.preconditioner.solve(folded.reshape(*batch_shape, *folded.shape[-2:]))
        return columns.unfold(solved, vectors.size(-1)).to(vectors.dtype)

    @torch.no_grad()
    def iterate(self, rhs: Tensor, aim: Tensor, tridiagonals: int = 0, steps: int = 0) -> Any:
        """Run until the residuals' norms are about ``aim``.

        :param tridiagonals: For this many of the first columns, also return the Lanczos matrices of ``steps`` steps.
        """

        def product(vectors: Tensor) -> Tensor:
            if not vectors.any():
                return vectors
            self.iterations += 1
            return self._constant @ vectors

        limits, most = torch.finfo(rhs.dtype), settings.max_cg_iterations.value()
        rhs = rhs.expand(*torch.broadcast_shapes(rhs.shape[:-2], self._constant.batch_shape), -1, -1)
        tolerance = float((aim / rhs.norm(dim=-2).clamp_min(limits.tiny)).min().clamp(limits.eps, 0.1))
        self.iterations = 0
        with warnings.catch_warnings():
            # Its verdict rests on a recurrence. `check` uses the true residual.
            warnings.simplefilter("ignore", NumericalWarning)
            return linear_cg(
                product,
                rhs,
                n_tridiag=tridiagonals,
                tolerance=tolerance,
                eps=limits.tiny,
                stop_updating_after=limits.eps**1.5,
                max_iter=most,
                max_tridiag_iter=min(steps, most),
                preconditioner=self.precondition,
            )

    def check(self, residual: Tensor, aim: Tensor, slack: float = _SLACK) -> bool:
        """Whether the latest solve converged. Warns if not."""
        excess = float((residual.detach().norm(dim=-2) / aim).max())
        exhausted = self.iterations >= settings.max_cg_iterations.value()
        if excess <= (1 if exhausted else slack):
            return True
        remedy = "Raise gpytorch.settings.max_cg_iterations or max_preconditioner_size, or the noise"
        if not exhausted:
            remedy = rounding_remedy(residual.dtype)
        warnings.warn(
            f"Conjugate gradients did not converge: after {self.iterations} iterations the residual is {excess:.2g} "
            f"times what exact results need. {remedy}.",
            NumericalWarning,
            stacklevel=2,
        )
        return False

    def _solve(self, rhs: Tensor, aim: Tensor, follow_covariance: bool) -> Tensor:
        rhs = rhs.to(self._constant.dtype)
        if not rhs.numel():
            return rhs
        solution = self.iterate(rhs, aim)
        residual = rhs - (self.covariance if follow_covariance else self._constant) @ solution
        self.check(residual, aim)
        return _Implicit.apply(self, solution, residual) if residual.requires_grad else solution


class _Implicit(torch.autograd.Function):
    """Gives a solution the gradient that it has through its residual: ``dx = K⁻¹·d(rhs - K·x)``."""

    @staticmethod
    def forward(ctx: Any, solver: ConjugateGradients, solution: Tensor, residual: Tensor) -> Tensor:
        ctx.solver = solver
        return solution.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        limits = torch.finfo(gradient.dtype)
        aim = (gradient.detach().norm(dim=-2) * limits.eps**0.6).clamp_min(limits.tiny)
        return None, None, ctx.solver._solve(gradient, aim, follow_covariance=False)


def preconditioner_rank(size: int, batch: int, device: torch.device) -> int:
    chosen = settings.max_preconditioner_size.value()
    if chosen != _DEFAULT_PRECONDITIONER_SIZE:
        return max(1, min(chosen, size))
    # The float64 factor takes at most a sixteenth of the memory.
    affordable = total_bytes(device) // (16 * 8 * size * batch)
    return max(1, min(size // 16, _MAX_RANK, affordable))
