"""The routines for one block. Each takes the arrays that it reads, then those that it writes, and then the rest.

A slot is a single vector here. Its lanes pair one left row with several right rows or, if *listed*, any two rows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...._network.layer import as_columns
from ...._numerics.records import Layout, flatten
from ...._recursions.graph import Graph
from ...._recursions.positions.nodes import Covariances, through_layers
from ..code import INTEGER, Array, Operand, Value, registers_for
from ..routines import Routine, Slots
from ..tracer import Tracer

# Sums of this many links are written out. They are those of small windows, where a loop would take most of the time.
_UNROLLED = (1, 2, 3)


class RouteTable(NamedTuple):
    """A :class:`Route` with equally many links for each target, some of weight 0. The last four are addresses."""

    target_count: int
    source_count: int
    link_count: int
    targets: int
    sources: int
    #: ``targets x links``.
    link_sources: int
    weights: int


class PairTable(NamedTuple):
    """A :class:`Pairs`."""

    pair_count: int
    left: int
    right: int


class BlockArray:
    """A routine's view of a two-dimensional array of slots. It takes three operands."""

    def __init__(self, code: Routine) -> None:
        self._code, self._first, self._stride = code, code.operand(), code.operand()
        #: Whether the array already holds a part of what is being added up.
        self._is_begun = code.operand() > 0

    def at(self, i: Operand, j: Operand) -> Array:
        """The lanes of one slot."""
        return self._code.vectors(self._first + self._stride * i + j)

    def add(self, i: Operand, j: Operand, part: Value, lane: Operand = 0) -> None:
        self.at(i, j)[lane] = self._is_begun.where(self.at(i, j)[lane], 0) + part


class Side:
    """A routine's view of one node's terms in the left or the right rows. It takes two operands."""

    def __init__(self, code: Routine, is_one_row: bool) -> None:
        self._code, self._is_one_row = code, is_one_row
        self._first, self._first_gradient = code.operand(), code.operand()

    def term(self, k: Value, lane: Operand = 0) -> Value:
        code, slot = self._code, self._first + k
        return code.scalars[slot].spread() if self._is_one_row else code.vectors(slot)[lane]

    def add_gradient(self, k: Value, part: Value, lane: Operand = 0) -> None:
        if self._is_one_row:
            self._code.scalars[self._first_gradient + k] += part.sum()
        else:
            self._code.vectors(self._first_gradient + k)[lane] += part


def count_differences(code: Routine, listed: bool) -> None:
    """Adds 1 in the lanes whose two rows differ in a node's terms."""
    total, left, right = BlockArray(code), Side(code, not listed), Side(code, False)
    same = code.variable(code.vector(1))
    for k in code.range(code.operand()):
        same[0] = left.term(k).compare("==", right.term(k)).where(same[0], 0)
        code.break_unless((same[0] > 0).any())
    total.add(0, 0, 1 - same[0])


def move(code: Routine, listed: bool) -> None:
    """For each target line, the vertical route gives a line that stays in the cache for the horizontal one."""
    source, target, line = BlockArray(code), BlockArray(code), BlockArray(code)
    down, across = _RouteReader(code), _RouteReader(code)
    for i in code.range(down.target_count):
        for links in down.cases():
            for j in code.range(across.source_count):
                column = across.sources[j]
                line.at(0, j)[0] = down.total(i, links, lambda k, j=column: source.at(down.sources[k], j)[0])
        for links in across.cases():
            for j in code.range(across.target_count):
                target.add(down.targets[i], across.targets[j], across.total(j, links, lambda k: line.at(0, k)[0]))


def multiply_pixels(code: Routine, listed: bool, pullback: bool) -> None:
    """Its array receives the inner products of two positions' channels or, for a pullback, holds their gradients."""
    block, left, right, channels = BlockArray(code), Side(code, not listed), Side(code, False), code.operand()
    for pair in _each_pair(code):
        number = code.variable(block.at(pair.i, pair.j)[0] if pullback else code.vector(0))
        for channel in code.range(channels):
            one, two = (at * channels + channel for at in pair.positions)
            if pullback:
                left.add_gradient(one, number[0] * right.term(two))
                right.add_gradient(two, number[0] * left.term(one))
            else:
                number[0] += left.term(one) * right.term(two)
        if not pullback:
            block.at(pair.i, pair.j)[0] = number[0]


