"""The elementary functions of vectors, against mpmath."""

import math

import mpmath
import pytest
import torch

from .support import elementwise

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_within_roundings(function, exact, roundings, *inputs):
    limits = torch.finfo(inputs[0].dtype)
    with mpmath.workdps(50):
        for ours, *point in zip(elementwise(function, *inputs).tolist(), *(x.tolist() for x in inputs), strict=True):
            expected = exact(*map(mpmath.mpf, point))
            assert abs(ours - expected) <= roundings * limits.eps * max(abs(expected), limits.tiny), point


def test_the_arctangent(dtype):
    angles = torch.cat([torch.linspace(-3.1, 3.1, 500), torch.logspace(-30, 0, 200), torch.arange(9) * math.pi / 8])
    assert_within_roundings(torch.atan2, mpmath.atan2, 2, (3 * angles.sin()).to(dtype), (3 * angles.cos()).to(dtype))


@pytest.mark.parametrize(("name", "roundings"), [("exp", 2), ("expm1", 3), ("tanh", 3)])
def test_exponentials_from_underflow_to_overflow(name, roundings, dtype):
    reach, small = math.log(torch.finfo(dtype).max), torch.logspace(-30, 1, 300)
    x = torch.cat([torch.linspace(-1.2 * reach, 0.999 * reach, 500), small, -small]).to(dtype)
    assert_within_roundings(getattr(torch, name), getattr(mpmath, name), roundings, x)


def test_the_hypotenuse_neither_overflows_nor_underflows(dtype):
    reach = 0.95 * math.log10(torch.finfo(dtype).max)
    scale = torch.logspace(-reach, reach, 300)
    assert_within_roundings(torch.hypot, mpmath.hypot, 2, *(scale * torch.randn(2, 300)).to(dtype))


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "sqrt", "relu", "hypot", "maximum", "minimum", "atan2"])
def test_zeros_infinities_and_nan_are_torchs(name, dtype):
    special = [0.0, -0.0, 1.0, -1.0, math.nan, *([] if name == "atan2" else [math.inf, -math.inf])]
    inputs = torch.cartesian_prod(*[torch.tensor(special, dtype=dtype)] * 2).T.contiguous()
    if name == "hypot":
        # For an infinity beside a NaN, the C standard gives the infinity.
        inputs = inputs[:, ~(inputs.isnan().any(0) & inputs.isinf().any(0))]
    function, inputs = getattr(torch, name), inputs[: 1 + (name in ("hypot", "maximum", "minimum", "atan2"))]
    torch.testing.assert_close(elementwise(function, *inputs), function(*inputs), equal_nan=True)
