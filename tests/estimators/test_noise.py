"""Repeated rows, weights, known noise, uneven noise and several targets."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from linear_operator import to_linear_operator
from linear_operator.operators import DiagLinearOperator
from scipy.stats import multivariate_normal

from gp_deker import NNGPKernel
from gp_deker._solvers.posterior import CholeskyPosterior, InducingPosterior, IterativePosterior
from gp_deker._support.settings import SolverOptions
from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.estimators._hyperparameters import KernelFit, Settings
from gp_deker.estimators._rows import Measurements, Observed
from gp_deker.metrics import coverage

from ..support import dense
from .support import covered, curve, quick, table

TEST, FRESH = table(500, seed=1, noise=0.3)


def error(regressor, x=TEST):
    return np.sqrt(np.mean((regressor.predict(x) - curve(x)) ** 2))


def test_exact_copies_add_nothing():
    x, y = table(60)
    once, twice = quick().fit(x, y), quick().fit(np.tile(x, (2, 1)), np.tile(y, 2))
    rows = np.concatenate([TEST[:20], x])
    np.testing.assert_allclose(twice.predict(rows, return_std=True), once.predict(rows, return_std=True), rtol=1e-9)


@pytest.mark.parametrize("jitter", [1e-7, 1e-4, 3e-3])
@pytest.mark.parametrize("features", [2, 5])
def test_near_copies_add_nothing(jitter, features):
    (x, y), (test, fresh) = table(60, features, noise=0.3), table(500, features, seed=1, noise=0.3)
    moved = x + jitter * np.random.default_rng(2).normal(size=x.shape)
    regressor = quick().fit(np.concatenate([x, moved]), np.tile(y, 2))
    mean, std = regressor.predict(test, return_std=True)
    expected_mean, expected_std = quick().fit(x, y).predict(test, return_std=True)
    assert np.mean(np.abs(mean - expected_mean) / expected_std) < 0.2
    assert np.median(std / expected_std) == pytest.approx(1, abs=0.15)
    assert covered(regressor, test, fresh) > 0.88


def test_blanks_say_nothing_of_the_noise_elsewhere():
    rng, doses = np.random.default_rng(0), np.arange(1.0, 31)
    y, stds = np.log1p(doses) + 0.3 * rng.normal(size=30), []
    for blanks in (1, 10, 11, 12):
        regressor = InfiniteWidthRegressor().fit(np.r_[np.zeros(blanks), doses][:, None], np.r_[np.zeros(blanks), y])
        mean, std = (np.tile(each, 50) for each in regressor.predict(doses[:, None], return_std=True))
        assert coverage((mean, std), np.tile(np.log1p(doses), 50) + 0.3 * rng.normal(size=1500)) > 0.88
        stds.append(std.mean())
    np.testing.assert_allclose(stds[1:], stds[2], rtol=0.03)


@pytest.mark.parametrize("jitter", [0.0, 1e-7])
def test_each_level_gets_its_own_noise(jitter):
    rng, levels = np.random.default_rng(0), np.arange(10.0)
    noise, x = np.where(np.isin(levels, (3, 7)), 1.0, 0.1), np.repeat(levels, 30)
    y = np.sin(x / 2) + np.repeat(noise, 30) * rng.normal(size=300)
    regressor = quick().fit((x + jitter * rng.normal(size=300))[:, None], y)
    _, std = regressor.predict(levels[:, None], return_std=True)
    # Thirty repeats measure a deviation to within 13%.
    np.testing.assert_allclose(std, noise, rtol=0.4)


def test_replicates_give_the_noise():
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(size=(15, 2)), 40, axis=0)
    regressor = quick().fit(x, curve(x) + 0.5 * rng.normal(size=600))
    fresh = curve(x) + 0.5 * rng.normal(size=600)
    assert 0.92 < coverage(regressor.predict(x, return_std=True), fresh) < 0.985
    assert np.abs(regressor.predict(x) - curve(x)).max() < 0.3


def test_replicates_show_what_no_curve_explains():
    rng = np.random.default_rng(0)
    x, means = np.arange(20.0)[:, None], rng.normal(size=20)
    regressor = quick().fit(np.repeat(x, 20, axis=0), np.repeat(means, 20) + 0.2 * rng.normal(size=400))
    mean, std = regressor.predict(x, return_std=True)
    assert np.abs(mean - means).max() < 0.2
    assert 0.15 < np.median(std) < 0.35


def test_equal_counts_are_not_taken_for_copies():
    rng, x = np.random.default_rng(0), np.repeat(np.arange(4.0), 200)
    y = rng.poisson(np.array([0.1, 0.4, 0.2, 0.8])[x.astype(int)])
    mean, std = quick().fit(x[:, None], y).predict(np.arange(4.0)[:, None], return_std=True)
    np.testing.assert_allclose(mean, y.reshape(4, -1).mean(1), atol=0.06)
    np.testing.assert_allclose(std, y.reshape(4, -1).std(1), rtol=0.1)


def test_merging_changes_the_likelihood_by_a_constant():
    x, _ = table(20)
    x, y = np.concatenate([x, x[:12], x[:3]]), np.random.default_rng(1).normal(size=35)
    measured = Measurements.of(x, Observed(y, np.ones(35), np.zeros(35), None), None)
    model = KernelFit(ScaleKernel(NNGPKernel(1)), Settings(200, False, torch.device("cpu"), np.arange(3)))
    model.fit(merged := measured.merged(y), np.arange(20))

    def gap(raw_noise):
        model.raw_noise.data[:] = torch.tensor(raw_noise)
        (own, shared), signal = model.noise, dense(model.kernel, torch.tensor(x)).detach().numpy()
        covariance = signal + own * np.eye(35) + shared * (x[:, None, 0] == x[:, 0])
        return model.log_likelihood(merged).item() - multivariate_normal(cov=covariance).logpdf(y)

    assert gap([-2.0, 0.5]) == pytest.approx(gap([1.0, -3.0]), abs=1e-6)


@pytest.mark.parametrize("route", ["exact", "matrix_free", "sparse"])
def test_a_group_is_left_out_together(route):
    x, y, noise = torch.randn(12, 2), torch.randn(12), torch.rand(12) + 0.1
    groups, signal = torch.tensor([0, 1, 2, 0, 3, 3, 4, 0, 5, 6, 7, 1]), dense(NNGPKernel(2), x).detach()
    options = SolverOptions.from_settings()
    covariance = to_linear_operator(signal) + DiagLinearOperator(noise)
    left_out = {
        "exact": lambda: CholeskyPosterior(covariance, y).left_out(groups),
        "matrix_free": lambda: IterativePosterior(covariance, y).left_out(groups, options),
        "sparse": lambda: InducingPosterior(covariance, y, 12, groups).left_out,
    }[route]()
    assert left_out.rows.tolist() == list(range(12))
    for row, error, variance in zip(*left_out, strict=True):
        rest = groups != groups[row]
        weights = torch.linalg.solve((signal + noise.diag())[rest][:, rest], signal[rest, row])
        expected = y[row] - weights @ y[rest], signal[row, row] + noise[row] - weights @ signal[rest, row]
        assert abs(error - expected[0]) < 1e-4 * expected[1].sqrt()
        assert abs(variance / expected[1] - 1) < 1e-4


def test_uneven_noise_informs_the_mean():
    def noise(x):
        return np.where(x[:, 0] > 0.5, 1.5, 0.03)

    def mean_error(**told):
        fits = (quick().fit(*table(300, seed=seed, noise=noise), **told) for seed in range(4))
        return np.mean([error(each, TEST[TEST[:, 0] < 0]) for each in fits])

    # Known noise, however small, makes the learned noise even.
    assert mean_error() < 0.7 * mean_error(noise_variance=1e-9)


@pytest.mark.parametrize("told", [lambda v: {"sample_weight": 1 / v}, lambda v: {"noise_variance": v}])
def test_bad_rows_that_are_marked_do_no_harm(told):
    x, y = table(120)
    is_bad = np.arange(120) % 4 == 0
    y = y + 5 * is_bad * np.random.default_rng(3).normal(size=120)
    marked, clean = quick().fit(x, y, **told(np.where(is_bad, 25, 0.01))), quick().fit(x[~is_bad], y[~is_bad])
    assert error(marked) < 1.15 * error(clean) < 0.5 * error(quick().fit(x, y))
    stds = [np.median(each.predict(TEST, return_std=True)[1]) for each in (marked, clean)]
    assert stds[0] == pytest.approx(stds[1], rel=0.3)


def test_known_noise_is_on_the_diagonal_in_the_targets_units():
    x, y = table(40)
    known = np.linspace(1, 400, 40)
    regressor = quick().fit(x, 100 * y, noise_variance=known)
    learned = regressor.model_.likelihood.training_noise.numpy() * regressor.y_scale_**2 - known
    np.testing.assert_allclose(learned, learned[0])


def test_weights_have_no_unit_and_zero_drops_a_row():
    (x, y), weights = table(40), np.arange(40.0) % 4
    expected = quick().fit(x[weights > 0], y[weights > 0], weights[weights > 0]).predict(TEST, return_std=True)
    actual = quick().fit(x, np.where(weights, y, 1e9), weights * 1000).predict(TEST, return_std=True)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["sample_weight", "noise_variance"])
@pytest.mark.parametrize(
    ("values", "message"),
    [([1, -2, 1], "is -2 in row 1"), ([1, np.nan, 1], "has 1 missing"), ([1, 1], "has 2"), (["a"] * 3, "must hold")],
)
def test_bad_amounts(name, values, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        quick().fit(*table(3), **{name: values})


def test_several_targets_are_fitted_apart():
    x, y = table(40)
    targets, known, test = pd.DataFrame({"a": y, "b": np.exp(x[:, 2])}), np.outer(np.ones(40), [0.01, 0.3]), TEST[:5]
    both = quick(target_transform="auto").fit(x, targets, noise_variance=known)
    second = quick(target_transform="auto").fit(x, targets["b"], noise_variance=0.3)
    np.testing.assert_allclose(both.predict(test)[:, 1], second.predict(test))
    np.testing.assert_allclose(both.predict(test, return_cov=True)[1][..., 1], second.predict(test, return_cov=True)[1])
    np.testing.assert_allclose(np.array(both.predict_interval(test))[..., 1], second.predict_interval(test))
    np.testing.assert_allclose(
        both.predict_quantiles(test, [0.1, 0.7])[:, 1], second.predict_quantiles(test, [0.1, 0.7])
    )
    assert abs(np.corrcoef(both.sample_y(test, 2000)[0])[0, 1]) < 0.1
    with pytest.raises(AttributeError, match="estimators_"):
        both.standardize(test)
    assert both.fit(x, y).predict(test).shape == (5,)


def test_a_fit_starts_at_the_targets_variance_beside_a_nearly_constant_feature(monkeypatch):
    x, y = table(30)
    x[:, 2] = 1 + 1e-3 * x[:, 2]
    model = KernelFit(
        ScaleKernel(NNGPKernel(1, ard_num_dims=3)), Settings(200, False, torch.device("cpu"), np.arange(3))
    )
    monkeypatch.setattr(model, "_search", lambda blocks: True)
    model.fit(Measurements.of(x, Observed(y, np.ones(30), np.zeros(30), None), None).merged(y), np.arange(30))
    assert dense(model.kernel, torch.tensor(x)).diag().mean().item() == pytest.approx(1, rel=0.01)
