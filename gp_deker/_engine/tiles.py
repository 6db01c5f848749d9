"""Cutting a batch of matrices into tiles, and computing it and its pullback tile by tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.stages import Runner
from .._recursions.positions.recursion import AnyRecursion
from .._recursions.recursion import Recursion
from .._support.autograd import pull_back
from .._support.memory import allocate, require_memory
from .._support.precision import full_precision
from .._support.reporting import Progress
from .packing import Packing

# On a CPU a tile's temporaries should stay in cache, and all its layers, kept for backward, in about 100 MB.
_MAX_ENTRIES = 160_000
_MAX_ENTRIES_TIMES_COST = 2**20
# A compiled layer keeps fewer temporaries and costs more to call.
_COMPILED_FACTOR = 2
# A layer that multiplies long vectors computes them again for each tile, which only a large one repays.
_PRODUCT_FACTOR = 8
# An accelerator needs larger tiles to hide the cost of a launch.
_ACCELERATOR_FACTOR = 32
# A symmetric matrix is cut into about this many bands of rows, each of which starts at the diagonal.
_BANDS = 15
# An eager tile of a network with positions stores about this many entries from one pass to the next.
_STORED_ENTRIES = 2**22


def tile_budget(cost: int, device: torch.device, compiled: bool = False) -> int:
    """The most entries in a tile, batch dimension included."""
    entries = min(_MAX_ENTRIES, max(1024, _MAX_ENTRIES_TIMES_COST // cost))
    entries *= _COMPILED_FACTOR if compiled else 1
    return entries if device.type == "cpu" else entries * _ACCELERATOR_FACTOR


def eager_budget(recursion: AnyRecursion, device: torch.device) -> int:
    factor = _PRODUCT_FACTOR if recursion.stays_eager and device.type == "cpu" else 1
    if isinstance(recursion, Recursion):
        return factor * tile_budget(recursion.cost, device)
    in_cache = factor * tile_budget(recursion.block_cost, device) // recursion.block_entries
    return max(1, min(in_cache, _STORED_ENTRIES // recursion.stored_entries))


class Tile(NamedTuple):
    batch: slice
    rows: slice
    columns: slice
    #: How many of the last columns also stand for their mirror image across the diagonal.
    mirrored: int

    @property
    def entries(self) -> tuple[slice, slice, slice]:
        return self.batch, self.rows, self.columns

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, rows, columns = (each.stop - each.start for each in self.entries)
        return batch, rows, columns

    @property
    def mirror(self) -> "Tile":
        """Where those columns' image lies."""
        return Tile(self.batch, slice(self.columns.stop - self.mirrored, self.columns.stop), self.rows, 0)


def part_of(gradient: Tensor, slices: Sequence[slice]) -> Tensor:
    """``gradient[slices]``, which under ``jacobian(..., vectorize=True)`` raises if the slices cover everything."""
    for dimension, each in enumerate(slices):
        gradient = gradient.narrow(dimension, each.start, each.stop - each.start)
    return gradient


