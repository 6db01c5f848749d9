"""Small inputs on which other libraries fail, and special cases with a closed form."""

import math

import mpmath
import pytest
import torch

from gp_deker import DEKERKernel, NNGPKernel, NTKernel

from ..support import ACTIVATIONS, DATA_MAPS, assert_matches, dense, every_kernel, gradients


def network(kind, depth=3, weight_variance=2.0, bias_variance=0.1, **keywords):
    return kind(depth, weight_variance=weight_variance, bias_variance=bias_variance, **keywords)


def test_gradient_in_one_of_two_equal_rows():
    x = torch.tensor([[0.3, -0.7, 1.1]], requires_grad=True)
    (gradient,) = torch.autograd.grad(dense(network(NNGPKernel), x, x.detach()).sum(), x)
    assert_matches(gradient, [[0.2, -1.4 / 3, 2.2 / 3]])


@every_kernel
@pytest.mark.parametrize("bias_variance", [0, 0.1])
def test_equal_and_opposite_rows_have_finite_gradients(build, bias_variance):
    kernel = build(bias_variance=bias_variance)
    x = torch.tensor([[1.0, 0], [1, 0], [-1, 0], [0, 0]], requires_grad=True)
    assert all(gradient.isfinite().all() for gradient in gradients(dense(kernel, x), [x, *kernel.parameters()]))


@pytest.mark.parametrize(("kind", "diagonal"), [(NNGPKernel, 1), (NTKernel, 2)])
def test_axes(kind, diagonal):
    gram = dense(network(kind, depth=1, bias_variance=0), torch.tensor([[1.0, 0], [0, 1], [-1, 0]]))
    assert_matches(gram[0], [diagonal, 1 / math.pi, 0], 1e-15)


@pytest.mark.parametrize(("kind", "variance"), [(NNGPKernel, 5), (NTKernel, 20)])
def test_zero_row(kind, variance):
    gram = dense(network(kind, bias_variance=0), torch.tensor([[0.0, 0], [1, 2]]))
    assert gram.flatten()[:3].tolist() == [0, 0, 0]
    assert gram[1, 1].item() == pytest.approx(variance, rel=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_zero_row_stays_zero_in_a_chaotic_network(dtype):
    kernel = network(NTKernel, depth=40, weight_variance=4, bias_variance=0, activation="erf").to(dtype)
    assert dense(kernel, torch.tensor([[0, 0], [1, 2]], dtype=dtype))[0].tolist() == [0, 0]


def test_the_step_function_is_a_half_at_a_zero_row():
    kernel = DEKERKernel(1, "relu", "rbf", regularization=1, data_variance=2, data_mean=0, bias_variance=0)
    # The zero row's gradient is Y/2, where E[Y²] = 1; the other row's is Y·step(v) - ReLU(v).
    cross = math.exp(-0.5) / 4
    assert_matches(dense(kernel, torch.tensor([[0.0, 0], [1, 0]])), [[0.25, cross], [cross, 1]])


def test_diag_pairs_the_rows():
    x1, x2 = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[-1.0, 0], [1, 0]])
    kernel = network(NNGPKernel)
    assert kernel(x1, x2, diag=True).tolist() == pytest.approx([0.8245, 0.9714], abs=5e-5)
    assert_matches(kernel(x1, x2).diagonal(), kernel(x1, x2, diag=True).detach())


def test_a_large_bias_leaves_the_matrix_positive_semidefinite(uci):
    gram = dense(network(NNGPKernel, weight_variance=7.45, bias_variance=1320), uci("yacht")[0]).detach()
    eigenvalues = torch.linalg.eigvalsh(gram)
    assert eigenvalues[0] > -1e-15 * eigenvalues[-1]


@pytest.mark.parametrize("length", [1e-2, 1e-3, 1e-4])
def test_increments_keep_their_variance(length):
    x, step = torch.tensor([0.3, -0.7, 1.1]), torch.nn.functional.normalize(torch.randn(3), dim=0) * length
    gram = dense(network(NNGPKernel), torch.stack([x, x + step]))
    assert (gram[0, 0] + gram[1, 1] - 2 * gram[0, 1]).item() / length**2 == pytest.approx(2 / 3, rel=2 * length)


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel])
def test_a_deep_float32_kernel_stays_finite(kind):
    kernel, x = network(kind, depth=30, weight_variance=10, bias_variance=1), torch.randn(5, 3)
    expected = dense(kernel, x).detach()
    assert expected.max() > 1e21
    assert_matches(dense(kernel.float(), x.float()), expected, 2e-5)


