"""A tiled matrix times vectors, and the gradient of that, with one tile in memory at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._recursions.interface import Tensors
from .ranks import Ranks, Task
from .tiles import Tile, Tiling, tile_budget


def multiply(tiling: Tiling, terms: Tensors, vectors: Tensor) -> Tensor:
    """The matrix times ``batch x columns x t`` vectors."""
    tiling, terms = _own_share(tiling, terms[0].device), tuple(term.detach() for term in terms)
    vectors = vectors.contiguous()
    result = vectors.new_zeros(*tiling.shape[:2], vectors.size(-1))
    for tile in tiling:
        values = tiling.values(tile, terms)
        result[tile.batch, tile.rows].baddbmm_(values, vectors[tile.batch, tile.columns])
        if tile.mirrored:
            result[tile.mirror[:2]].baddbmm_(values[..., -tile.mirrored :].mT, vectors[tile.batch, tile.rows])
    return result if Ranks.current is None else Ranks.current.add_up(Task.PRODUCT, result, terms, [vectors])


def bilinear_gradients(
    tiling: Tiling, terms: Tensors, wanted: Sequence[bool], left: Tensor, right: Tensor
) -> list[Tensor]:
    """The terms' gradients of ``Σₜ leftₜᵀ·matrix·rightₜ``, zero for those that are not wanted."""

    def cotangent(tile: Tile) -> Tensor:
        part = left[tile.batch, tile.rows] @ right[tile.batch, tile.columns].mT
        if tile.mirrored:
            part[..., -tile.mirrored :].add_(right[tile.batch, tile.rows] @ left[tile.mirror[:2]].mT)
        return part

    shares = _own_share(tiling, terms[0].device).pull_back(terms, wanted, cotangent, known=None)
    gradients = [torch.zeros_like(term) if share is None else share for share, term in zip(shares, terms, strict=True)]
    if Ranks.current is None:
        return gradients
    flat = Ranks.current.add_up(Task.GRADIENT, torch.cat([each.flatten() for each in gradients]), terms, [left, right])
    return [each.view(term.shape) for each, term in zip(flat.split([t.numel() for t in terms]), terms, strict=True)]


def _own_share(tiling: Tiling, device: torch.device) -> Tiling:
    if Ranks.current is None:
        return tiling
    # All ranks must cut the same tiles, also if only some of them compile.
    budget = tile_budget(tiling.recursion.cost, device, compiled=True)
    return replace(tiling, budget=budget, share=(Ranks.current.rank, Ranks.current.count))
