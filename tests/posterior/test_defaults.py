"""With default settings, any model that holds one of the kernels gets Cholesky's results."""

import contextlib
import json
import subprocess
import sys

import gpytorch
import pytest
import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import MaternKernel, MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import MultitaskGaussianLikelihood

from gp_deker import NNGPKernel, NTKernel, fit

from ..support import GP, ROOT, LargestTensor, assert_matches, dense, posterior_by_cholesky, regression, use_small_tiles

pytestmark = pytest.mark.usefixtures("default_solvers")

KERNELS = {
    "bare": lambda: NNGPKernel(1),
    "sum": lambda: ScaleKernel(NNGPKernel()) + ScaleKernel(MaternKernel()),
    "product": lambda: NTKernel(1) * RBFKernel(),
}


class Jittered(GP):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x).add_jitter(1e-10))


class Multitask(GP):
    def forward(self, x):
        return MultitaskMultivariateNormal(x.new_zeros(len(x), 2), self.covar_module(x))


def likelihood_by_cholesky(model):
    (x,), y = model.train_inputs, model.train_targets
    covariance = dense(model.covar_module, x) + model.likelihood.noise * torch.eye(len(y))
    return torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y)


@pytest.mark.parametrize("case", [*KERNELS, "jitter", "not lazy", "fast variances"])
def test_predictions(case):
    build = KERNELS.get(case, KERNELS["sum" if case == "fast variances" else "bare"])
    plain, x = regression(1000, build()), torch.randn(5, 3)
    model = Jittered(*plain.train_inputs, plain.train_targets, plain.covar_module, 0.01) if case == "jitter" else plain
    mean, covariance = posterior_by_cholesky(plain, x)
    with settings.lazily_evaluate_kernels(case != "not lazy"), settings.fast_pred_var(case == "fast variances"):
        latent = model.eval()(x)
    assert_matches(latent.mean, mean, 1e-7)
    assert_matches(latent.variance, covariance.diagonal(), 1e-6)


@pytest.mark.parametrize("fast_variances", [False, True])
def test_multitask_predictions(fast_variances):
    x, test = torch.randn(500, 3), torch.randn(5, 3)
    likelihood = MultitaskGaussianLikelihood(2, has_task_noise=False)
    model = Multitask(x, torch.randn(500, 2), MultitaskKernel(NNGPKernel(1), 2), 0.01, likelihood=likelihood).eval()
    with settings.fast_pred_var(fast_variances):
        variance = model(test).variance
    kernel = model.covar_module
    cross = dense(kernel, x, test)
    expected = dense(kernel, test) - cross.T @ torch.linalg.solve(dense(kernel, x) + 0.01 * torch.eye(1000), cross)
    assert_matches(variance.flatten(), expected.diagonal().detach(), 1e-7)


@pytest.mark.parametrize("case", KERNELS)
def test_the_users_own_training_loop(case):
    model = regression(1000, KERNELS[case]()).train()
    objective = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    values = 1000 * objective(model(*model.train_inputs), model.train_targets), likelihood_by_cholesky(model)
    actual, expected = ((each, *torch.autograd.grad(each, list(model.parameters()))) for each in values)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:fit stopped")
@pytest.mark.parametrize(
    "setting", [contextlib.nullcontext, settings.fast_pred_var, lambda: settings.max_cholesky_size(800)]
)
def test_fit_and_a_kernel_alone_are_exact_also_at_gpytorchs_own_default(setting):
    model, x = regression(900, NNGPKernel(1)), torch.randn(5, 3)
    with setting():
        result = fit(model, max_iter=1, progress=False)
        mean, covariance = posterior_by_cholesky(model, x)
        assert_matches(model(x).mean, mean, 1e-8)
        assert_matches(model(x).variance, covariance.diagonal(), 1e-8)
    assert_matches(likelihood_by_cholesky(model), result.log_marginal_likelihood)


@torch.no_grad()
def test_conjugate_gradients_converge_beyond_the_size_for_cholesky():
    model, x = regression(4100, NNGPKernel(1) + RBFKernel()), torch.randn(5, 3)
    (mean, covariance), latent = posterior_by_cholesky(model, x), model(x)
    assert_matches(latent.mean, mean, 1e-4)
    torch.testing.assert_close(latent.variance, covariance.diagonal(), rtol=0.01, atol=0)


@torch.no_grad()
def test_a_matrix_free_kernel_stores_no_matrix_below_that_size(monkeypatch):
    use_small_tiles(monkeypatch, 20_000)
    model = regression(2000, NNGPKernel(1, matrix_free=True), noise=0.1)
    with LargestTensor() as largest:
        model(torch.randn(3, 3)).variance  # noqa: B018
    assert largest.size < 2000**2 / 2


@pytest.mark.parametrize(
    ("lines", "size", "tolerance"),
    [
        (["import gp_deker"], 4096, 1e-5),
        (["import botorch", "import gp_deker"], 4096, 1e-5),
        (["import gp_deker", "import botorch", "s.eval_cg_tolerance(0.2).__enter__()"], 4096, 0.2),
        (["s.max_cholesky_size(50).__enter__()", "s.eval_cg_tolerance(0.2).__enter__()", "import gp_deker"], 50, 0.2),
    ],
)
def test_the_users_values_win_and_the_order_of_imports_does_not_matter(lines, size, tolerance):
    script = f"""
from gpytorch import settings as s
{"; ".join(lines)}
from gp_deker._support.settings import SolverOptions
above = SolverOptions.from_settings().gpytorch_solver_above or 0
print([s.max_cholesky_size.value(), s.eval_cg_tolerance.value(), s.cg_tolerance.value(), above])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True)
    assert json.loads(result.stdout) == [size, tolerance, 1e-4, 50 if size == 50 else 0]
