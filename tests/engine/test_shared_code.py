"""Kernels share compiled code if their parts are equal, and only then."""

import copy
import ctypes
import gc
import math
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations, data_maps, families
from gp_deker._engine import policy
from gp_deker._engine.jit import code, recorder
from gp_deker._engine.jit.blocks import assembly
from gp_deker._support.caches import EqualityCache

from ..modules.support import SHAPE, Written, pooling_net
from ..support import assert_matches, dense, gradients


class ScaledErf(activations.Erf):
    scale = 1.0

    def product(self, pair):
        return self.scale**2 * super().product(pair)

    def derivative_product(self, pair):
        return self.scale**2 * super().derivative_product(pair)


class ScaledLink(families.Linear):
    scale = 1.0

    def moments(self, pair):
        return 1.0, 0.0, 0.0, self.scale * pair.covariance


class ScaledMap(data_maps.Linear):
    scale = 1.0

    def product(self, inputs, data_variance, data_mean):
        return super().product(inputs, self.scale * data_variance, data_mean)


def scaled(kind, scale):
    part = kind()
    part.scale = scale
    return part


@pytest.mark.parametrize(
    "build",
    [
        lambda scale: NTKernel(1, scaled(ScaledErf, scale), weight_variance=1.0),
        lambda scale: DEKERKernel(1, scaled(ScaledLink, scale), "linear", regularization=2.0),
        lambda scale: DEKERKernel(1, "linear", scaled(ScaledMap, scale)),
    ],
    ids=["activation", "family", "data map"],
)
def test_a_setting_that_a_subclass_adds_counts(build):
    x, results = torch.randn(9, 2), []
    for kernel in map(build, (0.5, 0.7)):
        for kernel.evaluation in ("eager", "compiled"):
            results.append(dense(kernel, x).detach())
        assert_matches(results[-1], results[-2])
    assert not torch.allclose(results[0], results[-1])


@dataclass(frozen=True)
class Quadratic(activations.Activation):
    coefficients: torch.Tensor | np.ndarray

    def __call__(self, z):
        return self.coefficients[0] * z + self.coefficients[1] * z.square()

    def product(self, pair):
        linear, square = (each**2 for each in self.coefficients.tolist())
        return linear * pair.covariance + square * (pair.variance1 * pair.variance2 + 2 * pair.covariance.square())

    def derivative_product(self, pair):
        linear, square = (each**2 for each in self.coefficients.tolist())
        return linear + 4 * square * pair.covariance


def through_quadratic(gram, square):
    """The covariance of ``z + square·z²``, by Isserlis' theorem."""
    return gram + square**2 * (gram.diagonal().outer(gram.diagonal()) + 2 * gram.square())


@pytest.mark.parametrize("evaluation", ["auto", "compiled"])
@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_activations_whose_fields_are_arrays(array, evaluation):
    x = torch.randn(9, 2)
    for square in (0.1, 0.2):
        kernel = NNGPKernel(1, Quadratic(array([1.0, square])), bias_variance=0, evaluation=evaluation)
        kernel.weight_variance = 1.0
        assert_matches(dense(kernel, x), through_quadratic(x @ x.T / 2, square))


def test_a_module_with_two_such_activations():
    first, second = (Written(Quadratic(np.array([1.0, square]))) for square in (0.1, 0.2))
    module = nn.Sequential(nn.Linear(2, 4), first, nn.Linear(4, 4), second, nn.Linear(4, 1))
    x = torch.randn(9, 2)
    expected = through_quadratic(through_quadratic(x @ x.T / 2, 0.1), 0.2)
    assert_matches(dense(NNGPKernel.from_module(module, (2,), weight_variance=1.0, bias_variance=0), x), expected)


@pytest.mark.parametrize(
    "part",
    [
        activations.LeakyReLU(0.2),
        activations.Elementwise(torch.cos),
        families.CanonicalLink("erf"),
        families.Linear(),
        families.Bernoulli(),
        data_maps.RBF(),
    ],
    ids=repr,
)
def test_our_own_parts_are_equal_by_value(part):
    other = copy.copy(part)
    assert other is not part
    assert other == part
    assert hash(other) == hash(part)
    assert part != activations.LeakyReLU(math.pi)


def stack(depth):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(7, 7), nn.ReLU())), nn.Linear(7, 1))


@pytest.mark.parametrize("parameterization", ["standard", "ntk"])
def test_more_equal_layers_of_a_module_need_no_more_formulas(parameterization, monkeypatch):
    x, counts = torch.randn(9, 7), []
    for depth in (8, 20):
        monkeypatch.setattr(recorder, "_FORMULAS", EqualityCache(size=1000))
        kernel = NTKernel.from_module(
            stack(depth), 7, parameterization=parameterization, weight_variance=[2.0] * (depth + 1)
        )
        results = []
        for kernel.evaluation in ("compiled", "eager"):
            results.append((values := dense(kernel, x), *gradients(values, list(kernel.parameters()))))
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)
        counts.append(len(recorder._FORMULAS.values()))
    assert 0 < counts[1] <= counts[0]


def leaky_images(slope):
    module = pooling_net(3, partial(nn.LeakyReLU, slope))
    return NTKernel.from_module(module, SHAPE, weight_variance=2.0, bias_variance=0.1)


@pytest.mark.parametrize("build", [lambda slope: NTKernel(1, residual=slope), leaky_images], ids=["loops", "blocks"])
def test_machine_code_lasts_as_long_as_a_graph_needs_it_and_no_longer(build, monkeypatch):
    monkeypatch.setattr(policy, "_HISTORIES", EqualityCache(size=1))
    monkeypatch.setattr(recorder, "_FORMULAS", EqualityCache(size=1))
    monkeypatch.setattr(assembly, "_CHAINS", EqualityCache(size=1))
    engines, compile_afresh = weakref.WeakSet(), code._compile.__wrapped__

    def noted(source):
        address = compile_afresh(source)
        engines.add(address.owner)
        return address

    def compiled(slope):
        kernel = build(slope)
        kernel.evaluation = "compiled"
        return dense(kernel, x), list(kernel.parameters())

    monkeypatch.setattr(code, "_compile", noted)
    x, counts = torch.randn(9, 32), []
    expected, waiting = gradients(*compiled(0.11)), compiled(0.11)
    for slope in (0.12, 0.13):
        compiled(slope)
        gc.collect()
        counts.append(len(engines))
    assert counts[1] == counts[0] > 0
    torch.testing.assert_close(gradients(*waiting), expected)


def test_compiling_leaves_no_memory_behind_in_llvm():
    class Heap(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in (*"abcdefg", "in_use", "free", "top")]

    if (heap := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("only glibc tells how much of its heap is in use")
    heap.restype, used = Heap, []
    for _ in range(2):
        for _ in range(30):
            code._compile.__wrapped__("define void @loop() { ret void }")
        gc.collect()
        used.append(heap().in_use)
    # A pass manager takes 90 kB.
    assert used[1] - used[0] < 30 * 20_000
