"""Training dynamics from products with a matrix-free kernel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._solvers.lanczos import block_lanczos, block_width
from .._support.reporting import warn_numerical
from .dynamics import Dynamics
from .schedule import Schedule
from .snapshot import Snapshot
from .spectrum import Spectrum

# Bounds on the estimated relative error. Variances need fewer digits than means.
_MEAN_TOLERANCE = 1e-6
_VARIANCE_TOLERANCE = 1e-5


class KrylovDynamics(Dynamics):
    """Applies the response of G̃ to blocks of rows within their Krylov spaces. Its basis is the standard one."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self._tangent = snapshot.training_operator(tangent=True)

    @cached_property
    def eigenvalue_range(self) -> tuple[float, float]:
        largest = 0.0
        with torch.no_grad():
            for ritz in block_lanczos(self._tangent, self.snapshot.features[..., :0].mT):
                previous, largest = largest, float(ritz.values.max())
                if largest - previous <= 1e-10 * largest:
                    break
        rounding = self.points * torch.finfo(torch.float64).eps * largest
        return max(float(self.snapshot.noise.detach().min()), rounding), largest

    def weights(self, schedule: Schedule) -> Tensor:
        return self._respond(self.snapshot.residual.unsqueeze(-2), schedule, _MEAN_TOLERANCE)[..., 0, :].movedim(0, -2)

    def to_basis(self, rows: Tensor) -> Tensor:
        return rows

    def responses(self, rows: Tensor, schedule: Schedule) -> Iterator[Tensor]:
        return iter(self._respond(rows, schedule, _VARIANCE_TOLERANCE))

    def times_prior(self, rows: Tensor, total_rows: int) -> Tensor:
        return (self._prior @ rows.mT).mT

    def chunk_size(self, features: Tensor) -> int:
        return block_width(self.points)

    @cached_property
    def _prior(self) -> LinearOperator:
        return self.snapshot.training_operator(tangent=False)

    def _respond(self, rows: Tensor, schedule: Schedule, tolerance: float) -> Tensor:
        """``amounts x batch x rows x n``."""
        constant = replace(schedule, amounts=schedule.amounts.detach())
        blocks = rows.split(block_width(self.points), dim=-2)
        responses = [_Response.apply(self, block, constant, tolerance) for block in blocks]
        return torch.cat(responses, dim=-2) + _NoGradient.apply(schedule.amounts, *self.snapshot.tensors)

    def _converge(self, rows: Tensor, schedule: Schedule, tolerance: float) -> Tensor:
        previous, error = None, 0.0
        for values, vectors, basis in block_lanczos(self._tangent, rows):
            spectrum, rotated = Spectrum(values.unsqueeze(-2), vectors), rows @ basis.mT @ vectors
            current = torch.stack([spectrum.respond(rotated, amount) for amount in schedule.each()])
            if basis.size(-2) == self.points or not rows.numel():
                error = 0.0
                break
            if previous is not None:
                # In the norm of G̃, a change of the weights bounds the change of every prediction.
                change = current - previous @ vectors[..., : previous.size(-1), :]
                moved, size = ((each.square() * spectrum.values.abs()).sum(-1) for each in (change, current))
                error = float((moved / size).nan_to_num(nan=0.0).max().sqrt())
                if error <= tolerance:
                    break
            previous = current @ vectors.mT
        self.error_estimate = max(self.error_estimate, error)
        if error > tolerance:
            warn_numerical(
                f"Lanczos did not converge in {basis.size(-2)} vectors: its relative error is about {error:.1g}. Use "
                "more noise, an earlier time, or matrix_free=False."
            )
        return current @ vectors.mT @ basis


class _Response(torch.autograd.Function):
    """The response is symmetric, so it is its own pullback in the rows."""

    @staticmethod
    def forward(ctx: Any, dynamics: KrylovDynamics, rows: Tensor, schedule: Schedule, tolerance: float) -> Tensor:
        ctx.arguments = dynamics, schedule, tolerance
        return dynamics._converge(rows, schedule, tolerance)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        dynamics, schedule, tolerance = ctx.arguments
        with torch.no_grad():
            pairs = zip(gradient, schedule.each(), strict=True)
            parts = [dynamics._converge(part, amount, tolerance) for part, amount in pairs]
        return None, torch.cat(parts).sum(0), None, None


class _NoGradient(torch.autograd.Function):
    """Zero, as a function of tensors whose gradient would otherwise be silently incomplete."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            "A matrix-free GradientFlow has no gradient in the time, the kernel, the noise or the training inputs. "
            "Use matrix_free=False, or torch.autograd.grad(..., x) for the gradient in the test inputs alone."
        )
