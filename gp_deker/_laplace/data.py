"""Tensors, dicts of tensors and loaders, as one checked stream of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .._jacobians.batches import Batch, layout_of, row_count, tensors_in
from .._support.checks import check_finite

# Where a dict holds its targets.
_TARGET_KEYS = ("labels", "label")
# A loader's batches are joined until they have this many rows, or this many numbers.
_ENOUGH_ROWS, _ENOUGH_NUMBERS = 512, 2**20


class Labelled(NamedTuple):
    x: Batch
    #: For rows that are only to be predicted, it has no columns.
    y: Tensor


class Batches:
    """Inputs, or a loader of them. They can be read many times, and each pass may have its own order.

    :param needs_targets: If not, any targets are ignored.
    """

    def __init__(self, x: Any, y: Any = None, *, needs_targets: bool) -> None:
        if isinstance(x, Dataset):
            raise TypeError("A Dataset has no batches. Pass torch.utils.data.DataLoader(dataset, batch_size=64).")
        self._needs_targets = needs_targets
        self._batches: Iterable[Any]
        #: About how many there are, if that shows without a pass.
        self.about: int | None = None
        if not _is_loader(x):
            whole = self._read((x,) if y is None else (x, y))
            self._batches, self.about = [whole], len(whole.y)
        elif y is not None:
            raise ValueError("A loader brings its own targets, in (inputs, targets) pairs. Leave y out.")
        else:
            self._batches = list(x) if isinstance(x, Iterator) else x
            if isinstance(x, DataLoader) and isinstance(x.sampler, Sized):
                self.about = len(x.sampler)

    @classmethod
    def held_out(cls, given: Any) -> "Batches":
        """From a pair of inputs and targets, or from whatever brings its own targets."""
        is_pair = isinstance(given, list | tuple) and len(given) == 2 and not _is_loader(given[1:])
        return cls(*given, needs_targets=True) if is_pair else cls(given, needs_targets=True)

    def __iter__(self) -> Iterator[Labelled]:
        batches = (each if isinstance(each, Labelled) else self._read(each) for each in self._batches)
        for _, alike in itertools.groupby(filter(lambda each: len(each.y), batches), key=_layout):
            yield from _joined(alike)

    def _read(self, batch: Any) -> Labelled:
        x, *rest = batch if isinstance(batch, list | tuple) else [batch]
        if len(rest) > 1:
            raise ValueError(
                f"A batch must be (inputs, targets), but has {len(batch)} parts. Put several inputs in a dict, by the "
                "names of the module's arguments."
            )
        if isinstance(x, Mapping):
            rest += [x[key] for key in _TARGET_KEYS if key in x]
            x = {key: _tensor(f"x[{key!r}]", each) for key, each in x.items() if key not in _TARGET_KEYS}
            if len({len(each) for each in x.values()}) != 1:
                shapes = {key: tuple(each.shape) for key, each in x.items()}
                raise ValueError(f"A dict of inputs must hold tensors with one row for each input; got {shapes}.")
        else:
            x = _tensor("x", x)
        if not self._needs_targets:
            return Labelled(x, torch.empty(row_count(x), 0))
        if not rest:
            raise ValueError('There are no targets. Pass y, (inputs, targets) pairs, or dicts with "labels".')
        if len(y := _tensor("y", rest[0])) != row_count(x):
            raise ValueError(f"There are {row_count(x)} rows of inputs and {len(y)} of targets. Pass one for each row.")
        return Labelled(x, y)


def _is_loader(x: Any) -> bool:
    if isinstance(x, list | tuple):
        # A list may hold batches, or the rows of a table.
        first = x[0][0] if x and isinstance(x[0], list | tuple) and x[0] else None
        return not x or isinstance(x[0], Mapping) or isinstance(first, Tensor | np.ndarray | Mapping)
    return isinstance(x, Iterable) and not (isinstance(x, Mapping | str) or hasattr(x, "__array__"))


def _tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor or an array of numbers, but this {type(value).__name__} is not: {error}. Encode "
            "any text, and pad rows to one length."
        ) from None
    if not tensor.dim():
        raise ValueError(f"{name} must have a row for each input, but is one number. Put it in a list.")
    if tensor.is_floating_point():
        check_finite(name, tensor)
    return tensor


def _layout(batch: Labelled) -> object:
    return layout_of(batch.x), layout_of(batch.y)


def _joined(batches: Iterable[Labelled]) -> Iterator[Labelled]:
    """A few rows at a time would spend most of their time in Python."""
    waiting: list[Labelled] = []
    rows = numbers = 0
    for batch in batches:
        waiting.append(batch)
        rows, numbers = rows + len(batch.y), numbers + sum(map(Tensor.numel, tensors_in(batch.x)))
        if rows >= _ENOUGH_ROWS or numbers >= _ENOUGH_NUMBERS:
            yield _concatenated(waiting)
            waiting, rows, numbers = [], 0, 0
    if waiting:
        yield _concatenated(waiting)


def _concatenated(batches: list[Labelled]) -> Labelled:
    if len(batches) == 1:
        return batches[0]
    first, columns = batches[0].x, list(map(torch.cat, zip(*(tensors_in(each.x) for each in batches), strict=True)))
    x = columns[0] if isinstance(first, Tensor) else dict(zip(first, columns, strict=True))
    return Labelled(x, torch.cat([each.y for each in batches]))
