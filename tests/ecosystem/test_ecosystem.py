"""Whole workflows in BoTorch and GPyTorch, their tutorials, and the kernel ridge benchmark."""

import importlib
import math
import sys
import warnings

import gpytorch
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.kernels import IndexKernel, MultitaskKernel, ScaleKernel
from gpytorch.likelihoods import DirichletClassificationLikelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, MultitaskMean, ZeroMean
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, fit

from ..support import GP, ROOT, assert_matches, dense

every_class = pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
# Short searches keep these tests fast. What they reach is asserted.
pytestmark = pytest.mark.filterwarnings("ignore:fit stopped unconverged")
SHORT = {"maxiter": 15}


def condition(covariance, noise, residual):
    """The mean and covariance of the last rows given noisy values of the first, in plain torch."""
    n = len(residual)
    factor = torch.linalg.cholesky(covariance[:n, :n] + noise * torch.eye(n))
    weights = torch.cholesky_solve(covariance[:n, n:], factor).T
    return (weights @ residual).detach(), (covariance[n:, n:] - weights @ covariance[:n, n:]).detach()


def fit_in_botorch(model, options=SHORT):
    likelihood = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(likelihood, optimizer_kwargs={"options": dict(options)})
    return model


@every_class
def test_botorch_posterior_and_acquisition_on_hartmann(kind):
    objective, x, x_new = Hartmann(6, negate=True), torch.rand(30, 6), torch.rand(5, 6)
    y = objective(x)
    kernel, centred = ScaleKernel(kind(ard_num_dims=6)), Normalize(6, bounds=objective.bounds, center=0.0)
    model = fit_in_botorch(SingleTaskGP(x, y.unsqueeze(-1), covar_module=kernel, input_transform=centred))

    constant = model.mean_module.constant
    prior = dense(kernel, torch.cat([x, x_new]) - 0.5)
    mean, covariance = condition(prior, model.likelihood.noise, (y - y.mean()) / y.std() - constant)
    posterior = model.posterior(x_new).distribution
    assert_matches(posterior.mean, y.mean() + y.std() * (constant + mean), 1e-9)
    assert_matches(posterior.covariance_matrix, y.var() * covariance, 1e-9)

    acquisition = LogExpectedImprovement(model, y.max())
    candidate, _ = optimize_acqf(acquisition, objective.bounds, q=1, num_restarts=4, raw_samples=64, options=SHORT)
    # The optimiser starts from 64 points, so it needs its gradients to beat 1000.
    assert acquisition(candidate) > acquisition(torch.rand(1000, 1, 6)).max()


@every_class
def test_a_noisy_batch_acquisition_finds_the_peak(kind):
    """qLogNEI's joint posterior repeats the training rows, where the NTK has its cusp."""
    x, bounds = 2 * torch.rand(20, 2) - 1, torch.tensor([[-1.0, -1], [1, 1]])
    y = -(x - 0.2).square().sum(-1, keepdim=True) + 0.02 * torch.randn(20, 1)
    model = fit_in_botorch(SingleTaskGP(x, y, covar_module=ScaleKernel(kind())))
    acquisition = qLogNoisyExpectedImprovement(model, x)
    assert torch.autograd.gradcheck(acquisition, (torch.rand(1, 2, 2) / 2).requires_grad_())
    # The corners are local optima, so it takes several restarts.
    with warnings.catch_warnings():
        # A step can put both candidates in one corner, where any kernel's joint posterior is singular.
        warnings.filterwarnings("ignore", "A not p.d., added jitter of 1.0e-08")
        batch, _ = optimize_acqf(acquisition, bounds, q=2, num_restarts=8, raw_samples=256, options=SHORT)
    assert acquisition(batch) > acquisition(2 * torch.rand(100, 2, 2) - 1).max()
    assert (batch - 0.2).norm(dim=-1).min() < 0.3


@every_class
def test_botorch_fits_two_outputs_separately(kind):
    def outputs(x):
        return torch.stack([(3 * x[:, 0]).sin(), 50 + 10 * x[:, 1].abs()], dim=-1)

    x, x_new, two = 2 * torch.rand(40, 2) - 1, 2 * torch.rand(30, 2) - 1, torch.Size([2])
    base = kind(ard_num_dims=2, batch_shape=two)
    y, kernel = outputs(x), ScaleKernel(base, batch_shape=two)
    with warnings.catch_warnings():
        # The line search tries lengthscales like 1e-25, where rounding exceeds any noise, and backs off from them.
        warnings.filterwarnings("ignore", "A not p.d., added jitter")
        # An older BoTorch fits both outputs in one search, which needs more iterations.
        model = fit_in_botorch(SingleTaskGP(x, y, covar_module=kernel), {"maxiter": 40})
    posterior = model.posterior(x_new)
    assert ((posterior.mean - outputs(x_new)).square().mean(0).sqrt() < 0.3 * y.std(0)).all()
    assert kernel.base_kernel.lengthscale.argmin(-1).flatten().tolist() == [0, 1]

    for output, values in enumerate(y.T):
        constant, noise = model.mean_module.constant[output], model.likelihood.noise[output]
        residual = (values - values.mean()) / values.std() - constant
        mean, covariance = condition(dense(kernel, torch.cat([x, x_new]))[output], noise, residual)
        assert_matches(posterior.mean[:, output], values.mean() + values.std() * (constant + mean), 1e-8)
        assert_matches(posterior.variance[:, output], values.var() * covariance.diagonal(), 1e-8)


