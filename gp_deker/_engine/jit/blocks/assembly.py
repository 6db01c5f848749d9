"""The instructions for one vector of pairs of rows: each block of each pass, and for a pullback the same in reverse."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._network.spatial import Input
from ...._recursions.positions.nodes import Chain
from ...._recursions.positions.recursion import SpatialRecursion
from ...._recursions.positions.schedule import Group, Move, Pass, plan
from ...._support.caches import EqualityCache
from ...packing import Packing
from ..code import Address
from ..recorder import Recorder, first_slot
from ..routines import address_of, clear
from . import routines
from .routines import ChainFormula, PairTable, RouteTable
from .scratch import Name, RoutineCall, Scratch

# Groups of this many pairs repay a call, and their blocks stay in the cache.
_GROUP_SIZE = 16
# Two arrays that belong to no node.
_DIFFERENCES, _LINE = Name(-1, is_stored=True), Name(-2, is_stored=True)
_CHAINS = EqualityCache[int](size=256)


def record_blocks(run: Recorder, recursion: SpatialRecursion, packing: Packing, left: Tensor, right: Tensor) -> Tensor:
    """The slot of the kernel value, from those of both rows' terms. It must be the last slot that is allocated."""
    run.use([left, right])
    result = run.allocate((1, 1), differentiable=True)
    _Blocks(run, recursion, packing, left, right).record(first_slot(result))
    return result


