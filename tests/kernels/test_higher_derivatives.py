"""Second derivatives and forward mode, against finite differences of the first derivatives."""

import math
from functools import partial

import pytest
import torch
from gpytorch import ExactMarginalLogLikelihood
from torch import nn
from torch.autograd import forward_ad, gradgradcheck
from torch.func import functional_call, grad, hessian, jacfwd, jacrev

from gp_deker import DEKERKernel, NNGPKernel, NTKernel

from ..support import GP, SOFTPLUS, assert_matches, dense, every_kernel, main_kernels, use_small_tiles

SMOOTH = {
    "erf": partial(NNGPKernel, activation="erf"),
    "gelu NTK": partial(NTKernel, 2, "gelu", residual=0.5, input_variance=0.3),
    "sin without a bias": partial(NTKernel, 2, "sin", bias_variance=0),
    "tanh": partial(NNGPKernel, 1, "tanh"),
    "identity NTK": partial(NTKernel, 2, "identity"),
    "series": partial(NTKernel, 1, SOFTPLUS),
    "fixed point": partial(NTKernel, math.inf, "erf"),
    "DEKER": partial(DEKERKernel, 2, "erf", "erf"),
    "DEKER's fixed point": partial(DEKERKernel, math.inf, "linear", "rbf"),
    "on a sphere": partial(NNGPKernel, 2, "erf", origin=0.3, constant_variance=True),
    "module": lambda: NTKernel.from_module(
        nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)), 2
    ),
}
CUSPS = {
    "NTK": NTKernel,
    "DEKER": DEKERKernel,
    "jump": partial(DEKERKernel, math.inf),
    "jump of smooth functions": partial(DEKERKernel, math.inf, "erf", "linear", regularization=0.2),
}
smooth, cusps = (pytest.mark.parametrize("build", each.values(), ids=each) for each in (SMOOTH, CUSPS))


def differences(function, x, step=1e-5):
    """The Hessian from central differences of the fast gradient."""
    steps = step * torch.eye(x.numel()).view(-1, *x.shape)
    columns = [(grad(function)(x + each) - grad(function)(x - each)) / (2 * step) for each in steps]
    return torch.stack(columns).view(*x.shape, *x.shape)


def of_everything(kernel, x, z):
    """A Gram matrix beside a cross matrix, as a function of inputs and hyperparameters, and those."""
    names, values = zip(*kernel.named_parameters(), strict=True)

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = kernel

        def forward(self, x, z):
            return torch.cat([dense(kernel, x), dense(kernel, x, z)], dim=-1)

    def function(x, z, *values):
        return functional_call(
            Dense(), {f"kernel.{name}": each for name, each in zip(names, values, strict=True)}, (x, z)
        )

    return function, [each.detach().clone().requires_grad_() for each in (x, z, *values)]


def assert_right_curvature(function, point, step=1e-5):
    """The Hessian of a nonlinear loss, times a random direction. It takes a tenth of ``gradgradcheck``'s time."""

    def slopes(at):
        return torch.autograd.grad(function(*at).sin().sum(), at, create_graph=True)

    directions = [torch.randn_like(each) for each in point]
    above, below = (slopes([a + sign * step * b for a, b in zip(point, directions, strict=True)]) for sign in (1, -1))
    expected = torch.cat([(a - b).flatten() for a, b in zip(above, below, strict=True)]).detach() / (2 * step)
    actual = torch.autograd.grad(slopes(point), point, directions)
    assert_matches(torch.cat([each.flatten() for each in actual]), expected, 1e-6)


@every_kernel
def test_every_kernel_between_distinct_rows(build):
    assert_right_curvature(*of_everything(build(ard_num_dims=2), torch.randn(2, 2), torch.randn(1, 2)))


@pytest.mark.parametrize("build", [NNGPKernel, NTKernel, DEKERKernel])
def test_gradgradcheck(build):
    assert gradgradcheck(*of_everything(build(), torch.randn(2, 2), torch.randn(1, 2)), fast_mode=True)


@main_kernels
def test_forward_mode_between_distinct_rows(build):
    function, point = of_everything(build(), torch.randn(2, 2), torch.randn(2, 2))
    directions = [torch.randn_like(each) for each in point]
    with forward_ad.dual_level():
        value, change = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, point, directions)))
    expected, weights = function(*point), torch.randn_like(value)
    assert_matches(value, expected.detach())
    slopes = torch.autograd.grad(expected, point, weights)
    assert_matches((change * weights).sum(), sum((a * b).sum() for a, b in zip(slopes, directions, strict=True)), 1e-10)


@smooth
def test_smooth_kernels_at_equal_rows(build):
    kernel, x = build(), torch.randn(1, 2).repeat(2, 1)

    def value(rows):
        return dense(kernel, rows[:1], rows[1:]).sum()

    expected = differences(value, x, 1e-4)
    assert expected[0, :, 1].abs().max() > 1e-3
    assert_matches(jacrev(grad(value))(x), expected, 1e-6)


