"""The matrix-free operator against the dense matrix."""

import math
import pickle
import unittest

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, MultitaskKernel, ScaleKernel
from linear_operator.test.linear_operator_test_case import LinearOperatorTestCase, RectangularLinearOperatorTestCase
from linear_operator.utils.errors import NanError

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._engine import policy
from gp_deker._engine.matrix_free import MatrixFreeOperator, is_matrix_free

from ..support import (
    GP,
    LargestTensor,
    assert_matches,
    both,
    dense,
    gradients,
    main_kernels,
    use_small_tiles,
    varied_kernels,
)


@pytest.mark.usefixtures("default_solvers")
class _OnKernel:
    seed, batch_shape, columns = 0, (), None

    def create_linear_op(self):
        # Spread over many dimensions, the rows give the well-conditioned matrix that the test case assumes.
        generator = torch.Generator().manual_seed(0)
        x1 = torch.randn(*self.batch_shape, 5, 20, generator=generator)
        x2 = x1 if self.columns is None else torch.randn(self.columns, 20, generator=generator)
        return NTKernel(1, matrix_free=True).forward(x1, x2).detach()

    def evaluate_linear_op(self, linear_op):
        """The recursion on all entries at once, under plain autograd."""
        left, right = map(linear_op._plan.layout.fill, (linear_op._left, linear_op._right))
        return linear_op._plan.recursion.entries(left, right, policy.EAGER) * linear_op._scale


@pytest.mark.filterwarnings("ignore::linear_operator.utils.warnings.NumericalWarning")
class TestSquare(_OnKernel, LinearOperatorTestCase, unittest.TestCase):
    should_test_sample = True

    def test_root_decomposition(self, **options):
        # The test case expects Lanczos, which importing the package turns off.
        with gpytorch.settings.fast_computations(covar_root_decomposition=True):
            super().test_root_decomposition(**options)


class TestSquareBatch(TestSquare):
    batch_shape = (2, 3)


class TestRectangularBatch(_OnKernel, RectangularLinearOperatorTestCase, unittest.TestCase):
    batch_shape, columns = (2,), 4


def assert_same_with_gradients(results, inputs):
    assert_matches(results[0], results[1].detach())
    torch.testing.assert_close(*(gradients(each, inputs) for each in results), rtol=1e-9, atol=1e-10)


@varied_kernels
def test_products_and_gradients(build, monkeypatch):
    use_small_tiles(monkeypatch, 20)
    kernel, vectors = ScaleKernel(build(ard_num_dims=2)), torch.randn(6, 2, requires_grad=True)
    x = torch.randn(5, 2)[[0, 1, 2, 3, 4, 0]].requires_grad_()
    assert_same_with_gradients(both(kernel, lambda: kernel(x) @ vectors), [x, vectors, *kernel.parameters()])


@pytest.mark.parametrize(
    ("kernel_batch", "scale_batch", "x_batch", "vector_shape"),
    [((), (), (), (7,)), ((2,), (2,), (3, 1), (7, 2)), ((), (2,), (), (7, 2)), ((2,), (2,), (1, 1), (4, 3, 1, 7, 2))],
)
def test_batches_broadcast(kernel_batch, scale_batch, x_batch, vector_shape, monkeypatch):
    use_small_tiles(monkeypatch, 16)
    kernel = ScaleKernel(NNGPKernel(1, batch_shape=kernel_batch), batch_shape=torch.Size(scale_batch))
    kernel.outputscale = torch.rand(scale_batch) + 1
    x1, x2 = torch.randn(*x_batch, 5, 2, requires_grad=True), torch.randn(7, 2, requires_grad=True)
    vectors = torch.randn(vector_shape)
    assert both(kernel, lambda: is_matrix_free(kernel(x1, x2).evaluate_kernel())) == [True, False]
    assert_same_with_gradients(both(kernel, lambda: kernel(x1, x2) @ vectors), [x1, x2, *kernel.parameters()])


