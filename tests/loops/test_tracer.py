"""Torch formulas as generated code, against torch itself."""

import numpy as np
import pytest
import torch

from gp_deker._engine.jit import tracer
from gp_deker._engine.jit.operations import OPERATIONS

from .support import elementwise

UNARY = """neg reciprocal abs sign sgn relu sqrt rsqrt exp expm1 tanh sigmoid atan asin acos log log2 log10 log1p sin
    cos tan sinh cosh asinh atanh erf erfc"""
BINARY = "add sub rsub mul div maximum minimum pow hypot atan2"


def through_a_view(x, y):
    both = torch.stack([x, y])
    both[0].mul_(y).add_(2)
    return both.sum(0)


def filled_in(x, y):
    both = x.new_zeros(1, 2)
    both += torch.cat([x, y], dim=-1)
    both[:, 1:] = x * y
    return (both * x.new_tensor([2.0, 3.0])).sum(-1, keepdim=True)


def compared(x, y):
    masks = [(x < y) & (x > 0.2), (x <= 0.5) | (y >= 0.5), ~(x == y), (x != y).logical_and(y > 0.3), y.isnan()]
    masks += [(x > 0.4).logical_or(y > 0.6).logical_not()]
    return sum(2**place * mask.to(x.dtype) * x for place, mask in enumerate(masks))


FORMULAS = {
    "unary": lambda x, y: sum((place + 1) * getattr(torch, name)(x) for place, name in enumerate(UNARY.split())),
    "binary": lambda x, y: sum((place + 1) * getattr(torch, name)(x, y) for place, name in enumerate(BINARY.split())),
    "signs": lambda x, y: (x - y).abs() + (x - y).sign() * x + (x - y).relu() + torch.atan2(x - 0.5, y - 0.5),
    "powers": lambda x, y: sum(x**power for power in (0, 1, 2, 3, -2, 0.5, -1.5, 0.3, 11)) + 2**y + (1 + y).acosh(),
    "factors": lambda x, y: x.add(y, alpha=2) * x.sub(y, alpha=3) * torch.rsub(x, 1, alpha=4) + x.lerp(y, 0.3),
    "fused": lambda x, y: x.addcmul(x, y, value=2) * y.addcdiv(x, y, value=3),
    "clamps": lambda x, y: x.clamp(0.3, 0.6) + y.clamp_min(0.5) + 2 * x.clamp_max(0.5) + 3 * y.clamp(max=0.4),
    "choices": lambda x, y: torch.where(x > y, x, 0.5) + y.masked_fill(x > 0.5, 3.0),
    "norm": lambda x, y: torch.linalg.vector_norm(torch.cat([x, y], dim=-1), dim=-1, keepdim=True),
    "detached": lambda x, y: x * y.detach() + (y - y.detach()) * 3,
    **{each.__name__: each for each in (through_a_view, filled_in, compared)},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients(name, dtype):
    formula, (x, y, cotangent) = FORMULAS[name], (0.1 + 0.8 * torch.rand(3, 70)).to(dtype)
    leaves = [each.double().requires_grad_() for each in (x, y)]
    expected = torch.cat([formula(*pair) for pair in zip(*(each.view(-1, 1, 1) for each in leaves), strict=True)])
    slopes = torch.autograd.grad(expected.flatten(), leaves, cotangent.double(), materialize_grads=True)
    actual = [elementwise(formula, x, y), *elementwise(formula, x, y, cotangent=cotangent)]
    for ours, exact in zip(actual, [expected.flatten(), *slopes], strict=True):
        assert (ours - exact).abs().max() <= 20 * torch.finfo(dtype).eps * exact.abs().max()


def test_those_formulas_use_every_operation(monkeypatch):
    used = set()

    def noting(name):
        return lambda *arguments, **keywords: used.add(name) or OPERATIONS[name](*arguments, **keywords)

    monkeypatch.setattr(tracer, "OPERATIONS", {name: noting(name) for name in OPERATIONS})
    x = torch.rand(3)
    for formula in FORMULAS.values():
        elementwise(lambda x, y, formula=formula: formula(x, y), x, x, cotangent=x)
    assert used == OPERATIONS.keys()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (torch.lgamma, "uses aten.lgamma"),
        (lambda x: x if x > 0 else -x, "branches on a tensor's value"),
        (lambda x: x * torch.as_tensor(np.cos(x.numpy())), "outside torch"),
        (lambda x: x * x.tolist()[0][0], "outside torch"),
        (lambda x: x.float().double(), "uses aten._to_copy"),
        (lambda x: x.div(2, rounding_mode="floor"), "uses aten.div"),
        (lambda x: (x * torch.arange(1000)).sum(-1, keepdim=True), "over 200 numbers"),
    ],
)
def test_what_has_no_code_is_refused(formula, message):
    with pytest.raises(tracer.UnsupportedError, match=message):
        elementwise(formula, torch.rand(3))
