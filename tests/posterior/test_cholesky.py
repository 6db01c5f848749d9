"""A model's predictions from a stored covariance, and which solver makes them."""

import copy
import operator
import pickle

import gpytorch
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.models import SingleTaskGP
from gpytorch import settings
from gpytorch.kernels import RBFKernel, ScaleKernel

from gp_deker import GradientFlow, NNGPKernel

from ..support import GP, assert_matches, posterior_by_cholesky, regression


def with_missing_targets(kernel):
    """A model whose last 15 targets are NaN, and one without those rows."""
    x = torch.linspace(-2, 2, 40).unsqueeze(-1)
    y = (2 * x[:, 0]).sin().masked_fill(torch.arange(40) >= 25, torch.nan)
    return GP(x, y, kernel, noise=0.01).eval(), GP(x[:25], y[:25], kernel, noise=0.01)


@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("rows", [7, 600])
def test_missing_targets_are_left_out(policy, matrix_free, rows):
    model, without = with_missing_targets(ScaleKernel(NNGPKernel(matrix_free=matrix_free)))
    x = torch.linspace(-2, 2, rows).unsqueeze(-1)
    mean, covariance = posterior_by_cholesky(without, x)
    with settings.observation_nan_policy(policy):
        latent = model(x)
    assert_matches(latent.mean, mean, 1e-10)
    assert_matches(latent.variance, covariance.diagonal(), 1e-10)
    assert_matches(latent.covariance_matrix, covariance, 1e-10)


@pytest.mark.parametrize("train", ["all", "readout"])
def test_gradient_flow_leaves_them_out_too(train):
    (model, without), x = with_missing_targets(NNGPKernel()), torch.randn(5, 1)
    with settings.observation_nan_policy("mask"):
        flow = GradientFlow(model, train)
        actual = flow(x, 30.0).mean, flow(x, 30.0).variance, flow.train_loss(30.0)
    flow = GradientFlow(without, train)
    torch.testing.assert_close(actual, (flow(x, 30.0).mean, flow(x, 30.0).variance, flow.train_loss(30.0)))


def test_fill_leaves_out_each_outputs_own():
    x, y, test = torch.randn(9, 2), torch.randn(2, 9), torch.randn(4, 2)
    y[0, :3] = y[1, 7:] = torch.nan
    with settings.observation_nan_policy("fill"):
        latent = GP(x.expand(2, 9, 2), y, NNGPKernel(), noise=0.1).eval()(test)
    for output, kept in enumerate(~y.isnan()):
        mean, covariance = posterior_by_cholesky(GP(x[kept], y[output, kept], NNGPKernel(), noise=0.1), test)
        assert_matches(latent.mean[output], mean, 1e-10)
        assert_matches(latent.covariance_matrix[output], covariance, 1e-10)


def test_a_missing_target_without_a_policy_is_named():
    model, _ = with_missing_targets(NNGPKernel())
    with pytest.raises(ValueError, match=r"15 NaN.*observation_nan_policy"):
        model(torch.randn(3, 1))


@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("join", [operator.add, operator.mul])
def test_missing_targets_are_refused_where_gpytorch_would_count_them_as_observed(policy, join):
    (model, without), x = with_missing_targets(join(NNGPKernel(), RBFKernel())), torch.randn(5, 1)
    with settings.observation_nan_policy(policy):
        with pytest.raises(ValueError, match=r"holds NaN.*too small.*Drop the rows"):
            model(x).variance  # noqa: B018
        with settings.skip_posterior_variances():
            assert_matches(model(x).mean, posterior_by_cholesky(without, x)[0], 1e-8)


@pytest.mark.parametrize("rows", [5, 600])
def test_botorch_takes_a_posterior_of_any_size(rows):
    x, test = torch.rand(20, 2), torch.rand(rows, 2)
    model = SingleTaskGP(x, torch.randn(20, 2), covar_module=NNGPKernel(batch_shape=(2,)))
    stock = copy.deepcopy(model)
    stock.covar_module = gpytorch.kernels.AdditiveKernel(stock.covar_module)
    for noise in (False, True):
        ours, theirs = (each.posterior(test, observation_noise=noise) for each in (model, stock))
        torch.testing.assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance))
    draws = torch.randn(3, rows, 2)
    torch.testing.assert_close(*(each.rsample_from_base_samples(torch.Size([3]), draws) for each in (ours, theirs)))


def test_knowledge_gradient_equals_that_of_gpytorchs_own_fantasies():
    model = SingleTaskGP(torch.rand(10, 2), torch.randn(10, 1), covar_module=NNGPKernel(activation="erf"))
    stock, x = copy.deepcopy(model), torch.rand(3, 1 + 4, 2, requires_grad=True)
    stock.covar_module = gpytorch.kernels.AdditiveKernel(stock.covar_module)
    results = []
    for each in (model, stock):
        torch.manual_seed(1)
        value = qKnowledgeGradient(each, num_fantasies=4)(x)
        results.append((value, torch.autograd.grad(value.sum(), x)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("source", ["dense", "matrix-free", "flow"])
@pytest.mark.usefixtures("iterative")
def test_a_posterior_can_be_pickled_and_moved(source):
    model, x = regression(30, NNGPKernel(1, matrix_free=source == "matrix-free")), torch.randn(520, 3)
    with torch.no_grad(), settings.fast_computations(False, False, False):
        latent = GradientFlow(model)(x, 10.0) if source == "flow" else model(x)
    loaded = pickle.loads(pickle.dumps(latent))
    torch.testing.assert_close((loaded.mean, loaded.covariance_matrix), (latent.mean, latent.covariance_matrix))
    covariance = latent.lazy_covariance_matrix
    assert_matches(covariance.cpu().to_dense(), latent.covariance_matrix)
    assert covariance.to(torch.device("meta")).diagonal().is_meta
    assert covariance.float().to_dense().dtype == torch.float32