@main_kernels
@pytest.mark.parametrize(
    "read",
    [
        lambda matrix: matrix.diagonal(),
        lambda matrix: matrix[2:7, 1:].to_dense(),
        lambda matrix: matrix[torch.arange(21), torch.arange(21).flip(0)],
        lambda matrix: matrix.pivoted_cholesky(3),
    ],
    ids=["diagonal", "slice", "entries", "pivoted Cholesky"],
)
def test_parts_of_the_matrix(build, read):
    kernel, x = ScaleKernel(build()), torch.randn(21, 3, requires_grad=True)
    assert_same_with_gradients(both(kernel, lambda: read(kernel(x).evaluate_kernel())), [x, *kernel.parameters()])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: ScaleKernel(a) * ScaleKernel(b),
        lambda a, b: a + LinearKernel(),
        lambda a, b: MultitaskKernel(a, num_tasks=2),
    ],
    ids=["product", "linear", "multitask"],
)
def test_other_wrappers_are_exact_beyond_the_cholesky_size(wrap):
    kernel, x = wrap(NNGPKernel(1), NTKernel(1)), torch.randn(30, 2)
    vectors = torch.randn(kernel(x).size(-1), 2)
    with gpytorch.settings.max_cholesky_size(0), gpytorch.settings.max_root_decomposition_size(2):
        assert_same_with_gradients(both(kernel, lambda: kernel(x) @ vectors), list(kernel.parameters()))


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, ScaleKernel, lambda kernel: kernel + LinearKernel()])
@pytest.mark.usefixtures("default_solvers")
def test_a_product_with_a_low_rank_kernel_is_exact_in_either_order(ours_first, wrap):
    ours, linear, x = wrap(NTKernel(1, matrix_free=True)), LinearKernel(), torch.randn(900, 8)
    kernel = ours * linear if ours_first else linear * ours
    actual, expected = (
        (values, *gradients(values, list(kernel.parameters())))
        for values in (dense(kernel, x), dense(ours, x) * dense(linear, x))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def test_gpytorchs_own_likelihood_stores_no_matrix(monkeypatch):
    use_small_tiles(monkeypatch, 20_000)
    x, settings = torch.randn(600, 2), gpytorch.settings
    kernel = ScaleKernel(ScaleKernel(NNGPKernel(1, matrix_free=True)) + DEKERKernel(1, matrix_free=True))
    model = GP(x, x.sum(-1).sin(), kernel, noise=0.5)
    with (
        settings.fast_computations(True, True, True),
        settings.max_cholesky_size(0),
        settings.min_preconditioning_size(0),
        settings.max_preconditioner_size(15),
        settings.max_lanczos_quadrature_iterations(5),
        LargestTensor() as largest,
    ):
        gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets).backward()
    assert largest.size < 600**2 / 8
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_none_goes_by_size(monkeypatch):
    monkeypatch.setattr(policy, "total_bytes", lambda device: 8 * 8 * 50**2)
    kernel = NNGPKernel()
    assert isinstance(kernel.forward(*[torch.randn(50, 2)] * 2), torch.Tensor)
    assert isinstance(kernel.forward(*[torch.randn(51, 2)] * 2), MatrixFreeOperator)


def test_a_dense_matrix_beyond_memory_is_refused():
    x = torch.randn(700_000, 1)
    with pytest.raises(MemoryError, match=r"700000 x 700000 .* 3\.92e\+03 GB.*matrix_free=True"):
        dense(NNGPKernel(0, matrix_free=False), x)


def test_the_choice_is_no_part_of_the_saved_state():
    kernel = NNGPKernel(matrix_free=True)
    kernel.load_state_dict(NNGPKernel(matrix_free=False).state_dict())
    assert kernel.matrix_free is True
    del kernel._matrix_free
    assert pickle.loads(pickle.dumps(kernel)).matrix_free is None


def test_bad_input():
    with pytest.raises(ValueError, match=r"matrix_free='yes'.*True, False or None"):
        DEKERKernel(matrix_free="yes")
    with pytest.raises(NanError, match="overflowed"):
        NNGPKernel(400, weight_variance=1e3, matrix_free=True)(torch.randn(3, 2)) @ torch.ones(3)


def test_second_derivatives_raise():
    x = torch.randn(4, 2, requires_grad=True)
    product = NNGPKernel(math.inf, matrix_free=True)(x) @ torch.ones(4)
    (gradient,) = torch.autograd.grad(product.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()


def test_empty_slices():
    matrix = NNGPKernel(matrix_free=True).forward(*[torch.randn(4, 2)] * 2)
    assert (matrix[:0] @ torch.ones(4, 2)).shape == (0, 2)
    assert_matches(matrix[:, :0] @ torch.ones(0, 2) + 1, torch.ones(4, 2))
    assert matrix[:0].to_dense().shape == (0, 4)
