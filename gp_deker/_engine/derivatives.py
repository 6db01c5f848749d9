"""How a kernel matrix gets its derivatives.

First derivatives come from computing it again piece by piece, so that memory does not grow with depth. For higher ones
that gradient is made a constant, and to it is added a zero with the derivatives of a plain evaluation's gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from .._support.autograd import has_memory, refuse_second_derivative, refusing_zeros, sum_of, with_signature
from .._support.private_names import write_count

Function = Callable[..., Tensor]


class Computation(Protocol):
    """A function of ``batch x n x k`` terms, with its pullback."""

    def result(self, terms: Sequence[Tensor]) -> Tensor: ...

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        """:param known: The result, if it is still at hand."""


class Calculation(NamedTuple):
    """A computation on ``... x n x k`` terms that broadcast to a batch shape."""

    computation: Computation
    batch_shape: torch.Size
    #: Of the computation's own result, and as the caller gets it.
    flat_shape: tuple[int, int, int]
    shape: tuple[int, ...]
    #: Whether the result gives a fixed-point solve its start in the backward pass.
    has_solve: bool = False
    #: The same function in plain torch code. Without it there are first derivatives only.
    plain: Callable[..., Tensor] | None = None


def compute(calculation: Calculation, terms: Sequence[Tensor]) -> Tensor:
    return _Recomputed.apply(calculation, *terms)


def batch_shape_of(*tensors: Tensor) -> torch.Size:
    if len({tensor.shape[:-2] for tensor in tensors}) == 1:
        return tensors[0].shape[:-2]
    return torch.Size(np.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors)))


def flat_batch(term: Tensor, batch_shape: torch.Size) -> Tensor:
    if not batch_shape:
        return term.unsqueeze(0)
    return term.expand(*batch_shape, -1, -1).reshape(batch_shape.numel(), *term.shape[-2:])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    @with_signature
    def forward(calculation: Calculation, *terms: Tensor) -> Tensor:
        result = calculation.computation.result([flat_batch(term, calculation.batch_shape) for term in terms])
        # A view would forbid the in-place updates that callers are entitled to.
        return result.view(calculation.shape).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.calculation, *terms = inputs
        ctx.save_for_backward(*terms)
        ctx.writes = write_count(output) if ctx.calculation.has_solve else None
        ctx.result = None if ctx.writes is None else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The caller may have overwritten the result by now.
        known = ctx.result if ctx.result is not None and write_count(ctx.result) == ctx.writes else None
        terms, plain = ctx.saved_tensors, ctx.calculation.plain
        arguments: Any = (ctx.calculation, ctx.needs_input_grad[1:]), gradient, known, *terms
        if plain is not None and torch.is_grad_enabled():
            with torch.no_grad():
                constants = _Gradients.apply(*arguments)
            return None, *map(sum_of, constants, zeros_with_derivatives(plain, gradient, terms))
        # A plain backward pass needs no function of its own, and calling one takes longer than a small matrix does.
        is_plain = not torch.is_grad_enabled() and all(map(has_memory, (gradient, *terms)))
        return None, *(_Gradients.forward if is_plain else _Gradients.apply)(*arguments)


class _Gradients(torch.autograd.Function):
    """The backward pass as a function of its own: ``torch.func`` can call it, and differentiating it raises."""

    @staticmethod
    def forward(fixed: tuple[Any, ...], gradient: Tensor, known: Tensor | None, *terms: Tensor) -> tuple[Any, ...]:
        (computation, batch_shape, shape, *_), wanted = fixed
        flat = [flat_batch(term, batch_shape) for term in terms]
        parts = computation.gradients(
            flat, wanted, gradient.reshape(shape), None if known is None else known.view(shape)
        )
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


def with_higher_derivatives(fast: Function, plain: Function, inputs: Sequence[Tensor]) -> Tensor:
    """``fast(*inputs)``, where ``plain`` is the same function."""
    if not (torch.is_grad_enabled() and (wanted := [each for each in inputs if each.requires_grad])):
        return fast(*inputs)
    stand_ins = iter(_ConstantGradient.apply(*wanted))
    result = fast(*(next(stand_ins) if each.requires_grad else each for each in inputs))
    return _WithPlainGradient.apply(plain, result, *inputs)


def zeros_with_derivatives(plain: Function, gradient: Tensor, inputs: Sequence[Tensor]) -> Iterable[Tensor]:
    """One for each input. They have the derivatives of the plain function's gradient in it."""
    if not has_memory(gradient) and has_memory(inputs[0]):
        # Under `jacobian(..., vectorize=True)` a function of the gradient would silently leave the graph.
        return map(refusing_zeros, inputs)
    return _ZeroGradient.apply(plain, gradient, *inputs)


class _ConstantGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradients
        # Under `jacobian(..., vectorize=True)` there is no `detach`.
        with torch.no_grad():
            return tuple(None if each is None else each.clone() for each in gradients)


class _WithPlainGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(plain: Function, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.plain, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, gradient, *[None] * (len(ctx.needs_input_grad) - 2)
        return None, gradient, *zeros_with_derivatives(ctx.plain, gradient, ctx.saved_tensors)


class _ZeroGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(plain: Function, gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros(each.shape) for each in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plain, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *inputs = ctx.saved_tensors

        # The gradient times the directions is the derivative along them, which forward mode checks for cusps.
        def along_directions(*point: Tensor) -> Tensor:
            return torch.func.jvp(ctx.plain, tuple(each.contiguous() for each in point), directions)[1]

        change, pullback, *_ = torch.func.vjp(along_directions, *inputs)
        return None, change.reshape(gradient.shape), *pullback(gradient.reshape(change.shape))
