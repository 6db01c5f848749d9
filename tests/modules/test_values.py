"""Kernels of modules against reference values, a plain recursion and the fully connected kernels."""

import random

import pytest
import torch
from torch import nn

from gp_deker import NNGPKernel, NTKernel
from gp_deker._engine import spatial_tiles, tiles
from gp_deker._engine.jit.blocks import assembly
from gp_deker._engine.jit.recorder import Recorder
from gp_deker._engine.jit.routines import Slots
from gp_deker._engine.packing import PackedRows
from gp_deker._recursions.positions import recursion
from gp_deker._recursions.recursion import Recursion
from gp_deker.activations import Elementwise

from ..support import assert_matches, dense, gradients, reference_cases, shares_loops, threads
from .support import (
    SHAPE,
    ChannelNorm,
    Residual,
    Sine,
    both_evaluations,
    both_kinds,
    both_nets,
    build,
    plain_kernels,
    pooling_net,
    rows,
)

pytestmark = shares_loops


class Matrix(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x1, x2):
        return dense(self.kernel, x1, x2)


def assert_gradcheck(kernel, x1, x2):
    """In both inputs and in every hyperparameter."""
    matrix = Matrix(kernel)
    names, parameters = zip(*matrix.named_parameters(), strict=True)

    def function(x1, x2, *values):
        return torch.func.functional_call(matrix, dict(zip(names, values, strict=True)), (x1, x2))

    leaves = [each.detach().requires_grad_() for each in (x1, x2, *parameters)]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, atol=1e-7, rtol=1e-6)


@both_evaluations
@pytest.mark.parametrize("case", reference_cases("modules"))
def test_reference_values_and_their_gradients(case, evaluation):
    options = {name: case[name] for name in ("weight_variance", "bias_variance", "parameterization")}
    module, (x1, x2) = nn.Sequential(*build(case["layers"])), (torch.tensor(case[x]).flatten(1) for x in ("x1", "x2"))
    for kind, name in ((NNGPKernel, "nngp"), (NTKernel, "ntk")):
        kernel = kind.from_module(module, case["input_shape"], evaluation=evaluation, **options)
        assert isinstance(kernel, kind)
        assert_matches(dense(kernel, x1, x2), case[name], 1e-12)
        assert_gradcheck(kernel, x1, x2)


def random_module(draw, shape):
    def convolution(channels, keeps_shape=False):
        size = draw.choice([1, 2, 3, (1, 3), (3, 2)])
        options = {"padding": "same"} if keeps_shape else {"padding": draw.choice([1, (1, 2)])}
        if not keeps_shape:
            options["stride"] = draw.choice([1, 1, 2, (2, 1)])
        options |= {"dilation": draw.choice([1, 1, 2]), "bias": draw.random() < 0.7}
        return nn.Conv2d(channels, 3, size, padding_mode=draw.choice(["zeros", "circular", "reflect"]), **options)

    def pooling():
        if draw.random() < 0.3:
            return nn.AdaptiveAvgPool2d((draw.randint(1, 4), draw.randint(2, 5)))
        flags = {name: draw.random() < 0.5 for name in ("ceil_mode", "count_include_pad")}
        return nn.AvgPool2d(draw.choice([2, 3, (2, 3)]), draw.choice([1, 2]), draw.choice([0, 1]), **flags)

    def activation():
        return draw.choice([nn.ReLU, nn.ReLU, Sine])()

    # Each of these takes a Gaussian input, and gives one.
    blocks = [
        lambda: [activation(), convolution(3)],
        lambda: [activation(), pooling(), convolution(3)],
        lambda: [pooling()],
        lambda: [ChannelNorm(3)],
        lambda: [Residual(activation(), convolution(3, keeps_shape=True))],
        lambda: [Residual(nn.AvgPool2d(3, 1, 1), activation(), convolution(3, keeps_shape=True))],
    ]
    layers = [*([pooling()] if draw.random() < 0.2 else []), convolution(shape[0])]
    layers += [layer for _ in range(3) for layer in draw.choice(blocks)()]
    layers += [activation(), *([nn.AdaptiveAvgPool2d(1)] if draw.random() < 0.5 else []), nn.Flatten()]
    try:
        features = nn.Sequential(*layers)(torch.zeros(1, *shape)).size(-1)
    except RuntimeError:
        return random_module(draw, shape)
    head = [nn.Linear(features, 3), *([activation(), nn.Linear(3, 1)] if draw.random() < 0.5 else [])]
    return nn.Sequential(*layers, *head)


