"""The instructions for one task: every block of every pass and, for a pullback, the same in reverse."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...._network.spatial import Input
from ...._numerics.records import Layout
from ...._recursions.positions.nodes import Chain
from ...._recursions.positions.recursion import SpatialRecursion
from ...._recursions.positions.schedule import Group, Move, Pass, plan
from ..strips.assembly import instruction_table
from . import routines
from .routines import ChainFormula, PairTable, RouteTable
from .scratch import Call, Name, Scratch

# Groups of this many pairs repay a call, and their blocks stay in the cache.
_GROUP_SIZE = 16
# Two arrays that belong to no node.
_DIFFERENCES, _LINE = Name(-1, is_stored=True), Name(-2, is_stored=True)


class Signature(NamedTuple):
    """What a program is built for."""

    dtype: torch.dtype
    #: Of the row terms, which lie side by side, and the width of each.
    layout: Layout
    widths: tuple[int, ...]
    listed: bool
    #: Whether it gives the terms' gradients in place of the kernel values.
    pullback: bool


class _Terms(NamedTuple):
    """Those of one node."""

    first: int
    widths: tuple[int, ...]


class Assembly:
    """Its instructions hold the addresses of its tables and of its chains' code, and must not outlive it."""

    def __init__(self, recursion: SpatialRecursion, signature: Signature) -> None:
        self._nodes, self._holds_ties, self._signature = recursion.nodes, recursion.needs_exact_angles, signature
        self._schedule = schedule = plan(recursion.nodes, _GROUP_SIZE)
        self._tables: list[NDArray[Any]] = []
        self._code: list[int] = []
        self._terms = list(_terms_of_nodes(signature))
        # How many of a covariance and a tangent kernel each node has. One more holds the result.
        self._fields: list[int] = []
        for node in self._nodes:
            trains = isinstance(node, Chain) and node.trains
            self._fields.append(max([1 + trains, *(self._fields[source] for source in node.sources)]))
        self._fields.append(self._fields[-1])

        stored = {name: schedule.shapes[node] for node in schedule.stored for name in self._names(node, stored=True)}
        stored |= {name.gradient: shape for name, shape in stored.items() if signature.pullback}
        stored[_DIFFERENCES] = 1, 1
        clearing = [self._call(routines.clear, [], [name], height * width) for name, (height, width) in stored.items()]
        self._scratch = Scratch({**stored, _LINE: (1, max(width for _, width in schedule.shapes.values()))})
        self.instructions: array[int] = instruction_table([*self._once(clearing), *self._after_clearing()])

    @property
    def scratch_size(self) -> int:
        """In vectors."""
        return self._scratch.size

    def _after_clearing(self) -> Iterator[list[int]]:
        passes, result = self._schedule.passes, self._names(len(self._nodes), stored=True)[-1]
        for node, terms in zip(self._nodes, self._terms, strict=True):
            if isinstance(node, Input) and self._holds_ties:
                yield from self._once(
                    [self._call(routines.count_differences, [], [_DIFFERENCES], terms.first, *terms.widths)]
                )
        for each in passes[:-1] if self._signature.pullback else passes:
            yield from self._for_blocks(each, self._forward(each.steps))
        if not self._signature.pullback:
            yield from self._once([self._call(routines.deliver, [result], [])])
            return
        yield from self._once([self._call(routines.receive, [], [result.gradient])])
        for each in reversed(passes):
            again = self._forward([step for step in each.steps if not (isinstance(step, Move) and step.stores)])
            yield from self._for_blocks(each, again + self._backward(each.steps))

    def _forward(self, steps: Sequence[Move | int]) -> list[Call]:
        calls = []
        for step in steps:
            if isinstance(step, Move):
                calls += self._moves(step, transposed=False)
            elif isinstance(self._nodes[step], Input):
                calls.append(self._pixels(step, routines.multiply_pixels, [], [Name(step)]))
            else:
                calls.append(self._chain(step, pullback=False))
        return calls

    def _backward(self, steps: Sequence[Move | int]) -> list[Call]:
        calls = []
        for step in reversed(steps):
            if isinstance(step, Move):
                calls += self._moves(step, transposed=True)
            elif isinstance(self._nodes[step], Input):
                calls.append(self._pixels(step, routines.pull_back_pixels, [Name(step).gradient], []))
            else:
                calls.append(self._chain(step, pullback=True))
        return calls

    def _moves(self, move: Move, *, transposed: bool) -> list[Call]:
        ends = zip(self._names(move.source, move.loads), self._names(move.target, move.stores), strict=False)
        table_of = partial(self._route_table, move, transposed)
        return [
            self._call(routines.move, [source], [target, _LINE])._replace(table_of=table_of)
            if not transposed
            else self._call(routines.move, [target.gradient], [source.gradient, _LINE])._replace(table_of=table_of)
            for source, target in ends
        ]

    def _pixels(self, number: int, routine: Any, reads: list[Name], writes: list[Name]) -> Call:
        (height, width), (first, (numbers,)) = self._nodes[number].grid, self._terms[number]
        call = self._call(routine, reads, writes, first, numbers // (height * width), width)
        return call._replace(table_of=partial(self._pair_table, number))

    def _chain(self, number: int, *, pullback: bool) -> Call:
        chain, terms, signature = self._nodes[number], self._terms[number], self._signature
        assert isinstance(chain, Chain)
        (height, width), source, result = chain.grid, self._names(*chain.sources), self._names(number)
        widths, layout = tuple(each // (height * width) for each in terms.widths), signature.layout.fields[number]
        formula = ChainFormula(chain, layout, widths, (len(source), len(result)), self._holds_ties)
        reads, writes = [_DIFFERENCES] * self._holds_ties + source, result
        if pullback:
            reads, writes = reads + [name.gradient for name in result], [name.gradient for name in source]
        routine = formula.address(signature.dtype, signature.listed, pullback=pullback)
        self._code.append(routine)
        return Call(routine, reads, writes, (terms.first, height * width, width), partial(self._pair_table, number))

    def _call(self, routine: Any, reads: list[Name], writes: list[Name], *operands: int) -> Call:
        return Call(
            routines.address_of(routine, self._signature.dtype, self._signature.listed), reads, writes, operands
        )

    def _names(self, node: int, stored: bool = False) -> list[Name]:
        return [Name(node, field, is_stored=stored) for field in range(self._fields[node])]

    def _once(self, calls: list[Call]) -> list[list[int]]:
        return [[call.routine, *call.operands] for call in self._scratch.placed(calls, (0, 0))]

    def _for_blocks(self, each: Pass, calls: list[Call]) -> Iterator[list[int]]:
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
        return self._kept(PairTable(len(left), self._kept(left), self._kept(right)))

    def _route_table(self, move: Move, transposed: bool, group: Group) -> int:
        targets, sources, (target, source, weight) = group.routes[move]
        if transposed:
            targets, sources, target, source = sources, targets, source, target
        order = target.argsort(kind="stable")
        target, count = target[order], int(np.bincount(target, minlength=1).max())
        place = np.arange(len(target)) - target.searchsorted(target)
        link_sources, weights = np.zeros((2, len(targets), count))
        link_sources[target, place], weights[target, place] = source[order], weight[order]
        addresses = [*map(self._kept, (targets, sources, link_sources))]
        addresses.append(self._kept(weights, f"f{self._signature.dtype.itemsize}"))
        return self._kept(RouteTable(len(targets), len(sources), count, *addresses))

    def _kept(self, numbers: Any, dtype: str = "i8") -> int:
        """The address of a copy that lasts as long as the assembly."""
        self._tables.append(np.array(numbers, dtype=dtype))
        return self._tables[-1].ctypes.data


def _terms_of_nodes(signature: Signature) -> Iterator[_Terms]:
    first, widths = 0, iter(signature.widths)
    for layout in signature.layout.fields:
        own = tuple(itertools.islice(widths, layout.tensors))
        yield _Terms(first, own)
        first += sum(own)
