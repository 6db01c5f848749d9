"""Derivatives that work under all of torch's modes, and guards against those that would be wrong."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .precision import full_precision

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Binary = Callable[[Tensor, Tensor], Tensor]

_FIRST_ONLY = (
    "gp_deker computes first derivatives only for matrix-free kernels, networks with positions, gradient flow, the "
    "variances of many test points at once, and jacobian(..., vectorize=True)"
)
_REMEDY = "Use matrix_free=False, fewer test points, vectorize=False"


def value_and_slope(function: Callable[[Tensor], Tensor], point: Tensor) -> tuple[Tensor, Tensor]:
    """An elementwise function and its derivative. Both are differentiable if grad mode is on."""
    # torch.func is slower and fails in a checkpoint, but it alone works on inference tensors and in its own transforms.
    if torch.is_inference_mode_enabled() or point.is_inference() or is_forward_mode(point) or not _can_save_plainly():
        with outside_inference_mode():
            value, pullback, *_ = torch.func.vjp(function, point)
            return value, pullback(torch.ones_like(value))[0]
    keep_graph = torch.is_grad_enabled()
    with _plain_saving(), torch.enable_grad():
        point = point if keep_graph and point.requires_grad else point.detach().requires_grad_()
        value = function(point)
        (slope,) = torch.autograd.grad(value, point, torch.ones_like(value), create_graph=keep_graph)
    return value if keep_graph else value.detach(), slope


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For ``torch.func``. In inference mode its forward mode fails, and in torch 2.5 its reverse mode gives zeros."""
    keep_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(keep_graph):
        yield


def recomputed(function: Callable[[Argument], Result], argument: Argument) -> Result:
    """``function(argument)``, keeping no intermediate results. Inside ``torch.func`` they have to be kept."""
    # A checkpoint's first use imports torch's compiler, which takes seconds.
    if torch.is_grad_enabled() and _can_save_plainly():
        return checkpoint(function, argument, use_reentrant=False, preserve_rng_state=False)
    return function(argument)


def sum_in_parts(whole: Binary, parts: Callable[[], Iterable[Binary]], one: Tensor, two: Tensor) -> Tensor:
    """``whole(one, two)``, which is the sum of the parts. Its backward pass runs them again, one at a time.

    Unlike a checkpoint, a part may use ``torch.func``. Inside that, all the parts' graphs have to be kept.
    """
    if not _can_save_plainly() or is_forward_mode(one):
        return functools.reduce(torch.add, (part(one, two) for part in parts()))
    return _SumInParts.apply(whole, parts, *([one] if one is two else [one, two]))


def pull_back(
    function: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """The gradients in the wanted inputs, by running the function again."""
    leaves = [each.detach().requires_grad_(need) for each, need in zip(inputs, wanted, strict=True)]
    with full_precision(gradient.device), torch.enable_grad():
        if not (result := function(leaves)).requires_grad:
            return [None] * len(leaves)
        parts = iter(torch.autograd.grad(result, list(itertools.compress(leaves, wanted)), gradient, allow_unused=True))
    return [next(parts) if need else None for need in wanted]


def sum_of(one: Tensor | None, two: Tensor | None) -> Tensor | None:
    """``None`` stands for zeros."""
    return two if one is None else one if two is None else one + two


def with_signature(forward: Any) -> Any:
    """torch asks an autograd function for its signature at every call, and working that out is slow."""
    forward.__signature__ = inspect.signature(forward)
    return forward


def _plain_saving() -> saved_tensors_hooks:
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _can_save_plainly() -> bool:
    try:
        with _plain_saving():
            return True
    except RuntimeError:
        return False


def has_memory(tensor: Tensor) -> bool:
    """Under ``torch.func`` or ``jacobian(..., vectorize=True)`` a tensor may stand for others, and have none."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def is_forward_mode(tensor: Tensor) -> bool:
    """Whether a forward-mode derivative is being taken, in anything."""
    # Outside forward mode unpacking returns the tensor itself.
    return not torch.jit.is_tracing() and unpack_dual(tensor).primal is not tensor


def refuse_forward_mode(*inputs: Tensor) -> None:
    """Raise if a forward-mode derivative is being taken in any of these. The formulas would drop parts of it."""
    if is_forward_mode(inputs[0]):
        _NoForwardMode.apply(*inputs)


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError(f"{_FIRST_ONLY}. {_REMEDY}, or take finite differences of the gradient.")


def first_order(result: Tensor) -> Tensor:
    """Return ``result``, such that differentiating any of its gradients raises."""
    return _FirstOrder.apply(result) if result.requires_grad and not torch.jit.is_tracing() else result


def refusing_zeros(like: Tensor) -> Tensor:
    """Zeros whose derivative in ``like`` raises."""
    return _NoSecondDerivative.apply(torch.zeros_like(like), like)


class _SumInParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Binary, parts: Callable[[], Iterable[Binary]], *sides: Tensor) -> Tensor:
        ctx.parts = parts
        ctx.save_for_backward(*sides)
        return whole(sides[0], sides[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keep_graph, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with full_precision(gradient.device), torch.enable_grad():
            # Views keep the sides apart even if one was computed from the other.
            sides = [each.view_as(each) for each in ctx.saved_tensors]
            leaves = list(itertools.compress(sides, wanted))
            totals = [*map(torch.zeros_like, leaves)]
            for part in ctx.parts():
                if (result := part(sides[0], sides[-1])).requires_grad:
                    own = torch.autograd.grad(result, leaves, gradient, create_graph=keep_graph, materialize_grads=True)
                    totals = [*map(torch.add, totals, own)]
        return None, None, *(totals.pop(0) if need else None for need in wanted)


class _NoForwardMode(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *directions: Tensor) -> NoReturn:
        raise RuntimeError(
            f"{_FIRST_ONLY}, and those in reverse mode. {_REMEDY} or, in place of jvp and jacfwd, torch.func.jacrev."
        )


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor) -> Tensor:
        # A view would forbid the in-place updates that callers are entitled to.
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The gradient is made to depend on the result, so that a second derivative in anything meets the refusal.
        return _NoSecondDerivative.apply(gradient, *ctx.saved_tensors) if torch.is_grad_enabled() else gradient


class _NoSecondDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, result: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        refuse_second_derivative()
