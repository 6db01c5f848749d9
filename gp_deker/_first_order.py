"""A guard for results whose autograd graph is right to first order only."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError(
        "gp_deker computes first derivatives only: several of its kernels have a cusp where two rows coincide, and "
        "no second derivative exists there. Use a first-order or quasi-Newton method, or take finite differences "
        "of the gradient."
    )


def first_order(result: Tensor) -> Tensor:
    """Return ``result``, such that differentiating any of its gradients raises."""
    return _Guard.apply(result) if result.requires_grad and not torch.jit.is_tracing() else result


class _Guard(torch.autograd.Function):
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
        # Tying the gradient to the result puts the refusal on the path to everything that the result depends on.
        return _Refusal.apply(gradient, *ctx.saved_tensors) if torch.is_grad_enabled() else gradient


class _Refusal(torch.autograd.Function):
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