class ChainFormula(NamedTuple):
    """What a chain with these layers does to one pair of positions.

    :param widths: Of each row term, at one position.
    :param fields: How many of a covariance and a tangent kernel come in from each source, and how many go out.
    :param holds_ties: Whether the first array is the result of :func:`count_differences`.
    """

    layers: Graph
    layout: Layout
    widths: tuple[int, ...]
    fields: tuple[int, ...]
    holds_ties: bool

    def address(self, slots: Slots, listed: bool, pullback: bool) -> int:
        """The pullback reads the source and the result's gradient, and writes the source's gradient."""
        code = Routine(slots, registers_for([self.layers.cost]))
        tracer, differences = Tracer(code), BlockArray(code) if self.holds_ties else None
        sources, results = (
            [BlockArray(code) for _ in range(count)] for count in (sum(self.fields[:-1]), self.fields[-1])
        )
        gradients = [BlockArray(code) for _ in sources] if pullback else []
        sides, positions = (Side(code, not listed), Side(code, False)), code.operand()
        for pair in _each_pair(code):
            terms = [
                (side, ks) for side, at in zip(sides, pair.positions, strict=True) for ks in self._places(positions, at)
            ]
            for lane in code.range(code.strip, step=code.size):
                inputs = _read(tracer, sources, pair, lane)
                inputs += [tracer.input([side.term(k, lane) for k in ks], (1, len(ks))) for side, ks in terms]
                apply = partial(self._apply, None)
                if differences is not None:
                    is_apart = pair.positions[0].compare("!=", pair.positions[1]).where(1, 0)
                    apply = partial(
                        self._apply, tracer.input([(differences.at(0, 0)[lane] + is_apart).at_most(1)], (1, 1))
                    )
                if not pullback:
                    for block, tensor in zip(results, tracer.result_of(apply, inputs), strict=True):
                        (block.at(pair.i, pair.j)[lane],) = tracer.values_of(tensor)
                    continue
                parts = tracer.gradients_of(apply, inputs, [True] * len(inputs), _read(tracer, results, pair, lane))
                for position, block in enumerate(gradients):
                    block.add(pair.i, pair.j, parts.get(position, [code.vector(0)])[0], lane)
                for position, (side, ks) in enumerate(terms, start=len(gradients)):
                    for k, value in zip(ks, parts.get(position, ()), strict=False):
                        side.add_gradient(k, value, lane)
        return code.compile()

    def _apply(self, untied: Tensor | None, inputs: list[Tensor]) -> list[Tensor]:
        """The inputs are the sources, the left terms and the right terms."""
        terms = iter(inputs)
        sources = [Covariances(*itertools.islice(terms, count)) for count in self.fields[:-1]]
        return flatten(
            through_layers(self.layers, sources, untied, self.layout.fill(terms), as_columns(self.layout.fill(terms)))
        )

    def _places(self, positions: Value, position: Value) -> list[list[Value]]:
        """Of each number of each term. A term holds one position after another, and the next term follows it."""
        terms = zip(itertools.accumulate(self.widths, initial=0), self.widths, strict=False)
        return [[positions * start + position * width + k for k in range(width)] for start, width in terms]


class _RouteReader:
    def __init__(self, code: Routine) -> None:
        self._code, table = code, _table(code, RouteTable._fields)
        self.target_count, self.source_count = table["target_count"], table["source_count"]
        self.targets, self.sources, self._link_sources = (
            Array.at(table[name], INTEGER) for name in ("targets", "sources", "link_sources")
        )
        self._link_count, self._weights = table["link_count"], Array.at(table["weights"], code.real)

    def cases(self) -> Iterator[int | None]:
        """Writes its body for each number of links that is unrolled, and then for any other."""
        for count in _UNROLLED:
            with self._code.only_if(self._link_count.compare("==", count)):
                yield count
        with self._code.only_if((self._link_count < _UNROLLED[0]) | (self._link_count > _UNROLLED[-1])):
            yield None

    def total(self, target: Value, links: int | None, source: Callable[..., Value]) -> Value:
        total, first = self._code.variable(self._code.vector(0)), target * self._link_count
        for k in self._code.range(self._link_count) if links is None else range(links):
            total[0] += self._weights[first + k].spread() * source(self._link_sources[first + k])
        return total[0]


class _Pair(NamedTuple):
    #: Its place in the block.
    i: Value
    j: Value
    #: In the left and in the right row.
    positions: list[Value]


def _each_pair(code: Routine) -> Iterator[_Pair]:
    """Takes the last three operands: the grid's width, and a :class:`PairTable` for each axis."""
    width, down, across = code.operand(), _table(code, PairTable._fields), _table(code, PairTable._fields)
    for i in code.range(down["pair_count"]):
        lines = {side: Array.at(down[side], INTEGER)[i] * width for side in ("left", "right")}
        for j in code.range(across["pair_count"]):
            yield _Pair(i, j, [line + Array.at(across[side], INTEGER)[j] for side, line in lines.items()])


def _table(code: Routine, fields: Sequence[str]) -> dict[str, Value]:
    table = Array.at(code.operand(), INTEGER)
    return {name: table[index] for index, name in enumerate(fields)}


def _read(tracer: Tracer, blocks: list[BlockArray], pair: _Pair, lane: Value) -> list[Tensor]:
    return [tracer.input([block.at(pair.i, pair.j)[lane]], (1, 1)) for block in blocks]
