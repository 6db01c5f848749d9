"""Caches for whatever holds a user's activation, family or data map, which need not be hashable."""

import threading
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


@dataclass(eq=False)
class _Entry(Generic[Value]):
    group: tuple[object, ...]
    key: object
    value: Value


class EqualityCache(Generic[Value]):
    """Keeps the ``size`` values that were used last. A key is compared with each other one of its group."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.RLock()
        self._entries: OrderedDict[_Entry[Value], None] = OrderedDict()

    def fetch(self, group: tuple[object, ...], key: object, make: Callable[[], Value]) -> Value:
        """The value for an equal key in this group, or else a new one from ``make``."""
        with self._lock:
            for entry in reversed(self._entries):
                if entry.group == group and (entry.key is key or are_equal(entry.key, key)):
                    # The same key usually comes again, and is then known without a comparison.
                    entry.key = key
                    self._entries.move_to_end(entry)
                    return entry.value
            self._entries[entry := _Entry(group, key, make())] = None
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
            return entry.value

    def values(self) -> list[Value]:
        with self._lock:
            return [entry.value for entry in self._entries]