def test_an_ordered_deep_ntk_matches_mpmath():
    """Every pair tends to correlation 1 here, where the arc cosine of a rounded cosine has half its digits."""
    x = torch.tensor([[0.4, -1.0], [0.9, 0.3]])
    with mpmath.workdps(80):
        w, b, rows = mpmath.mpf(1), mpmath.mpf(0.5), mpmath.matrix(x.tolist())
        first = w * rows * rows.T / 2 + b
        q1, q2, k, tangent = first[0, 0], first[1, 1], first[0, 1], first[0, 1]
        for _ in range(70):
            angle = mpmath.acos(k / mpmath.sqrt(q1 * q2))
            k = w * (mpmath.sqrt(q1 * q2) * mpmath.sin(angle) + (mpmath.pi - angle) * k) / (2 * mpmath.pi) + b
            tangent = k + w * (mpmath.pi - angle) / (2 * mpmath.pi) * tangent
            q1, q2 = w * q1 / 2 + b, w * q2 / 2 + b
    assert_matches(dense(network(NTKernel, 70, 1.0, 0.5), x)[0, 1], float(tangent), 1e-14)


@pytest.mark.parametrize("depth", [6, math.inf])
def test_exact_multiples_stay_perfectly_correlated_without_a_bias(depth):
    kernel = DEKERKernel(depth, bias_variance=0, ard_num_dims=3, lengthscale=torch.tensor([0.3, 1.1, 7.0]))
    factors = torch.tensor([1.0, 3, 7, 0.375])
    gram = dense(kernel, factors[:, None] * torch.tensor([1.0, -5, 11]))
    assert_matches(gram, gram[0, 0].detach() * factors[:, None] * factors, 1e-14)


@pytest.mark.parametrize("depth", [150, math.inf])
def test_the_erf_family_keeps_opposite_rows_opposite(depth):
    kernel = DEKERKernel(depth, "erf", "linear", regularization=0.2, bias_variance=0)
    gram = dense(kernel, torch.tensor([[1.0, 2], [-1, -2], [-1, -2 + 1e-3]])).detach()
    assert gram[0, 1].item() == pytest.approx(-gram[0, 0].item(), rel=1e-14)
    assert gram[0, 2] > -0.9 * gram[0, 0]


@pytest.mark.parametrize("data_map", DATA_MAPS[:-1])
def test_the_linear_family_has_a_closed_form(data_map):
    x, settings = torch.randn(4, 3), {"family": "linear", "data_map": data_map, "bias_variance": 0}
    # One update at λ = 1 gives C + x·x′.
    data = dense(DEKERKernel(1, regularization=1, **settings), x).detach() - x @ x.T
    assert_matches(dense(DEKERKernel(math.inf, regularization=1.3, **settings), x), data / (1.3**2 - 1))


@pytest.mark.parametrize(("family", "activation"), [("relu", "relu"), ("linear", "identity"), ("bernoulli", "sigmoid")])
def test_the_zero_map_gives_a_network(family, activation):
    x, strength = torch.randn(4, 3), 0.8
    deker = DEKERKernel(3, family, "zero", regularization=strength, bias_variance=0)
    nngp = network(NNGPKernel, 3, strength**-2, 0, activation=activation, lengthscale=1 / (strength * math.sqrt(3)))
    assert_matches(dense(deker, x), dense(nngp, x).detach())


def test_the_bias_of_a_deker_is_one_more_coordinate():
    x = torch.randn(4, 3)
    extended = torch.cat([x, torch.full((4, 1), 0.7)], dim=-1)
    expected = dense(DEKERKernel(data_map="rbf", bias_variance=0), extended).detach()
    assert_matches(dense(DEKERKernel(data_map="rbf", bias_variance=0.49), x), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("depth", [1, 3, 20, 50])
def test_default_variances_keep_a_network_informative(activation, depth):
    """Nearby inputs keep about their distance, far ones stay distinguishable, and the variance stays moderate."""
    x = torch.tensor([[1.0, 1], [1 + 1e-4, 1 - 1e-4], [1, -1]])
    kernel = NNGPKernel(depth, activation)
    gram, first = dense(kernel, x), dense(NNGPKernel(0, weight_variance=kernel.weight_variance.item()), x)

    def distance(matrix, other):
        return (matrix[0, 0] + matrix[other, other] - 2 * matrix[0, other]).item()

    assert 0.5 < distance(gram, 1) / distance(first, 1) < 2
    assert distance(gram, 2) > 1e-3 * gram[0, 0]
    assert 0.1 < gram[0, 0] < 100
