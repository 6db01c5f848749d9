"""Classes that unpickling takes for those of an earlier format."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from typing_extensions import Self


class Old:
    """Takes any attributes, or any named tuple's ``fields``."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        self = super().__new__(cls)
        self.fields = fields
        return self


def becoming(kind: type, convert: Callable[[Any], object]) -> type:
    """An instance turns into a ``kind``, with the attributes of what ``convert`` makes of its old ones."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(vars(convert(SimpleNamespace(**state))))
        self.__class__ = kind

    return type(kind.__name__, (kind,), {"__setstate__": set_state})