@pytest.fixture
def small_groups(monkeypatch):
    """Small images are cut into as many blocks as large ones."""
    monkeypatch.setattr(assembly, "_GROUP_SIZE", 3)
    monkeypatch.setattr(recursion, "_EAGER_GROUP_SIZE", 12)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("seed", range(12))
def test_any_arrangement_matches_a_plain_recursion(seed):
    shape, parameterization = (2, 6, 5), ["standard", "ntk"][seed % 2]
    module, x = random_module(random.Random(seed), shape), torch.randn(3, *shape)
    for kind, expected in zip((NNGPKernel, NTKernel), plain_kernels(module, x, parameterization), strict=True):
        kernel, leaf = kind.from_module(module, shape, parameterization=parameterization), x.flatten(1).requires_grad_()
        results = []
        for kernel.evaluation in ("eager", "compiled"):
            assert_matches(gram := dense(kernel, leaf), expected, 1e-10)
            results.append(torch.cat([each.flatten() for each in gradients(gram, [leaf, *kernel.parameters()])]))
        assert_matches(*results, 1e-10)


@both_kinds
@both_evaluations
def test_a_spelled_out_network_is_the_fully_connected_kernel(kind, evaluation):
    layers = [layer for size in (4, 7, 7) for layer in (nn.Linear(size, 7), nn.ReLU())]
    options = {"weight_variance": 1.7, "bias_variance": 0.2, "evaluation": evaluation}
    ours = kind.from_module(nn.Sequential(*layers, nn.Linear(7, 1)), 4, parameterization="ntk", **options)
    plain, x = kind(depth=3, **options), torch.randn(9, 4)
    x[1], x[2], x[3], x[4] = x[0], -x[0], x[0] + 1e-9, 0
    assert isinstance(ours._recursion, Recursion)
    assert (ours.depth, ours.activation, ours._recursion.cost) == (3, plain.activation, plain._recursion.cost)
    assert_matches(dense(ours, x), dense(plain, x), 1e-14)
    for one, two in zip(*(gradients(dense(each, x), list(each.parameters())) for each in (ours, plain)), strict=True):
        assert_matches(one, two)


@both_evaluations
@pytest.mark.parametrize("activation", [nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.Softplus()], ids=repr)
def test_a_convolution_of_one_tap_is_the_mean_over_positions_of_a_plain_kernel(activation, evaluation):
    module = nn.Sequential(nn.Conv1d(2, 3, 1), activation, nn.Flatten(), nn.Linear(12, 1))
    options = {"weight_variance": 0.9, "bias_variance": 0.1}
    kernel = NTKernel.from_module(module, (2, 4), parameterization="ntk", evaluation=evaluation, **options)
    assert isinstance(kernel.activation, Elementwise) == isinstance(activation, nn.SiLU | nn.Softplus)
    x, plain = torch.randn(3, 2, 4) / 2, NTKernel(1, activation, **options)
    actual, expected = dense(kernel, x.flatten(1)), dense(plain, x.permute(2, 0, 1)).mean(0)
    assert_matches(actual, expected)
    for one, two in zip(
        gradients(actual, [*kernel.parameters()]), gradients(expected, [*plain.parameters()]), strict=True
    ):
        assert_matches(one, two, 1e-10)


