"""Finite networks and SGD runs against their limits. Bounds are five standard errors of the sample."""

import math

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, families, finite
from gp_deker.activations import GELU

from ..support import ACTIVATIONS, DATA_MAPS, FAMILIES, GP, SOFTPLUS, assert_matches, dense

both_modes = pytest.mark.parametrize("train", ["all", "readout"])


def within_sampling_error(draws, expected, bias=0.0):
    """``1e-6`` is for entries that do not vary, where tanh's moments or rounding set the error."""
    bound = 5 * draws.std(0) / math.sqrt(len(draws)) + bias + 1e-6 * expected.abs().max()
    return bool(((draws.mean(0) - expected).abs() <= bound).all())


@pytest.mark.parametrize(
    "settings",
    [
        *({"activation": activation} for activation in [*ACTIVATIONS, SOFTPLUS]),
        {"residual": 0.8, "input_variance": 0.5},
        {"bias_variance": 0, "active_dims": (0, 2), "ard_num_dims": 2, "lengthscale": torch.tensor([0.5, 2])},
    ],
    ids=str,
)
def test_empirical_kernels_approach_the_limit(settings):
    x, kernels = torch.randn(4, 3), [ScaleKernel(kind(2, **settings)) for kind in (NNGPKernel, NTKernel)]
    networks = {width: [finite.Network(kernels[0], 3, width) for _ in range(30)] for width in (16, 256)}
    for kernel, empirical in zip(kernels, (finite.empirical_nngp, finite.empirical_ntk), strict=True):
        limit = dense(kernel, x).detach()
        narrow, wide = (torch.stack([empirical(network, x) for network in each]) for each in networks.values())
        assert within_sampling_error(wide, limit)
        # The error should fall fourfold. An RMS of 30 draws is known to 13%, so half of that is 3.8 deviations off.
        assert (wide - limit).square().mean() < (narrow - limit).square().mean() / 2**2


def test_many_layers_stand_in_for_infinite_depth():
    x, kernel = torch.randn(3, 2), NTKernel(math.inf, weight_variance=0.8, residual=0.3)
    draws = torch.stack([finite.empirical_ntk(finite.Network(kernel, 2, 128, depth=15), x) for _ in range(30)])
    assert within_sampling_error(draws, dense(kernel, x).detach())


@both_modes
@pytest.mark.parametrize("depth", [0, 2])
def test_the_empirical_ntk_is_the_jacobians_gram_matrix(train, depth):
    network = finite.Network(ScaleKernel(NTKernel(depth, "gelu", residual=0.5, input_variance=0.3)), 3, 7)
    weights, x = list(network.parameters())[0 if train == "all" else -1 :], torch.randn(5, 3)
    rows = [torch.autograd.grad(network(row[None]), weights) for row in x]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    assert_matches(finite.empirical_ntk(network, x[:2], x, train=train), jacobian[:2] @ jacobian.T)


@both_modes
@pytest.mark.parametrize("settings", [{"activation": "erf"}, {"residual": 0.7, "input_variance": 0.3}], ids=str)
def test_an_ensemble_follows_gradient_flow(train, settings):
    x, y, test = torch.randn(4, 2), torch.tensor([1.0, -1, 0.5, 2]), torch.randn(3, 2)
    kernel, steps, members = NTKernel(1, **settings), torch.tensor([0, 2, 12]), 300
    training = {"learning_rate": 0.3, "train": train}
    outputs = finite.train_ensemble(kernel, x, y, test, steps, width=512, members=members, progress=False, **training)

    def follows(mode):
        limit = GradientFlow(GP(x, y, kernel), mode, 0.3, noise=0.0)(test, steps=steps)
        scores = (outputs - limit.mean[:, None]) / limit.stddev[:, None]
        mean_error, variance_error = scores.mean(1).abs().max(), (scores.var(1) - 1).abs().max()
        return mean_error < 5 / math.sqrt(members) and variance_error < 5 * math.sqrt(2 / members)

    assert follows(train)
    assert not follows("readout" if train == "all" else "all")


@both_modes
def test_the_linearized_network_is_gradient_descent_on_the_expansion(train):
    network, x, y = finite.Network(NTKernel(2, "tanh"), 3, 10), torch.randn(5, 3), torch.randn(5)
    linearized, test = finite.LinearizedNetwork(network, x, y, learning_rate=0.2, train=train), torch.randn(2, 3)
    start = {name: weight.detach() for name, weight in network.named_parameters() if train == "all" or name[-1] == "2"}

    def expansion(change, rows):
        return sum(torch.func.jvp(lambda each: torch.func.functional_call(network, each, rows), (start,), (change,)))

    change = {name: torch.zeros_like(weight) for name, weight in start.items()}
    for _ in range(6):
        gradient = torch.func.grad(lambda each: (expansion(each, x) - y).square().mean() / 2)(change)
        change = {name: (change[name] - 0.2 * gradient[name]).detach() for name in change}
    torch.testing.assert_close(linearized.weight_change(steps=6), change)
    several = linearized.weight_change(steps=torch.tensor([1, 6]))
    torch.testing.assert_close({name: each[1] for name, each in several.items()}, change)
    assert_matches(linearized(test, steps=6), expansion(change, test).detach())
    assert_matches(linearized(x, torch.tensor([0, math.inf])), torch.stack([network(x).detach(), y]), 1e-10)


