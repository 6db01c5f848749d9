"""Each rule against a plain formula, as NNGP and NTK, eagerly and on generated loops."""

import itertools
import math
from dataclasses import replace
from functools import partial

import mpmath
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gp_deker import NNGPKernel, NTKernel

from ..support import assert_matches, dense, gradients
from .arrangements import with_gain
from .limit import Limit, concatenated
from .support import Written

D, RING = 13, torch.eye(4).roll(1, 0).double() - 0.4 * torch.eye(4).double()
linear, conv = partial(nn.Linear, D), partial(nn.Conv1d, kernel_size=3, padding=1)


def biased(layer, value):
    nn.init.constant_(layer.bias, value)
    return layer


def pool(z):
    return z.flatten(2).mean(-1)


def fourier(x):
    angles = 2 * math.pi * (x - 0.5) @ torch.arange(14.0, dtype=x.dtype).view(2, 7).sin()
    return torch.cat([angles.sin(), angles.cos().square()], -1)


def in_place(x, a, b):
    x /= 3
    x.sub_(torch.linspace(-1, 1, D)).relu_()
    return b(a(x).relu())


def gated(x, a, b, c, d):
    h = a(x)
    return d(
        h
        + c(
            torch.mul(
                *(
                    f(each)
                    for f, each in zip(
                        (torch.sin, torch.relu), b(F.rms_norm(h, (6,), eps=0.1)).chunk(2, 1), strict=True
                    )
                )
            )
        )
    )


def gated_limit(x, a, b, c, d):
    h = Limit.of(x).through(a)
    both = h.norm(0.1, centres=False).through(b)
    return (h + (both.sin() * both.relu()).through(c)).through(d)


def shared_norm_limit(x, a, b, norm, c):
    parts = Limit.of(x).through(a), Limit.of(x).through(b).affine(4.0)
    whole = concatenated(*parts)
    return concatenated(*(each.norm(of=whole, over_positions=True).relu() for each in parts)).mapped(pool).through(c)


def uneven(norm):
    nn.init.uniform_(norm.weight, 0.5, 2)
    nn.init.normal_(norm.bias, 1)
    return norm


def uneven_limit(x, a, norm, b):
    h = Limit.of(x).through(a).relu()
    return concatenated(*map(h.norm().affine, norm.weight, norm.bias)).through(b)


def up(z, mode="nearest"):
    return F.interpolate(z, scale_factor=2, mode=mode)


