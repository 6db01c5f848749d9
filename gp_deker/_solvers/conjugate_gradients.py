"""Conjugate gradients, with a preconditioner and tolerances under which they agree with Cholesky."""

from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    AddedDiagLinearOperator,
    DiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    LowRankRootLinearOperator,
)
from torch import Tensor

from .._engine.columns import Columns
from .._engine.matrix_free import is_matrix_free
from .._support.checks import check_float64, rounding_remedy
from .._support.memory import total_bytes
from .._support.precision import full_precision
from .._support.reporting import warn_numerical
from .._support.settings import SolverOptions
from .low_rank import pivoted_cholesky

_MAX_RANK = 2000
# A residual this many times its aim is worth a warning. Less than that is what float32 can reach.
_SLACK = 1e3


def is_iterative(covariance: LinearOperator, options: SolverOptions) -> bool:
    """Whether an evaluated training covariance is matrix-free with diagonal noise, and too large to factorise."""
    is_large = covariance.size(-1) > options.cholesky_size
    return type(covariance) is AddedDiagLinearOperator and is_large and is_matrix_free(covariance)


def preconditioner_rank(size: int, batch: int, device: torch.device, options: SolverOptions) -> int:
    if options.preconditioner_rank is not None:
        return max(1, min(options.preconditioner_rank, size))
    # The float64 factor takes at most a sixteenth of the memory.
    affordable = total_bytes(device) // (16 * 8 * size * batch)
    return max(1, min(size // 16, _MAX_RANK, affordable))


class Solved(NamedTuple):
    solution: Tensor
    #: ``rhs - K·solution``, with gradients for a constant solution.
    residual: Tensor
    converged: bool


class Iteration(NamedTuple):
    """A run on ``... x n x t`` right-hand sides, with the ``... x 1 x t`` coefficients α and β of each of its steps."""

    solution: Tensor
    alphas: list[Tensor]
    betas: list[Tensor]

    @property
    def steps(self) -> int:
        return len(self.alphas)

    def lanczos_matrices(self, steps: int) -> Tensor:
        """For each column, the tridiagonal matrix of the preconditioned covariance in its first Krylov vectors."""
        alpha, beta = (torch.cat(each[:steps], dim=-2).mT for each in (self.alphas, self.betas))
        # A column that has converged takes steps of 0, and its matrix goes on as the identity.
        inverse, moved = torch.where(alpha > 0, 1 / alpha, 1.0), alpha[..., 1:] > 0
        beside = (beta.sqrt() * inverse)[..., :-1] * moved
        diagonal = inverse + torch.nn.functional.pad((beta * inverse)[..., :-1] * moved, (1, 0))
        return diagonal.diag_embed() + beside.diag_embed(1) + beside.diag_embed(-1)


class ConjugateGradients:
    """Solves with ``K = signal + noise``. With σ² the least noise and r the residual:

    - a predictive mean is off by at most ``|r|/σ`` of its latent standard deviation;
    - a predictive variance is too high by at most ``|r|²/σ²``, and the true one is about ``σ²/n`` or more.

    linear_operator's ``linear_cg`` has one tolerance for all columns, and a warning that no argument turns off.

    :param covariance: An evaluated operator that :func:`is_iterative`. Gradients reach it if it has a graph.
    :param pivots: Those of an earlier preconditioner, so that this one is a smooth function of the kernel.
    """

    def __init__(self, covariance: LinearOperator, options: SolverOptions, pivots: Tensor | None = None) -> None:
        self.covariance, self.options, self._constant = covariance, options, covariance.detach()
        signal, noise = self._constant.linear_ops
        noise = noise.diagonal(dim1=-2, dim2=-1)
        check_float64("A matrix-free solve", noise)
        #: σ, as ``... x 1``.
        self.deviation = noise.amin(-1, keepdim=True).sqrt()
        rank = preconditioner_rank(signal.size(-1), signal.batch_shape.numel(), signal.device, options)
        self.low_rank = pivoted_cholesky(signal, rank, pivots)
        self.diagonal = noise + self.low_rank.leftover
        self.preconditioner = LowRankRootAddedDiagLinearOperator(
            LowRankRootLinearOperator(self.low_rank.factor), DiagLinearOperator(self.diagonal)
        )

    def solve_targets(self, rhs: Tensor) -> Solved:
        """``K⁻¹·rhs`` for predictive means to 1e-5 of their standard deviation. The solution has gradients."""
        return self._with_gradient(self._solve(rhs, 1e-5 * self.deviation, self.covariance))

    def solve_kernel_columns(self, rhs: Tensor) -> Solved:
        """``K⁻¹·rhs`` for predictive variances to 1e-5 of their value. The solution is a constant."""
        return self._solve(rhs, 3e-3 * self.deviation.square() / rhs.size(-2) ** 0.5, self.covariance)

    def precondition(self, vectors: Tensor) -> Tensor:
        # In float64 whatever the model's dtype: the Woodbury formula cancels.
        batch_shape = self.preconditioner.batch_shape
        columns = Columns(batch_shape, vectors.shape[:-2])
        folded = columns.fold(vectors.double())
        solved = self.preconditioner.solve(folded.reshape(*batch_shape, *folded.shape[-2:]))
        return columns.unfold(solved, vectors.size(-1)).to(vectors.dtype)

    @torch.no_grad()
    def iterate(self, rhs: Tensor, aim: Tensor, min_steps: int = 0) -> Iteration:
        """Run until each residual's norm is below ``aim``, or the iterations run out."""
        limits = torch.finfo(rhs.dtype)
        rhs = rhs.expand(*torch.broadcast_shapes(rhs.shape[:-2], self._constant.batch_shape), -1, -1)
        # Columns of unit length keep the inner products from underflowing.
        length = rhs.norm(dim=-2, keepdim=True).clamp_min(limits.tiny)
        residual, tolerance = rhs / length, (aim.unsqueeze(-2) / length).clamp(limits.eps, 0.1)
        run = Iteration(torch.zeros_like(residual), [], [])
        direction = self.precondition(residual)
        energy = (residual * direction).sum(-2, keepdim=True)
        while run.steps < self.options.max_iterations:
            left = residual.norm(dim=-2, keepdim=True)
            if run.steps >= min_steps and not (left > tolerance).any():
                break
            product = self._constant @ direction
            curvature = (direction * product).sum(-2, keepdim=True)
            moving = (left > limits.eps**1.5) & (curvature > limits.tiny) & (energy > limits.tiny)
            run.alphas.append(alpha := torch.where(moving, energy / curvature, 0.0))
            run.solution.addcmul_(alpha, direction)
            residual = torch.addcmul(residual, alpha, product, value=-1)
            preconditioned = self.precondition(residual)
            previous, energy = energy, (residual * preconditioned).sum(-2, keepdim=True)
            run.betas.append(beta := torch.where(moving, energy / previous, 0.0).clamp_min(0))
            direction = torch.addcmul(preconditioned, beta, direction)
        return run._replace(solution=run.solution * length)

    def check(self, run: Iteration, residual: Tensor, aim: Tensor, slack: float = _SLACK) -> bool:
        """Whether a run has converged, going by its true residual. Warns if not."""
        excess = float((residual.detach().norm(dim=-2) / aim).max())
        exhausted = run.steps >= self.options.max_iterations
        if excess <= (1 if exhausted else slack):
            return True
        remedy = "Raise gpytorch.settings.max_cg_iterations or max_preconditioner_size, or the noise"
        warn_numerical(
            f"Conjugate gradients did not converge: after {run.steps} iterations the residual is {excess:.2g} "
            f"times what exact results need. {remedy if exhausted else rounding_remedy(residual.dtype)}."
        )
        return False

    def _solve(self, rhs: Tensor, aim: Tensor, covariance: LinearOperator) -> Solved:
        rhs = rhs.to(self._constant.dtype)
        if not rhs.numel():
            return Solved(rhs, rhs, converged=True)
        with full_precision(rhs.device):
            run = self.iterate(rhs, aim)
            residual = rhs - covariance @ run.solution
        return Solved(run.solution, residual, self.check(run, residual, aim))

    def _with_gradient(self, solved: Solved) -> Solved:
        if not solved.residual.requires_grad:
            return solved
        return solved._replace(solution=_Implicit.apply(self, solved.solution, solved.residual))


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
        solver = ctx.solver
        return None, None, solver._with_gradient(solver._solve(gradient, aim, solver._constant)).solution
