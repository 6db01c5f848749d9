"""One call that a module's ``forward`` makes."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from .expression import call, name_of

_LAYERS_OF_WEIGHTS = re.compile(r"linear|embedding|conv(_transpose)?\dd")
_TENSOR_ATTRIBUTES = "T", "mT", "data", "real", "imag"
_SHAPE_QUERIES = "size", "dim", "numel"
_CASTS = "to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "type_as"
_INTEGER_TYPES = re.compile(r"(Long|Int|Short|Char|Byte|Bool)Tensor")

Operand = TypeVar("Operand")


class Call(NamedTuple):
    #: Or the name of a tensor's method.
    function: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Whether it was written as ``+=`` or the like.
    is_augmented: bool = False

    @property
    def name(self) -> str:
        return name_of(self.function).rstrip("_")

    @property
    def subject(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")

    @property
    def weight(self) -> Any:
        """The parameter of a layer of weights, and otherwise ``None``."""
        if not _LAYERS_OF_WEIGHTS.fullmatch(self.name):
            return None
        weight = self.args[1] if len(self.args) > 1 else self.kwargs["weight"]
        return weight if isinstance(weight, nn.Parameter) else None

    @property
    def is_in_place(self) -> bool:
        # The underscore in operator.and_ only sets it apart from the keyword.
        has_suffix = name_of(self.function) == f"{self.name}_" and self.name not in ("and", "or")
        return bool(self.is_augmented or has_suffix or self.kwargs.get("inplace") or self.kwargs.get("out") is not None)

    @property
    def tells_shape(self) -> bool:
        return self.name in _SHAPE_QUERIES or (self.name == "getattr" and self.args[1] not in _TENSOR_ATTRIBUTES)

    @property
    def is_cast(self) -> bool:
        return self.name in (*_CASTS, "long", "int", "short", "char", "byte")

    @property
    def is_neutral(self) -> bool:
        """Whether it is dropout, or a move to another device or precision."""
        if self.name not in _CASTS:
            return "dropout" in self.name
        return not any(
            not each.is_floating_point if isinstance(each, torch.dtype) else _INTEGER_TYPES.search(each)
            for each in self._targets
            if isinstance(each, torch.dtype | str)
        )

    @property
    def _targets(self) -> list[Any]:
        """What a cast is to, with a tensor's dtype in place of the tensor."""
        return [getattr(each, "dtype", each) for each in (*self.args[1:], *self.kwargs.values())]

    @property
    def changes_dtype(self) -> bool:
        return self.name not in ("to", "cpu", "cuda") or any(isinstance(each, torch.dtype) for each in self._targets)

    def operands(self, kind: type[Operand]) -> list[Operand]:
        found: list[Operand] = []
        self.replaced(kind, found.append)
        return found

    def replaced(self, kind: type[Operand], change: Callable[[Operand], Any]) -> "Call":
        """The same call, with something else in place of each argument of this kind."""
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda each: change(each) if isinstance(each, kind) else each
        )
        return self._replace(args=tuple(args), kwargs=dict(kwargs))

    def run(self) -> Any:
        return call(self.function, self.args, self.kwargs)

    def run_neutrally(self) -> Any:
        """A neutral call leaves its tensor on the CPU, and in float64 unless that holds integers and only moves."""
        if self.name in ("embedding", "one_hot") and self.args:
            # The rows that a module is read with are random numbers.
            ids = self.subject.long() % len(self.weight) if self.weight is not None else self.subject.long()
            return self._replace(args=(ids, *self.args[1:])).run()
        if self.is_neutral:
            return self.subject.double() if self.changes_dtype else self.subject
        # A constant that the module makes on the spot may be in float32.
        is_mixed = {torch.float32, torch.float64} <= {each.dtype for each in self.operands(Tensor)}
        if is_mixed and not self.is_in_place and self.name != "__setitem":
            return self.replaced(Tensor, lambda each: each.double() if each.is_floating_point() else each).run()
        return self.run()