def _split(start: int, stop: int, longest: int) -> list[slice]:
    size = stop - start
    count = math.ceil(size / longest)
    return [slice(start + i * size // count, start + (i + 1) * size // count) for i in range(count)]


@dataclass(frozen=True)
class Tiling:
    """A ``batch x rows x columns`` matrix, as a function of the tensors of packed rows, ``batch x n x k`` each.

    The terms of the left rows come first. Those of the right rows follow, unless the matrix is symmetric.
    """

    recursion: AnyRecursion
    run: Runner
    packing: Packing
    shape: tuple[int, int, int]
    symmetric: bool
    budget: int
    #: Several processes can take tiles in turn. This one takes those from ``rank`` on, in steps of ``ranks``.
    rank: int = 0
    ranks: int = 1
    #: Is told of the pairs of rows that are done.
    progress: Progress | None = None

    def __iter__(self) -> Iterator[Tile]:
        for tile in islice(self._all_tiles(), self.rank, None, self.ranks):
            yield tile
            if self.progress is not None:
                self.progress.advance((math.prod(tile.shape) + math.prod(tile.mirror.shape)) / (1 + self.symmetric))

    @property
    def term_count(self) -> int:
        return len(self.packing.widths) * (1 if self.symmetric else 2)

    def _all_tiles(self) -> Iterator[Tile]:
        batch, rows, columns = self.shape
        if 0 in self.shape:
            return
        side = math.isqrt(self.budget)
        if self.symmetric:
            # A band also computes the triangle below its piece of the diagonal, so low ones waste less.
            height = min(rows, side, max(self.budget // rows, math.ceil(rows / _BANDS)))
        else:
            height = min(rows, max(side, self.budget // columns))
        width = min(columns, self.budget // height)
        for part, down in product(_split(0, batch, self.budget // (width * height)), _split(0, rows, height)):
            for across in _split(down.start if self.symmetric else 0, columns, width):
                beyond_diagonal = max(0, across.stop - max(across.start, down.stop))
                yield Tile(part, down, across, beyond_diagonal if self.symmetric else 0)

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        """The whole matrix."""
        result = self._allocate(terms[0])
        terms = [term.detach() for term in terms]
        for tile in self:
            values = self.values(tile, terms)
            result[tile.entries] = values
            if tile.mirrored:
                result[tile.mirror.entries] = values[..., -tile.mirrored :].mT
        return result

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        """The terms' gradients, given the whole matrix's."""

        def cotangent(tile: Tile) -> Tensor:
            part = part_of(gradient, tile.entries)
            if tile.mirrored:
                part = part.clone(memory_format=torch.contiguous_format)
                part.narrow(-1, -tile.mirrored, tile.mirrored).add_(gradient[tile.mirror.entries].mT)
            return part

        return self.pull_back_tiles(terms, wanted, cotangent, known)

    def product(self, terms: Sequence[Tensor], vectors: Tensor) -> Tensor:
        """The tiles' part of the matrix times ``batch x columns x t`` vectors."""
        batch, rows, _ = self.shape
        result = vectors.new_zeros(batch, rows, vectors.size(-1))
        with full_precision(vectors.device):
            for tile in self:
                values = self.values(tile, terms)
                result[tile.batch, tile.rows].baddbmm_(values, vectors[tile.batch, tile.columns])
                if tile.mirrored:
                    mirrored = values[..., -tile.mirrored :].mT
                    result[tile.batch, tile.mirror.rows].baddbmm_(mirrored, vectors[tile.batch, tile.rows])
        return result

    def values(self, tile: Tile, terms: Sequence[Tensor]) -> Tensor:
        return self._entries(self._pieces(tile, terms), self.run)

    def pull_back_tiles(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], cotangent: Callable[[Tile], Tensor], known: Tensor | None
    ) -> list[Tensor | None]:
        """The terms' gradients, given each tile's. Tiles are recomputed, so only one graph is alive at a time."""
        gradients: list[Tensor | None] = [None] * len(terms)
        terms = [term.detach() for term in terms]
        for tile in self:
            locations = self._locations(*tile.entries, len(terms))
            start = None if known is None else known[tile.entries]
            needed = [wanted[i] for i, _ in locations]
            parts = self._pull_back_tile(tile, self._pieces(tile, terms), needed, cotangent(tile), start)
            for part, (i, index) in zip(parts, locations, strict=True):
                if part is not None:
                    total = gradients[i]
                    if total is None:
                        # Under vectorize=True the part hides a batch of gradients, and `new_zeros` gives the same.
                        total = gradients[i] = part.new_zeros(terms[i].shape)
                    part_of(total, index).add_(part)
        return gradients

    def _pull_back_tile(
        self, tile: Tile, pieces: list[Tensor], wanted: list[bool], cotangent: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        run = self.run.for_backward(cotangent)
        return pull_back(lambda leaves: self._entries(leaves, run, known), pieces, wanted, cotangent)

    def _allocate(self, like: Tensor) -> Tensor:
        what = f"A dense {self.shape[1]} x {self.shape[2]} kernel matrix"
        remedy = "Use matrix_free=True, under a solver that needs only products, or inducing points."
        require_memory(math.prod(self.shape) * like.element_size(), like.device, what, remedy)
        return allocate(self.shape, like)

    def _pieces(self, tile: Tile, terms: Sequence[Tensor]) -> list[Tensor]:
        return [terms[i][index] for i, index in self._locations(*tile.entries, len(terms))]

    def _locations(self, batch: Any, rows: Any, columns: Any, terms: int) -> list[tuple[int, tuple[Any, Any]]]:
        """For each term of the left and then the right rows: its place in the list, and the index of these rows."""
        count = terms if self.symmetric else terms // 2
        return [(i, (batch, rows)) for i in range(count)] + [(i, (batch, columns)) for i in range(terms - count, terms)]

    def _entries(self, pieces: Sequence[Tensor], run: Runner, known: Tensor | None = None) -> Tensor:
        stream = iter(pieces)
        with full_precision(pieces[0].device):
            return self.recursion.entries(self.packing.unpack(stream), self.packing.unpack(stream), run, known)
