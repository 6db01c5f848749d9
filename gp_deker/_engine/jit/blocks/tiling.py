"""A tile of a network with positions, and its pullback, by generated loops."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...._recursions.positions.recursion import SpatialRecursion
from ...packing import Packing
from ...tiles import Tiling
from ..assembly import Signature
from ..code import vector_size
from ..loops import Programs
from ..program import Outcome, Program
from ..recorder import Recorder
from ..routines import Slots
from ..tiling import GeneratedTiling
from .assembly import record_blocks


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
