"""Kernels share compiled code if their parts are equal, and only then."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations, data_maps, families

from ..modules.support import Written
from ..support import assert_matches, dense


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
