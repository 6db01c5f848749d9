"""A dense kernel matrix, or its paired entries, with memory that does not grow with depth."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._autograd import first_order, is_autocast, refuse_second_derivative
from .._dependencies.private_names import write_count
from .._memory import require_memory
from .._numerics.records import Layout, flatten, map_tensors
from .._numerics.stages import EAGER
from .._recursions.recursion import Recursion, Rows
from .policy import RunnerChoice
from .tiles import Tile, Tiling, part_of, tile_budget


def matrix(recursion: Recursion, left: Rows, right: Rows, choose_runner: RunnerChoice) -> Tensor:
    """All entries between two sets of rows. Pass one object twice to have only one triangle computed."""
    if torch.jit.is_tracing():
        return recursion.entries(left, right, EAGER)
    one, two = left.embedding.norm, right.embedding.norm
    batch_shape = one.shape[:-2] if one.shape[:-2] == two.shape[:-2] else _broadcast(one, two)
    batch, rows, columns = batch_shape.numel(), one.size(-2), two.size(-2)
    size, symmetric = batch * rows * columns, left is right

    remedy = "Use matrix_free=True, under a solver that needs only products, or inducing points."
    require_memory(size * one.element_size(), one.device, f"A dense {rows} x {columns} kernel matrix", remedy)
    budget = tile_budget(recursion.cost, one.device)
    run = choose_runner(recursion, size // 2 if symmetric and size > budget else size, one)
    # One tile's graph is small enough to keep, which saves recomputing it. But autocast would reach its backward pass.
    if size <= budget and run is EAGER and not is_autocast(one.device):
        return first_order(recursion.entries(left, right, run))

    terms = [
        term.expand(*batch_shape, -1, -1).reshape(batch, *term.shape[-2:])
        for term in flatten(left if symmetric else (left, right))
    ]
    budget = tile_budget(recursion.cost, one.device, compiled=run is not EAGER)
    tiling = Tiling(recursion, run, Layout.of(left), (batch, rows, columns), symmetric, budget)
    return _TiledMatrix.apply(tiling, *terms).view(*batch_shape, rows, columns)


def paired(recursion: Recursion, left: Rows, right: Rows, choose_runner: RunnerChoice) -> Tensor:
    """The entries between the i-th left and the i-th right row: a batch of 1 x 1 matrices."""
    left, right = map_tensors(lambda term: term.unsqueeze(-2), (left, right))
    return matrix(recursion, left, right, choose_runner)[..., 0, 0]


def _broadcast(one: Tensor, two: Tensor) -> torch.Size:
    return torch.broadcast_tensors(one[..., :1, :1], two[..., :1, :1])[0].shape[:-2]


def _allocate(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if like.device.type != "cpu":
        return like.new_empty(shape)
    # NumPy asks the system for huge pages. With small ones, page faults take a tenth of the compiled path's time.
    return torch.from_numpy(np.empty(shape, dtype=np.float64 if like.dtype == torch.float64 else np.float32))


class _TiledMatrix(torch.autograd.Function):
    @staticmethod
    def forward(tiling: Tiling, *terms: Tensor) -> Tensor:
        result = _allocate(tiling.shape, terms[0])
        terms = tuple(term.detach() for term in terms)
        for tile in tiling:
            values = tiling.values(tile, terms)
            result[tile.entries] = values
            if tile.mirrored:
                result[tile.mirror.entries] = values[..., -tile.mirrored :].mT
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.tiling, *terms = inputs
        ctx.save_for_backward(*terms)
        # The result gives a solve its start in the backward pass, unless the caller has overwritten it by then.
        ctx.writes = None if ctx.tiling.recursion.equilibrium is None else write_count(output)
        ctx.result = None if ctx.writes is None else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        known = ctx.result if ctx.result is not None and write_count(ctx.result) == ctx.writes else None
        return None, *_TiledGradient.apply(ctx.tiling, ctx.needs_input_grad[1:], gradient, known, *ctx.saved_tensors)


class _TiledGradient(torch.autograd.Function):
    """The backward pass as a function of its own: ``torch.func`` can call it, and differentiating it raises."""

    @staticmethod
    def forward(
        tiling: Tiling, wanted: Sequence[bool], gradient: Tensor, known: Tensor | None, *terms: Tensor
    ) -> tuple[Tensor | None, ...]:
        def cotangent(tile: Tile) -> Tensor:
            part = part_of(gradient, tile.entries)
            if tile.mirrored:
                part = part.clone(memory_format=torch.contiguous_format)
                part.narrow(-1, -tile.mirrored, tile.mirrored).add_(gradient[tile.mirror.entries].mT)
            return part

        return tuple(tiling.pull_back(terms, wanted, cotangent, known))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_second_derivative()

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[Any, ...],
        tiling: Tiling,
        wanted: Sequence[bool],
        gradient: Tensor,
        known: Tensor | None,
        *terms: Tensor,
    ) -> tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]:
        slices = [_TiledGradient.apply(tiling, wanted, part, known, *terms) for part in gradient.unbind(in_dims[2])]
        stacked = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*slices, strict=True))
        return stacked, tuple(None if result is None else 0 for result in stacked)
