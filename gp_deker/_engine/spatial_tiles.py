"""The tiles of a network with positions, where a single entry can take milliseconds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._recursions.positions.recursion import SpatialRecursion
from .._support.reporting import Progress
from .jit.blocks.tiling import BlockTiling
from .jit.loops import LoopRunner
from .tiles import Tile, Tiling, eager_budget

# A multiple of any vector size.
_SIDE = 64


@dataclass(frozen=True)
class SpatialTiling(Tiling):
    """Its tiles are squares that fill the loops' vectors, whatever the budget. Eagerly each is cut up again."""

    recursion: SpatialRecursion
    bar: Progress = field(default_factory=Progress)

    def __iter__(self) -> Iterator[Tile]:
        tiles = list(super().__iter__())
        pairs = sum(math.prod(tile.shape) // (1 + self._is_symmetric(tile)) for tile in tiles)
        with self.bar.counting(pairs, self.recursion.progress):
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
        inner = self._inner(tile, terms[0].device)
        return inner.result(self._pieces(tile, terms)[: inner.term_count])

    def _pull_back_tile(
        self, tile: Tile, pieces: list[Tensor], wanted: list[bool], cotangent: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        inner = self._inner(tile, cotangent.device)
        count = inner.term_count
        return inner.gradients(pieces[:count], wanted[:count], cotangent, None) + [None] * (len(pieces) - count)

    def _is_symmetric(self, tile: Tile) -> bool:
        return self.symmetric and tile.rows == tile.columns

    def _inner(self, tile: Tile, device: torch.device) -> Tiling:
        arguments = self.packing, tile.shape, self._is_symmetric(tile)
        if isinstance(self.run, LoopRunner):
            return BlockTiling(self.recursion, self.run, *arguments, math.prod(tile.shape), progress=self.bar)
        return Tiling(self.recursion, self.run, *arguments, eager_budget(self.recursion, device), progress=self.bar)


def _slices(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(stop, first + length)) for first in range(start, stop, length)]
