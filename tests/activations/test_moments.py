"""Gaussian moments of activations, families and data maps against quadrature and against Price's theorem."""

import math
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from linear_operator.utils.warnings import NumericalWarning
from torch.nn import functional

from gp_deker import NNGPKernel, NTKernel, data_maps, families
from gp_deker.activations import GELU, Elementwise, GaussianPair, LeakyReLU
from gp_deker.activations._elementwise import as_activation

from ..support import ACTIVATIONS, assert_matches, dense

VARIANCES = [(0.01, 0.01), (0.01, 100.0), (1.0, 2.5), (10.0, 4.0), (100.0, 100.0)]
CORRELATIONS = [-0.9, 0.0, 0.4, 0.99]
CLOSED_FORMS = [*map(as_activation, ACTIVATIONS), LeakyReLU(0.3), LeakyReLU(-2)]
FUNCTIONS = [functional.softplus, functional.silu, functional.elu]


@cache
def gauss_legendre(nodes):
    return [torch.tensor(each) for each in np.polynomial.legendre.leggauss(nodes)]


def panels(edges, nodes):
    points, weights = gauss_legendre(nodes)
    half = edges.diff()[:, None] / 2
    return (edges[:-1, None] + half * (points + 1)).flatten(), (half * weights).flatten()


def expectation(f, g, variance1, variance2, correlation):
    """``E[f(u)·g(v)]`` in polar coordinates, with the circle cut where u or v changes sign."""
    between = math.acos(correlation)
    cuts = sorted((start + math.pi / 2) % (2 * math.pi) for start in (0, math.pi, between, between + math.pi))
    corners = [*cuts, cuts[0] + 2 * math.pi]
    edges = torch.cat([torch.linspace(a, b, 5)[:-1] for a, b in pairwise(corners)])
    angle, angle_weights = panels(torch.cat([edges, torch.tensor(corners[-1:])]), 48)
    radius, radius_weights = panels(torch.linspace(0, 9, 7), 40)
    u = math.sqrt(variance1) * radius[:, None] * angle.cos()
    v = math.sqrt(variance2) * radius[:, None] * (angle - between).cos()
    return (radius_weights * radius * torch.exp(-(radius**2) / 2)) @ (f(u) * g(v)) @ angle_weights / (2 * math.pi)


def derivative(function):
    return torch.func.grad(lambda z: function(z).sum())


def pair_of(variance1, variance2, correlation):
    return GaussianPair(*torch.tensor([[math.sqrt(variance1)], [math.sqrt(variance2)], [1 - correlation]]))


def worst_error(moment, f, g, variances):
    """Over all correlations, relative to the Cauchy-Schwarz bound."""
    one, two = variances
    scale = (expectation(f, f, one, one, 1) * expectation(g, g, two, two, 1)).sqrt()
    return max(abs(moment(pair_of(one, two, c)) - expectation(f, g, one, two, c)) / scale for c in CORRELATIONS)


def tolerance_for(part):
    return 2e-6 if "Tanh" in repr(part) or "Sigmoid" in repr(part) else 1e-10


@pytest.mark.parametrize("variances", VARIANCES, ids=str)
@pytest.mark.parametrize("activation", CLOSED_FORMS, ids=repr)
def test_activations(activation, variances):
    slope = derivative(activation)
    assert worst_error(activation.product, activation, activation, variances) < tolerance_for(activation)
    assert worst_error(activation.derivative_product, slope, slope, variances) < tolerance_for(activation)
    mean = activation.mean(torch.tensor([math.sqrt(variances[0])])).item()
    assert mean == pytest.approx(expectation(activation, torch.ones_like, *variances, 0).item(), abs=1e-10)


