"""Fitting, prediction and gradient flow on the matrix-free operator, against the dense results."""

import copy
import math

import gpytorch
import pytest
import torch
from gpytorch import settings
from gpytorch.kernels import ScaleKernel
from linear_operator.utils.warnings import NumericalWarning
from sklearn.exceptions import ConvergenceWarning

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, fit
from gp_deker._fitting.likelihood import evidence
from gp_deker._fitting.stochastic import LogDensity
from gp_deker._solvers import lanczos

from ..support import GP, assert_matches, gradients, main_kernels, posterior_by_cholesky, use_small_tiles
from .support import LargestTensor, both

TIMES = [0.0, 10.0, 1e4, math.inf]


@pytest.fixture
def iterative():
    """Small problems take the route of large ones."""
    with settings.max_cholesky_size(0):
        yield


def regression(n, kernel, noise=0.01, outputs=(), **keywords):
    x = torch.randn(n, 3)
    y = x[:, 0].sin() + x[:, 1].abs() + 0.1 * torch.randn(*outputs, n)
    return GP(x, y, ScaleKernel(kernel, batch_shape=kernel.batch_shape), noise=noise, **keywords).eval()


def afresh(model, compute):
    """``compute()`` matrix-free, and dense by Cholesky."""

    def run():
        free = any(getattr(module, "matrix_free", False) for module in model.modules())
        model.train().eval()
        with settings.fast_computations(free, free, free):
            return compute()

    return both(model, run)


def assert_agree(actual, mean, variance):
    torch.testing.assert_close(actual.mean, mean, rtol=0, atol=1e-5)
    torch.testing.assert_close(actual.variance, variance, rtol=1e-3, atol=0)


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


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_the_estimated_likelihood_is_within_its_error(outputs, iterative):
    model = regression(200, NNGPKernel(1, ard_num_dims=3, matrix_free=True), outputs=outputs).train()
    density = LogDensity()
    density.on_subset = False
    estimate, exact = evidence(model, density).data, evidence(model).data
    assert 0 < density.standard_error < 3
    assert abs(estimate - exact) < 4 * density.standard_error
    # A slope's standard error is at most √(n/2) for each output, over √32 probes.
    for one, two in zip(
        *(torch.autograd.grad(each, list(model.parameters())) for each in (estimate, exact)), strict=True
    ):
        assert (one - two).abs().max() < 4 * math.prod(outputs) * math.sqrt(200 / 2 / 32)


def test_fit_ends_within_a_nat_of_the_exact_optimum(iterative):
    model = regression(240, NNGPKernel(1, ard_num_dims=3, matrix_free=True), mean=gpytorch.means.ConstantMean())
    stored = copy.deepcopy(model)
    stored.covar_module.base_kernel.matrix_free = False
    result, best = fit(model, progress=False), fit(stored, progress=False)
    reached = evidence(model.train()).data.item()
    assert result.converged
    assert reached > best.log_marginal_likelihood - 1
    assert abs(result.log_marginal_likelihood - reached) < 4 * result.standard_error
    assert best.standard_error == 0


def test_fit_keeps_the_subsets_result_when_solves_fail(iterative):
    model = regression(90, NNGPKernel(1, matrix_free=True), noise=1.0)
    with (
        settings.max_cg_iterations(2),
        pytest.warns(NumericalWarning, match="did not converge"),
        pytest.warns(ConvergenceWarning, match="those of a subset"),
    ):
        assert not fit(model, progress=False).converged
    assert model.likelihood.noise < 0.5


@pytest.mark.parametrize(("kind", "train"), [(NNGPKernel, "all"), (NNGPKernel, "readout"), (DEKERKernel, "readout")])
def test_flow_matches_the_eigendecomposition(kind, train, iterative):
    model, x = regression(400, kind(1), noise=0.1), torch.randn(17, 3)
    flow = GradientFlow(model, train)

    def compute():
        with torch.no_grad():
            latent = flow(x, torch.tensor(TIMES))
        return latent, latent.variance, flow.error_estimate

    free, stored = both(model, compute)
    assert_agree(free[0], stored[0].mean, stored[1])
    assert 0 < free[2] <= 1e-5
    assert stored[2] == 0


def test_flow_stores_no_matrix(monkeypatch):
    use_small_tiles(monkeypatch, 40_000)
    model = regression(900, NNGPKernel(1, matrix_free=True))
    with torch.no_grad(), LargestTensor() as largest:
        GradientFlow(model)(torch.randn(3, 3), t=10.0).variance.sum()
    assert largest.size < 900**2 / 4


def test_flow_steps_covariances_and_stopping(iterative):
    model, x = regression(50, NTKernel(1), noise=0.2), torch.randn(20, 3, requires_grad=True)
    flow, y = GradientFlow(model, learning_rate=0.3), torch.randn(20)

    def compute():
        latent = flow(x, steps=torch.tensor([1, 40]))
        slope = gradients(latent.mean + latent.variance, x)
        return latent.mean, latent.covariance_matrix, slope, flow.max_learning_rate, flow.stopping_time(x, y)

    torch.testing.assert_close(*both(model, compute), rtol=1e-5, atol=1e-7)


def test_flow_without_noise_on_repeated_rows(iterative):
    x, test = torch.randn(30, 3).repeat(2, 1), torch.randn(4, 3)
    model = GP(x, torch.randn(60), NNGPKernel(1))
    free, stored = both(model, lambda: GradientFlow(model, noise=0.0)(test, math.inf).mean)
    assert_matches(free, stored.detach(), 1e-8)


def test_flow_warns_when_lanczos_runs_out_of_room_and_its_estimate_holds(iterative, monkeypatch):
    monkeypatch.setattr(lanczos, "_MAX_BASIS", 1)
    model, x = regression(400, NNGPKernel(1), noise=2e-4), torch.randn(20, 3)
    flow = GradientFlow(model, "readout")
    with pytest.warns(NumericalWarning, match="Lanczos did not converge"):
        free, stored = both(model, lambda: (flow(x, math.inf).mean, flow.error_estimate))
    # A change of the weights reaches a prediction through at most its prior deviation times the weights' norm.
    (train,) = model.train_inputs
    norm = (
        model.train_targets @ model.likelihood(model.forward(train)).covariance_matrix.inverse() @ model.train_targets
    )
    assert ((free[0] - stored[0]).abs() < free[1] * (norm * model.covar_module(x, diag=True)).sqrt()).all()


def test_flow_refuses_the_gradients_that_it_lacks(iterative):
    model = regression(40, NNGPKernel(1, matrix_free=True))
    with pytest.raises(RuntimeError, match=r"no gradient in the time, the kernel.*matrix_free=False"):
        GradientFlow(model)(torch.randn(2, 3), 1.0).mean.sum().backward()
