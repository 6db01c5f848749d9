"""Running a module's trace on stand-ins for its tensors, which gives the module's description."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

from .builder import Content, Value
from .description import Description
from .expression import Expression, call, name_of
from .places import PADDING, ROWS
from .rules import Parameters, Rules
from .tracing import NoLimitError, Scope, refuse_known, trace

# These only move elements about, or tell a tensor's shape.
_REARRANGES = re.compile(
    r"view|reshape|(view|reshape)_as|(un)?flatten|(un)?squeeze|permute|transpose|swap(axes|dims)|move(dim|axis)|t"
    r"|contiguous|clone|getitem|narrow|select|flip|roll|pad|getattr|size|dim|numel"
)
_DOES_NOTHING = re.compile(r"\w*dropout\w*|to|float|double|type|type_as")
_POOLS = re.compile(r"(adaptive_)?avg_pool([12])d")
_SIGNS_OF_SUMS = {"add": 1, "sub": -1, "subtract": -1}


class Reading(NamedTuple):
    description: Description
    #: For each of the description's layers of weights.
    parameters: list[Parameters]


@torch.no_grad()
def read_module(module: nn.Module, input_shape: tuple[int, ...]) -> Reading:
    graph, root = trace(module)
    rules = Rules(input_shape, Scope("", type(module)))
    results: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        rules.scope = node.meta["scope"]
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
        try:
            if node.op == "placeholder":
                numbers = torch.arange(ROWS * torch.Size(input_shape).numel(), device="cpu")
                results[node] = rules.value(None, numbers.view(ROWS, *input_shape))
            elif node.op == "get_attr":
                results[node] = operator.attrgetter(node.target)(root)
            elif node.op == "output":
                description, places = rules.finish(rules.output(args[0]))
            else:
                results[node] = _Call(node.meta.get("activation", node.target), tuple(args), dict(kwargs)).run(rules)
        except NoLimitError as error:
            raise rules.scope.refusal(error) from None
        except (RuntimeError, IndexError, TypeError, AssertionError) as error:
            raise rules.scope.refusal(
                f"fails on inputs of shape {input_shape} ({error}). Check input_shape."
            ) from error
    return Reading(description, [rules.parameters[place] for place in places if place in rules.parameters])


class _Call(NamedTuple):
    function: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, rules: Rules) -> Any:
        values: list[Value] = []
        self._with(values.append)
        if not values:
            return call(*self)
        first, name = values[0], name_of(self.function).rstrip("_")
        # In `constant.type_as(x)`, this is not the value.
        subject = self.args[0] if self.args else first
        if name == "detach" or (name == "getattr" and self.args[1] == "data"):
            raise NoLimitError("stops the gradient, which the tangent kernel cannot follow. Freeze parameters instead.")
        if name == "getattr" and self.args[1] == "dtype":
            return torch.float64
        rounds = any(isinstance(each, torch.dtype) and not each.is_floating_point for each in self.args)
        if _DOES_NOTHING.fullmatch(name) and not rounds:
            return subject
        if _REARRANGES.fullmatch(name) and subject is first and (len(values) == 1 or name.endswith("_as")):
            return self._rearranged(first, name)
        if (rule := self._layer_rule(rules, name, first)) is not None:
            return rule()
        try:
            result = self._arithmetic(rules, name, values)
        except NoLimitError:
            refuse_known(name)
            raise
        if self.kwargs.get("inplace") or name_of(self.function).endswith("_"):
            _overwrite(first, result)
            return first
        return result

    def _layer_rule(self, rules: Rules, name: str, first: Value) -> Callable[[], Value] | None:
        if pool := _POOLS.fullmatch(name):
            return partial(rules.pooling, first, lambda x: call(*self._with(lambda _: x)), int(pool[2]))
        by_name: dict[str, Callable[..., Value]] = {
            "linear": rules.linear,
            "conv1d": rules.convolution,
            "conv2d": rules.convolution,
            "layer_norm": rules.layer_norm,
            "mean": partial(rules.average, power=1),
            "sum": partial(rules.average, power=0),
        }
        return partial(by_name[name], *self.args, **self.kwargs) if name in by_name else None

    def _rearranged(self, value: Value, name: str) -> Any:
        on_numbers = self._with(lambda each: each.numbers)
        result = _padded(*on_numbers.args, **on_numbers.kwargs) if name == "pad" else call(*on_numbers)
        if not isinstance(result, Tensor):
            return result
        is_view = result.untyped_storage().data_ptr() == value.numbers.untyped_storage().data_ptr()
        return Value(value.content if is_view else Content(**vars(value.content)), result)

    def _arithmetic(self, rules: Rules, name: str, values: list[Value]) -> Value:
        first = values[0]
        if all(each.content.node == first.content.node and torch.equal(each.numbers, first.numbers) for each in values):
            _, args, kwargs = self._with(lambda each: each.content.expression)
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

    def _with(self, change: Callable[[Value], Any]) -> "_Call":
        """The same call, with something else in place of each value."""
        args, kwargs = map_aggregate(self[1:], lambda each: change(each) if isinstance(each, Value) else each)
        return _Call(self.function, tuple(args), dict(kwargs))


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


def _overwrite(target: Value, result: Value) -> None:
    """What a call has done in place, all views of the tensor see."""
    numbers = target.numbers
    if numbers.nbytes != numbers.untyped_storage().nbytes() or not torch.equal(numbers, result.numbers):
        raise NoLimitError("changes a part of a tensor in place. Use the form that returns a new tensor.")
    vars(target.content).update(vars(result.content))
