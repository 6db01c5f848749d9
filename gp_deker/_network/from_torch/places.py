"""Following a node's units through reshapes, permutations and slices, by doing the same to their numbers."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..axis import AxisMap, Maps
from .refusals import NoLimitError

#: With two rows, a call that mixes the rows of a batch gives itself away.
ROWS = 2
#: The number of a zero that was padded on.
PADDING = -1


class UnitIndices(NamedTuple):
    """Of some units, each in the shape of their numbers."""

    row: Tensor
    down: Tensor
    across: Tensor
    channel: Tensor


class Units(NamedTuple):
    """The extent of a node's output for one row. Its units are numbered in this order, after the rows."""

    height: int
    width: int
    channels: int

    def numbers(self) -> Tensor:
        return torch.arange(ROWS * math.prod(self), device="cpu").view(ROWS, *self)

    def coordinates(self, numbers: Tensor) -> UnitIndices:
        check_unpadded(numbers)
        positions = numbers // self.channels
        lines = positions // self.width
        return UnitIndices(lines // self.height, lines % self.height, positions % self.width, numbers % self.channels)


class Picture(NamedTuple):
    """How a ``rows x channels x height x width`` tensor lies in a node.

    A sequence has a height of 1, and a volume's planes lie one below the other.
    """

    #: For the tensor's height and its width: the node's position for each index, or ``PADDING``.
    positions: tuple[Tensor, Tensor]
    #: Whether the tensor's height runs along the node's width.
    transposed: bool
    #: The node's channel for each of the tensor's.
    channels: Tensor

    @classmethod
    def of(cls, numbers: Tensor, units: Units) -> "Picture":
        real = numbers[0, 0] != PADDING
        lines, columns = real.any(1), real.any(0)
        at = units.coordinates(numbers[:, :, lines][..., columns])
        is_sorted = len(numbers) == ROWS and _varies_only(at.row, 0) and _varies_only(at.channel, 1)
        for transposed, (first, second) in enumerate([(at.down, at.across), (at.across, at.down)]):
            if is_sorted and _varies_only(first, 2) and _varies_only(second, 3):
                vertical, horizontal = (torch.full_like(each, PADDING, dtype=torch.int64) for each in (lines, columns))
                vertical[lines], horizontal[columns] = first[0, 0, :, 0], second[0, 0, 0]
                return cls((vertical, horizontal), bool(transposed), at.channel[0, :, 0, 0])
        raise NoLimitError(
            "takes channels for positions, or the other way round, which ties the network to one width. Keep the "
            "channels in a dimension of their own until the Flatten."
        )

    def read_by(self, axes: Sequence[AxisMap], units: Units) -> Maps:
        """Maps of the tensor's dimensions, as maps of the node's two axes."""
        maps = (AxisMap.identity(1), *axes) if len(axes) == 1 else (reduce(_stacked, axes[:-1]), axes[-1])
        sizes = (units.width, units.height) if self.transposed else (units.height, units.width)
        first, second = map(_composed, maps, self.positions, sizes)
        return (second, first) if self.transposed else (first, second)

    def numbers_of(self, result: Units, axes: Sequence[AxisMap]) -> Tensor:
        """The units of a node that has read this one by these maps, laid out in the same way."""
        numbers = result.numbers().permute((0, 3, 2, 1) if self.transposed else (0, 3, 1, 2)).contiguous()
        return numbers.view(ROWS, result.channels, *(each.targets for each in axes))


class Reduction(NamedTuple):
    """A sum over a tensor's last dimension. It covers each axis of the positions wholly or not at all."""

    #: The node's positions that occur, and whether the sum runs over them, for each axis.
    positions: tuple[Tensor, ...]
    summed: tuple[bool, ...]
    #: Of the terms of each sum.
    terms: UnitIndices

    @classmethod
    def of(cls, numbers: Tensor, units: Units) -> "Reduction":
        at = units.coordinates(numbers)
        if varies_in_sum(at.row):
            raise NoLimitError("mixes the rows of a batch. Keep them apart, as x.flatten(1) does.")
        axes = at.down, at.across, at.channel
        values, summed = [each.unique() for each in axes], [varies_in_sum(each) for each in axes]
        terms = math.prod(len(each) for each, is_summed in zip(values, summed, strict=True) if is_summed)
        if terms != numbers.size(-1) or (numbers.sort().values.diff() == 0).any():
            raise NoLimitError(
                "reads uneven parts of the positions or the channels. Flatten whole dimensions, or use a convolution."
            )
        return cls(tuple(values[:2]), tuple(summed[:2]), at)

    @property
    def channels(self) -> Tensor:
        """Of the terms of one sum."""
        return self.terms.channel.reshape(-1, self.terms.channel.size(-1))[0]

    @property
    def is_over_positions_alone(self) -> bool:
        return not varies_in_sum(self.terms.channel) and len(self.terms.channel.unique()) > 1

    def maps(self, units: Units, *, power: float, pools: bool) -> Maps:
        """:param power: Each term has the weight 1 over this power of their count."""

        def along(axis: int) -> AxisMap:
            windows = self.positions[axis].unsqueeze(0 if self.summed[axis] else 1)
            weights = torch.full_like(windows, windows.size(1) ** -power, dtype=torch.float64)
            return AxisMap.of(units[axis], windows, weights, pools=pools)

        return along(0), along(1)

    def numbers_of(self, result: Units) -> Tensor:
        """For each sum, all channels of the node that holds the sums."""
        down, across = (
            torch.searchsorted(positions, each[..., 0].contiguous()) * (not summed)
            for positions, each, summed in zip(self.positions, self.terms[1:3], self.summed, strict=True)
        )
        return result.numbers()[self.terms.row[..., 0], down, across]


def check_unpadded(numbers: Tensor) -> None:
    if (numbers == PADDING).any():
        raise NoLimitError("reads padded zeros. Pad just before a convolution or a pooling.")


def table_of(keys: Tensor, values: Tensor, size: int) -> Tensor | None:
    """For each key below ``size``, the value that it has wherever it occurs. ``None`` if some key has several."""
    table = values.new_zeros(size).index_put_((keys,), values)
    return table if torch.equal(table[keys], values) else None


def varies_in_sum(coordinate: Tensor) -> bool:
    return bool((coordinate != coordinate[..., :1]).any())


def _varies_only(coordinate: Tensor, dim: int) -> bool:
    first = coordinate[tuple(slice(None if each == dim else 1) for each in range(coordinate.dim()))]
    return bool((coordinate == first).all())


def _composed(reader: AxisMap, positions: Tensor, size: int) -> AxisMap:
    windows = positions[torch.tensor(reader.windows, device="cpu")]
    weights = torch.tensor(reader.weights, dtype=torch.float64, device="cpu") * (windows != PADDING)
    return AxisMap.of(size, windows.clamp_min(0), weights, pools=reader.pools)


def _stacked(planes: AxisMap, lines: AxisMap) -> AxisMap:
    def outer(combine: Callable[[Tensor, Tensor], Tensor], *tables: Any) -> Tensor:
        one, two = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in tables)
        return combine(one[:, None, :, None], two[:, None]).flatten(2).flatten(0, 1)

    windows = outer(lambda plane, line: plane * lines.size + line, planes.windows, lines.windows).long()
    weights = outer(torch.mul, planes.weights, lines.weights)
    return AxisMap.of(planes.size * lines.size, windows, weights, pools=planes.pools or lines.pools)