@pytest.mark.parametrize("variances", VARIANCES, ids=str)
@pytest.mark.parametrize("function", [*FUNCTIONS, functional.hardtanh], ids=lambda function: function.__name__)
def test_an_elementwise_activation_is_within_its_own_error_estimate(function, variances):
    activation, slope = Elementwise(function), derivative(function)
    estimate = activation.error(torch.tensor(variances)).max() + 1e-10
    if function is functional.hardtanh:
        # Kinks away from zero limit the reference too, so only the value's moment is compared.
        assert worst_error(activation.product, function, function, variances) < estimate
        return
    assert worst_error(activation.product, function, function, variances) < estimate
    assert worst_error(activation.derivative_product, slope, slope, variances) < estimate
    assert estimate < (1e-3 if max(variances) < 3 else 3e-2)
    mean = activation.mean(torch.tensor([math.sqrt(variances[0])])).item()
    assert mean == pytest.approx(expectation(function, torch.ones_like, *variances, 0).item(), abs=1e-9)


@pytest.mark.parametrize("variances", VARIANCES, ids=str)
@pytest.mark.parametrize("activation", [*CLOSED_FORMS, *map(Elementwise, FUNCTIONS)], ids=repr)
def test_prices_theorem(activation, variances):
    std1, std2 = torch.tensor(variances).sqrt()
    covariance = (torch.tensor(CORRELATIONS) * std1 * std2).requires_grad_()
    pair = GaussianPair(std1[None], std2[None], 1 - covariance / (std1 * std2))
    (slope,) = torch.autograd.grad(activation.product(pair).sum(), covariance)
    tolerance = activation.error(torch.tensor(variances)).max() if isinstance(activation, Elementwise) else 0
    torch.testing.assert_close(slope, activation.derivative_product(pair), rtol=0, atol=1e-9 + float(tolerance))


@pytest.mark.parametrize("variances", VARIANCES, ids=str)
@pytest.mark.parametrize(
    "family", [*(make() for make in families._NAMED.values()), families.CanonicalLink(GELU())], ids=repr
)
def test_families(family, variances):
    functions = [(f, g) for f in (family.rho, family.sigma) for g in (family.rho, family.sigma)]
    for index, (f, g) in enumerate(functions):
        error = worst_error(lambda pair, index=index: family.moments(pair)[index], f, g, variances)
        assert error < tolerance_for(family)


@pytest.mark.parametrize("variance", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("name", data_maps._NAMED)
def test_data_maps_against_their_samples(name, variance):
    data_map, size = data_maps._NAMED[name](), 200_000
    x = math.sqrt(variance) * torch.tensor([[0.6, 0.8], [0.7, 0.6], [-1.0, 0.2]])
    parameters = torch.tensor(0.7), torch.tensor(-1.2 if "data_mean" in data_map.hyperparameters else 0.0)
    data = data_map.sample(x, size, *parameters, torch.randn)
    norm = x.norm(dim=-1, keepdim=True)
    inputs = GaussianPair(norm, norm.T, (1 - x @ x.T / norm / norm.T).fill_diagonal_(0))
    for moment, draws in [
        (data_map.product(inputs, *parameters), data[:, None] * data),
        (data_map.mean(norm, *parameters), data[:, None]),
    ]:
        assert ((moment - draws.mean(-1)).abs() <= 5 * draws.std(-1) / math.sqrt(size)).all()


@pytest.mark.parametrize(("function", "name"), [(torch.erf, "erf"), (functional.gelu, "gelu"), (torch.sin, "sin")])
def test_a_function_gives_the_kernel_of_its_closed_form(function, name):
    build, x = partial(NTKernel, 2, weight_variance=1.0), torch.randn(5, 3) / 2
    assert_matches(dense(build(Elementwise(function)), x), dense(build(name), x).detach(), 1e-10)


def test_a_variance_out_of_range_warns():
    kernel = NNGPKernel(2, torch.nn.SiLU(inplace=True))
    dense(kernel, torch.randn(4, 3))
    with pytest.warns(NumericalWarning, match="SiLU.*accurate only to about.*variance"):
        dense(kernel, 100 * torch.randn(4, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.log,), "finite"),
        ((partial(torch.softmax, dim=-1),), "each element"),
        ((torch.sum,), "each element"),
        ((torch.nn.PReLU(),), "has parameters"),
        ((torch.tanh, 7), "terms"),
        ((torch.tanh, 8, 0), "tolerance"),
    ],
)
def test_unsuitable_functions_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Elementwise(*arguments)
