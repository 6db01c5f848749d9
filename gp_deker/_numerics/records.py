"""Records of tensors: a tensor, ``None``, or a tuple, named tuple or dict of those, nested to any depth."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

Record = TypeVar("Record")


class Layout(NamedTuple):
    """A record's types, without its tensors."""

    kind: type
    fields: tuple["Layout", ...] = ()
    keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, record: Any) -> "Layout":
        if isinstance(record, tuple):
            return cls(type(record), tuple(map(cls.of, record)))
        if isinstance(record, dict):
            return cls(dict, tuple(map(cls.of, record.values())), tuple(record))
        return cls(type(None) if record is None else Tensor)

    @property
    def tensors(self) -> int:
        """How many the record has."""
        return 1 if self.kind is Tensor else sum(field.tensors for field in self.fields)

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        """The record that :func:`flatten` would turn into these tensors. An iterator may hold further ones."""
        return self._fill(iter(tensors))

    def _fill(self, tensors: Iterator[Tensor]) -> Any:
        if issubclass(self.kind, tuple):
            return tuple.__new__(self.kind, [field._fill(tensors) for field in self.fields])
        if self.kind is dict:
            return {key: field._fill(tensors) for key, field in zip(self.keys, self.fields, strict=True)}
        return next(tensors) if self.kind is Tensor else None


def flatten(record: Any) -> list[Tensor]:
    if isinstance(record, tuple | dict):
        return [
            tensor for field in (record.values() if isinstance(record, dict) else record) for tensor in flatten(field)
        ]
    return [] if record is None else [record]


def detached(record: Record) -> Record:
    return Layout.of(record).fill(tensor.detach() for tensor in flatten(record))


def map_tensors(function: Callable[..., Tensor], record: Record, *others: Record) -> Record:
    """A record of the function's results on each tensor, and on the same field of any other records."""
    if isinstance(record, tuple):
        fields = [map_tensors(function, *each) for each in zip(record, *others, strict=True)]
        return tuple.__new__(type(record), fields)
    return record if record is None else cast(Record, function(record, *others))