#: The input's shape, the layers, the module's forward, and its limit.
RULES = {
    "fourier features": (
        (2,),
        lambda: [nn.Linear(14, 5), nn.Linear(5, 1)],
        lambda x, a, b: b(a(fourier(x)).relu()),
        lambda x, a, b: Limit.of(fourier(x)).through(a).relu().through(b),
    ),
    "preprocessing in place": (
        (D,),
        lambda: [linear(5), nn.Linear(5, 1)],
        in_place,
        lambda x, a, b: Limit.of((x / 3 - torch.linspace(-1, 1, D)).relu()).through(a).relu().through(b),
    ),
    "constant biases": (
        (D,),
        lambda: [biased(linear(5), 0.7), biased(nn.Linear(5, 5), -0.2), biased(nn.Linear(5, 5), 1), nn.Linear(5, 1)],
        lambda x, a, b, c, d: d(c(b(a(x).relu()).relu()).sin()),
        lambda x, a, b, c, d: Limit.of(x).through(a).relu().through(b).relu().through(c).sin().through(d),
    ),
    "the input again": (
        (D,),
        lambda: [linear(5), nn.Linear(5 + D, 4), nn.Linear(4, 1)],
        lambda x, a, b, c: c(b(torch.cat([a(x).relu(), x], 1)).relu()),
        lambda x, a, b, c: concatenated(Limit.of(x).through(a).relu(), Limit.of(x)).through(b).relu().through(c),
    ),
    "an activation of each part": (
        (D,),
        lambda: [linear(5), nn.Linear(3 + D, 1)],
        lambda x, a, b: b(torch.cat([a(x), x], 1).relu()[:, 2:]),
        lambda x, a, b: concatenated(replace(Limit.of(x).through(a).relu(), channels=3), Limit.of(x.relu())).through(b),
    ),
    "a gate": ((D,), lambda: [linear(6), nn.Linear(6, 8), nn.Linear(4, 6), nn.Linear(6, 1)], gated, gated_limit),
    "a norm after an activation": (
        (D,),
        lambda: [linear(5), with_gain(nn.LayerNorm(5), 5, 0.3), nn.Linear(5, 5), nn.Linear(5, 1)],
        lambda x, a, norm, b, c: c(b(norm(a(x).relu())).relu()),
        lambda x, a, _, b, c: Limit.of(x).through(a).relu().norm().affine(5, 0.3).through(b).relu().through(c),
    ),
    "uneven gains": (
        (D,),
        lambda: [linear(5), uneven(nn.LayerNorm(5)), nn.Linear(5, 1)],
        lambda x, a, norm, b: b(norm(a(x).relu())),
        uneven_limit,
    ),
    "batch and group norms": (
        (5, 4),
        lambda: [conv(5, 4), with_gain(nn.BatchNorm1d(4), -2, 0.5), nn.GroupNorm(2, 4), conv(4, 3), nn.Linear(3, 1)],
        lambda x, a, batch, group, b, c: c(pool(b(group(batch(a(x)).relu())).relu())),
        lambda x, a, _, __, b, c: (
            (Limit.of(x).through(a).affine(-2 / math.sqrt(1 + 1e-5), 0.5).relu().norm(over_positions=True).through(b))
            .relu()
            .mapped(pool)
            .through(c)
        ),
    ),
    "one norm for two parts": (
        (5, 4),
        lambda: [biased(conv(5, 2), 1), conv(5, 4), nn.GroupNorm(1, 6), nn.Linear(6, 1)],
        lambda x, a, b, norm, c: c(pool(norm(torch.cat([a(x), 4 * b(x)], 1)).relu())),
        shared_norm_limit,
    ),
    "a flattened part": (
        (5, 4),
        lambda: [conv(5, 2), nn.Linear(20, 3), nn.LayerNorm(11), nn.Linear(11, 1)],
        lambda x, a, b, norm, c: c(norm(torch.cat([a(x).flatten(1), b(x.flatten(1))], 1).relu())),
        lambda x, a, b, _, c: (
            concatenated(Limit.of(x).through(a).relu().flat(), Limit.of(x.flatten(1)).through(b).relu())
            .norm()
            .through(c)
        ),
    ),
    "a gate from a pool": (
        (5, 4),
        lambda: [conv(5, 3), nn.Linear(3, 3), conv(3, 3), nn.Linear(3, 1)],
        lambda x, a, b, c, d: d(pool(c((h := a(x).relu()) * b(pool(h)).sin()[..., None]).relu())),
        lambda x, a, b, c, d: (
            ((h := Limit.of(x).through(a).relu()) * h.mapped(pool).through(b).sin())
            .through(c)
            .relu()
            .mapped(pool)
            .through(d)
        ),
    ),
    "a graph": (
        (D, 4),
        lambda: [nn.Conv1d(D, 3, 1), nn.Linear(12, 1)],
        lambda x, a, b: b((RING @ a(x).mT).relu().flatten(1)),
        lambda x, a, b: Limit.of(x).through(a).mapped(lambda z: z @ RING.T).relu().flat().through(b),
    ),
    "upsampling": (
        (4, 1, 2),
        lambda: [nn.Conv2d(4, 3, 3, padding=1), nn.ConvTranspose2d(3, 2, (2, 3), (1, 2), (0, 1)), nn.Linear(2, 1)],
        lambda x, a, b, c: c(pool(b(up(a(x).relu(), "bilinear")).sin())),
        lambda x, a, b, c: (
            Limit.of(x).through(a).relu().mapped(partial(up, mode="bilinear")).through(b).sin().mapped(pool).through(c)
        ),
    ),
    "volumes": (
        (2, 3, 2, 2),
        lambda: [nn.Conv3d(2, 3, (2, 3, 3), padding=1), nn.Conv3d(3, 3, (2, 1, 2)), nn.Linear(3, 1)],
        lambda x, a, b, c: c(pool(b(F.avg_pool3d(a(x).sin(), (2, 2, 1))).sin())),
        lambda x, a, b, c: (
            Limit.of(x).through(a).sin().mapped(nn.AvgPool3d((2, 2, 1))).through(b).sin().mapped(pool).through(c)
        ),
    ),
    "tokens": (
        (5,),
        lambda: [nn.Embedding(7, 4, padding_idx=2), nn.Embedding(5, 4), conv(4, 3), nn.Linear(3, 1)],
        lambda x, words, places, a, b: b(pool(a((words(x) + places(torch.arange(5))).mT).relu())),
        lambda x, words, places, a, b: (
            (Limit.of_table(x, words.weight, 2) + Limit.of_table(torch.arange(5).expand_as(x), places.weight))
            .through(a)
            .relu()
            .mapped(pool)
            .through(b)
        ),
    ),
}


def case(name):
    shape, layers, forward, limit = RULES[name]
    x = torch.randint(0, 7, (3, *shape)).double() if name == "tokens" else torch.randn(3, *shape)
    return Written(forward, *(layers := layers())), x, torch.no_grad()(lambda: limit(x, *layers))


