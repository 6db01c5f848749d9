"""The log density of a matrix-free covariance: exact on a subset, and then estimated on all the points."""

import math

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._solvers.conjugate_gradients import ConjugateGradients, is_iterative
from .._support.private_names import submatrix
from .._support.settings import SolverOptions
from .likelihood import exact_log_density

_MAX_SUBSET = 2000
# Maximising the estimate loses about parameters/(2·probes) nats.
_PROBES = 32


class LogDensity:
    """``log N(residual; 0, covariance)``, by Cholesky where the covariance is stored or small.

    Otherwise it is that of a fixed subset, scaled up, until ``on_subset`` is turned off. The estimate that follows
    keeps its probes and pivots, which makes it a smooth function that a quasi-Newton method can maximise.
    """

    def __init__(self) -> None:
        self._options, self.on_subset = SolverOptions.from_settings(), True
        #: Whether any covariance so far was matrix-free.
        self.approximate = False
        #: Of the latest call.
        self.converged, self.standard_error = True, 0.0
        self._pivots: Tensor | None = None
        self._lanczos_steps = 0

    def __call__(self, covariance: LinearOperator, residual: Tensor) -> Tensor:
        if not is_iterative(covariance, self._options):
            return exact_log_density(covariance, residual)
        self.approximate, generator = True, torch.Generator().manual_seed(0)
        if not self.on_subset:
            return self._estimate(covariance, residual.unsqueeze(-1), generator)
        points = residual.size(-1)
        subset = torch.randperm(points, generator=generator, device="cpu")[: min(_MAX_SUBSET, -(-points // 3))]
        subset = subset.to(residual.device)
        signal, noise = covariance.linear_ops
        block = submatrix(signal, subset).add_diagonal(noise.diagonal(dim1=-2, dim2=-1)[..., subset])
        return exact_log_density(block, residual[..., subset]) * (points / len(subset))

    def _estimate(self, covariance: LinearOperator, residual: Tensor, generator: torch.Generator) -> Tensor:
        """With probes z ~ (0, P) for the preconditioner P, as in GPyTorch:

        log|K| = log|P| + E[Lanczos quadrature of log(P⁻¹K) at z], and d log|K| = E[(K⁻¹z)ᵀ·dK·(P⁻¹z)].
        """
        solver = ConjugateGradients(covariance, self._options, self._pivots)
        factor, _, self._pivots = solver.low_rank
        points, rank = factor.shape[-2:]
        signs = (torch.randint(2, (points + rank, _PROBES), generator=generator, device="cpu") * 2 - 1).to(factor)
        probes = (factor @ signs[points:] + solver.diagonal.sqrt().unsqueeze(-1) * signs[:points]).to(covariance.dtype)
        batch_shape = torch.broadcast_shapes(probes.shape[:-2], residual.shape[:-2])
        probes, residual = (each.to(probes).expand(*batch_shape, -1, -1) for each in (probes, residual))

        # This leaves the quadratic form within 0.001 nats.
        aim = 0.03 * solver.deviation
        if not self._lanczos_steps:
            # Quadrature converges twice as fast as a residual, so this many steps leave a margin for later calls.
            self._lanczos_steps = max(10, solver.iterate(residual, aim).steps)
        rhs = torch.cat([probes, residual.detach()], dim=-1)
        run = solver.iterate(rhs, aim, min_steps=self._lanczos_steps)
        products = solver.covariance @ run.solution
        self.converged = solver.check(run, rhs - products, aim, slack=30)

        whitened, weights = solver.precondition(probes), run.solution[..., -1:]
        nodes, vectors = torch.linalg.eigh(run.lanczos_matrices(self._lanczos_steps)[..., :-1, :, :].double())
        samples = (vectors[..., 0, :].square() * nodes.log()).sum(-1) * (probes * whitened).sum(-2)
        samples = samples.reshape(-1, _PROBES).sum(0)
        self.standard_error = float(samples.std()) / math.sqrt(_PROBES) / 2
        log_determinant = solver.preconditioner.logdet().expand(batch_shape).sum() + samples.mean()

        # At the solution this form has the value and the gradient of rᵀK⁻¹r, with an error of second order.
        quadratic = (weights * (2 * residual - products[..., -1:])).sum()
        trace = (whitened * products[..., :-1]).sum() / _PROBES
        constant = residual.numel() * math.log(2 * math.pi)
        return -(quadratic + log_determinant.to(trace) + (trace - trace.detach()) + constant) / 2
