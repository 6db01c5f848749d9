"""A dense kernel matrix, or its paired entries."""

from typing import Any

import torch
from torch import Tensor

from .._numerics.records import map_tensors
from .._numerics.stages import EAGER, Runner
from .._recursions.higher_order import plain_entries
from .._recursions.positions.recursion import AnyRecursion, SpatialRecursion
from .._support.autograd import first_order, is_forward_mode, refuse_forward_mode
from .._support.memory import require_memory
from .._support.precision import may_round
from .higher_order import with_higher_derivatives
from .jit.strips.inputs import packed_rows, paired_entries
from .jit.strips.loops import LoopRunner
from .jit.strips.tiling import GeneratedTiling
from .packing import PackedRows
from .recomputed import batch_shape_of, compute
from .spatial_tiles import SpatialTiling
from .tiles import Tiling, tile_budget


def differentiable(
    recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], run: Runner, *, diag: bool
) -> Tensor:
    """:func:`between`, with second and forward-mode derivatives unless the network has positions."""
    names, inputs = list(hyperparameters), [*hyperparameters.values(), *([x1] if x1 is x2 else [x1, x2])]
    if isinstance(recursion, SpatialRecursion) and recursion.has_positions:
        refuse_forward_mode(*inputs)
        return between(recursion, x1, x2, hyperparameters, run, diag=diag)

    def arguments(flat: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        return flat[len(names)], flat[-1], dict(zip(names, flat, strict=False))

    def plain(*flat: Tensor) -> Tensor:
        return plain_entries(recursion, *arguments(flat), diag=diag)

    if is_forward_mode(x1):
        return plain(*inputs)
    return with_higher_derivatives(lambda *flat: between(recursion, *arguments(flat), run, diag=diag), plain, inputs)


def between(
    recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], run: Runner, *, diag: bool
) -> Tensor:
    """The matrix of two sets of inputs, or its paired entries. Pass one tensor twice for a Gram matrix."""
    inputs = [x1] if x1 is x2 else [x1, x2]
    if not isinstance(run, LoopRunner):
        sides = [recursion.rows(x, hyperparameters) for x in inputs]
        return (paired if diag else matrix)(recursion, sides[0], sides[-1], run)

    def eagerly(values: dict[str, Tensor], x1: Tensor, x2: Tensor) -> Tensor:
        return between(recursion, x1, x2, values, EAGER, diag=x1.size(-2) > 1).reshape(len(x2), -1, 1)

    # Under BoTorch's acquisition functions, each candidate has its own copy of the training rows.
    is_paired = diag or (x1.size(-2) == 1 and x2.dim() > 2)
    if is_paired and (entries := paired_entries(run.loops, x1, x2, hyperparameters, eagerly)) is not None:
        return entries if diag else entries.unsqueeze(-2)
    packed = [packed_rows(run.loops, x, hyperparameters) for x in inputs]
    if not diag:
        return _tiled(recursion, packed, run)
    packed = [side._replace(tensors=[each.unsqueeze(-2) for each in side.tensors]) for side in packed]
    return _tiled(recursion, packed, run)[..., 0, 0]


def matrix(recursion: AnyRecursion, left: Any, right: Any, run: Runner) -> Tensor:
    """All entries between two sets of rows. Pass one object twice to have only one triangle computed."""
    if torch.jit.is_tracing():
        return recursion.entries(left, right, EAGER)
    one, two = left.like, right.like
    size = batch_shape_of(one, two).numel() * one.size(-2) * two.size(-2)
    is_one_tile = not isinstance(recursion, SpatialRecursion) and size <= tile_budget(recursion.cost, one.device)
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
        # The loops keep no layers for their pullback, and each thread has a cache of its own.
        return GeneratedTiling(recursion, run, *arguments, tile_budget(1, one.device) * torch.get_num_threads())
    return Tiling(recursion, run, *arguments, tile_budget(recursion.cost, one.device, compiled=run is not EAGER))


def _tiled(recursion: AnyRecursion, sides: list[PackedRows], run: Runner) -> Tensor:
    left, right = sides[0], sides[-1]
    if left.tensors[0].dim() > 2 and right.tensors[0].dim() == 2:
        # A batch that meets one set of rows is one tall matrix.
        tall = left._replace(tensors=[each.flatten(0, -2) for each in left.tensors])
        return _tiled(recursion, [tall, right], run).unflatten(0, left.tensors[0].shape[:-1])
    terms = [tensor for side in sides for tensor in side.tensors]
    batch_shape = batch_shape_of(*terms)
    tiling = tiling_of(recursion, sides, run, batch_shape.numel())
    batch, rows, columns = tiling.shape
    remedy = "Use matrix_free=True, under a solver that needs only products, or inducing points."
    needed = batch * rows * columns * terms[0].element_size()
    require_memory(needed, terms[0].device, f"A dense {rows} x {columns} kernel matrix", remedy)
    return compute(tiling, batch_shape, terms, keep_result=recursion.equilibrium is not None)
