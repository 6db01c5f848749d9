"""First derivatives from the fast evaluation, and higher ones from a plain evaluation that runs only on request.

The fast gradient is made a constant. To it is added a zero that has the derivatives of the plain gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._support.autograd import has_memory, refusing_zeros

Function = Callable[..., Tensor]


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