@pytest.mark.parametrize("name", RULES)
def test_values_and_generated_loops(name):
    module, x, limit = case(name)
    expected, rows = limit(), x.flatten(1).requires_grad_()
    assert_matches(dense(NNGPKernel.from_module(module, x.shape[1:]), rows), expected.moment[:, 0, :, 0], 1e-10)
    kernel, results = NTKernel.from_module(module, x.shape[1:]), []
    for kernel.evaluation in ("eager", "compiled"):
        assert_matches(gram := dense(kernel, rows), expected.tangent[:, 0, :, 0], 1e-10)
        results.append(torch.cat([each.flatten() for each in gradients(gram, [rows, *kernel.parameters()])]))
    assert_matches(*results, 1e-10)


@pytest.mark.parametrize("name", [name for name in RULES if name != "tokens"])
def test_gradients_in_inputs_and_hyperparameters(name):
    module, x, _ = case(name)
    kernel, rows = NTKernel.from_module(module, x.shape[1:], evaluation="eager"), x.flatten(1).requires_grad_()
    leaves = [rows, *kernel.parameters()]
    directions, weights = [torch.randn_like(each) for each in leaves], torch.randn(3, 3)
    slope = sum(map(torch.sum, map(torch.mul, torch.autograd.grad(dense(kernel, rows), leaves, weights), directions)))
    ends = []
    for step in (1e-6, -2e-6):
        for leaf, direction in zip(leaves, directions, strict=True):
            leaf.data += step * direction
        ends.append((dense(kernel, rows) * weights).sum())
    assert_matches(slope, (ends[0] - ends[1]).detach() / 2e-6, 1e-6)


@pytest.mark.parametrize(
    "name", ["fourier features", "constant biases", "the input again", "a norm after an activation"]
)
def test_second_derivatives_also_where_two_rows_meet(name):
    module, x, _ = case(name)
    kernel, direction = NNGPKernel.from_module(module, x.shape[1:]), torch.randn_like(x[:1])

    def along(step):
        return dense(kernel, x[:1] + step * direction, x).sum()

    def slope(step):
        return torch.autograd.functional.jacobian(along, torch.tensor(step))

    expected = (slope(1e-6) - slope(-1e-6)) / 2e-6
    assert_matches(torch.autograd.functional.hessian(along, torch.tensor(0.0)), expected, 1e-4)


@pytest.mark.parametrize("slope", [0.0, 0.2])
@pytest.mark.parametrize(("mean", "angle"), [(0.5, 1e-7), (-3.0, 0.01), (0.5, math.pi - 1e-6), (0.5, math.pi), (30, 2)])
def test_a_shifted_kink_at_extreme_angles_and_means(slope, mean, angle):
    module = nn.Sequential(biased(nn.Linear(2, 2), mean), nn.LeakyReLU(slope), nn.Linear(2, 1, bias=False))
    kernel = NNGPKernel.from_module(module, 2, weight_variance=[2, 1])
    x = torch.tensor([[1.0, 0.0], [1.5 * math.cos(angle), 1.5 * math.sin(angle)]])

    def given(z):
        centre, rest = mean + x[1, 0].item() * z, max(abs(x[1, 1].item()), 1e-30)
        second = slope * centre + (1 - slope) * (
            centre * mpmath.ncdf(centre / rest) + rest * mpmath.npdf(centre / rest)
        )
        return max(z + mean, slope * (z + mean)) * second * mpmath.npdf(z)

    bend = -mean / x[1, 0].item()
    around = [bend + width * x[1, 1].item() for width in (-8, -2, 0, 2, 8)]
    expected = float(mpmath.quad(given, sorted({-40, -8, 0, 8, 40, -mean, *around})))
    gram = dense(kernel, x)
    assert abs(gram[0, 1] - expected) < 1e-11 * gram.max()
    assert all(each.isfinite().all() for each in gradients(gram, [*kernel.parameters()]))


@pytest.mark.parametrize("activation", [nn.GELU(), nn.Tanh(), nn.SiLU()], ids=repr)
def test_a_shifted_smooth_activation_against_quadrature(activation):
    module, x = (
        nn.Sequential(biased(nn.Linear(2, 2), 0.8), activation, nn.Linear(2, 1, bias=False)),
        torch.randn(3, 2) / 2,
    )
    points, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(150))
    z = (x @ torch.cartesian_prod(points, points).T + 0.8).requires_grad_()
    (slopes,), weights = (
        torch.autograd.grad((values := activation(z)).sum(), z),
        weights.outer(weights).flatten() / math.tau,
    )
    expected = values * weights @ values.T + (slopes * weights @ slopes.T) * (x @ x.T)
    for evaluation in ("eager", "compiled"):
        kernel = NTKernel.from_module(module, 2, weight_variance=[2, 1], parameterization="ntk", evaluation=evaluation)
        assert_matches(dense(kernel, x), expected.detach(), 1e-7)


