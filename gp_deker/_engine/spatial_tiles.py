"""The tiles of a network with positions, where a single entry can take milliseconds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._recursions.positions.recursion import SpatialRecursion
from .._support.autograd import has_memory
from .._support.progress import Progress
from .jit.blocks.tile import BlockRunner, BlockTile
from .recomputed import Computation
from .tiles import Tile, Tiling, tile_budget

# A multiple of any vector size.
_SIDE = 64
# An eager part of a tile stores about this many entries from one pass to the next.
_STORED_ENTRIES = 2**22


@dataclass(frozen=True)
class SpatialTiling(Tiling):
    """Its tiles are squares that fill the loops' vectors, whatever the budget. Eagerly each is cut up again."""

    recursion: SpatialRecursion
    progress: Progress = field(default_factory=Progress)

    def __iter__(self) -> Iterator[Tile]:
        tiles = list(super().__iter__())
        pairs = sum(math.prod(tile.shape) // (1 + self._is_symmetric(tile)) for tile in tiles)
        with self.progress.counting(pairs, self.recursion.progress):
            yield from tiles

    def _all_tiles(self) -> Iterator[Tile]:
        batch, rows, columns = self.shape
        if 0 in self.shape:
            return
        for part in _slices(0, batch, max(1, 4 * _SIDE // (min(rows, _SIDE) + min(columns, _SIDE)))):
            for down in _slices(0, rows, _SIDE):
                for across in _slices(down.start if self.symmetric else 0, columns, _SIDE):
                    yield Tile(part, down, across, (across.stop - across.start) * (self.symmetric and across != down))

    def values(self, tile: Tile, terms: Sequence[Tensor]) -> Tensor:
        pieces = self._pieces(tile, terms)
        computation = self._generated(tile, pullback=False) or self._eager(tile, terms[0].device)
        return computation.result(pieces[: self._distinct(tile)])

    def _pull_back_tile(
        self, tile: Tile, pieces: list[Tensor], wanted: list[bool], cotangent: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        generated = self._generated(tile, pullback=True) if has_memory(cotangent) else None
        computation, count = generated or self._eager(tile, cotangent.device), self._distinct(tile)
        return computation.gradients(pieces[:count], wanted[:count], cotangent, None) + [None] * (len(pieces) - count)

    def _is_symmetric(self, tile: Tile) -> bool:
        return self.symmetric and tile.rows == tile.columns

    def _distinct(self, tile: Tile) -> int:
        """How many of the tile's pieces."""
        return len(self.packing.widths) * (1 if self._is_symmetric(tile) else 2)

    def _generated(self, tile: Tile, *, pullback: bool) -> Computation | None:
        if not isinstance(self.run, BlockRunner):
            return None
        symmetric = self._is_symmetric(tile)
        return BlockTile.of(self.run, self.packing, tile.shape, symmetric, self.progress, pullback=pullback)

    def _eager(self, tile: Tile, device: torch.device) -> Computation:
        recursion = self.recursion
        in_cache = tile_budget(recursion.block_cost, device) // recursion.block_entries
        budget = max(1, min(in_cache, _STORED_ENTRIES // recursion.stored_entries))
        arguments = self.run, self.packing, tile.shape, self._is_symmetric(tile), budget
        return _EagerTile(recursion, *arguments, progress=self.progress)


@dataclass(frozen=True)
class _EagerTile(Tiling):
    progress: Progress = field(kw_only=True)

    def __iter__(self) -> Iterator[Tile]:
        parts = list(super().__iter__())
        for part in parts:
            yield part
            self.progress.advance(math.prod(self.shape) / (1 + self.symmetric) / len(parts))


def _slices(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(stop, first + length)) for first in range(start, stop, length)]
