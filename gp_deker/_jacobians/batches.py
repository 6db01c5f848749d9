"""A batch of inputs: one tensor, or several by name, each with a row for each input."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

Batch: TypeAlias = Tensor | dict[str, Tensor]


def tensors_in(x: Batch) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else list(x.values())


def map_batch(function: Callable[[Tensor], Tensor], x: Batch) -> Batch:
    return function(x) if isinstance(x, Tensor) else {name: function(each) for name, each in x.items()}


def row_count(x: Batch) -> int:
    return len(tensors_in(x)[0])


def rows_of(x: Batch, rows: slice | list[int]) -> Batch:
    return map_batch(lambda each: each[rows], x)


def three_rows(x: Batch) -> Batch:
    """The first, the middle and the last, on which a module is tried."""
    return rows_of(x, [0, row_count(x) // 2, -1])


def split_batch(x: Batch, size: int) -> list[Batch]:
    return [rows_of(x, slice(start, start + size)) for start in range(0, row_count(x), size)]


def layout_of(x: Batch) -> tuple[object, ...]:
    """Batches with equal layouts can be joined, and a module does the same work on each of their rows."""
    names = () if isinstance(x, Tensor) else tuple(x)
    return names, *((each.shape[1:], each.dtype) for each in tensors_in(x))
