"""Giving a program's arrays their places among a worker's slots."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._recursions.positions.schedule import Group


class Name(NamedTuple):
    """Of an array."""

    node: int
    #: 0 for the covariance and 1 for the tangent kernel.
    field: int = 0
    is_gradient: bool = False
    #: Whether it is the node's whole array, which outlasts a block.
    is_stored: bool = False

    @property
    def gradient(self) -> "Name":
        return self._replace(is_gradient=True)


class RoutineCall(NamedTuple):
    """An instruction before it is known where its arrays lie, and which block it is for."""

    routine: int
    reads: Sequence[Name] = ()
    writes: Sequence[Name] = ()
    operands: Sequence[int] = ()
    #: Gives the last operands, one for each axis's group.
    table_of: Callable[[Group], int] | None = None

    @property
    def outlasts_block(self) -> bool:
        """A call that writes a gradient may also add to those of the row terms."""
        return not self.writes or any(name.is_stored or name.is_gradient for name in self.writes)


class _Place(NamedTuple):
    first: int
    stride: int


class Scratch:
    """The stored arrays come first, and each pass lays out its blocks after them.

    :param shapes: Of the stored arrays.
    :param elsewhere: The slots of those single numbers that have one already.
    """

    def __init__(self, first: int, shapes: dict[Name, tuple[int, int]], elsewhere: dict[Name, int]) -> None:
        self.stored, self.end = {name: _Place(slot, 1) for name, slot in elsewhere.items()}, first
        for name, (height, width) in shapes.items():
            self.stored.setdefault(name, _Place(self.end, width))
            self.end += height * width
        self._first_block = self.end

    def placed(self, calls: Sequence[RoutineCall], block_shape: tuple[int, int]) -> list[RoutineCall]:
        """The calls that have an effect, with their arrays turned into operands. A dead array's place is used again."""
        calls = _without_dead(calls)
        last_use = {name: index for index, call in enumerate(calls) for name in (*call.reads, *call.writes)}
        # With a power of two, the lines of a block would compete for the same places in the cache.
        stride = block_shape[1] | 1
        places, result, end = dict(self.stored), [], self._first_block
        free: list[_Place] = []
        for index, call in enumerate(calls):
            operands: list[int] = []
            for name in (*call.reads, *call.writes):
                if not (is_begun := name in places):
                    if not free:
                        free.append(_Place(end, stride))
                        end += block_shape[0] * stride
                    places[name] = free.pop()
                operands += [*places[name], is_begun]
            free += [places.pop(name) for name in [*places] if not name.is_stored and last_use[name] == index]
            result.append(RoutineCall(call.routine, operands=[*operands, *call.operands], table_of=call.table_of))
        self.end = max(self.end, end)
        return result


def _without_dead(calls: Sequence[RoutineCall]) -> list[RoutineCall]:
    live, read = [], set[Name]()
    for call in reversed(calls):
        if call.outlasts_block or read.intersection(call.writes):
            live.append(call)
            read.update(call.reads)
    return live[::-1]
