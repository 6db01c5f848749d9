"""Sparse and variational GPs, against Titsias's formulas in plain torch and against the exact GP."""

import math
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch.kernels import InducingPointKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.variational import CholeskyVariationalDistribution, UnwhitenedVariationalStrategy, VariationalStrategy
from linear_operator.utils.warnings import NumericalWarning
from torch.distributions import MultivariateNormal

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, fit

from ..support import GP, assert_matches, dense, main_kernels, posterior_by_cholesky, varied_kernels

NOISE = 0.1
both_strategies = pytest.mark.parametrize("strategy", [VariationalStrategy, UnwhitenedVariationalStrategy])
short_fit = pytest.mark.filterwarnings("ignore:fit stopped unconverged")


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, kernel, points, strategy, likelihood, **options):
        distribution = CholeskyVariationalDistribution(len(points))
        super().__init__(strategy(self, points, distribution, learn_inducing_locations=True, **options))
        self.covar_module, self.likelihood = kernel, likelihood

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


def sparse_gp(x, y, kernel, points):
    likelihood = GaussianLikelihood()
    return GP(x, y, InducingPointKernel(kernel, points.clone(), likelihood), NOISE, likelihood=likelihood)


def bound(model, x, y):
    """GPyTorch's training objective, as a total over the rows."""
    if isinstance(model, VariationalGP):
        return len(y) * gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))(model(x), y)
    return len(y) * gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)


