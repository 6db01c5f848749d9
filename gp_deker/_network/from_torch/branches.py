"""The rules that join branches: sums, products and concatenations."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..axis import AxisMap
from ..junctions import Product, Sum
from ..spatial import Fold
from .builder import for_each
from .expression import Expression
from .matrices import sum_of_maps
from .places import PADDING, UnitIndices, Units, table_of
from .refusals import NoLimitError
from .rules import Rules
from .symbols import Symbol

_MISALIGNED = "joins branches whose positions or channels do not line up. Lay both out alike."


def add(rules: Rules, one: Symbol, two: Symbol) -> Symbol:
    one, two = _lined_up(rules, one, two)
    nodes = rules.node_of(one), rules.node_of(two)

    def of_parts(first: int, second: int) -> int:
        is_one_channel = (
            (first, second) == nodes
            and rules.roots(first) == rules.roots(second)
            and torch.equal(_at(rules, one).channel, _at(rules, two).channel)
        )
        if is_one_channel and (pooled := sum_of_maps(rules, first, second)) is not None:
            return pooled
        if rules.roots(first) & rules.roots(second) or not (rules.is_gaussian(first) or rules.is_gaussian(second)):
            raise NoLimitError(
                "adds branches that are not independent. End all branches but one in a Linear or a convolution."
            )
        return rules.add_node(Sum(), (first, second))

    return _by_parts(rules, one, two, of_parts)


def multiply(rules: Rules, one: Symbol, two: Symbol) -> Symbol:
    one, two = _lined_up(rules, rules.straightened(one), rules.straightened(two))
    nodes = rules.node_of(one), rules.node_of(two)
    are_apart = not torch.isin(_at(rules, one).channel.unique(), _at(rules, two).channel.unique()).any()

    def of_parts(first: int, second: int) -> int:
        shared = rules.roots(first) & rules.roots(second)
        is_one_layer = (first, second) == nodes and len(rules.roots(first) | rules.roots(second)) == 1
        if shared and not (is_one_layer and are_apart):
            raise NoLimitError("multiplies branches that are not independent. Give each factor a Linear of its own.")
        return rules.add_node(Product(is_split=bool(shared)), (first, second))

    return _by_parts(rules, one, two, of_parts)


def gate(rules: Rules, input: Symbol, dim: int = -1) -> Symbol:
    """``F.glu``."""
    values, gates = (Symbol(input.content, half) for half in input.numbers.chunk(2, dim))
    return multiply(rules, values, rules.elementwise(gates, Expression(torch.sigmoid, (gates.content.expression,))))


def concatenate(rules: Rules, tensors: Sequence[Symbol], dim: int = 0, axis: int | None = None) -> Symbol:
    if not all(isinstance(each, Symbol) for each in tensors):
        raise NoLimitError("concatenates a branch with a parameter or a constant. Leave that out.")
    if all(rules.is_inputs(each.content.node) for each in tensors):
        rules.check_hidden(*tensors)
    dim, first = dim if axis is None else axis, tensors[0].content
    reductions = [
        rules.reduction(Symbol(rules.straightened(each).content, each.numbers.movedim(dim, -1))) for each in tensors
    ]
    if any(sums.is_over_positions_alone for _, sums in reductions):
        if any((each.content.node, each.content.expression) != (first.node, first.expression) for each in tensors):
            raise NoLimitError("concatenates branches along their positions. Concatenate along the channels.")
        return Symbol(replace(first), torch.cat([each.numbers for each in tensors], dim))

    pieces = []
    for node, sums in reductions:
        rules.check_all_channels(node, sums.channels)
        maps = sums.maps(rules.units(node), power=0.5, pools=False)
        move = partial(rules.add, Fold(maps)) if any(sums.summed) else partial(rules.add_pool, maps=maps)
        grid = Units(maps[0].targets, maps[1].targets, 1)
        pieces.append((for_each(rules.parts(node)[sums.channels], move), grid, sums.numbers_of(grid)))
    _, widest, places = max(pieces, key=lambda piece: piece[1].height * piece[1].width)
    parts = []
    for own_parts, grid, own_places in pieces:
        maps = _maps_between(grid, grid.coordinates(own_places), widest, widest.coordinates(places))
        parts.append(for_each(own_parts, partial(rules.add_pool, maps=maps)))
    channels = torch.arange(sum(map(len, parts)), device="cpu")
    return rules.value(rules.join(torch.cat(parts)), (places * len(channels) + channels).movedim(-1, dim).contiguous())


def _lined_up(rules: Rules, one: Symbol, two: Symbol) -> tuple[Symbol, Symbol]:
    """Both on one grid, with each element at the same position."""
    rules.check_hidden(one, two)
    if one.numbers.shape == two.numbers.shape and one.numbers.dim() in (3, 4) and not _are_aligned(rules, one, two):
        # A shortcut may skip positions, as x[..., ::2, ::2] does.
        with contextlib.suppress(NoLimitError):
            axes = [*map(AxisMap.identity, one.numbers.shape[2:])]
            one, two = rules.pooled(one, axes), rules.pooled(two, axes)
    numbers = torch.broadcast_tensors(one.numbers, two.numbers)
    one, two = Symbol(one.content, numbers[0]), Symbol(two.content, numbers[1])
    if _are_aligned(rules, one, two):
        return one, two
    counts = [len((each.numbers // _units(rules, each).channels).unique()) for each in (one, two)]
    return (_spread(rules, one, two), two) if counts[0] < counts[1] else (one, _spread(rules, two, one))


def _spread(rules: Rules, value: Symbol, like: Symbol) -> Symbol:
    """The value at the other's positions, as when a vector is added to every pixel."""
    own, other, at = _units(rules, value), _units(rules, like), _at(rules, value)
    node = rules.add_pool(rules.node_of(value), _maps_between(own, at, other, _at(rules, like)))
    return rules.value(node, like.numbers // other.channels * own.channels + at.channel)


def _maps_between(source: Units, read: UnitIndices, target: Units, written: UnitIndices) -> tuple[AxisMap, AxisMap]:
    def along(axis: int, one: Tensor, two: Tensor) -> AxisMap:
        windows = _function_of(two, one, target[axis]).unsqueeze(-1)
        return AxisMap.of(source[axis], windows, torch.ones_like(windows, dtype=torch.float64), pools=False)

    if not torch.equal(read.row, written.row):
        raise NoLimitError(_MISALIGNED)
    return along(0, read.down, written.down), along(1, read.across, written.across)


def _by_parts(rules: Rules, one: Symbol, two: Symbol, of_parts: Callable[[int, int], int]) -> Symbol:
    """Joins each part of the first with the part of the second that meets it."""
    first, second = rules.node_of(one), rules.node_of(two)
    own, other = _at(rules, one).channel, _at(rules, two).channel
    # Each channel has to meet one, and only one.
    _function_of(other, own, rules.units(second).channels)
    partner = _function_of(own, other, rules.units(first).channels)
    used = own.unique()
    pairs, kinds = torch.stack([rules.parts(first)[used], rules.parts(second)[partner[used]]]).unique(
        dim=1, return_inverse=True
    )
    if not all(map(rules.are_alike, pairs.unique().tolist())):
        raise NoLimitError(
            "joins a branch with the inputs, a flattened part or uneven gains. Let a Linear come between."
        )
    joined = for_each(kinds, lambda kind: of_parts(*pairs[:, kind].tolist()))
    return rules.value(rules.with_parts(first, used, joined), one.numbers.contiguous().clone())


def _function_of(keys: Tensor, values: Tensor, size: int) -> Tensor:
    """The table that gives each key's value."""
    if (table := table_of(keys, values, size)) is None:
        raise NoLimitError(_MISALIGNED)
    return table


def _are_aligned(rules: Rules, one: Symbol, two: Symbol) -> bool:
    first, second = (each.numbers // _units(rules, each).channels for each in (one, two))
    return (
        _units(rules, one)[:2] == _units(rules, two)[:2]
        and torch.equal(first, second)
        and bool((first != PADDING).all())
    )


def _units(rules: Rules, value: Symbol) -> Units:
    return rules.units(rules.node_of(value))


def _at(rules: Rules, value: Symbol) -> UnitIndices:
    return _units(rules, value).coordinates(value.numbers)
