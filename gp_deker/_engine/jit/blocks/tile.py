"""A tile of a network with positions, and its pullback, by generated loops."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...._numerics.stages import Runner
from ...._recursions.positions.recursion import SpatialRecursion
from ...._support.progress import Progress
from ...packing import Packing
from ..code import vector_size
from ..strips.loops import Programs
from .assembly import Signature
from .program import BlockProgram

# Listed pairs get their own copies of both rows' terms, about this many numbers at a time.
_GATHERED_NUMBERS = 2**21


@dataclass
class BlockLoops(Programs):
    recursion: SpatialRecursion
    dtype: torch.dtype

    def program(self, packing: Packing, *, listed: bool, pullback: bool) -> BlockProgram | Exception:
        signature = Signature(self.dtype, packing.layout.fields[-1], packing.widths[-1], listed, pullback)
        return self._once(signature, lambda: BlockProgram(self.recursion, signature))


@dataclass(frozen=True)
class BlockRunner(Runner):
    """The counterpart of :class:`LoopRunner`."""

    loops: BlockLoops
    on_failure: Callable[[Exception], None]


class Tasks(NamedTuple):
    """The pairs of a ``batch x rows x columns`` tile, as vectors. Rows are numbered through the whole batch."""

    #: The row that each left item is, or ``strips x lanes`` if the pairs are listed.
    left: Tensor
    right: Tensor
    #: ``tasks x 2``.
    items: Tensor
    #: ``tasks x lanes``: each lane's place in the flat tile. Lanes that only fill a vector have one beyond its end.
    places: Tensor

    @property
    def listed(self) -> bool:
        return self.left.dim() == 2

    @classmethod
    def cheapest(cls, needed: Tensor, lanes: int, listing_cost: float) -> "Tasks":
        """:param listing_cost: Of a task of listed pairs, over that of a task with one left row."""
        (batch, rows, columns), spare = needed.shape, needed.numel()
        places = torch.arange(spare, device="cpu").view_as(needed).where(needed, spare)
        strips = _in_vectors(places, lanes, spare).transpose(1, 2)
        member, strip, row = (is_used := (strips < spare).any(-1)).nonzero().unbind(-1)
        listed = _in_vectors(places[needed], lanes, spare)
        if len(listed) * listing_cost < len(row):
            real = listed.clamp_max(spare - 1)
            left = real // columns
            items = torch.arange(len(listed), device="cpu").repeat_interleave(2).view(-1, 2)
            return cls(left, left // rows * columns + real % columns, items, listed)
        right = _in_vectors(torch.arange(batch * columns, device="cpu").view(batch, columns), lanes, 0)
        items = torch.stack([member * rows + row, member * right.size(1) + strip], dim=-1)
        return cls(torch.arange(batch * rows, device="cpu"), right.flatten(0, 1), items, strips[is_used])

    def rounds(self, width: int) -> Iterator["Tasks"]:
        if not self.listed:
            yield self
            return
        threads = torch.get_num_threads()
        size = threads * max(1, _GATHERED_NUMBERS // (threads * width * self.places.size(-1)))
        for left, right, places in zip(
            *(each.split(size) for each in (self.left, self.right, self.places)), strict=True
        ):
            yield Tasks(left, right, self.items[: len(left)], places)


@dataclass(frozen=True)
class BlockTile:
    """A :class:`Computation` of packed rows. The terms of a symmetric tile are those of one side."""

    program: BlockProgram
    tasks: Tasks
    shape: tuple[int, int, int]
    symmetric: bool
    progress: Progress

    @classmethod
    def of(
        cls,
        run: BlockRunner,
        packing: Packing,
        shape: tuple[int, int, int],
        symmetric: bool,
        progress: Progress,
        *,
        pullback: bool,
    ) -> "BlockTile | None":
        """``None`` if the loops cannot be built."""
        needed = torch.ones(shape, dtype=torch.bool, device="cpu")
        # Gathering a number for a lane takes about as long as a ReLU layer does.
        listing_cost = 1.2 + 2 * sum(packing.widths[-1]) / run.loops.recursion.cost
        tasks = Tasks.cheapest(needed.triu() if symmetric else needed, vector_size(run.loops.dtype), listing_cost)
        program = run.loops.program(packing, listed=tasks.listed, pullback=pullback)
        if isinstance(program, Exception):
            run.on_failure(program)
            return None
        return cls(program, tasks, shape, symmetric, progress)

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        flat = terms[0].new_empty(math.prod(self.shape) + 1)
        for tasks in self.tasks.rounds(terms[-1].size(-1)):
            self._run(tasks, terms, entries := flat.new_empty(tasks.places.shape))
            flat[tasks.places] = entries
        values = flat[:-1].view(self.shape)
        return values.triu() + values.triu(1).mT if self.symmetric else values

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        gradient = gradient + gradient.mT.triu(1) if self.symmetric else gradient
        flat = torch.nn.functional.pad(gradient.flatten(), (0, 1))
        totals = [each.new_zeros(each.shape) for each in terms[1::2]]
        for tasks in self.tasks.rounds(terms[-1].size(-1)):
            parts = self._run(tasks, terms, flat[tasks.places])
            for total, rows, part in zip((totals[0], totals[-1]), (tasks.left, tasks.right), parts, strict=True):
                total.flatten(0, 1).index_add_(0, rows.flatten(), part.movedim(1, -1).flatten(0, -2))
        return [each for total in totals for each in (None, total)]

    def _run(self, tasks: Tasks, terms: Sequence[Tensor], entries: Tensor) -> list[Tensor]:
        # Each side is packed as its inputs, which the loops do not need, and then all its terms.
        left, right = terms[1].flatten(0, 1), terms[-1].flatten(0, 1)
        left, right = (left[tasks.left].mT if tasks.listed else left).contiguous(), right[tasks.right].mT.contiguous()
        share = math.prod(self.shape) / (1 + self.symmetric) / len(self.tasks.items)
        return self.program.run(left, right, tasks.items, entries, lambda done: self.progress.advance(done * share))


def _in_vectors(numbers: Tensor, lanes: int, filler: int) -> Tensor:
    """With the last dimension cut into ``vectors x lanes``."""
    return torch.nn.functional.pad(numbers, (0, -numbers.size(-1) % lanes), value=filler).unflatten(-1, (-1, lanes))
