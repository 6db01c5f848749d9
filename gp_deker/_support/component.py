"""What activations, families and data maps have in common: a name, and a description that can be saved."""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from typing_extensions import Self, dataclass_transform


class Component:
    """An immutable part of a kernel's structure."""

    _MOMENT_NAMES: ClassVar[tuple[str, ...]] = ()
    # Members that follow from those moments, and that our own parts replace with faster or more exact ones.
    _SHORTCUT_NAMES: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass with moments of its own must not inherit shortcuts that were worked out for other ones."""
        super().__init_subclass__(**options)
        for name in cls._SHORTCUT_NAMES:
            owner, *overridden = (each for each in cls.__mro__ if name in vars(each))
            is_our_shortcut = overridden and owner.__module__.startswith("gp_deker.")
            if is_our_shortcut and any(getattr(cls, each) is not getattr(owner, each) for each in cls._MOMENT_NAMES):
                setattr(cls, name, vars(overridden[-1])[name])

    def __repr__(self) -> str:
        settings = (f"{name}={_describe(value)}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copies of a kernel share their parts, and so their compiled code.
        return self


Part = TypeVar("Part", bound=Component)


@dataclass_transform(frozen_default=True)
def built_in(kind: type[Part]) -> type[Part]:
    """Make one of our own components a frozen dataclass.

    Equal parts share their compiled code. The fields would overlook a setting that a user's plain subclass adds, so its
    instances are equal only to themselves.
    """
    by_fields = dataclass(frozen=True, repr=False)(kind).__eq__

    def __eq__(self: Part, other: object) -> bool:
        return by_fields(self, other) if type(self) is kind else self is other

    kind.__eq__ = __eq__  # type: ignore[method-assign, assignment]
    return kind


def _describe(value: Any) -> str:
    """Like ``repr``, but the same in every process, since a ``state_dict`` holds it."""
    if isinstance(value, functools.partial):
        return f"partial({_describe(value.func)}, {value.args}, {value.keywords})"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)


def list_choices(received: object, choices: Iterable[str]) -> str:
    """The end of an error message about a name that is not among ``choices``."""
    choices = list(choices)
    close = difflib.get_close_matches(str(received).lower(), choices, n=1)
    suggestion = f"Did you mean {close[0]!r}? " if close else ""
    return f"{suggestion}The choices are {', '.join(map(repr, choices))}"


def resolve(argument: str, value: object, base: type, named: Mapping[str, Callable[[], Part]]) -> Part:
    """The component that a constructor argument stands for."""
    if isinstance(value, base):
        return value  # type: ignore[return-value]
    if isinstance(value, str) and value in named:
        return named[value]()
    if isinstance(value, type):
        raise TypeError(f"{argument}={value.__name__} is a class. Pass an instance: {value.__name__}().")
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"Unknown {argument}={value!r}. {list_choices(value, named)}, or an instance of {base.__name__}.")
