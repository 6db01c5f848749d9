"""The tangent kernel of a module, a block of rows at a time."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._support.memory import require_memory
from .._support.precision import full_precision
from .differentiator import Differentiator, check_jacobian_is_finite
from .factors import Jacobian
from .linearization import Linearization, some_rows

# Jacobians with up to this many numbers in all are kept, so that each row runs once.
NUMBERS_KEPT = 2**27


def tangent_kernel(network: Linearization, x1: Tensor, x2: Tensor, *, across_outputs: bool = False) -> Tensor:
    """``J(x1)·J(x2)ᵀ``: the ``n x m`` mean over the outputs, or all of ``n x outputs x m x outputs``."""
    like = network.like
    if not (len(x1) and len(x2)):
        outputs = network(x1).shape[1:].numel()
        return like.new_zeros((len(x1), outputs, len(x2), outputs) if across_outputs else (len(x1), len(x2)))
    differentiate = Differentiator(network, some_rows(x1, x2))
    plan = differentiate.plan(x1)
    shape = (len(x1), plan.outputs, len(x2), plan.outputs) if across_outputs else (len(x1), len(x2))
    what = f"A {len(x1)} x {len(x2)} tangent kernel"
    require_memory(3 * math.prod(shape) * like.element_size(), like.device, what, "Pass fewer rows.")
    lefts, rights = x1.split(plan.rows_in_a_block), x2.split(plan.rows_in_a_block)

    def jacobian_of(x: Tensor) -> Jacobian:
        return differentiate(x).jacobian if across_outputs else differentiate(x).jacobian.stacked()

    right_block: Callable[[int], Jacobian] = lambda j: jacobian_of(rights[j])  # noqa: E731
    if len(x2) * plan.numbers <= NUMBERS_KEPT:
        right_block = functools.cache(right_block)
    blocks: dict[tuple[int, int], Tensor] = {}
    with full_precision(like.device):
        for i, chunk in enumerate(lefts):
            left = right_block(i) if x1 is x2 else jacobian_of(chunk)
            for j in range(len(rights)):
                if x1 is x2 and j < i:
                    blocks[i, j] = blocks[j, i].permute(2, 3, 0, 1)
                else:
                    blocks[i, j] = left.times(left if x1 is x2 and j == i else right_block(j))
    result = torch.cat([torch.cat([blocks[i, j] for j in range(len(rights))], dim=2) for i in range(len(lefts))])
    return check_jacobian_is_finite(result if across_outputs else result[:, 0, :, 0] / plan.outputs)


def tangent_diagonal(network: Linearization, x1: Tensor, x2: Tensor) -> Tensor:
    """The diagonal of that mean."""
    if not len(x1):
        return network.like.new_zeros(0)
    differentiate, results = Differentiator(network, some_rows(x1, x2)), []
    plan = differentiate.plan(x1)
    with full_precision(network.like.device):
        for chunks in zip(x1.split(plan.rows_in_a_block), x2.split(plan.rows_in_a_block), strict=True):
            sides = [differentiate(chunk).jacobian.stacked() for chunk in chunks[: 1 if x1 is x2 else 2]]
            results.append(sides[0].paired(sides[-1]).flatten())
    return check_jacobian_is_finite(torch.cat(results) / plan.outputs)
