"""Nearly equal rows in smooth kernels that are chaotic, where every layer multiplies a small angle and its error."""

from functools import partial

import mpmath
import pytest
import torch

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._numerics import angles

from ..support import assert_matches, dense, gradients, use_small_tiles

#: Relative to the largest entry.
ACCURACY = 1e-7


def close_rows(count, scale, gap):
    return scale * torch.randn(3) * (1 + gap * torch.randn(count, 3))


def moments(x1, x2):
    """The two squared norms and the inner product, without rounding."""
    x1, x2 = ([mpmath.mpf(value) for value in row.tolist()] for row in (x1, x2))
    return [mpmath.fdot(one, two) for one, two in ((x1, x1), (x2, x2), (x1, x2))]


def advance(rule, q1, q2, k):
    return rule(q1, q1, q1), rule(q2, q2, q2), rule(q1, q2, k)


def erf_deker(kernel, x1, x2):
    names = ("bias_variance", "data_variance", "data_mean", "regularization")
    bias, variance, mean, regularization = (mpmath.mpf(getattr(kernel, name).item()) for name in names)

    def data_product(q1, q2, k):
        angle = mpmath.acos(min(1, k / mpmath.sqrt(q1 * q2)))
        return (
            (variance + mean**2) * (mpmath.sqrt(q1 * q2) * mpmath.sin(angle) + (mpmath.pi - angle) * k) / 2 / mpmath.pi
        )

    def update(data, q1, q2, k):
        determinant = (1 + q1) * (1 + q2) - k**2
        arcsine = mpmath.asin(k / mpmath.sqrt((2 * determinant - 1 - q1) * (2 * determinant - 1 - q2)))
        return 2 / mpmath.pi / mpmath.sqrt(determinant) * (data + 2 / mpmath.pi * arcsine) / regularization**2

    q1, q2, k = (each + bias for each in moments(x1, x2))
    data = advance(data_product, q1, q2, k)
    for _ in range(kernel.depth):
        q1, q2, k = update(data[0], q1, q1, q1), update(data[1], q2, q2, q2), update(data[2], q1, q2, k)
    return k


def erf_nngp(kernel, x1, x2):
    weight, bias = kernel.weight_variance.item(), kernel.bias_variance.item()

    def layer(q1, q2, k):
        return weight * 2 / mpmath.pi * mpmath.asin(2 * k / mpmath.sqrt((1 + 2 * q1) * (1 + 2 * q2))) + bias

    state = [weight * each / len(x1) + bias for each in moments(x1, x2)]
    for _ in range(kernel.depth):
        state = advance(layer, *state)
    return state[2]


@pytest.mark.parametrize(
    ("build", "reference", "scale"),
    [
        (partial(DEKERKernel, 10, "erf"), erf_deker, 100),
        (partial(NNGPKernel, 40, "erf", weight_variance=30, bias_variance=0.1), erf_nngp, 1),
    ],
)
@pytest.mark.parametrize("gap", [1e-13, 1e-9, 1e-6])
def test_against_mpmath(build, reference, scale, gap):
    kernel, x = build(), close_rows(4, scale, gap)
    with mpmath.workdps(80):
        expected = [[float(reference(kernel, one, two)) for two in x] for one in x]
    assert_matches(dense(kernel, x), expected, ACCURACY)


@pytest.mark.parametrize(
    "build",
    [
        partial(DEKERKernel, 10, "erf"),
        partial(DEKERKernel, 10, "erf", "linear"),
        partial(DEKERKernel, 30, "erf", "rbf", regularization=0.05),
        partial(NNGPKernel, 25, "sin", weight_variance=20),
        partial(NNGPKernel, 40, "tanh", weight_variance=50),
        partial(NTKernel, 40, "erf", weight_variance=30),
    ],
)
@pytest.mark.parametrize("scale", [1, 100])
def test_symmetric_and_positive_semidefinite(build, scale):
    kernel, x = build(), close_rows(30, scale, 1e-9).requires_grad_()
    gram = dense(kernel, x)
    assert_matches(gram.mT, gram.detach(), ACCURACY)
    assert torch.linalg.eigvalsh(gram)[0] > -ACCURACY * gram.max()
    assert all(each.isfinite().all() for each in gradients(gram, [x, *kernel.parameters()]))


def test_an_entry_is_the_same_in_any_tile_or_batch(monkeypatch):
    kernel, x = DEKERKernel(10, "erf"), torch.cat([close_rows(5, 100, 1e-9), torch.randn(3, 3)])
    expected = dense(kernel, x).detach()
    assert_matches(dense(kernel, torch.stack([x, x.flip(0)]))[1].flip(0, 1), expected)
    assert_matches(kernel(x[1:], x[:-1], diag=True), expected.diagonal(-1))
    use_small_tiles(monkeypatch, 9)
    assert_matches(dense(kernel, x), expected)


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 1e-5, 1e-7])
def test_a_crowd_of_near_rows_has_precise_angles_and_is_not_visited_pair_by_pair(gap, monkeypatch):
    x, visited, gaps = close_rows(12, 1.0, gap), [], angles._gaps
    monkeypatch.setattr(angles, "_gaps", lambda one, *rest: visited.append(len(one.norm)) or gaps(one, *rest))
    rows = angles.embed(x, torch.ones(1, 3), None)
    found = angles.exact_angles(rows, rows, biased=False, homogeneous=True).versine
    with mpmath.workdps(50):
        expected = [[float(1 - k / mpmath.sqrt(p * q)) for p, q, k in (moments(a, b) for b in x)] for a in x]
    torch.testing.assert_close(found, torch.tensor(expected), rtol=2e-10, atol=1e-45)
    assert gap < 1e-4 or sum(visited) < 12**2 / 4