def train(model, x, y, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (-bound(model, x, y)).backward()
        optimizer.step()
    return model.eval()


def regression_data(n):
    x = torch.randn(n, 2)
    return x, x[:, 0].sin() + x[:, 1].abs() + 0.1 * torch.randn(n)


class Titsias:
    """The collapsed bound, and the optimal distribution at the inducing points, from one joint Gram matrix."""

    def __init__(self, kernel, points, x, y, noise=NOISE):
        self.kernel, self.points, m = kernel, points, len(points)
        joint = dense(kernel, torch.cat([points, x]))
        self.prior, cross = joint[:m, :m], joint[:m, m:]
        nystrom = cross.T @ torch.linalg.solve(self.prior, cross)
        density = MultivariateNormal(0 * y, nystrom + noise * torch.eye(len(y))).log_prob(y)
        self.bound = density - ((joint[m:, m:] - nystrom).trace() / (2 * noise)).squeeze()
        gain = torch.linalg.solve(self.prior + cross @ cross.T / noise, self.prior).T
        self.mean, self.covariance = gain @ cross @ y / noise, gain @ self.prior

    def predict(self, test):
        weights = torch.linalg.solve(self.prior, dense(self.kernel, self.points, test)).T
        covariance = dense(self.kernel, test) - weights @ (self.prior - self.covariance) @ weights.T
        return (weights @ self.mean).detach(), covariance.detach()

    def variational_gp(self, strategy):
        """The model whose evidence lower bound is the collapsed bound."""
        model = VariationalGP(self.kernel, self.points, strategy, GaussianLikelihood(), jitter_val=0.0)
        model.likelihood.noise = torch.tensor(NOISE)
        mean, root = self.mean, torch.linalg.cholesky(self.covariance)
        if strategy is VariationalStrategy:
            whiten = torch.linalg.cholesky(self.prior).inverse()
            mean, root = whiten @ mean, whiten @ root
        model.variational_strategy.variational_params_initialized.fill_(1)
        model.variational_strategy._variational_distribution.initialize(
            variational_mean=mean.detach(), chol_variational_covar=root.detach()
        )
        return model


def flat_gradient(objective, inputs):
    return torch.cat([part.flatten() for part in torch.autograd.grad(objective, inputs)])


def assert_is_the_bound(model, titsias, x, y):
    """In value, and in the gradient for the inducing points and the hyperparameters."""
    (points,) = (each for name, each in model.named_parameters() if name.endswith("inducing_points"))
    value, hyperparameters = bound(model, x, y), list(titsias.kernel.parameters())
    gradient = flat_gradient(value, [points, *hyperparameters])
    assert gradient.isfinite().all()
    assert_matches(value, titsias.bound.detach(), 1e-9)
    assert_matches(gradient, flat_gradient(titsias.bound, [titsias.points, *hyperparameters]), 1e-9)


@varied_kernels
def test_inducing_points_can_start_on_data_rows(build):
    x, y, kernel = torch.randn(4, 3), torch.randn(4), build()
    titsias = Titsias(kernel, x[:2].clone().requires_grad_(), x, y)
    assert_is_the_bound(sparse_gp(x, y, kernel, x[:2]), titsias, x, y)


@main_kernels
@both_strategies
def test_the_best_variational_gp_is_that_of_titsias(build, strategy):
    x, y = regression_data(8)
    points, test = torch.cat([x[:3], torch.randn(1, 2)]), torch.cat([x[2:4], torch.randn(2, 2)])
    titsias = Titsias(ScaleKernel(build()), points.requires_grad_(), x, y)
    model = titsias.variational_gp(strategy)
    assert_is_the_bound(model, titsias, x, y)
    posterior, (mean, covariance) = model.eval()(test), titsias.predict(test)
    assert_matches(posterior.mean, mean, 1e-9)
    assert_matches(posterior.covariance_matrix, covariance, 1e-9)


@main_kernels
@both_strategies
def test_a_classifier_has_finite_gradients_on_data_rows(build, strategy):
    x = torch.randn(4, 2)
    model = VariationalGP(build(), x[:2], strategy, BernoulliLikelihood())
    assert flat_gradient(bound(model, x, torch.tensor([0.0, 1, 1, 0])), list(model.parameters())).isfinite().all()


@main_kernels
def test_sparse_predictions(build):
    """GPyTorch predicts with the Nyström matrix and the exact diagonal (FITC), unless told to leave that out."""
    (x, y), kernel = regression_data(8), ScaleKernel(build())
    points, test = torch.cat([x[:3], torch.randn(1, 2)]), torch.cat([x[2:4], torch.randn(2, 2)])
    rows = torch.cat([x, test])
    cross = dense(kernel, points, rows).detach()
    joint = cross.T @ torch.linalg.solve(dense(kernel, points).detach(), cross)
    joint.diagonal().copy_(kernel(rows, diag=True).detach())
    weights = torch.linalg.solve(joint[:8, :8] + NOISE * torch.eye(8), joint[:8, 8:]).T
    posterior = sparse_gp(x, y, kernel, points).eval()(test)
    assert_matches(posterior.mean, weights @ y, 1e-9)
    assert_matches(posterior.variance, (joint[8:, 8:] - weights @ joint[:8, 8:]).diagonal(), 1e-9)
    with gpytorch.settings.sgpr_diagonal_correction(False):
        mean = sparse_gp(x, y, kernel, points).eval()(test).mean
    assert_matches(mean, Titsias(kernel, points, x, y).predict(test)[0], 1e-9)


@main_kernels
def test_all_rows_as_inducing_points_give_the_exact_gp(build):
    (x, y), kernel = regression_data(6), ScaleKernel(build())
    exact, sparse = GP(x, y, kernel, NOISE), sparse_gp(x, y, kernel, x.flip(0))
    assert_matches(bound(sparse, x, y), bound(exact, x, y).detach(), 1e-9)
    test = torch.cat([x[:2], torch.randn(2, 2)])
    posterior, (mean, covariance) = sparse.eval()(test), posterior_by_cholesky(exact, test)
    assert_matches(posterior.mean, mean, 1e-9)
    assert_matches(posterior.variance, covariance.diagonal(), 1e-9)


@short_fit
@pytest.mark.parametrize(("kind", "optimizer"), [(NNGPKernel, "fit"), (NTKernel, "adam"), (DEKERKernel, "fit")])
def test_a_sparse_gp_learns(kind, optimizer):
    (x, y), (test, truth), kernel = regression_data(100), regression_data(100), ScaleKernel(kind())
    model = sparse_gp(x, y, kernel, x[:10])
    before = bound(model, x, y).item()
    result = fit(model, max_iter=10, progress=False) if optimizer == "fit" else train(model, x, y, 15)
    after = Titsias(kernel, model.covar_module.inducing_points, x, y, model.likelihood.noise).bound
    if optimizer == "fit":
        assert_matches(after, result.log_marginal_likelihood, 1e-9)
    assert after > before
    assert (model.covar_module.inducing_points - x[:10]).abs().max() > 0.1
    assert (model(test).mean - truth).square().mean() < truth.var() / 4


@pytest.mark.parametrize(
    ("kind", "strategy", "steps"),
    [(NNGPKernel, UnwhitenedVariationalStrategy, 25), (DEKERKernel, VariationalStrategy, 50)],
)
def test_a_variational_gp_learns_to_classify(kind, strategy, steps):
    x, test = torch.randn(2, 100, 2)
    labels, truth = (rows.norm(dim=-1) > 1.2 for rows in (x, test))
    model = VariationalGP(ScaleKernel(kind()), x[:10], strategy, BernoulliLikelihood())
    probabilities = model.likelihood(train(model, x, labels.double(), steps)(test)).probs
    # The disc holds half of the rows, and a straight boundary gets under two thirds right.
    assert ((probabilities > 0.5) == truth).double().mean() > 0.8


@pytest.mark.parametrize(
    ("build", "exponent"),
    [
        (NTKernel, 1),
        (partial(NTKernel, math.inf), 1),
        (DEKERKernel, 1 / 2),
        (partial(DEKERKernel, 3), 1 / 4),
        (partial(DEKERKernel, math.inf), 0),
        (partial(DEKERKernel, math.inf, "erf", regularization=0.2), 0),
    ],
)
def test_the_bound_peaks_on_data_rows_as_sharply_as_the_kernel(build, exponent):
    (x, y), kernel, direction = regression_data(5), build(), torch.randn(5, 2)
    peak, near, far = (bound(sparse_gp(x, y, kernel, x + step * direction), x, y).item() for step in (0, 1e-10, 1e-8))
    assert peak > near
    assert math.log((peak - far) / (peak - near), 100) == pytest.approx(exponent, abs=0.02)


@short_fit
def test_points_that_start_beside_the_rows_beat_fixed_ones_despite_a_jump():
    (x, y), kernel = regression_data(200), DEKERKernel(math.inf).requires_grad_(False)
    fixed, learnt = (sparse_gp(x, y, kernel, x[:5] + step * torch.randn(5, 2)) for step in (0, 0.1))
    learnt.likelihood.requires_grad_(False)
    before = max(bound(each, x, y).item() for each in (fixed, learnt))
    assert fit(learnt, max_iter=5, progress=False).log_marginal_likelihood > before + 10


@short_fit
@pytest.mark.usefixtures("float32")
def test_fit_warns_where_float32_spoils_sparse_variances():
    x = torch.linspace(-1, 1, 200).unsqueeze(-1)
    y = (3 * x[:, 0]).sin() + 0.2 * torch.randn(200)
    single, double = (sparse_gp(each, y.to(each), ScaleKernel(NNGPKernel()), each[::14]) for each in (x, x.double()))
    with pytest.warns(NumericalWarning) as caught:
        fit(single, max_iter=30, progress=False)
    assert any("inducing points" in str(each.message) and "float64" in str(each.message) for each in caught)
    fit(double, max_iter=30, progress=False)
    assert double(x.double() * 0.99).variance.max() < 0.02
