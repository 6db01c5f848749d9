"""One call that a module's ``forward`` makes, and what it means in the limit."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from ..pointwise import Normalize
from .builder import Content, Symbol
from .expression import Expression, call, name_of
from .places import PADDING
from .refusals import NoLimitError, refuse_known
from .rules import Rules

#: The rule for each of torch's layers, by the name of its function. Elementwise functions need none.
RULES: dict[str, Callable[..., Symbol]] = {
    "linear": Rules.linear,
    "conv1d": Rules.convolution,
    "conv2d": Rules.convolution,
    "avg_pool1d": partial(Rules.pooling, function=nn.functional.avg_pool1d, dimensions=1),
    "avg_pool2d": partial(Rules.pooling, function=nn.functional.avg_pool2d, dimensions=2),
    "adaptive_avg_pool1d": partial(Rules.pooling, function=nn.functional.adaptive_avg_pool1d, dimensions=1),
    "adaptive_avg_pool2d": partial(Rules.pooling, function=nn.functional.adaptive_avg_pool2d, dimensions=2),
    "mean": partial(Rules.average, power=1),
    "sum": partial(Rules.average, power=0),
    "layer_norm": partial(Rules.over_channels, read=Normalize.from_torch),
}
# These only move elements about.
_RESHAPES = "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"
_REORDERS = "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "getattr", "flip", "roll"
_REARRANGES = *_RESHAPES, *_REORDERS, "clone", "getitem", "narrow", "select", "pad"
_SHAPE_QUERIES = "size", "dim", "numel"
_CASTS = "to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "type_as"
_INTEGER_TYPES = re.compile(r"(Long|Int|Short|Char|Byte|Bool)Tensor")
_SIGNS_OF_SUMS = {"add": 1, "sub": -1, "subtract": -1}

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
        """That of a linear layer or a convolution, and otherwise ``None``."""
        if self.name not in ("linear", "conv1d", "conv2d"):
            return None
        return self.args[1] if len(self.args) > 1 else self.kwargs["weight"]

    @property
    def is_in_place(self) -> bool:
        # The underscore in operator.and_ only sets it apart from the keyword.
        has_suffix = name_of(self.function) == f"{self.name}_" and self.name not in ("and", "or")
        return bool(self.is_augmented or has_suffix or self.kwargs.get("inplace") or self.kwargs.get("out") is not None)

    @property
    def tells_shape(self) -> bool:
        return self.name in _SHAPE_QUERIES or (self.name == "getattr" and self.args[1] not in ("T", "mT", "data"))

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
        if not self.is_neutral:
            return self.run()
        is_move = self.name in ("to", "cpu", "cuda") and not any(isinstance(t, torch.dtype) for t in self._targets)
        return self.subject if is_move else self.subject.double()

    def meaning(self, rules: Rules) -> Symbol:
        """For a call with values in place of its tensors."""
        values, name = self.operands(Symbol), self.name
        first = values[0]
        if name == "detach" or (name == "getattr" and self.args[1] == "data"):
            raise NoLimitError("stops the gradient, which the tangent kernel cannot follow. Freeze parameters instead.")
        if self.kwargs.get("out") is not None:
            raise NoLimitError(f"uses {name} with out=. Use the form that returns a new tensor.")
        if self.is_neutral:
            return first
        if name in (*_CASTS, "long", "int", "short", "char", "byte"):
            raise NoLimitError(f"casts to whole numbers with {name}. Keep the activations in floating point.")
        if name in _REARRANGES and self.subject is first and (len(values) == 1 or name.endswith("_as")):
            return self._rearranged(first, name)
        if name in RULES:
            return RULES[name](rules, *self.args, **self.kwargs)
        try:
            return self._arithmetic(rules, name, values)
        except NoLimitError:
            refuse_known(name)
            raise

    def _rearranged(self, value: Symbol, name: str) -> Symbol:
        on_numbers = self.replaced(Symbol, lambda each: each.numbers)
        result = _padded(*on_numbers.args, **on_numbers.kwargs) if name == "pad" else on_numbers.run()
        is_view = result.untyped_storage().data_ptr() == value.numbers.untyped_storage().data_ptr()
        return Symbol(value.content if is_view else Content(**vars(value.content)), result)

    def _arithmetic(self, rules: Rules, name: str, values: list[Symbol]) -> Symbol:
        first = values[0]
        if all(each.content.node == first.content.node and torch.equal(each.numbers, first.numbers) for each in values):
            _, args, kwargs, _ = self.replaced(Symbol, lambda each: each.content.expression)
            constant = partial(_as_constant, name)
            expression = Expression(
                self.function, tuple(map(constant, args)), tuple((key, constant(each)) for key, each in kwargs.items())
            )
            if not expression.is_elementwise():
                raise NoLimitError(f"uses {name}, which is neither elementwise nor a supported layer. Leave it out.")
            return rules.elementwise(first, expression)
        if name not in _SIGNS_OF_SUMS:
            raise NoLimitError(f"joins two branches with {name}. Only their sum has a limit here, so add them.")
        factor, second = _SIGNS_OF_SUMS[name] * self.kwargs.get("alpha", 1), values[1]
        if factor != 1:
            second = rules.elementwise(second, Expression(operator.mul, (second.content.expression, factor)))
        return rules.sum(first, second)


def _padded(input: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        return nn.functional.pad(input, pad, mode)
    if value:
        raise NoLimitError(f"pads with {value}. Pad with zeros.")
    return nn.functional.pad(input, pad, value=PADDING)


def _as_constant(name: str, argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    if argument.numel() != 1 or isinstance(argument, nn.Parameter):
        raise NoLimitError(
            f"uses {name} with a parameter or a tensor of its own. Keep parameters in Linear and convolution layers, "
            "use plain numbers elsewhere, and normalise the inputs beforehand."
        )
    return argument.item()


def overwrite(target: Symbol, result: Symbol) -> bool:
    """What a call has done in place, all views of the tensor see. That cannot be told of a part of a tensor."""
    numbers = target.numbers
    is_whole = numbers.nbytes == numbers.untyped_storage().nbytes() and torch.equal(numbers, result.numbers)
    if is_whole:
        vars(target.content).update(vars(result.content))
    return is_whole
