"""What each of torch's elementwise operations is in generated code. The arguments are those of the ATen operator."""

import math
from collections.abc import Callable
from functools import partial

from .code import Operand, Value
from .functions import atan2, exp, expm1, from_c_library, hypot, sqrt, tanh


def _power(x: Value, exponent: Value) -> Value:
    halves = None if exponent.constant is None else 2 * abs(exponent.constant)
    if halves is None or halves % 1 or halves > 16:
        return from_c_library("pow", x, exponent)
    result = math.prod([x] * int(halves // 2), start=sqrt(x) if halves % 2 else x.like(1))
    return 1 / result if exponent.constant is not None and exponent.constant < 0 else result


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else x.at_least(min)
    return x if max is None else x.at_most(max)


def _sign(x: Value) -> Value:
    return (x > 0).where(1, (x < 0).where(-1, 0))


def _is_nan(x: Value) -> Value:
    return x.compare("!=", x)


def _other_leg(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    return lambda x, y: x.compare(relation, y)


_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_IN_C_LIBRARY = [
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
]

#: Their tensors are all vectors of reals. A truth value is 1 or 0.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "maximum": lambda x, y: _is_nan(y).where(y, x.at_least(y)),
    "minimum": lambda x, y: _is_nan(y).where(y, x.at_most(y)),
    "relu": lambda x: x.at_least(0),
    "threshold_backward": lambda gradient, x, threshold: (x > threshold).where(gradient, 0),
    "pow": _power,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "hypot": hypot,
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "tanh_backward": lambda gradient, result: gradient * (1 - result * result),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "sigmoid_backward": lambda gradient, result: gradient * result * (1 - result),
    "atan2": atan2,
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, _other_leg(x)),
    "acos": lambda x: atan2(_other_leg(x), x),
    **{name: partial(from_c_library, name) for name in _IN_C_LIBRARY},
    **{name: _comparison(relation) for name, relation in _RELATIONS.items()},
    "isnan": _is_nan,
    "where": lambda condition, x, y: _holds(condition).where(x, y),
    "masked_fill": lambda x, condition, y: _holds(condition).where(y, x),
    "copy": lambda x, source: source,
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda x, y: _holds(x) & _holds(y)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda x, y: _holds(x) | _holds(y)),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: ~_holds(x)),
}


def _holds(x: Value) -> Value:
    return x.compare("!=", 0)
