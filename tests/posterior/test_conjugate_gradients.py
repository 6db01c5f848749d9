"""Predictions on the matrix-free operator, against those by Cholesky."""

import math

import gpytorch
import pytest
import torch
from gpytorch import settings
from linear_operator.utils.warnings import NumericalWarning

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel

from ..support import (
    LargestTensor,
    afresh,
    assert_agree,
    assert_matches,
    gradients,
    main_kernels,
    posterior_by_cholesky,
    regression,
    use_small_tiles,
)

TIMES = [0.0, 10.0, 1e4, math.inf]


def test_prediction_stores_no_matrix_whatever_botorch_has_set(monkeypatch):
    use_small_tiles(monkeypatch, 40_000)
    model, x = regression(801, NNGPKernel(1, matrix_free=True)), torch.randn(5, 3)
    mean, covariance = posterior_by_cholesky(model, x)
    with settings.fast_computations(False, False, False), settings.max_cholesky_size(4096), LargestTensor() as largest:
        assert_agree(model(x), mean, covariance.diagonal())
    assert largest.size < 801**2 / 8


@main_kernels
def test_predictions_match_cholesky(build, iterative):
    model = regression(100, build(matrix_free=True), mean=gpytorch.means.LinearMean(3))
    x = torch.cat([torch.randn(6, 3), model.train_inputs[0][:2]])
    mean, covariance = posterior_by_cholesky(model, x)
    assert_agree(model(x), mean, covariance.diagonal())
    assert_matches(model(x).covariance_matrix, covariance, 1e-4)


def test_many_test_points_come_in_chunks_below_the_cholesky_size_too(monkeypatch):
    monkeypatch.setattr("gp_deker._solvers.lazy_covariance._CHUNK_ENTRIES", 1000)
    model, x = regression(30, NTKernel(1, matrix_free=True)), torch.randn(600, 3)
    mean, covariance = posterior_by_cholesky(model, x)
    variance = covariance.diagonal().clone()
    with settings.max_eager_kernel_size(512), LargestTensor() as largest:
        assert_agree(model(x), mean, variance)
    assert largest.size < 600**2 / 8


@pytest.mark.parametrize("detach", [True, False])
def test_gradients_of_predictions(detach, iterative):
    model, x = regression(60, NNGPKernel(1), noise=0.05), torch.randn(2, 4, 3, requires_grad=True)
    inputs = [x] if detach else [x, *model.parameters()]

    def compute():
        with settings.detach_test_caches(detach), settings.max_eager_kernel_size(0):
            latent = model(x)
            return gradients(latent.mean + 10 * latent.variance, inputs)

    torch.testing.assert_close(*afresh(model, compute), rtol=1e-3, atol=1e-4)


def test_batches_and_uneven_noise(iterative):
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.rand(2, 80) * 0.1 + 0.01)
    kernel = NNGPKernel(1, batch_shape=(2,), lengthscale=torch.tensor([1.0, 2.0]).view(2, 1, 1))
    model, x = regression(80, kernel, noise=None, outputs=(2,), likelihood=likelihood), torch.randn(5, 3)
    for predict in (lambda: model(x), lambda: GradientFlow(model)(x, torch.tensor(TIMES))):
        free, stored = afresh(model, lambda predict=predict: (predict(), predict().variance))
        assert_agree(free[0], stored[0].mean, stored[1])


def test_a_sum_of_kernels_under_the_documented_settings(iterative):
    kernel = NNGPKernel(1, matrix_free=True) + DEKERKernel(1, matrix_free=True)
    model, x = regression(100, kernel), torch.randn(5, 3)
    mean, covariance = posterior_by_cholesky(model, x)
    with settings.fast_computations(True, True, True), settings.eval_cg_tolerance(1e-5):
        latent = model(x)
    torch.testing.assert_close(latent.mean, mean, rtol=0, atol=1e-4)
    torch.testing.assert_close(latent.variance, covariance.diagonal(), rtol=1e-2, atol=0)


def test_an_unconverged_solve_warns(iterative):
    model = regression(100, NNGPKernel(1, matrix_free=True))
    with settings.max_cg_iterations(3), pytest.warns(NumericalWarning, match="after 3 iterations.*max_cg_iterations"):
        model(torch.randn(2, 3))


def test_an_unconverged_solve_is_not_kept(iterative):
    model, x = regression(100, NNGPKernel(1, matrix_free=True)), torch.randn(2, 3)
    for _ in range(2):
        with settings.max_cg_iterations(3), pytest.warns(NumericalWarning, match="did not converge"):
            model(x)
    mean, covariance = posterior_by_cholesky(model, x)
    assert_agree(model(x), mean, covariance.diagonal())


@pytest.mark.parametrize(("size", "rank"), [(15, 320 // 16), (14, 14)])
def test_the_default_preconditioner_size_counts_as_unset(size, rank, iterative):
    model = regression(320, NNGPKernel(1, matrix_free=True))
    with settings.max_preconditioner_size(size):
        model(torch.randn(2, 3))
    assert len(model.prediction_strategy._kept.posterior._solver.low_rank.pivots) == rank


def test_float32_agrees_or_warns(iterative):
    model, x = regression(150, NNGPKernel(1, matrix_free=True)), torch.randn(5, 3)
    mean, covariance = posterior_by_cholesky(model, x)
    latent = model.float()(x.float())
    assert_matches(latent.mean, mean, 1e-3)
    assert_matches(latent.variance, covariance.diagonal(), 1e-2)
    model.train().likelihood.noise = 1.1e-4
    model.covar_module.outputscale = 1e3
    with pytest.warns(NumericalWarning, match=r"model\.double"):
        model.eval()(x.float())
