"""Functions of a symmetric matrix from one eigendecomposition, with gradients that allow repeated eigenvalues."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._saved import saved_as
from .._support.autograd import value_and_slope
from .schedule import Schedule


@saved_as("spectrum")
@dataclass(frozen=True)
class Spectrum:
    """``matrix = vectors · diag(values) · vectorsᵀ``. The decomposition is a constant to autograd.

    :param values: ``... x 1 x n``.
    :param matrix: Given only when gradients should reach it.
    """

    values: Tensor
    vectors: Tensor
    matrix: Tensor | None = None

    @property
    def resolved(self) -> Tensor:
        """Which eigenvalues are above rounding level. The others count as zero, as in a pseudo-inverse."""
        rounding = (self.values.size(-1) + 16) * torch.finfo(self.values.dtype).eps
        return self.values > rounding * self.values.amax(-1, keepdim=True)

    def respond(self, rows: Tensor, schedule: Schedule) -> Tensor:
        """``rows`` (in the eigenbasis) times the schedule's response. There is one row, or one amount, or both."""
        result = rows * self._response(schedule)
        if self.matrix is None:
            return result
        constant = replace(schedule, amounts=schedule.amounts.detach())
        return _MatrixGradient.apply(result, self.matrix, rows.detach(), replace(self, matrix=None), constant)

    def _response(self, schedule: Schedule) -> Tensor:
        resolved = self.resolved
        return schedule.response(torch.where(resolved, self.values, 1.0)).masked_fill(~resolved, 0.0)

    def _divided_differences(self, schedule: Schedule) -> Tensor:
        """The Daleckii-Krein matrix ``(f(λᵢ) - f(λⱼ))/(λᵢ - λⱼ)`` of the response f to one amount."""
        resolved, response = self.resolved, self._response(schedule)
        if schedule.amounts == 0:
            return torch.zeros_like(response.mT * response)
        # With τ = rate·amount, the response varies on the scale λ + 1/τ. Far below 1/τ its derivative is constant but
        # is lost to cancellation, so it is taken no lower than this.
        horizon = 1 / (schedule.rate * schedule.amounts * (1 + schedule.twice))
        points = torch.where(resolved, self.values, 1.0).maximum(1e-8 * horizon)
        slope = value_and_slope(schedule.response, points)[1].masked_fill(~resolved, 0.0)

        gap = self.values.mT - self.values
        scale = torch.maximum(self.values.mT, self.values) + horizon
        close = (gap.abs() <= 1e-5 * scale) & (resolved.mT == resolved) | ~(resolved.mT | resolved)
        return torch.where(close, (slope.mT + slope) / 2, (response.mT - response) / gap)


class _MatrixGradient(torch.autograd.Function):
    """Passes ``result`` through, and adds what its gradient implies for the decomposed matrix."""

    @staticmethod
    def forward(result: Tensor, matrix: Tensor, rows: Tensor, spectrum: Spectrum, schedule: Schedule) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, matrix, ctx.rows, ctx.spectrum, ctx.schedule = inputs
        ctx.shape = matrix.shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        amounts = ctx.schedule.each()
        parts = [gradient] if len(amounts) == 1 else gradient.split(1, dim=-2)
        in_eigenbasis = sum(
            ctx.spectrum._divided_differences(amount) * (ctx.rows.mT @ part).sum_to_size(ctx.shape)
            for amount, part in zip(amounts, parts, strict=True)
        )
        of_matrix = ctx.spectrum.vectors @ in_eigenbasis @ ctx.spectrum.vectors.mT
        return gradient, (of_matrix + of_matrix.mT) / 2, None, None, None