@every_class
def test_a_fitted_multitask_posterior_equals_cholesky(kind):
    class Multitask(GP):
        def forward(self, x):
            return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))

    x, x_new = torch.randn(25, 2), torch.randn(4, 2)
    y = x[:, :1].sin() * torch.tensor([1, -2]) + 0.1 * torch.randn(25, 2)
    kernel, likelihood = MultitaskKernel(kind(), num_tasks=2), MultitaskGaussianLikelihood(2)
    model = Multitask(x, y, kernel, mean=MultitaskMean(ZeroMean(), 2), likelihood=likelihood)
    fit(model, max_iter=20, progress=False)

    tasks = kernel.task_covar_module.covar_matrix.to_dense()
    assert tasks[0, 1] < -0.9 * tasks.diagonal().prod().sqrt()
    prior = torch.kron(dense(kernel.data_covar_module, torch.cat([x, x_new])), tasks)
    mean, covariance = condition(prior, (likelihood.noise + likelihood.task_noises).repeat(25), y.flatten())
    posterior = model(x_new)
    assert_matches(posterior.mean.flatten(), mean, 1e-8)
    assert_matches(posterior.covariance_matrix, covariance, 1e-8)


@every_class
def test_one_output_fills_a_gap_in_another(kind):
    position = torch.linspace(-2, 2, 40)
    curve, gap = (3 * position).sin(), position.abs() < 1
    x, y = torch.cartesian_prod(torch.arange(2.0), position), torch.cat([curve, -curve]) + 0.05 * torch.randn(80)
    hidden = torch.cat([torch.zeros_like(gap), gap])
    model = GP(x[~hidden], y[~hidden], kind(active_dims=(1,)) * IndexKernel(num_tasks=2, active_dims=(0,)))
    fit(model, max_iter=30, progress=False)
    # Predicting zero there is off by 0.7.
    assert (model(x[hidden]).mean + curve[gap]).square().mean().sqrt() < 0.2


@every_class
@pytest.mark.filterwarnings("error:The fit has collapsed")
def test_dirichlet_classification_of_held_out_digits(kind):
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(labels))[:300].split([100, 200])
    x, classes = (pixels - pixels[train].mean(0)) / 4, torch.Size([10])
    likelihood = DirichletClassificationLikelihood(labels[train], dtype=torch.float64)
    kernel, targets = ScaleKernel(kind(batch_shape=classes), batch_shape=classes), likelihood.transformed_targets
    model = GP(x[train], targets, kernel, mean=ConstantMean(batch_shape=classes), likelihood=likelihood)
    fit(model, max_iter=8, progress=False)

    latent = model(x[test])
    assert (latent.mean.argmax(0) == labels[test]).double().mean() > 0.8
    for digit, prior in enumerate(dense(kernel, x[torch.cat([train, test])])):
        constant = model.mean_module.constant[digit]
        mean, covariance = condition(prior, likelihood.noise[digit], targets[digit] - constant)
        assert_matches(latent.mean[digit], constant + mean, 1e-9)
        assert_matches(latent.variance[digit], covariance.diagonal(), 1e-9)


@pytest.mark.parametrize("name", ["bayesian_optimization", "multi_output", "classification"])
def test_tutorials_draw_a_picture(name, run_tutorial, capsys):
    assert set(run_tutorial(name)) == {True}
    table = capsys.readouterr().out
    assert {"NNGP", "NTK", "DEKER"} <= set(table.split())
    assert "nan" not in table.split()


@pytest.fixture
def kernel_ridge(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("kernel_ridge")


def test_kernel_ridge_errors_equal_scikit_learns_refits(kernel_ridge):
    x = torch.randn(25, 3)
    problem = kernel_ridge.make_problem("toy", x, 5 + x[:, 0].sin() + torch.randn(25), repeats=2)
    gram = kernel_ridge.gram_matrix("DEKER", problem.x, 2, 0.1, depth=math.inf, regularization=2, data_mean=0.5)
    errors = torch.stack(kernel_ridge.ridge_errors(gram, 0.1, problem), dim=1)
    for actual, train, test in zip(errors, problem.train, problem.test, strict=True):
        assert len(test) == 5
        assert sorted([*train.tolist(), *test.tolist()]) == list(range(25))
        y, ridge = (problem.y - problem.y[train].mean()).numpy(), KernelRidge(alpha=0.1, kernel="precomputed")
        block = gram[train][:, train].numpy()
        left_out = cross_val_predict(ridge, block, y[train], cv=LeaveOneOut()) - y[train]
        held_out = ridge.fit(block, y[train]).predict(gram[test][:, train].numpy()) - y[test]
        assert_matches(actual, [(each**2).mean() ** 0.5 for each in (left_out, held_out)], 1e-10)


def test_kernel_ridge_resumes_from_its_results(kernel_ridge, monkeypatch, tmp_path, capsys):
    x = torch.randn(20, 2)
    monkeypatch.setattr(kernel_ridge, "load_diabetes", lambda return_X_y: (x.numpy(), x[:, 0].sin().numpy()))
    monkeypatch.setattr(kernel_ridge, "fit", lambda model, progress: fit(model, max_iter=3, progress=progress))
    last_values = {
        column: {name: values[-1:] for name, values in grid.items()} for column, grid in kernel_ridge.GRIDS.items()
    }
    monkeypatch.setattr(kernel_ridge, "GRIDS", last_values)
    results = tmp_path / "new" / "results.jsonl"
    monkeypatch.setattr(sys, "argv", ["", "--sets", "diabetes", "--repeats", "2", "--results", str(results)])
    kernel_ridge.main()
    tables, recorded = capsys.readouterr().out, results.read_text()
    assert "| diabetes |" in tables

    kernel_ridge.main()
    assert (capsys.readouterr().out, results.read_text()) == (tables, recorded)
