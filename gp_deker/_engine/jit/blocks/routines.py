"""The routines for one block. Each takes the arrays that it reads, then those that it writes, and then the rest."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._network.layer import as_columns
from ...._numerics.records import Layout, flatten
from ...._recursions.positions.nodes import Chain, Covariances
from ..code import INTEGER, Array, Value, registers_for
from ..tracer import Tracer
from .machine import Block, BlockRoutine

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


@functools.cache
def address_of(write: Callable[[BlockRoutine], None], dtype: torch.dtype, listed: bool) -> int:
    code = BlockRoutine(dtype, listed)
    write(code)
    return code.compile()


def clear(code: BlockRoutine) -> None:
    block = Block(code)
    for j in code.range(code.operand()):
        block.at(0, j)[0] = code.vector(0)


def deliver(code: BlockRoutine) -> None:
    code.vector_at(code.entries, 0)[0] = Block(code).at(0, 0)[0]


def receive(code: BlockRoutine) -> None:
    Block(code).at(0, 0)[0] = code.vector_at(code.entries, 0)[0]


def count_differences(code: BlockRoutine) -> None:
    """Adds 1 in the lanes whose two rows differ in a stretch of their terms."""
    total, first, count = Block(code), code.operand(), code.operand()
    same = code.variable(code.vector(1))
    for k in code.range(first + count, start=first):
        left, right = (side.term(k) for side in code.sides)
        same[0] = left.compare("==", right).where(same[0], 0)
        code.break_unless((same[0] > 0).any())
    total.add(0, 0, 1 - same[0])


def move(code: BlockRoutine) -> None:
    """For each target line, the vertical route gives a line that stays in the cache for the horizontal one."""
    source, target, line = Block(code), Block(code), Block(code)
    down, across = _Route(code), _Route(code)
    for i in code.range(down.target_count):
        for links in down.cases():
            for j in code.range(across.source_count):
                column = across.sources[j]
                line.at(0, j)[0] = down.total(i, links, lambda k, j=column: source.at(down.sources[k], j)[0])
        for links in across.cases():
            for j in code.range(across.target_count):
                target.add(down.targets[i], across.targets[j], across.total(j, links, lambda k: line.at(0, k)[0]))


def multiply_pixels(code: BlockRoutine) -> None:
    result, first, channels = Block(code), code.operand(), code.operand()
    left, right = code.sides
    for pair in _each_pair(code):
        total = code.variable(code.vector(0))
        for channel in code.range(channels):
            one, two = (first + at * channels + channel for at in pair.positions)
            total[0] += left.term(one) * right.term(two)
        result.at(pair.i, pair.j)[0] = total[0]


def pull_back_pixels(code: BlockRoutine) -> None:
    gradient, first, channels = Block(code), code.operand(), code.operand()
    left, right = code.sides
    for pair in _each_pair(code):
        cotangent = gradient.at(pair.i, pair.j)[0]
        for channel in code.range(channels):
            one, two = (first + at * channels + channel for at in pair.positions)
            left.add_gradient(one, cotangent * right.term(two))
            right.add_gradient(two, cotangent * left.term(one))


class ChainFormula(NamedTuple):
    """A chain's own :meth:`Chain.pairs`, for one pair of positions.

    :param widths: Of each row term, at one position.
    :param fields: How many of a covariance and a tangent kernel come in, and how many go out.
    :param holds_ties: Whether the first array is the result of :func:`count_differences`.
    """

    chain: Chain
    layout: Layout
    widths: tuple[int, ...]
    fields: tuple[int, int]
    holds_ties: bool

    def address(self, dtype: torch.dtype, listed: bool, *, pullback: bool) -> int:
        """The pullback reads the source and the result's gradient, and writes the source's gradient."""
        code = BlockRoutine(dtype, listed, registers_for([self.chain.layers.cost]))
        tracer, differences = Tracer(code), Block(code) if self.holds_ties else None
        sources, results = ([Block(code) for _ in range(count)] for count in self.fields)
        gradients = [Block(code) for _ in sources] if pullback else []
        first, positions = code.operand(), code.operand()
        for pair in _each_pair(code):
            for _ in code.each_part():
                places = [self._places(first, positions, at) for at in pair.positions]
                left, right = (
                    [tracer.input([side.term(k) for k in term], (1, len(term))) for term in terms]
                    for side, terms in zip(code.sides, places, strict=True)
                )
                state, untied = _read(tracer, sources, pair), None
                if differences is not None:
                    is_apart = pair.positions[0].compare("!=", pair.positions[1]).where(1, 0)
                    untied = tracer.input([(differences.at(0, 0)[0] + is_apart).at_most(1)], (1, 1))
                if not pullback:
                    with torch.no_grad(), tracer.recording():
                        after = self._apply(state, untied, left, right)
                    for block, tensor in zip(results, after, strict=True):
                        (block.at(pair.i, pair.j)[0],) = tracer.values_of(tensor)
                    continue
                cotangents = _read(tracer, results, pair)
                with tracer.recording():
                    parts = iter(self._pull_back(state, untied, left, right, cotangents))
                for block, part in zip(gradients, parts, strict=False):
                    block.add(pair.i, pair.j, *tracer.values_of(part))
                for side, terms in zip(code.sides, places, strict=True):
                    for term, part in zip(terms, parts, strict=False):
                        for k, value in zip(term, tracer.values_of(part), strict=True):
                            if value.constant != 0:
                                side.add_gradient(k, value)
        return code.compile()

    def _apply(
        self, state: list[Tensor], untied: Tensor | None, left: list[Tensor], right: list[Tensor]
    ) -> list[Tensor]:
        sides = self.layout.fill(left), as_columns(self.layout.fill(right))
        return flatten(self.chain.pairs(Covariances(*state), untied, *sides))

    @torch.enable_grad()
    def _pull_back(
        self,
        state: list[Tensor],
        untied: Tensor | None,
        left: list[Tensor],
        right: list[Tensor],
        cotangents: list[Tensor],
    ) -> Sequence[Tensor]:
        leaves = [each.requires_grad_() for each in (*state, *left, *right)]
        results = zip(self._apply(state, untied, left, right), cotangents, strict=True)
        return torch.autograd.grad([(each * weight).sum() for each, weight in results], leaves, materialize_grads=True)

    def _places(self, first: Value, positions: Value, position: Value) -> list[list[Value]]:
        """Of each number of each term. A term holds one position after another, and the next term follows it."""
        starts = itertools.accumulate(self.widths, initial=0)
        terms = zip(starts, self.widths, strict=False)
        return [[first + positions * start + position * width + k for k in range(width)] for start, width in terms]


class _Route:
    def __init__(self, code: BlockRoutine) -> None:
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


def _each_pair(code: BlockRoutine) -> Iterator[_Pair]:
    """Takes the last three operands: the grid's width, and a :class:`PairTable` for each axis."""
    width, down, across = code.operand(), _table(code, PairTable._fields), _table(code, PairTable._fields)
    for i in code.range(down["pair_count"]):
        lines = {side: Array.at(down[side], INTEGER)[i] * width for side in ("left", "right")}
        for j in code.range(across["pair_count"]):
            yield _Pair(i, j, [line + Array.at(across[side], INTEGER)[j] for side, line in lines.items()])


def _table(code: BlockRoutine, fields: Sequence[str]) -> dict[str, Value]:
    table = Array.at(code.operand(), INTEGER)
    return {name: table[index] for index, name in enumerate(fields)}


def _read(tracer: Tracer, blocks: list[Block], pair: _Pair) -> list[Tensor]:
    return [tracer.input([block.at(pair.i, pair.j)[0]], (1, 1)) for block in blocks]