def test_a_wider_network_stays_closer_to_its_linearization():
    x, y, test = torch.randn(6, 3), torch.randn(6), torch.randn(20, 3)

    def gap(width):
        network = finite.Network(NTKernel(1, "erf"), 3, width)
        expected = finite.LinearizedNetwork(network, x, y, learning_rate=0.3)(test, steps=20)
        assert list(finite.gradient_descent(network, x, y, [5, 20], learning_rate=0.3)) == [5, 20]
        return (network(test) - expected).norm()

    # The theory promises at least 1/√width, a factor of 16.
    assert sum(gap(4096) for _ in range(5)) < sum(gap(16) for _ in range(5)) / 16


def sgd_matches(kernel, x, expected, steps=None):
    data_size, feature_size = 100, 2000
    draws = [finite.sgd_gram(kernel.float(), x, data_size, feature_size, steps=steps) for _ in range(40)]
    # A step's matrix is used twice, which by Cauchy-Schwarz adds at most d/m of the rows' standard deviations.
    scale = expected.diagonal().sqrt()
    return within_sampling_error(torch.stack(draws), expected, bias=data_size / feature_size * scale * scale[:, None])


@pytest.mark.parametrize("data_map", DATA_MAPS)
@pytest.mark.parametrize("family", [*FAMILIES, GELU()], ids=str)
def test_sgd_approaches_the_deker(family, data_map):
    mean = {"data_mean": 1.0} if data_map in ("arccos", "rbf") else {}
    kernel = DEKERKernel(2, family, data_map, regularization=1.3, data_variance=0.3, bias_variance=0.2, **mean)
    x = torch.tensor([[0.5, 0], [2.4, 1.8], [-0.6, 0.7]])
    assert sgd_matches(kernel, x, dense(kernel, x).detach())


@pytest.mark.parametrize("family", FAMILIES)
def test_sgd_approaches_the_fixed_point(family):
    kernel, x = ScaleKernel(DEKERKernel(math.inf, family, regularization=2)), torch.randn(3, 2)
    assert sgd_matches(kernel, x, dense(kernel, x).detach(), steps=6)


def test_sgd_refutes_the_cross_terms_as_printed():
    x = torch.tensor([[0.5, 0], [2.4, 1.8]])
    kernel = DEKERKernel(1, regularization=1, data_variance=0, data_mean=1, bias_variance=0)
    ours = dense(kernel, x).detach()

    class AsPrinted(families.Family):
        rho, sigma = families.ReLU.rho, families.ReLU.sigma

        def moments(self, pair):
            rho_rho, rho_sigma, sigma_rho, sigma_sigma = families.ReLU().moments(pair)
            return rho_rho, sigma_rho, rho_sigma, sigma_sigma

    printed = DEKERKernel(1, AsPrinted(), regularization=1, data_variance=0, data_mean=1, bias_variance=0)
    printed = dense(printed, x).detach()
    assert (ours[0, 1].item(), printed[0, 1].item()) == pytest.approx((0.437, -0.458), abs=1e-3)
    assert sgd_matches(kernel, x, ours)
    assert not sgd_matches(kernel, x, printed)


def test_alignment_is_the_squared_correlation_for_single_features():
    a, b = torch.randn(2, 30, 1) + 3
    expected = torch.corrcoef(torch.cat([a, b], dim=-1).T)[0, 1] ** 2
    assert_matches(finite.centered_kernel_alignment(a @ a.T, 7 * b @ b.T + 2), expected, 1e-10)


def test_a_generator_makes_draws_repeatable():
    x = torch.randn(3, 2)
    for draw in (
        lambda generator: finite.sgd_features(DEKERKernel(), x, 5, 9, generator=generator),
        lambda generator: finite.Network(NTKernel(), 2, 5, generator=generator)(x),
    ):
        first, again, other = (draw(torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
        assert torch.equal(first, again)
        assert not torch.equal(first, other)


def test_bad_input():
    x, y, network = torch.randn(4, 2), torch.randn(4), finite.Network(NTKernel(), 2, 8)
    for error, message, call in [
        (TypeError, "NTKernel.*got a RBFKernel", lambda: finite.Network(RBFKernel(), 2, 8)),
        (TypeError, "DEKERKernel", lambda: finite.sgd_gram(NTKernel(), x, 5, 9)),
        (ValueError, "Pass depth=", lambda: finite.Network(NTKernel(math.inf), 2, 8)),
        (ValueError, "Pass steps=", lambda: finite.sgd_gram(DEKERKernel(math.inf), x, 5, 9)),
        (ValueError, "feature_size=2", lambda: finite.sgd_gram(DEKERKernel(), x, 5, 2)),
        (ValueError, "batch_shape", lambda: finite.Network(NTKernel(batch_shape=(2,)), 2, 8)),
        (ValueError, "width=0", lambda: finite.Network(NTKernel(), 2, 0)),
        (ValueError, "built for 2", lambda: network(torch.randn(4, 3))),
        (ValueError, r"y has shape \(4, 1\)", lambda: finite.gradient_descent(network, x, y[:, None], [1])),
        (ValueError, "increasing", lambda: finite.gradient_descent(network, x, y, [3, 1])),
        (ValueError, "stable", lambda: finite.LinearizedNetwork(network, x, y, learning_rate=1e3)(x, steps=1)),
        (ValueError, "constant", lambda: finite.centered_kernel_alignment(torch.ones(3, 3), torch.eye(3))),
        (FloatingPointError, "diverged", lambda: list(finite.gradient_descent(network, x, y, [99], learning_rate=1e4))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_linearised_network_has_its_whole_gradient_in_the_inputs():
    linearized = finite.LinearizedNetwork(finite.Network(NNGPKernel(2, "erf"), 3, 8), torch.randn(5, 3), torch.randn(5))
    assert torch.autograd.gradcheck(lambda x: linearized(x, t=10.0), torch.randn(2, 3, requires_grad=True))
