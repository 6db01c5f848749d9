"""Transformed targets, against the lognormal's closed forms and against samples."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import lognorm

from gp_deker.metrics import coverage, crps

from .support import curve, quick, table

X, LOG_Y = table(150, noise=0.4)
TEST, LOG_FRESH = table(1000, seed=1, noise=0.4)
QUANTILES = np.arange(1, 200) / 200
gaussian = partial(quick, target_transform=None)


@pytest.fixture(scope="module")
def skewed():
    return quick().fit(X, np.exp(LOG_Y))


def test_the_logarithm_gives_a_lognormal():
    test = X[:6] + 0.2
    mean, covariance = gaussian(calibrate=False).fit(X, LOG_Y).predict(test, return_cov=True)
    regressor, expected = (
        quick(target_transform="log", calibrate=False).fit(X, np.exp(LOG_Y)),
        lognorm(covariance.diagonal() ** 0.5, 0, np.exp(mean)),
    )
    np.testing.assert_allclose(regressor.predict(test, return_std=True), [expected.mean(), expected.std()], rtol=1e-4)
    np.testing.assert_allclose(
        regressor.predict_quantiles(test, [0.01, 0.6]).T, expected.ppf([[0.01], [0.6]]), rtol=1e-4
    )
    theirs = np.outer(expected.mean(), expected.mean()) * np.expm1(covariance)
    np.testing.assert_allclose(regressor.predict(test, return_cov=True)[1], theirs, atol=1e-4 * theirs.max())


def test_auto_follows_skew_and_pays(skewed):
    quantiles, fresh = skewed.predict_quantiles(TEST, QUANTILES), np.exp(LOG_FRESH)
    assert skewed.target_power_ <= 0.1
    assert (quantiles > 0).all()
    assert 0.92 < coverage(quantiles, fresh, quantiles=QUANTILES) < 0.98
    plain = gaussian().fit(X, np.exp(LOG_Y)).predict(TEST, return_std=True)
    assert crps(quantiles, fresh, quantiles=QUANTILES) < 0.95 * crps(plain, fresh)


def test_moments_are_those_of_samples(skewed):
    test = X[0] + np.linspace(0, 1, 4)[:, None]
    (mean, covariance), samples = skewed.predict(test, return_cov=True), skewed.sample_y(test, 400_000)
    np.testing.assert_allclose(samples.mean(1), mean, rtol=0.01)
    np.testing.assert_allclose(np.cov(samples), covariance, atol=0.02 * covariance.max())
    np.testing.assert_allclose(skewed.predict(test), mean)
    quiet_mean, quiet_std = skewed.predict(test, return_std=True, include_noise=False)
    np.testing.assert_allclose(quiet_mean, mean)
    np.testing.assert_allclose(skewed.sample_y(test, 400_000, include_noise=False).std(1), quiet_std, rtol=0.01)


@pytest.mark.parametrize("name", ["auto", "box-cox", "log", "sqrt"])
def test_far_away_all_is_finite_and_positive(name):
    regressor = quick(target_transform=name).fit(X[:50], np.exp(2 * LOG_Y[:50]))
    assert np.isfinite(regressor.predict(1e4 * TEST, return_std=True)).all()
    assert (regressor.predict_interval(1e4 * TEST, 0.9999)[0] > 0).all()


@pytest.mark.parametrize("offset", [0.0, 1e3])
def test_auto_leaves_even_noise_alone(offset):
    # The targets are skewed, but by the function and not by the noise.
    y = 4 * X[:, 0].clip(0.5) + 0.5 * np.random.default_rng(1).normal(size=150) + offset
    regressor = quick(target_transform="auto").fit(X, y)
    assert regressor.target_power_ == 1
    np.testing.assert_allclose(regressor.predict(X[:9]), gaussian().fit(X, y).predict(X[:9]), atol=0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_auto_takes_either_sign_and_skew(sign):
    regressor = quick(target_transform="auto").fit(X, sign * (np.exp(LOG_Y) - 3))
    lower, middle, upper = regressor.predict_quantiles(TEST, [0.05, 0.5, 0.95]).T
    assert np.median((upper - middle) / (middle - lower)) ** sign > 1.1


@pytest.mark.parametrize("name", ["auto", "log1p", "sqrt"])
def test_counts_with_many_zeros(name):
    rng = np.random.default_rng(0)
    y, fresh = (rng.poisson(np.exp(curve(x) - 1)) for x in (X, TEST))
    regressor = quick(target_transform=name).fit(X, y)
    lower, upper = regressor.predict_interval(TEST)
    assert lower.min() == 0
    assert 0.92 < np.mean((lower <= fresh) & (fresh <= upper)) < 0.99
    assert regressor.predict(TEST).mean() == pytest.approx(fresh.mean(), rel=0.25)


def test_the_targets_unit_does_not_matter(skewed):
    other = quick(target_transform="auto").fit(X, 1e-80 * np.exp(LOG_Y)).predict(TEST[:9], return_std=True)
    np.testing.assert_allclose(1e80 * np.array(other), skewed.predict(TEST[:9], return_std=True), rtol=1e-3)


def test_known_noise_goes_through_the_transform():
    y, relative = np.exp(LOG_Y[:40]), np.linspace(0.01, 0.3, 40)
    expected = np.exp(gaussian().fit(X[:40], np.log(y), noise_variance=relative).predict(TEST[:9]))
    regressor = quick(target_transform="log", calibrate=False).fit(X[:40], y, noise_variance=relative * y**2)
    np.testing.assert_allclose(regressor.predict_quantiles(TEST[:9], [0.5])[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("y", [np.zeros(5), np.full(5, 3.0), [2.0], [0.0, 1.0], [-1.0, 1.0]])
def test_next_to_no_information(y):
    mean, std = quick(target_transform="auto").fit(X[: len(y)], y).predict(X[: len(y)], return_std=True)
    assert np.isfinite(std).all()
    assert mean.mean() == pytest.approx(np.mean(y), abs=0.3)


@pytest.mark.parametrize(
    ("name", "y", "message"),
    [
        ("log", [1, 0, 2], "target 0 in row 1.*'log1p'"),
        ("sqrt", [1, 2, -3], "-3 in row 2"),
        ("logg", [1, 2, 3], "'log'"),
    ],
)
def test_bad_transforms(name, y, message):
    with pytest.raises(ValueError, match=message):
        quick(target_transform=name).fit(X[:3], y)


@pytest.mark.parametrize("y", [np.exp(1.5 * LOG_Y), np.random.default_rng(0).gamma(0.7, np.exp(X[:, 0]))])
def test_a_positive_skewed_target_has_positive_intervals_by_default(y):
    assert gaussian().fit(X, y).predict_interval(TEST)[0].min() < 0 < quick().fit(X, y).predict_interval(TEST)[0].min()


def test_a_positive_target_without_skew_keeps_its_trend_and_its_models_units():
    y, beyond = 100 + 10 * X[:, 0] + np.sin(99 * X[:, 1]), np.array([[-6.0, 0, 0], [0, 0, 0]])
    regressor = quick().fit(X, y)
    assert regressor.target_power_ == 1
    np.testing.assert_allclose(regressor.predict(beyond), [40, 100], atol=1)
    with torch.no_grad():
        mean = regressor.y_mean_ + regressor.y_scale_ * regressor.model_(regressor.standardize(beyond)).mean
    np.testing.assert_allclose(mean, regressor.predict(beyond), rtol=1e-6)


@pytest.mark.parametrize(("rows", "seed"), [(40, 0), (40, 3), (40, 5), (300, 1)])
@pytest.mark.parametrize(
    "function", [lambda x: np.exp(x[:, 2]), lambda x: x[:, 0] + 2 * x[:, 1]], ids=["exp", "linear"]
)
def test_a_noiseless_target_does_not_run_away(function, rows, seed):
    x, _ = table(rows, seed=seed)
    regressor = quick().fit(x, function(x))
    np.testing.assert_allclose(regressor.predict(0.9 * x[:10]), function(0.9 * x[:10]), atol=1e-3)
    model = regressor.model_
    rounding = torch.finfo(torch.float64).eps * rows**0.5 * model.covar_module(*model.train_inputs, diag=True).max()
    assert rounding < 0.1 * model.likelihood.training_noise.median()


@pytest.mark.parametrize("rate", [0.03, 0.15])
def test_rare_counts_are_not_transformed_since_that_would_inflate_their_mean(rate):
    x = TEST[:400]
    y = np.random.default_rng(0).poisson(rate * np.exp(0.5 * curve(x)))
    regressor = quick().fit(x, y)
    np.testing.assert_allclose(regressor.predict(x), gaussian().fit(x, y).predict(x).clip(0), rtol=1e-9)
    assert regressor.predict_interval(X)[0].min() == 0