def test_the_relu_nngp_has_two_derivatives_at_equal_rows():
    """The covariance of the network's slopes is w²/(2D) times the identity."""
    kernel, x = NNGPKernel(1, weight_variance=1.5), torch.randn(1, 3).repeat(2, 1)
    mixed = hessian(lambda rows: dense(kernel, rows[:1], rows[1:]).sum())(x)[0, :, 1]
    assert_matches(mixed, 1.5**2 / 6 * torch.eye(3))


@pytest.mark.parametrize("evaluation", ["eager", "tiles", "compiled"])
@pytest.mark.parametrize("build", [NTKernel, partial(NNGPKernel, math.inf)], ids=["NTK", "fixed point"])
def test_all_ways_to_a_hessian_agree(build, evaluation, monkeypatch):
    use_small_tiles(monkeypatch, 4 if evaluation == "tiles" else 10**5)
    kernel, x = build(evaluation=evaluation.replace("tiles", "eager")), torch.randn(3, 2)

    def loss(rows):
        return dense(kernel, rows).sin().sum() + kernel(rows, diag=True).square().sum()

    expected = differences(loss, x)
    ways = [partial(torch.autograd.functional.hessian, loss), jacrev(jacrev(loss))]
    if evaluation == "eager":
        ways += [hessian(loss), jacfwd(jacfwd(loss)), jacrev(jacfwd(loss))]
        ways += [partial(torch.autograd.functional.hessian, loss, vectorize=True)]
    for way in ways:
        assert_matches(way(x), expected, 1e-7)


def test_a_derivative_in_one_argument_and_then_another():
    kernel, x = NNGPKernel(activation="erf"), torch.randn(2, 2)
    copy = x.clone()

    def slope(z):
        def value(raw):
            return functional_call(kernel, {"raw_lengthscale": raw}, (z, copy), {"diag": True}).sum()

        return grad(value)(kernel.raw_lengthscale.detach()).sum()

    direction = torch.randn_like(x)
    expected = (slope(x + 1e-5 * direction) - slope(x - 1e-5 * direction)) / 2e-5
    assert_matches((grad(slope)(x) * direction).sum(), expected.detach(), 1e-7)


def test_a_vectorized_jacobian_refuses_a_further_derivative():
    kernel, x = NNGPKernel(), torch.randn(2, 2, requires_grad=True)
    jacobian = partial(torch.autograd.functional.jacobian, lambda rows: dense(kernel, rows) * rows.sum(), x)
    vectorized = jacobian(create_graph=True, vectorize=True)
    assert_matches(vectorized, jacobian())
    with pytest.raises(RuntimeError, match="vectorize=False"):
        vectorized.square().sum().backward()


@cusps
def test_parting_rows_at_a_cusp_raises(build):
    kernel, x = build(), torch.randn(3, 2)

    def value(rows):
        return dense(kernel, rows, x[:1].clone()).sum()

    vectorized = partial(torch.autograd.functional.hessian, value, vectorize=True)
    for way in (
        hessian(value),
        jacfwd(value),
        jacrev(grad(value)),
        partial(torch.autograd.functional.hessian, value),
        vectorized,
    ):
        with pytest.raises(RuntimeError, match="cusp or a jump"):
            way(x)


@pytest.mark.parametrize("factor", [2.0, -1.0, 0.0])
def test_parallel_and_zero_rows_without_a_bias_raise(factor):
    kernel, x = NTKernel(bias_variance=0), torch.randn(1, 2)
    with pytest.raises(RuntimeError, match="parallel" if factor else "row of zeros"):
        hessian(lambda rows: dense(kernel, rows, x).sum())(factor * x)


@pytest.mark.parametrize("build", [*CUSPS.values(), partial(NTKernel, bias_variance=0)], ids=[*CUSPS, "no bias"])
def test_hyperparameters_never_part_rows(build):
    x = torch.randn(1, 2) * torch.tensor([[1.0], [1], [2], [-1], [0]])
    function, (_, _, *hyperparameters) = of_everything(build(ard_num_dims=2), x, x)
    assert_right_curvature(partial(function, x, x), hyperparameters)


@pytest.mark.parametrize("build", [NNGPKernel, NTKernel])
def test_hessians_of_a_model(build):
    x = torch.randn(8, 2)
    model = GP(x, x[:, 0].sin(), build(), noise=0.1).eval()

    def bound(point):
        posterior = model(point)
        return (posterior.mean + posterior.stddev).sum()

    point = torch.randn(1, 2)
    bound(point)
    assert_matches(torch.autograd.functional.hessian(bound, point), differences(bound, point), 1e-7)

    raw = model.train().covar_module.raw_lengthscale

    def slope():
        evidence = ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets)
        return torch.autograd.grad(evidence, raw, create_graph=True)[0]

    (curvature,) = torch.autograd.grad(slope(), raw)
    raw.data += 1e-5
    above = slope()
    raw.data -= 2e-5
    assert_matches(curvature, (above - slope()).detach() / 2e-5, 1e-7)
