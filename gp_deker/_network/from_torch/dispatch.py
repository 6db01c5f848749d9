"""Which rule gives a call its meaning in the limit."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import norms
from . import branches, matrices, tables
from .calls import Call
from .expression import Expression
from .normalization import batch_norm, over_channels, scale_channels
from .places import PADDING
from .refusals import CHANGES_A_PART, NoLimitError, refuse_known
from .rules import Rules
from .symbols import Content, Symbol

#: The rule for each of torch's layers, by the name of its function. Elementwise functions need none.
RULES: dict[str, Callable[..., Symbol]] = {
    "linear": matrices.linear,
    **{f"conv{rank}d": Rules.convolution for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": Rules.transposed_convolution for rank in (1, 2, 3)},
    "embedding": tables.embedding,
    **{
        name: partial(Rules.pooling, function=getattr(nn.functional, name), dimensions=rank)
        for rank in (1, 2, 3)
        for name in (f"avg_pool{rank}d", f"adaptive_avg_pool{rank}d")
    },
    "interpolate": partial(Rules.pooling, function=nn.functional.interpolate),
    "mean": partial(Rules.average, power=1),
    "sum": partial(Rules.average, power=0),
    **dict.fromkeys(["matmul", "mm", "bmm", "_sparse_mm"], matrices.matmul),
    "cumsum": matrices.cumsum,
    "einsum": matrices.einsum,
    "layer_norm": partial(over_channels, read=norms.layer_norm),
    "rms_norm": partial(over_channels, read=norms.rms_norm),
    "group_norm": partial(over_channels, read=norms.group_norm),
    "batch_norm": batch_norm,
    **dict.fromkeys(["cat", "concat", "concatenate"], branches.concatenate),
    "glu": branches.gate,
    "one_hot": tables.one_hot,
}
# These only move elements about.
_RESHAPES = "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"
_REORDERS = "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "getattr", "flip", "roll"
_REPEATS = "expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "clone"
_PICKS = "getitem", "narrow", "select", "index_select", "chunk", "split", "tensor_split", "unbind"
_REARRANGES = *_RESHAPES, *_REORDERS, *_REPEATS, *_PICKS, "pad"
_SIGNS_OF_SUMS = {"add": 1, "sub": -1, "subtract": -1}
_PRODUCTS, _QUOTIENTS = ("mul", "multiply"), ("truediv", "div", "divide")
_STOPS_THE_GRADIENT = "stops the gradient, which the tangent kernel cannot follow. Freeze parameters instead."


def meaning_of(call: Call, rules: Rules) -> Symbol | tuple[Symbol, ...]:
    """For a call with values in place of its tensors."""
    if call.name == "getattr" and call.args[1] == "data":
        raise NoLimitError(_STOPS_THE_GRADIENT)
    if call.name == "__setitem":
        raise NoLimitError(CHANGES_A_PART)
    if call.kwargs.get("out") is not None:
        raise NoLimitError(f"uses {call.name} with out=. Use the form that returns a new tensor.")
    try:
        return _in_the_limit(call, rules)
    except NoLimitError:
        if not all(rules.is_inputs(each.content.node) for each in call.operands(Symbol)):
            raise
        if call.weight is not None:
            # Weights can read any layout of a fresh copy.
            copied = call.replaced(Symbol, lambda each: rules.inputs(rules.tape.add("clone", rules.recorded(each))))
            return _in_the_limit(copied, rules)
        # The gains of norms count as frozen.
        trains = any(each.requires_grad for each in call.operands(Tensor)) and not call.name.endswith("_norm")
        if trains or call.name == "one_hot":
            raise
    return _as_preprocessing(call, rules)


def _in_the_limit(call: Call, rules: Rules) -> Symbol | tuple[Symbol, ...]:
    values, name = call.operands(Symbol), call.name
    first = values[0]
    if name == "detach" and not rules.is_inputs(first.content.node):
        raise NoLimitError(_STOPS_THE_GRADIENT)
    if call.is_neutral and call.changes_dtype and not rules.tape.blocks[first.content.block].is_floating_point():
        return rules.inputs(rules.tape.add("double", rules.recorded(first)))
    if call.is_neutral or name == "detach":
        return first
    if name == "getattr" and call.args[1] in ("real", "imag"):
        raise NoLimitError("has complex activations. Keep them real.")
    if call.is_cast:
        raise NoLimitError(f"casts to whole numbers with {name}. Keep the activations in floating point.")
    if name in _REARRANGES and call.subject is first and (len(values) == 1 or name.endswith("_as")):
        return _rearranged(call, first, name)
    if name in RULES:
        return RULES[name](rules, *call.args, **call.kwargs)
    try:
        return _arithmetic(call, rules, name, values)
    except NoLimitError:
        refuse_known(name)
        raise


def _as_preprocessing(call: Call, rules: Rules) -> Symbol | tuple[Symbol, ...]:
    function, args, kwargs, _ = call.replaced(Symbol, rules.recorded)
    result = rules.tape.add(function, *args, **kwargs)
    if isinstance(result, tuple):
        return tuple(map(rules.inputs, result))
    # A cast of the inputs themselves says that they are ids. After arithmetic it rounds, as into bins.
    if call.is_cast and args[0].block == 0 and rules.tape.blocks[result.block].dtype != torch.bool:
        result = rules.tape.add(function, rules.tape.add_ids(args[0]), *args[1:], **kwargs)
    return rules.inputs(result)


def _rearranged(call: Call, value: Symbol, name: str) -> Symbol | tuple[Symbol, ...]:
    def holding(numbers: Tensor) -> Symbol:
        is_view = numbers.untyped_storage().data_ptr() == value.numbers.untyped_storage().data_ptr()
        return Symbol(value.content if is_view else Content(**vars(value.content)), numbers)

    on_numbers = call.replaced(Symbol, lambda each: each.numbers)
    result = _padded(*on_numbers.args, **on_numbers.kwargs) if name == "pad" else on_numbers.run()
    return holding(result) if isinstance(result, Tensor) else tuple(map(holding, result))


def _arithmetic(call: Call, rules: Rules, name: str, values: list[Symbol]) -> Symbol:
    first, tensors = values[0], [each for each in call.operands(Tensor) if each.numel() > 1]
    if tensors and len(values) == 1 and name in (*_PRODUCTS, *_QUOTIENTS, "add") and not call.kwargs:
        return _with_tensor(call, rules, first, tensors[0])
    if all(first.has_same_units(each) for each in values):
        _, args, kwargs, _ = call.replaced(Symbol, lambda each: each.content.expression)
        constant = partial(_as_constant, name)
        expression = Expression(
            call.function, tuple(map(constant, args)), tuple((key, constant(each)) for key, each in kwargs.items())
        )
        if not expression.is_elementwise():
            raise NoLimitError(f"uses {name}, which is neither elementwise nor a supported layer. Leave it out.")
        return rules.elementwise(first, expression)
    if name in _PRODUCTS:
        return branches.multiply(rules, *values)
    if name not in _SIGNS_OF_SUMS:
        raise NoLimitError(f"joins two branches with {name}. Add them, multiply them or concatenate them.")
    factor, second = _SIGNS_OF_SUMS[name] * call.kwargs.get("alpha", 1), values[1]
    if factor != 1:
        second = rules.elementwise(second, Expression(operator.mul, (second.content.expression, factor)))
    return branches.add(rules, first, second)


def _with_tensor(call: Call, rules: Rules, branch: Symbol, tensor: Tensor) -> Symbol:
    """A table of positions, a gain or a shift for each channel, or a gain for each position."""
    rules.check_hidden(branch)
    rules.derived.append(tensor)
    if call.name == "add":
        table = tables.positions(rules, branch, tensor)
        return scale_channels(rules, branch, None, tensor) if table is None else branches.add(rules, branch, table)
    if call.name in _QUOTIENTS and not (call.subject is branch and tensor.all()):
        raise NoLimitError("divides by a branch or by zero. Multiply by constants.")
    gains = tensor.reciprocal() if call.name in _QUOTIENTS else tensor
    try:
        return scale_channels(rules, branch, gains)
    except NoLimitError:
        if gains.numel() not in gains.shape or tensor.requires_grad:
            raise
    return matrices.scale_positions(rules, branch, gains)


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
            f"uses {name} with a parameter or a tensor of its own. Keep parameters in torch's layers, and use "
            "plain numbers elsewhere."
        )
    return argument.item()
