"""The kernels inside GPyTorch's and BoTorch's own machinery."""

from functools import partial

import gpytorch
import pytest
import torch
from gpytorch.kernels import GridKernel, MultitaskKernel, RBFKernel, ScaleKernel
from linear_operator.utils.warnings import NumericalWarning

from gp_deker import DEKERKernel, NNGPKernel, NTKernel

from ..support import GP, assert_matches, dense, every_kernel, gradients, main_kernels, posterior_by_cholesky


@main_kernels
def test_shapes_broadcast(build):
    kernel = build(batch_shape=(2,))
    assert dense(kernel, torch.randn(5, 1, 4, 3), torch.randn(6, 3)).shape == (5, 2, 4, 6)
    assert dense(kernel, torch.randn(0, 3), torch.randn(6, 3)).shape == (2, 0, 6)
    assert kernel(torch.randn(0, 3), diag=True).shape == (2, 0)
    assert kernel(torch.randn(2, 3)).diagonal(dim1=-2, dim2=-1).shape == (2, 2)
    assert dense(build(), torch.randn(4)).shape == (4, 4)


@main_kernels
def test_ard_divides_each_column(build):
    x, lengthscale = torch.randn(4, 3), torch.tensor([0.5, 2, 7])
    assert_matches(dense(build(ard_num_dims=3, lengthscale=lengthscale), x), dense(build(), x / lengthscale).detach())


@main_kernels
@pytest.mark.parametrize("ard", [True, False])
@pytest.mark.filterwarnings("ignore:The last_dim_is_batch")
def test_last_dim_is_batch(build, ard):
    x, lengthscale = torch.randn(4, 3), torch.tensor([0.5, 2, 7] if ard else [2.0] * 3)
    kernel = build(ard_num_dims=3, lengthscale=lengthscale) if ard else build(lengthscale=2)
    expected = dense(build(), (x / lengthscale).T.unsqueeze(-1)).detach()
    assert_matches(kernel(x, last_dim_is_batch=True).to_dense(), expected)
    assert_matches(kernel(x, diag=True, last_dim_is_batch=True), expected.diagonal(dim1=-2, dim2=-1))


def test_mixed_dtypes_compute_in_the_wider_one():
    x = torch.randint(-3, 3, (4, 2))
    expected = dense(NTKernel(), x.double()).detach()
    assert_matches(dense(NTKernel(), x), expected)
    assert_matches(dense(NTKernel(), x.float()), expected)
    assert dense(NTKernel().float(), x.double()).dtype == torch.float64


@main_kernels
def test_sums_products_and_tasks(build):
    kernel, other, x = build(active_dims=(0, 1)), RBFKernel(active_dims=(2,)), torch.randn(4, 3)
    ours, theirs = dense(kernel, x).detach(), dense(other, x).detach()
    assert_matches(dense(kernel + other, x), ours + theirs)
    assert_matches(dense(ScaleKernel(kernel) * other, x), ours * theirs * torch.tensor(2.0).log())
    multitask = MultitaskKernel(build(), num_tasks=2)
    tasks = multitask.task_covar_module.covar_matrix.to_dense()
    assert_matches(dense(multitask, x), torch.kron(dense(build(), x), tasks).detach())


def test_grid_kernels_refuse_a_kernel_that_is_not_stationary():
    with pytest.raises(RuntimeError, match="stationary"):
        GridKernel(ScaleKernel(NTKernel()), [torch.linspace(0, 1, 5)])


@main_kernels
def test_predictions_and_fantasies_at_training_rows(build):
    x, y = torch.randn(12, 2), torch.randn(12)
    x[-1] = x[0]
    test = torch.cat([x[:3], torch.randn(3, 2)])
    whole, part = (GP(x[:n], y[:n], ScaleKernel(build()), noise=0.05).eval() for n in (12, 8))
    part(test)
    mean, covariance = posterior_by_cholesky(whole, test)
    for model in (whole, part.get_fantasy_model(x[8:], y[8:])):
        assert_matches(model(test).mean, mean, 1e-10)
        assert_matches(model(test).covariance_matrix, covariance, 1e-10)


def test_a_solver_that_the_user_chose_is_respected():
    x = torch.randn(60, 2)
    model = GP(x, torch.randn(60), NTKernel(), noise=1e-3).eval()
    settings = gpytorch.settings
    with (
        settings.fast_computations(solves=True),
        settings.max_cholesky_size(10),
        settings.max_cg_iterations(20),
        pytest.warns(NumericalWarning, match="CG terminated"),
    ):
        model(x + 1)


def test_float32_predictions_warn_when_rounding_rivals_the_noise(uci):
    x, y, test, _ = uci("yacht")

    def predict(dtype):
        kernel = NNGPKernel(weight_variance=2.76, bias_variance=17.1)
        return GP(x.to(dtype), (y / y.std()).to(dtype), kernel, noise=1.01e-4).eval()(test.to(dtype))

    with pytest.warns(NumericalWarning) as caught:
        predict(torch.float32)
    assert any("model.double()" in str(warning.message) for warning in caught)
    predict(torch.float64)


@pytest.mark.parametrize("columns", [0, (0,), torch.tensor(0)])
def test_one_active_column(columns):
    x = torch.randn(4, 3)
    assert_matches(dense(NTKernel(active_dims=columns, ard_num_dims=1), x), dense(NTKernel(), x[:, :1]).detach())


@pytest.mark.parametrize("build", [NNGPKernel, partial(NNGPKernel, activation="erf"), partial(DEKERKernel, 5, "erf")])
@pytest.mark.usefixtures("float32")
def test_years_in_float32_warn_before_anything_goes_wrong(build):
    years, y = torch.linspace(1975, 1996, 60), torch.randn(60)

    def training_step(x):
        model = GP(x, y.to(x), ScaleKernel(build()))
        gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y.to(x)).backward()

    for attempt in (training_step, lambda x: GP(x, y, ScaleKernel(build())).eval()(x + 1)):
        with pytest.raises(NumericalWarning, match=r"origin=.*centre the inputs.*float64"):
            attempt(years)
    training_step(years.double())
    training_step(years - years.mean())


@every_kernel
def test_no_tensor_is_made_on_the_default_device(build):
    """A stand-in for a GPU: mixing the inputs' device with the default one raises."""
    kernel, x = build(), torch.randn(3, 2)
    x = torch.cat([x, x[:1], -x[:1], x[:1] + 1e-9])
    expected = dense(kernel, x).detach()
    with torch.device("meta"):
        values = dense(kernel, x)
        values.sum().backward()
    assert_matches(values, expected)


@every_kernel
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(build):
    kernel, x = build(), torch.randn(30, 3).repeat(2, 1)
    on_cpu = dense(kernel, x)
    expected = (on_cpu, *gradients(on_cpu, list(kernel.parameters())))
    on_gpu = dense(kernel.cuda(), x.cuda())
    torch.testing.assert_close((on_gpu, *gradients(on_gpu, list(kernel.parameters()))), expected, check_device=False)
