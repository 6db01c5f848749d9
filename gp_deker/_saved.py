"""How objects are pickled: as a format number and plain state, with a fixed word in place of each private class.

Pickles name this module and :func:`load`, so neither can move. ``_upgrades`` reads the earlier formats.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any, TypeVar

FORMAT = 4
#: The private class that each word stands for.
KINDS: dict[str, type] = {}

Kind = TypeVar("Kind", bound=type)


def load(saved_format: int, word: str, *fields: Any) -> Any:
    """An object that pickle then gives its attributes, or a named tuple with these fields."""
    _check_format(saved_format)
    kind: Any = KINDS[word]
    return kind.__new__(kind, *fields)


def saved_as(word: str) -> Callable[[Kind], Kind]:
    """For a private class that users' files hold. It can move or be renamed, but its attributes are the format."""

    def reduce(instance: Any) -> tuple[Any, ...]:
        if isinstance(instance, tuple):
            return load, (FORMAT, word, *instance)
        state = getattr(instance, "__getstate__", instance.__dict__.copy)()
        return load, (FORMAT, word), _without_caches(instance, state or {})

    def register(kind: Kind) -> Kind:
        KINDS[word] = kind
        copyreg.pickle(kind, reduce)
        return kind

    return register


def publish(namespace: dict[str, Any]) -> None:
    """Have pickles name a package's public classes as users import them."""
    for name in namespace["__all__"]:
        if isinstance(kind := namespace[name], type):
            kind.__module__ = namespace["__name__"]


class Saved:
    """A public class whose state has a format number."""

    def __getstate__(self) -> dict[str, Any]:
        state = getattr(super(), "__getstate__", self.__dict__.copy)()
        return {**_without_caches(self, state), "_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_format(saved_format := state.pop("_format", 1))
        getattr(super(), "__setstate__", self.__dict__.update)(state)
        if saved_format < FORMAT:
            upgrade(self, saved_format)
            self.__dict__ = _without_caches(self, vars(self))


@functools.singledispatch
def upgrade(instance: Saved, saved_format: int) -> None:
    """Turn the attributes of an earlier format into today's. Classes whose attributes have changed register here."""


def _without_caches(instance: object, state: dict[str, Any]) -> dict[str, Any]:
    """A cache is a ``cached_property``, or an attribute that the class lists in ``_CACHES``."""
    kind, listed = type(instance), getattr(type(instance), "_CACHES", ())
    return {
        name: value
        for name, value in state.items()
        if name not in listed and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _check_format(saved_format: int) -> None:
    if saved_format > FORMAT:
        raise RuntimeError(f"This pickle has format {saved_format}, from a newer gp_deker. Upgrade to load it.")
