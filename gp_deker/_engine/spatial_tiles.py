"""The tiles of a network with positions, where a single entry can take milliseconds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._recursions.positions.recursion import SpatialRecursion
from .._support.reporting import Progress
from .jit.assembly import Signature
from .jit.blocks.assembly import record_blocks
from .jit.code import vector_size
from .jit.loops import LoopRunner, Programs
from .jit.program import Outcome, Program
from .jit.recorder import Recorder
from .jit.routines import Slots
from .jit.tiling import GeneratedTiling
from .packing import Packing
from .tiles import Tile, Tiling, eager_budget

# Of a tile. It is a multiple of any vector size, so that no lane is empty.
_SIDE = 64
# For a network that has no loops, because its time goes to matrix products.
_EAGER_SIDE = 512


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
        side = _EAGER_SIDE if self.recursion.stays_eager else _SIDE
        for part in _slices(0, batch, max(1, 4 * side // (min(rows, side) + min(columns, side)))):
            for down in _slices(0, rows, side):
                for across in _slices(down.start if self.symmetric else 0, columns, side):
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


class BlockLoops(Programs[SpatialRecursion]):
    def for_entries(self, packing: Packing, *, symmetric: bool, pullback: bool, listed: bool = False) -> Any:
        """:param listed: Whether both sides' rows are the program's columns, so that each lane has its own pair."""
        widths = tuple(map(sum, packing.widths))
        sides = ((), 2 * widths) if listed else (widths, widths)
        signature = Signature(Slots(self.dtype, is_narrow=True), *sides, symmetric, pullback, registers=1)

        def entries(run: Recorder, row: list[Tensor], column: list[Tensor]) -> list[Tensor]:
            # Each side is packed as its inputs, which the loops do not need, and then all its terms.
            return [record_blocks(run, self.recursion, packing, *[*row, *column][1::2])]

        return self.once(signature, lambda: Program(entries, signature, self.recursion.cost))


class BlockTiling(GeneratedTiling):
    """An entry can take milliseconds, so a matrix whose rows would leave vectors half empty has its pairs listed."""

    def _run_loops(self, terms: Sequence[Tensor], matrix: Tensor, *, pullback: bool) -> Outcome | None:
        if self.shape[1:] != (1, 1) or self.symmetric:
            needed = torch.ones(self.shape, dtype=torch.bool, device="cpu")
            if self._is_cheaper_to_list(needed := needed.tril() if self.symmetric else needed):
                return Outcome(needed.nonzero(), [None] * len(terms))
            return super()._run_loops(terms, matrix, pullback=pullback)
        program = self.run.loops.for_entries(self.packing, symmetric=False, pullback=pullback, listed=True)
        if isinstance(program, Exception):
            self.run.on_failure(program)
            return None
        _, gradients = program.run(
            [t.transpose(0, 1) for t in terms], matrix.permute(1, 2, 0)[..., None], self._advance
        )
        return Outcome(None, [None if each is None else each.transpose(0, 1) for each in gradients])

    def _is_cheaper_to_list(self, needed: Tensor) -> bool:
        lanes, along = vector_size(self.run.loops.dtype), -1 if self.shape[1] <= self.shape[2] else -2
        # Gathering a number for a lane takes about as long as a ReLU layer does.
        listing_cost = 1.2 + 2 * sum(self.packing.widths[-1]) / self.recursion.cost
        return bool((needed.sum() / lanes).ceil() * listing_cost < (needed.sum(along) / lanes).ceil().sum())

    def _for_pairs(self, count: int) -> Tiling:
        return replace(self, shape=(count, 1, 1), symmetric=False)

    def _pairs_at_a_time(self, terms: Sequence[Tensor]) -> int:
        for_all_threads = vector_size(self.run.loops.dtype) * torch.get_num_threads()
        return for_all_threads * math.ceil(super()._pairs_at_a_time(terms) / for_all_threads)
