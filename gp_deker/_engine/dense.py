"""A dense kernel matrix, or its paired entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._numerics.records import map_tensors
from .._numerics.stages import EAGER, Runner
from .._recursions.higher_order import plain_entries
from .._recursions.positions.recursion import AnyRecursion, SpatialRecursion
from .._recursions.recursion import Recursion
from .._support.autograd import first_order, is_forward_mode, refuse_forward_mode
from .._support.precision import may_round
from .derivatives import Calculation, batch_shape_of, compute, with_higher_derivatives
from .jit.inputs import from_inputs
from .jit.loops import LoopRunner
from .jit.tiling import GeneratedTiling, loop_budget
from .packing import PackedRows
from .spatial_tiles import SpatialTiling
from .tiles import Tiling, eager_budget, tile_budget


def differentiable(
    recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], run: Runner, *, diag: bool
) -> Tensor:
    """:func:`between`, with second and forward-mode derivatives unless the network has positions."""
    if isinstance(recursion, SpatialRecursion) and recursion.has_positions:
        refuse_forward_mode(x1, x2, *hyperparameters.values())
        return between(recursion, x1, x2, hyperparameters, run, diag=diag)
    if is_forward_mode(x1):
        return plain_entries(recursion, x1, x2, hyperparameters, diag=diag)
    if isinstance(run, LoopRunner) and isinstance(recursion, Recursion):
        result = from_inputs(run, x1, x2, hyperparameters, partial(between, recursion, run=EAGER), diag)
        if result is not None:
            return result

    def by(entries: Callable[..., Tensor], *flat: Tensor) -> Tensor:
        return entries(
            recursion, flat[len(hyperparameters)], flat[-1], dict(zip(hyperparameters, flat, strict=False)), diag=diag
        )

    inputs = [*hyperparameters.values(), *([x1] if x1 is x2 else [x1, x2])]
    return with_higher_derivatives(partial(by, partial(between, run=run)), partial(by, plain_entries), inputs)


def between(
    recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], run: Runner, *, diag: bool
) -> Tensor:
    """The matrix of two sets of inputs, or its paired entries. Pass one tensor twice for a Gram matrix."""
    sides = [recursion.rows(x, hyperparameters) for x in ([x1] if x1 is x2 else [x1, x2])]
    return (paired if diag else matrix)(recursion, sides[0], sides[-1], run)


def matrix(recursion: AnyRecursion, left: Any, right: Any, run: Runner) -> Tensor:
    """All entries between two sets of rows. Pass one object twice to have only one triangle computed."""
    if torch.jit.is_tracing():
        return recursion.entries(left, right, EAGER)
    one, two = left.like, right.like
    size = batch_shape_of(one, two).numel() * one.size(-2) * two.size(-2)
    is_one_tile = not isinstance(recursion, SpatialRecursion) and size <= eager_budget(recursion, one.device)
    # One tile's graph is small enough to keep, which saves recomputing it. But rounding would reach its backward pass.
    if is_one_tile and run is EAGER and not may_round(one.device):
        return first_order(recursion.entries(left, right, run))
    return _tiled(recursion, list(map(PackedRows.of, [left] if left is right else [left, right])), run)


def paired(recursion: AnyRecursion, left: Any, right: Any, run: Runner) -> Tensor:
    """The entries between the i-th left and the i-th right row: a batch of 1 x 1 matrices."""
    left, right = map_tensors(lambda term: term.unsqueeze(-2), (left, right))
    return matrix(recursion, left, right, run)[..., 0, 0]


def tiling_of(recursion: AnyRecursion, sides: list[PackedRows], run: Runner, batch: int) -> Tiling:
    """For the left and the right rows, or for one set of rows with itself."""
    one, two, symmetric = sides[0].tensors[0], sides[-1].tensors[0], len(sides) == 1
    arguments = sides[0].packing, (batch, one.size(-2), two.size(-2)), symmetric
    if isinstance(recursion, SpatialRecursion):
        return SpatialTiling(recursion, run, *arguments, budget=0)
    if isinstance(run, LoopRunner):
        return GeneratedTiling(recursion, run, *arguments, loop_budget())
    budget = (
        eager_budget(recursion, one.device) if run is EAGER else tile_budget(recursion.cost, one.device, compiled=True)
    )
    return Tiling(recursion, run, *arguments, budget)


def _tiled(recursion: AnyRecursion, sides: list[PackedRows], run: Runner) -> Tensor:
    left, right = sides[0], sides[-1]
    if left.tensors[0].dim() > 2 and right.tensors[0].dim() == 2:
        # A batch that meets one set of rows is one tall matrix.
        tall = left._replace(tensors=[each.flatten(0, -2) for each in left.tensors])
        return _tiled(recursion, [tall, right], run).unflatten(0, left.tensors[0].shape[:-1])
    terms = [tensor for side in sides for tensor in side.tensors]
    batch_shape = batch_shape_of(*terms)
    tiling = tiling_of(recursion, sides, run, batch_shape.numel())
    shape, has_solve = (*batch_shape, *tiling.shape[1:]), recursion.equilibrium is not None
    return compute(Calculation(tiling, batch_shape, tiling.shape, shape, has_solve), terms)
