"""Elementary functions of vectors. The C library takes one number at a time, which is far slower."""

import itertools
import math
from collections.abc import Sequence

import torch
from llvmlite import ir

from .code import INTEGER, Value

# Chebyshev fits of (atan(t)/t - 1)/t² as a polynomial in t², for |t| ≤ tan(π/8). Relative errors: 3e-9 and 6e-18.
_ARCTANGENT = {
    torch.float32: (
        -0.33333331760434554,
        0.1999954031495797,
        -0.14263949753605723,
        0.10743668324830098,
        -0.06451718869358958,
    ),
    torch.float64: (
        -0.3333333333333333,
        0.19999999999995516,
        -0.14285714284665682,
        0.11111111015187018,
        -0.0909090457530649,
        0.07692183125376892,
        -0.06664510525508936,
        0.05858140904866328,
        -0.050854078345894844,
        0.03923044778479309,
        -0.019175404711104935,
    ),
}
# The Taylor series of exp is exact to rounding at this degree, for arguments up to ln(2)/2.
_EXPONENTIAL_DEGREE = {torch.float32: 7, torch.float64: 13}
# ln 2 as a sum. The first part is so short that its multiples are exact in either dtype.
_LOG_TWO = (0.693359375, -2.1219444005469058e-4)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def hypot(x: Value, y: Value) -> Value:
    small, large = _sorted(abs(x), abs(y))
    ratio = large.compare("==", small).where(1, small / large)
    return large * sqrt(1 + ratio * ratio)


def atan2(y: Value, x: Value) -> Value:
    """For finite arguments."""
    small, large = _sorted(abs(x), abs(y))
    # Past π/8 the angle is measured from the diagonal.
    past = small > math.tan(math.pi / 8) * large
    ratio = (small - past.where(large, 0)) / (large + past.where(small, torch.finfo(x.code.dtype).tiny))
    square = ratio * ratio
    angle = ratio + past.where(math.pi / 4, 0) + ratio * square * _polynomial(_ARCTANGENT[x.code.dtype], square)
    angle = (abs(x) < abs(y)).where(math.pi / 2 - angle, angle)
    return (_bits(x) < 0).where(math.pi - angle, angle).intrinsic("copysign", y)


def exp(x: Value) -> Value:
    rest, power = _reduce(x)
    # In two halves, the power also reaches results that underflow or overflow.
    half = (power * 0.5).intrinsic("rint")
    return (1 + rest) * _two_to_the(half) * _two_to_the(power - half)


def expm1(x: Value) -> Value:
    rest, power = _reduce(x)
    return power.compare("==", 0).where(rest, exp(x) - 1)


def tanh(x: Value) -> Value:
    decay = expm1(-2 * abs(x))
    return (x < 0).where(decay, -decay) / (2 + decay)


def from_c_library(name: str, *arguments: Value) -> Value:
    """For the functions that none of our own formulas needs."""
    code = arguments[0].code
    result = code.vector(0)
    for place in map(INTEGER, range(code.size)):
        numbers = [code.write("extract_element", each, place) for each in arguments]
        number = code.call(name + "f" * (code.dtype == torch.float32), code.real, numbers)
        result = code.write("insert_element", result, number, place)
    return result


def _sorted(x: Value, y: Value) -> tuple[Value, Value]:
    is_sorted = x < y
    return is_sorted.where(x, y), is_sorted.where(y, x)


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """The even and the odd powers are summed apart, so that half the steps need not wait for the others."""
    square, even, odd = x * x, x.like(0), x.like(0)
    for low, high in reversed(list(itertools.zip_longest(coefficients[::2], coefficients[1::2], fillvalue=0))):
        even, odd = even * square + low, odd * square + high
    return even + odd * x


def _bits(x: Value) -> Value:
    return x.code.write("bitcast", x, ir.VectorType(ir.IntType(8 * x.code.dtype.itemsize), x.code.size))


def _reduce(x: Value) -> tuple[Value, Value]:
    """``rest`` and a whole ``power`` such that ``exp(x) = (1 + rest)·2^power``."""
    reach = -1.5 * math.log(torch.finfo(x.code.dtype).tiny)
    x = x.at_least(-reach).at_most(reach)
    power = (x * (1 / math.log(2))).intrinsic("rint")
    small = x - power * _LOG_TWO[0] - power * _LOG_TWO[1]
    series = [1 / math.factorial(order) for order in range(1, _EXPONENTIAL_DEGREE[x.code.dtype] + 1)]
    return small * _polynomial(series, small), power


def _two_to_the(power: Value) -> Value:
    code, limits = power.code, torch.finfo(power.code.dtype)
    fraction_bits, bias = round(-math.log2(limits.eps)), round(1 - math.log2(limits.tiny))
    # The sum has the exponent field in its lowest bits, from where a shift moves it into place.
    bits = _bits(power + (2.0**fraction_bits + bias))
    return code.write("bitcast", code.write("shl", bits, bits.like(fraction_bits)), code.vector_type)
