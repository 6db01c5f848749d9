"""Linear and convolution layers give their Jacobians in factors, on the quickest way that suits the module."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gp_deker import EmpiricalNTKernel, finite
from gp_deker._jacobians import differentiator
from gp_deker._jacobians.factors import Jacobian
from gp_deker.finite._modules import linearize, trained_names

from ..modules.support import Written
from ..support import LargestTensor, assert_matches, dense
from .test_own_modules import jacobian


def ending(layer, features):
    return nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(features, 2))


def in_sorted_order(x, layer):
    order = x[:, 0].argsort()
    return layer(x[order]).tanh()[order.argsort()]


def input_changed_later(x, layer):
    result = layer(x)
    return result * x.mul_(2)


def with_a_norm(layer, features):
    return nn.Sequential(*ending(layer, features), nn.Linear(2, 3), nn.LayerNorm(3))


#: Each with the shape of one input, and the way that it takes.
CASES = {
    "many positions": (lambda: ending(nn.Conv2d(2, 3, 3, padding=1), 75), (2, 5, 5), "by_batch"),
    "few positions": (lambda: ending(nn.Conv2d(6, 3, (3, 2), stride=2), 12), (6, 5, 5), "by_batch"),
    "same, dilated": (lambda: ending(nn.Conv1d(9, 2, 3, padding="same", dilation=2), 6), (9, 3), "by_batch"),
    "circular": (lambda: ending(nn.Conv1d(9, 2, 3, padding=1, padding_mode="circular"), 6), (9, 3), "by_batch"),
    "volume": (lambda: ending(nn.Conv3d(2, 2, 2, bias=False), 4), (2, 2, 2, 3), "by_batch"),
    "short sequence": (lambda: ending(nn.Linear(20, 2), 6), (3, 20), "by_batch"),
    "flattened positions": (
        lambda: Written(lambda x, a: a(x.flatten(0, 1)).tanh().view(len(x), -1), nn.Linear(20, 2)),
        (3, 20),
        "by_batch",
    ),
    "keywords": (
        lambda: Written(lambda x, a: F.linear(x, bias=a.bias, weight=a.weight), nn.Linear(3, 2)),
        (3,),
        "by_batch",
    ),
    "an unused result": (
        lambda: Written(lambda x, a, b: (a(x), b(x))[1], nn.Linear(3, 2), nn.Linear(3, 2)),
        (3,),
        "by_batch",
    ),
    "groups": (lambda: ending(nn.Conv1d(4, 2, 2, groups=2), 4), (4, 3), "by_vmap"),
    "norm": (lambda: with_a_norm(nn.Conv2d(6, 3, 3, stride=2), 12), (6, 5, 5), "by_vmap"),
    "positions first": (
        lambda: Written(lambda x, a: a(x.transpose(0, 1)).tanh().cumsum(0).sin().sum(0), nn.Linear(60, 2)),
        (5, 60),
        "by_vmap",
    ),
    "sorted rows": (lambda: Written(in_sorted_order, nn.Linear(3, 2)), (3,), "by_vmap"),
    "a layer on a constant": (
        lambda: Written(lambda x, a: x * a(torch.ones(5, 3)).sum(0), nn.Linear(3, 3)),
        (3,),
        "by_vmap",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_jacobian_and_its_products(name):
    build, shape, way = CASES[name]
    module, x = build(), torch.randn(5, *shape)
    expected = jacobian(module, x)
    differentiate = differentiator.Differentiator(linearize(module, trained_names(module, "all", x)), x)
    outputs, own = differentiate(x)
    assert differentiate.plan(x).ways[0].__name__ == way
    assert_matches(outputs, module(x).detach())
    assert_matches(own.dense, expected)
    multiplied_out = Jacobian.of_dense(expected, [each.numel() for each in module.parameters()])
    for left, right in [(own, own), (own, multiplied_out), (multiplied_out, own)]:
        assert_matches(left.times(right.rows(slice(2))), torch.inner(expected, expected[:2]))
        assert_matches(left.paired(right), expected @ expected.mT)
    kernel, rows = EmpiricalNTKernel(module, shape), x[:2].flatten(1).requires_grad_()
    assert torch.autograd.gradcheck(lambda z: dense(kernel, z), rows, fast_mode=True)


def test_many_outputs_meet_a_matrix_of_weights_once():
    module, x = nn.Linear(100, 8), torch.randn(40, 100)
    own = differentiator.Differentiator(linearize(module, ["weight", "bias"]), x)(x).jacobian
    directions, expected = torch.randn(3, 1, 808), jacobian(module, x)
    with LargestTensor() as largest:
        actual = own.times(Jacobian.of_dense(directions, [800, 8]))
    assert largest.size <= x.numel()
    assert_matches(actual, torch.inner(expected, directions))


def test_a_layers_input_may_be_changed_after_it():
    module, x = Written(input_changed_later, nn.Linear(3, 3)), torch.randn(4, 3)
    twin = Written(lambda x, layer: layer(x) * 2 * x, *module.layers)
    assert_matches(finite.empirical_ntk(module, x), finite.empirical_ntk(twin, x))


def test_a_convolution_on_few_positions_never_holds_rows_times_weights():
    module, x = ending(nn.Conv2d(32, 64, 3, padding=1), 256), torch.randn(30, 32, 2, 2)
    with LargestTensor() as largest:
        finite.empirical_ntk(module, x)
    assert largest.size < 30 * module[0].weight.numel() / 5


ROWS_SEEN = []


def counted(x):
    ROWS_SEEN.append(len(x))
    return x


def test_each_row_runs_once_for_a_matrix_of_many_blocks(monkeypatch):
    monkeypatch.setattr(differentiator, "_GRADIENTS_IN_A_BLOCK", 20)
    module, x = nn.Sequential(Written(counted), nn.Linear(3, 1)), torch.randn(100, 3)
    ROWS_SEEN.clear()
    assert_matches(finite.empirical_ntk(module, x), x @ x.T + 1)
    assert 100 <= sum(ROWS_SEEN) < 120
