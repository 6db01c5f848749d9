"""Caches for whatever holds a user's activation, family or data map, which need not be hashable."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")


def are_equal(one: object, two: object) -> bool:
    """Dataclasses with different tensors or arrays in a field raise on ``==``. They count as unequal."""
    try:
        return bool(one == two)
    except (RuntimeError, ValueError):
        return False


@dataclass(frozen=True, eq=False)
class _Entry(Generic[Value]):
    key: object
    value: Value


class EqualityCache(Generic[Value]):
    """A key is compared with each earlier one of its group, the most recently used first."""

    def __init__(self) -> None:
        self._groups: dict[tuple[object, ...], OrderedDict[_Entry[Value], None]] = {}

    def fetch(self, group: tuple[object, ...], key: object, make: Callable[[], Value]) -> Value:
        """The value for an equal key in this hashable group, or else a new one from ``make``."""
        entries = self._groups.setdefault(group, OrderedDict())
        # The list is a copy, which other threads cannot change.
        for entry in reversed(list(entries)):
            if are_equal(entry.key, key):
                entries.move_to_end(entry)
                return entry.value
        entries[entry := _Entry(key, make())] = None
        return entry.value

    def values(self) -> list[Value]:
        return [entry.value for entries in self._groups.values() for entry in entries]
