"""A subclass of a built-in part gives the kernel of its own moments."""

import math

import pytest
import torch

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations, data_maps, families
from gp_deker.activations._closed_forms import NAMED

from ..support import assert_matches, dense, gradients


def from_both_bases(built_in, base, members):
    """The same members on top of a built-in part, and on top of its abstract base, which has no shortcuts.

    :param members: Gives the class's members. Its argument stands in for ``super``.
    """
    derived = type("Derived", (built_in,), members(lambda self: super(derived, self)))
    return derived(), type("Plain", (base,), members(lambda self: built_in()))()


def assert_same_kernel(one, two):
    x = torch.randn(6, 3, requires_grad=True)
    for own, other in zip(one.parameters(), two.parameters(), strict=True):
        assert_matches(own, other.detach())
    actual, expected = dense(one, x), dense(two, x)
    assert_matches(actual, expected.detach())
    assert_matches(gradients(actual, x)[0], gradients(expected, x)[0], 1e-10)


def halved_and_raised(parent):
    """``φ(z)/2 + 1``, which is not homogeneous."""

    def product(self, pair):
        return parent(self).product(pair) / 4 + (parent(self).mean(pair.std1) + parent(self).mean(pair.std2)) / 2 + 1

    return {
        "__call__": lambda self, z: parent(self).__call__(z) / 2 + 1,
        "product": product,
        "derivative_product": lambda self, pair: parent(self).derivative_product(pair) / 4,
    }


@pytest.mark.parametrize("depth", [2, math.inf])
@pytest.mark.parametrize("name", NAMED)
def test_an_activation(name, depth):
    parts = from_both_bases(NAMED[name], activations.Activation, halved_and_raised)
    assert_same_kernel(*(NTKernel(depth, each) for each in parts))


@pytest.mark.parametrize("name", families._NAMED)
def test_a_family(name):
    def members(parent):
        return {
            "rho": lambda self, z: parent(self).rho(z),
            "sigma": lambda self, z: parent(self).sigma(z) / 2,
            "moments": lambda self, pair: [
                each / divisor for each, divisor in zip(parent(self).moments(pair), (1, 2, 2, 4), strict=True)
            ],
        }

    parts = from_both_bases(families._NAMED[name], families.Family, members)
    assert_same_kernel(*(DEKERKernel(2, each, regularization=1.5) for each in parts))


@pytest.mark.parametrize("name", data_maps._NAMED)
def test_a_data_map(name):
    def members(parent):
        """It adds noise that all inputs share."""
        return {
            "hyperparameters": data_maps._NAMED[name].hyperparameters,
            "product": lambda self, *arguments: parent(self).product(*arguments) + 1,
            "mean": lambda self, *arguments: parent(self).mean(*arguments),
            "sample": lambda self, x, size, *rest: parent(self).sample(x, size, *rest) + rest[-1](size),
        }

    parts = from_both_bases(data_maps._NAMED[name], data_maps.DataMap, members)
    assert_same_kernel(*(DEKERKernel(2, "relu", each) for each in parts))


class Square:
    def __call__(self, z):
        return z.square()

    def product(self, pair):
        return pair.variance1 * pair.variance2 + 2 * pair.covariance.square()

    def derivative_product(self, pair):
        return 4 * pair.covariance


@pytest.mark.parametrize("evaluation", ["eager", "compiled"])
def test_moments_from_a_mixin_match_isserlis_theorem(evaluation):
    activation, x = type("Mixed", (Square, activations.ReLU), {})(), torch.randn(5, 2)
    kernel, inner = NNGPKernel(1, activation, weight_variance=1.0, bias_variance=0, evaluation=evaluation), x @ x.T / 2
    assert_matches(dense(kernel, x), inner.diagonal().outer(inner.diagonal()) + 2 * inner.square())


def test_a_subclass_that_keeps_the_moments_keeps_the_digits_of_close_rows():
    x = torch.randn(1, 3) + 1e-10 * torch.randn(4, 3)
    renamed = type("Rectifier", (activations.ReLU,), {})()
    assert torch.equal(*(dense(NTKernel(5, each, evaluation="eager"), x) for each in (renamed, "relu")))
