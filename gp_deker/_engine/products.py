"""A tiled matrix times vectors, and the gradient of that, with one tile in memory at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._support.precision import full_precision
from .ranks import Ranks, Task
from .tiles import Tile, Tiling, tile_budget


def multiply(tiling: Tiling, terms: Sequence[Tensor], vectors: Tensor) -> Tensor:
    """The matrix times ``batch x columns x t`` vectors."""
    terms, vectors = [term.detach() for term in terms], vectors.contiguous()
    result = _own_tiles(tiling, vectors.device).product(terms, vectors)
    return result if Ranks.current is None else Ranks.current.add_up(Task.PRODUCT, result, terms, [vectors])


def bilinear_gradients(tiling: Tiling, terms: Sequence[Tensor], left: Tensor, right: Tensor) -> list[Tensor]:
    """The terms' gradients of ``Σₜ leftₜᵀ·matrix·rightₜ``."""

    def cotangent(tile: Tile) -> Tensor:
        part = left[tile.batch, tile.rows] @ right[tile.batch, tile.columns].mT
        if tile.mirrored:
            part[..., -tile.mirrored :].add_(right[tile.batch, tile.rows] @ left[tile.batch, tile.mirror.rows].mT)
        return part

    with full_precision(left.device):
        parts = _own_tiles(tiling, left.device).pull_back_tiles(terms, [True] * len(terms), cotangent, known=None)
    gradients = [torch.zeros_like(term) if part is None else part for part, term in zip(parts, terms, strict=True)]
    if Ranks.current is None:
        return gradients
    flat = Ranks.current.add_up(Task.GRADIENT, torch.cat([each.flatten() for each in gradients]), terms, [left, right])
    return [each.view(term.shape) for each, term in zip(flat.split([t.numel() for t in terms]), terms, strict=True)]


def _own_tiles(tiling: Tiling, device: torch.device) -> Tiling:
    if Ranks.current is None:
        return tiling
    # All ranks must cut the same tiles, also if only some of them compile.
    budget = tile_budget(tiling.recursion.cost, device, compiled=True)
    return replace(tiling, budget=budget, rank=Ranks.current.rank, ranks=Ranks.current.count)
