"""An autograd function that keeps only its inputs, so that memory does not grow with depth."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from .._support.autograd import has_memory, refuse_second_derivative
from .._support.private_names import write_count


class Computation(Protocol):
    """A function of ``batch x n x k`` terms, with its pullback."""

    def result(self, terms: Sequence[Tensor]) -> Tensor: ...

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        """:param known: The result, if it is still at hand."""


def compute(
    computation: Computation, batch_shape: torch.Size, terms: Sequence[Tensor], keep_result: bool = False
) -> Tensor:
    """The result for ``... x n x k`` terms that broadcast to this batch shape. It has first derivatives only."""
    result = _Result.apply(computation, batch_shape, keep_result, *terms)
    return result.view(*batch_shape, *result.shape[1:])


def batch_shape_of(*tensors: Tensor) -> torch.Size:
    if len({tensor.shape[:-2] for tensor in tensors}) == 1:
        return tensors[0].shape[:-2]
    return torch.Size(np.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors)))


def flat_batch(term: Tensor, batch_shape: torch.Size) -> Tensor:
    if not batch_shape:
        return term.unsqueeze(0)
    return term.expand(*batch_shape, -1, -1).reshape(batch_shape.numel(), *term.shape[-2:])


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(computation: Computation, batch_shape: torch.Size, keep_result: bool, *terms: Tensor) -> Tensor:
        return computation.result([flat_batch(term, batch_shape) for term in terms])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.computation, ctx.batch_shape, keep_result, *terms = inputs
        ctx.save_for_backward(*terms)
        # The result gives a solve its start in the backward pass, unless the caller has overwritten it by then.
        ctx.writes = write_count(output) if keep_result else None
        ctx.result = None if ctx.writes is None else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        known = ctx.result if ctx.result is not None and write_count(ctx.result) == ctx.writes else None
        fixed = ctx.computation, ctx.batch_shape, ctx.needs_input_grad[3:]
        terms = ctx.saved_tensors
        # A plain backward pass needs no function of its own, and calling one takes longer than a small matrix does.
        is_plain = not torch.is_grad_enabled() and all(map(has_memory, (gradient, *terms)))
        return None, None, None, *(_Gradients.forward if is_plain else _Gradients.apply)(fixed, gradient, known, *terms)


class _Gradients(torch.autograd.Function):
    """The backward pass as a function of its own: ``torch.func`` can call it, and differentiating it raises."""

    @staticmethod
    def forward(fixed: tuple[Any, ...], gradient: Tensor, known: Tensor | None, *terms: Tensor) -> tuple[Any, ...]:
        computation, batch_shape, wanted = fixed
        parts = computation.gradients([flat_batch(term, batch_shape) for term in terms], wanted, gradient, known)
        return tuple(
            part.reshape(*batch_shape, *part.shape[1:]).sum_to_size(term.shape) if need and part is not None else None
            for part, term, need in zip(parts, terms, wanted, strict=True)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative()

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, fixed: tuple[Any, ...], gradient: Tensor, known: Tensor | None, *terms: Tensor
    ) -> tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]:
        slices = [_Gradients.apply(fixed, part, known, *terms) for part in gradient.unbind(in_dims[1])]
        stacked = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*slices, strict=True))
        return stacked, tuple(None if result is None else 0 for result in stacked)