@both_kinds
@both_evaluations
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_blank_regions_and_repeated_images(kind, evaluation, bias, dtype):
    x = torch.randn(6, 2, 8, 8)
    x[:3, :, :5], x[1], x[4, :, 4:], x[5] = 0, 0, x[2, :, 4:], 1
    x[3] = x[2]
    module = pooling_net(bias=bias)
    expected = plain_kernels(module, x, "standard")[kind is NTKernel]
    kernel = kind.from_module(module, (2, 8, 8), evaluation=evaluation).to(dtype)
    leaf = x.flatten(1).to(dtype).requires_grad_()
    gram, is_double = dense(kernel, leaf), dtype == torch.float64
    assert_matches(gram, expected, 1e-7 if is_double else 1e-4)
    assert_matches(gram[2], gram[3], 10 * torch.finfo(dtype).eps)
    assert torch.linalg.eigvalsh(gram.double())[0] > -10 * torch.finfo(dtype).eps * gram.max()
    assert all(each.abs().max() < 1e3 for each in gradients(gram, [leaf, *kernel.parameters()]))


@both_nets
@pytest.mark.parametrize("shapes", [[(5,)], [(70,)], [(67,), (3,)], [(2,), (67,)], [(3, 2), (1, 4)], [(2, 5)]], ids=str)
def test_generated_loops_match_eager_tiles_of_any_shape(net, shapes):
    kernel = NTKernel.from_module(net(), SHAPE)
    inputs = [torch.randn(*shape, 32, requires_grad=True) for shape in shapes]
    results = []
    for kernel.evaluation in ("eager", "compiled"):
        with threads(3):
            matrix = dense(kernel, *inputs)
            results.append([matrix, *gradients(matrix, [*inputs, *kernel.parameters()])])
        if len(inputs) == 1:
            assert_matches(kernel(*inputs, diag=True), matrix.diagonal(dim1=-2, dim2=-1))
    for eager, generated in zip(*results, strict=True):
        assert_matches(generated, eager, 1e-11)


@both_evaluations
def test_a_gram_matrix_of_many_tiles_matches_a_plain_recursion(evaluation, monkeypatch):
    monkeypatch.setattr(spatial_tiles, "_SIDE", 3)
    monkeypatch.setattr(tiles, "_STORED_ENTRIES", 1)
    monkeypatch.setattr(recursion, "_NUMBERS_IN_A_CHUNK", 1)
    module, x = pooling_net(), rows(5)
    kernel = NTKernel.from_module(module, SHAPE, evaluation=evaluation)
    assert_matches(dense(kernel, x), plain_kernels(module, x.view(-1, *SHAPE), "standard")[1])
    leaves = [x.requires_grad_(), *kernel.parameters()]
    for one, two in zip(*(gradients(dense(kernel, x, other), leaves) for other in (x, x + 0)), strict=True):
        assert_matches(one, two, 1e-11)


def test_only_equal_positions_are_kept_where_nothing_pools():
    layers = [nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Flatten()]
    kernel = NNGPKernel.from_module(nn.Sequential(*layers, nn.Linear(3 * 20 * 30, 1)), (3, 20, 30))
    assert set(kernel._recursion.schedule.shapes.values()) == {(20, 30), (1, 1)}


def test_the_loops_memory_does_not_grow_with_depth():
    def scratch_size(depth):
        layers = [layer for _ in range(depth) for layer in (nn.Conv2d(2, 2, 3, padding=1), nn.ReLU())]
        module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 1))
        kernel = NNGPKernel.from_module(module, (2, 8, 8))
        spatial = kernel._recursion
        packing = PackedRows.of(spatial.rows(rows(1, (2, 8, 8)), kernel._hyperparameters())).packing
        run, width = Recorder(Slots(torch.float64, is_narrow=True), registers=1), sum(packing.widths[-1])
        with torch.no_grad():
            assembly.record_blocks(
                run, spatial, packing, run.allocate((1, width), of_row=True), run.allocate((1, width))
            )
        return run.workspace

    assert scratch_size(2) == scratch_size(6) < 64**2 / 2