def over_the_cube(function, x, sizes, points):
    """The two moments of an activation, by the midpoint rule in one unit's two weights or in its weight and bias."""
    line = (2 * torch.arange(points) + 1) / points - 1
    z = (x @ (torch.cartesian_prod(line, line) * torch.tensor(sizes)).T).requires_grad_()
    (slopes,) = torch.autograd.grad((values := function(z)).sum(), z)
    return (each.detach() @ each.detach().T / points**2 for each in (values, slopes))


def uniform_net(function, inputs=1, bias=True):
    first, last = nn.Linear(inputs, 200, bias), nn.Linear(200, 1, bias=False)
    return Written(lambda x, a, b: b(function(a(x))), first, last), [
        each.square().mean() for each in (*first.parameters(), last.weight)
    ]


@pytest.mark.parametrize(
    ("function", "tolerances"),
    [(torch.relu, (1e-3, 1e-2)), (lambda z: torch.tanh(3 * z), (1e-3, 2e-3))],
    ids=["relu", "tanh"],
)
@pytest.mark.parametrize("bias", [True, False])
def test_a_uniform_first_layer(function, tolerances, bias):
    module, (*own, last) = uniform_net(function, 2 - bias, bias)
    x = 2 * torch.randn(6, 2 - bias)
    rows = F.pad(x, (0, int(bias)), value=1)
    values, slopes = over_the_cube(function, rows, [(3 * own[i * bias].item()) ** 0.5 for i in (0, 1)], 700)
    expected = 200 * last * values, 200 * (values + last * slopes * (rows @ rows.T))
    for kind, exact, tolerance in zip((NNGPKernel, NTKernel), expected, tolerances, strict=True):
        assert_matches(gram := dense(kind.from_module(module, 2 - bias), x), exact.detach(), tolerance)
        assert torch.linalg.eigvalsh(gram).min() > -1e-12 * gram.max()
        gaussian = kind.from_module(module, 2 - bias, weight_variance=[(2 - bias) * own[0].item(), 200 * last.item()])
        assert (dense(gaussian, x) - exact).abs().max() > 3 * (gram - exact).abs().max()


@pytest.mark.parametrize("evaluation", ["eager", "compiled"])
@pytest.mark.parametrize("factor", [30, 1e-4])
def test_a_sine_of_uniform_weights_is_a_product_of_sincs(evaluation, factor):
    module, (w, b, last) = uniform_net(lambda z: torch.sin(factor * z), 2)
    x, sizes = torch.randn(4, 2) / 5, [factor * (3 * each.item()) ** 0.5 for each in (w, w, b)]
    rows = F.pad(x, (0, 1), value=1)
    with mpmath.workdps(40):

        def moment(one, two, sign):
            apart, together = (
                mpmath.fprod(
                    mpmath.sinc(size * (mpmath.mpf(u) + way * v)) for size, u, v in zip(sizes, one, two, strict=True)
                )
                for way in (-1, 1)
            )
            return float((apart + sign * together) / 2)

        values, slopes = (
            torch.tensor(
                np.reshape([moment(*pair, sign) for pair in itertools.product(rows.tolist(), repeat=2)], (4, 4))
            )
            for sign in (-1, 1)
        )
    expected = 200 * last * values, 200 * (values + last * factor**2 * slopes * (rows @ rows.T))
    for kind, exact in zip((NNGPKernel, NTKernel), expected, strict=True):
        assert_matches(dense(kind.from_module(module, 2, evaluation=evaluation), x), exact.detach(), 1e-10)


def test_second_derivatives_at_zero_are_right_or_raise_where_the_inputs_are_concatenated():
    def hessian(norm, point):
        return torch.autograd.functional.hessian(lambda z: dense(kernels[norm], z, x).sum(), torch.full((1, D), point))

    def forward(x, a, norm, b):
        return b(norm(torch.cat([a(x).erf(), x], 1)))

    x, first, last = torch.randn(3, D), linear(3), nn.Linear(3 + D, 1)
    kernels = [NTKernel.from_module(Written(forward, first, norm, last), D) for norm in (nn.Identity(), nn.RMSNorm(16))]
    assert_matches(hessian(False, 0.0), hessian(False, 1e-7), 1e-4)
    with pytest.raises(RuntimeError, match="row of zeros"):
        hessian(True, 0.0)