class _Blocks:
    def __init__(
        self, run: Recorder, recursion: SpatialRecursion, packing: Packing, left: Tensor, right: Tensor
    ) -> None:
        self._run, self._nodes, self._holds_ties = run, recursion.nodes, recursion.needs_exact_angles
        self._schedule, self._is_listed = plan(recursion.nodes, _GROUP_SIZE), not run.is_of_row(left)
        self._firsts, self._layouts = (first_slot(left), first_slot(right)), packing.layout.fields[-1].fields
        # The width of each term of each node.
        widths = iter(packing.widths[-1])
        self._widths = [tuple(itertools.islice(widths, layout.tensors)) for layout in self._layouts]
        self._starts = list(itertools.accumulate(map(sum, self._widths), initial=0))
        # How many of a covariance and a tangent kernel each node has. One more node holds the result.
        self._fields: list[int] = []
        for node in self._nodes:
            trains = isinstance(node, Chain) and node.trains
            self._fields.append(max([1 + trains, *(self._fields[source] for source in node.sources)]))
        self._fields.append(self._fields[-1])

    def record(self, result_slot: int) -> None:
        run, schedule, pullback = self._run, self._schedule, torch.is_grad_enabled()
        stored = {name: schedule.shapes[node] for node in schedule.stored for name in self._names(node, stored=True)}
        result = next(reversed(stored))
        stored |= {name.gradient: shape for name, shape in stored.items() if pullback} | {_DIFFERENCES: (1, 1)}
        line, elsewhere = (
            (1, max(width for _, width in schedule.shapes.values())),
            {result: result_slot, result.gradient: result_slot + run.slots},
        )
        self._scratch = scratch = Scratch(2 * run.slots, {**stored, _LINE: line}, elsewhere)

        run.instructions += [run.routine(clear, scratch.stored[name].first, math.prod(stored[name])) for name in stored]
        for number, node in enumerate(self._nodes):
            if isinstance(node, Input) and self._holds_ties:
                call = self._call(
                    routines.count_differences, [], [_DIFFERENCES], *self._sides(number), *self._widths[number]
                )
                run.instructions += [[each.routine, *each.operands] for each in scratch.placed([call], (0, 0))]
        for each in schedule.passes[:-1] if pullback else schedule.passes:
            run.instructions += self._for_blocks(each, self._calls(each.steps, pullback=False))
        for each in schedule.passes if pullback else ():
            # A block is computed again just before its pullback. The recorder runs its pullbacks from last to first.
            again = [step for step in each.steps if not (isinstance(step, Move) and step.stores)]
            calls = self._calls(again, pullback=False) + self._calls(each.steps[::-1], pullback=True)
            run.pullbacks += reversed(list(self._for_blocks(each, calls)))
        run.workspace = scratch.end - 2 * run.slots

    def _calls(self, steps: Sequence[Move | int], *, pullback: bool) -> list[RoutineCall]:
        calls = []
        for step in steps:
            if isinstance(step, Move):
                calls += self._moves(step, transposed=pullback)
            else:
                call = (self._pixels if isinstance(self._nodes[step], Input) else self._chain)(step, pullback)
                calls.append(call._replace(table_of=partial(self._pair_table, step)))
        return calls

    def _moves(self, move: Move, *, transposed: bool) -> list[RoutineCall]:
        ends = zip(self._names(move.source, move.loads), self._names(move.target, move.stores), strict=False)
        table_of = partial(self._route_table, move, transposed)
        return [
            self._call(routines.move, [source], [target, _LINE])._replace(table_of=table_of)
            if not transposed
            else self._call(routines.move, [target.gradient], [source.gradient, _LINE])._replace(table_of=table_of)
            for source, target in ends
        ]

    def _pixels(self, number: int, pullback: bool) -> RoutineCall:
        node = self._nodes[number]
        assert isinstance(node, Input)
        routine = address_of(routines.multiply_pixels, self._run.kind, self._is_listed, pullback)
        reads, writes = ([Name(number).gradient], []) if pullback else ([], [Name(number)])
        return RoutineCall(routine, reads, writes, [*self._sides(number), node.channels, node.grid[1]])

    def _chain(self, number: int, pullback: bool) -> RoutineCall:
        chain = self._nodes[number]
        assert isinstance(chain, Chain)
        positions, sources, result = math.prod(chain.grid), [*map(self._names, chain.sources)], self._names(number)
        widths, fields = tuple(each // positions for each in self._widths[number]), (*map(len, sources), len(result))
        source = [*itertools.chain(*sources)]
        formula = ChainFormula(chain.layers, self._layouts[number], widths, fields, self._holds_ties)
        reads, writes = [_DIFFERENCES] * self._holds_ties + source, result
        if pullback:
            reads, writes = reads + [name.gradient for name in result], [name.gradient for name in source]
        settings = self._run.kind, self._is_listed, pullback
        routine = _CHAINS.fetch(settings, formula, lambda: formula.address(*settings))
        return RoutineCall(routine, reads, writes, [*self._sides(number), positions, chain.grid[1]])

    def _call(self, routine: Any, reads: list[Name], writes: list[Name], *operands: int) -> RoutineCall:
        return RoutineCall(address_of(routine, self._run.kind, self._is_listed), reads, writes, operands)

    def _sides(self, node: int) -> list[int]:
        """The operands of both of a routine's :class:`Side`."""
        return [first + self._starts[node] + offset for first in self._firsts for offset in (0, self._run.slots)]

    def _names(self, node: int, stored: bool = False) -> list[Name]:
        return [Name(node, field, is_stored=stored) for field in range(self._fields[node])]

    def _for_blocks(self, each: Pass, calls: list[RoutineCall]) -> Iterator[list[int]]:
        calls = self._scratch.placed(calls, each.block_shape)
        tables = (
            [[call.table_of(group) for call in calls if call.table_of] for group in groups]
            for groups in (each.vertical, each.horizontal)
        )
        for block in itertools.product(*tables):
            for call, *pair in zip(calls, *block, strict=True):
                yield [call.routine, *call.operands, *pair]

    def _pair_table(self, node: int, group: Group) -> int:
        left, right = group.pairs[node]
        return _kept(PairTable(len(left), _kept(left), _kept(right)))

    def _route_table(self, move: Move, transposed: bool, group: Group) -> int:
        targets, sources, (target, source, weight) = group.routes[move]
        if transposed:
            targets, sources, target, source = sources, targets, source, target
        order = target.argsort(kind="stable")
        target, count = target[order], int(np.bincount(target, minlength=1).max())
        place = np.arange(len(target)) - target.searchsorted(target)
        link_sources, weights = np.zeros((2, len(targets), count))
        link_sources[target, place], weights[target, place] = source[order], weight[order]
        addresses = [*map(_kept, (targets, sources, link_sources))]
        addresses.append(_kept(weights, f"f{self._run.kind.dtype.itemsize}"))
        return _kept(RouteTable(len(targets), len(sources), count, *addresses))


def _kept(numbers: Any, dtype: str = "i8") -> int:
    """The address of a copy. The numbers may be addresses themselves, so they are kept too."""
    table = np.array(numbers, dtype=dtype)
    return Address(table.ctypes.data, (table, numbers))
