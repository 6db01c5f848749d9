"""The kernels under forward mode, autocast, vectorised Jacobians, checkpoints and tracing."""

import math

import gpytorch
import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gp_deker import DEKERKernel, EmpiricalNTKernel, GradientFlow, NNGPKernel, NTKernel

from ..modules.support import SHAPE, mlp, pooling_net
from ..support import GP, SOFTPLUS, assert_matches, dense, gradients, main_kernels, regression, use_small_tiles


@main_kernels
def test_forward_mode_raises_if_matrix_free(build):
    kernel, x, z = build(matrix_free=True), torch.randn(3, 2), torch.randn(4, 2)

    def with_dual_numbers():
        with forward_ad.dual_level():
            dense(kernel, z, forward_ad.make_dual(x, torch.ones_like(x)))

    for attempt in (
        lambda: torch.func.jvp(lambda x: dense(kernel, x, z), (x,), (torch.ones_like(x),)),
        lambda: torch.func.jacfwd(torch.func.jacfwd(lambda x: dense(kernel, x, z)))(x),
        lambda: torch.func.hessian(lambda x: dense(kernel, x, z).sum())(x),
        with_dual_numbers,
    ):
        with pytest.raises(RuntimeError, match=r"first derivatives only.*jacrev"):
            attempt()


@main_kernels
@pytest.mark.parametrize("way", ["one tile", "tiles", "matrix-free"])
@pytest.mark.usefixtures("float32")
def test_autocast_changes_nothing(build, way, monkeypatch):
    use_small_tiles(monkeypatch, 10**5 if way == "one tile" else 200)
    kernel, x = build(matrix_free=way == "matrix-free"), torch.randn(30, 3, requires_grad=True)

    def compute():
        values = kernel(x).to_dense()
        return values, *gradients(values, [x, *kernel.parameters()])

    with torch.autocast("cpu"):
        actual = compute()
    for ours, expected in zip(actual, compute(), strict=True):
        assert ours.dtype == torch.float32
        assert_matches(ours, expected.detach(), 1e-5)


class RoundedProducts(TorchDispatchMode):
    """What hardware with TF32 or bfloat16 does to float32 matrix products, once torch allows it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "mm" in operator.overloadpacket.__name__ and args[0].dtype == torch.float32:
            args = (*args[:-2], *(each.bfloat16().float() for each in args[-2:]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "build",
    [
        NTKernel,
        DEKERKernel,
        lambda: NNGPKernel(1, SOFTPLUS),
        lambda: NNGPKernel(matrix_free=True),
        lambda: NTKernel.from_module(pooling_net(), SHAPE),
        lambda: EmpiricalNTKernel(mlp()),
    ],
)
@pytest.mark.usefixtures("float32")
def test_a_lower_precision_of_matrix_products_changes_nothing(build):
    kernel, x, vectors = build(), torch.randn(40, 32), torch.randn(40, 2)

    def compute():
        matrix = kernel.forward(x, x + 1)
        values = matrix if isinstance(matrix, torch.Tensor) else matrix @ vectors
        return values, *(gradients(values, list(kernel.parameters())) if values.requires_grad else ())

    expected = compute()
    torch.set_float32_matmul_precision("medium")
    try:
        with RoundedProducts():
            assert not torch.allclose(x @ x.T, x.double().matmul(x.T.double()).float(), atol=1e-3)
            actual = compute()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_matches(actual[0], expected[0].detach(), 1e-5)
    for ours, exact in zip(actual[1:], expected[1:], strict=True):
        assert_matches(ours, exact, 0.01)


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.usefixtures("float32", "iterative")
def test_autocast_changes_no_prediction(matrix_free):
    model, x = regression(40, NNGPKernel(1, matrix_free=matrix_free), noise=0.1), torch.randn(5, 3)

    def predict():
        with gpytorch.settings.fast_computations(False, False, False):
            return [(each.mean, each.variance) for each in (model.train().eval()(x), GradientFlow(model)(x, 10.0))]

    with torch.autocast("cpu"):
        actual = predict()
    torch.testing.assert_close(actual, predict())


def test_a_vectorized_jacobian_of_a_large_prediction():
    model, x = regression(600, NNGPKernel(1)), torch.randn(300, 3)

    def some_means(x):
        return model(x).mean[::100]

    assert_matches(jacobian(some_means, x, vectorize=True), jacobian(some_means, x))


@main_kernels
@pytest.mark.parametrize("matrix_free", [False, True])
def test_vectorized_jacobians_over_tiles(build, matrix_free, monkeypatch):
    kernel, x = build(), torch.randn(6, 2)
    expected = jacobian(lambda x: dense(kernel, x), x)
    use_small_tiles(monkeypatch, 9)
    kernel.matrix_free = matrix_free
    assert_matches(jacobian(lambda x: dense(kernel, x), x, vectorize=True), expected)


@pytest.mark.parametrize("kind", [NTKernel, DEKERKernel])
def test_torch_func_on_many_wide_and_close_rows(kind):
    kernel, x = kind(1), torch.randn(200, 3072)
    z = x + 1e-7 * torch.randn_like(x)
    (expected,) = torch.autograd.grad(dense(kernel, x.requires_grad_(), z).sum(), x)
    assert_matches(torch.func.grad(lambda x: dense(kernel, x, z).sum())(x.detach()), expected)


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
@pytest.mark.parametrize("depth", [2, math.inf])
@pytest.mark.parametrize("tile", [9, 1000])
def test_inside_a_checkpoint(kind, depth, tile, monkeypatch):
    kernel, x = kind(depth), torch.randn(6, 2, requires_grad=True)
    inputs = [x, *kernel.parameters()]
    expected = gradients(dense(kernel, x), inputs)
    use_small_tiles(monkeypatch, tile)
    torch.testing.assert_close(gradients(checkpoint(dense, kernel, x, use_reentrant=False), inputs), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
class TestTracing:
    @staticmethod
    def trace(function, *examples):
        with gpytorch.settings.trace_mode():
            return torch.jit.trace(function, examples)

    @pytest.mark.parametrize(("kind", "activation"), [(NNGPKernel, "relu"), (NTKernel, "relu"), (NNGPKernel, SOFTPLUS)])
    def test_a_trace_is_right_for_rows_unlike_its_example(self, kind, activation):
        kernel = kind(activation=activation, bias_variance=0).requires_grad_(False)
        traced = self.trace(lambda a, b: dense(kernel, a, b), torch.randn(4, 2), torch.randn(4, 2))
        x = torch.randn(4, 2)
        other = torch.stack([x[0], -x[1], x[2] + 1e-9, x[0] * 0])
        assert_matches(traced(x, other), dense(kernel, x, other))

    def test_a_models_prediction(self):
        model = GP(torch.randn(9, 2), torch.randn(9), NTKernel(), noise=0.1).eval().requires_grad_(False)
        x, example = torch.randn(2, 4, 2)
        expected = model(x)
        traced = self.trace(lambda x: ((latent := model(x)).mean, latent.variance), example)
        torch.testing.assert_close(traced(x), (expected.mean, expected.variance))

    @pytest.mark.parametrize(
        ("kernel", "remedy"), [(NTKernel(2, SOFTPLUS), "closed form"), (NTKernel(math.inf), "finite depth")]
    )
    def test_what_cannot_be_recorded_is_refused(self, kernel, remedy):
        with pytest.raises(RuntimeError, match=rf"torch\.jit\.trace cannot record.*{remedy}"):
            self.trace(lambda x: dense(kernel.requires_grad_(False), x), torch.randn(4, 2))
