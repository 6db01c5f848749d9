"""The regressor's predictions against GPyTorch's, brute force and known noise."""

import math
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from scipy.stats import norm

from gp_deker import NNGPKernel
from gp_deker.estimators import InfiniteWidthRegressor, _regressor, _routes
from gp_deker.estimators._ensemble import stacking_weights
from gp_deker.estimators._features import Steps
from gp_deker.metrics import coverage, log_likelihood

from ..support import GP, OLDER_GPYTORCH, dense
from .support import curve, quick, table

ROUTES = ["exact", "matrix_free", "sparse"]
TEST = table(12, seed=1)[0]


@pytest.fixture(scope="module")
def default():
    return InfiniteWidthRegressor(target_transform=None).fit(*table(100))


def with_repeats(n):
    x, _ = table(n)
    x = np.concatenate([x, x[:12], x[:3]])
    return x, curve(x) + 0.2 * np.sin(1e3 * x[:, 2]) + 0.1 * np.random.default_rng(2).normal(size=len(x))


@pytest.mark.parametrize("data", [table, with_repeats])
@pytest.mark.parametrize("route", ROUTES)
def test_uncalibrated_it_is_its_gpytorch_model(route, data):
    regressor = quick(route=route, calibrate=False, num_inducing=20, subset_size=40).fit(*data(60))
    model, (mean, covariance) = regressor.model_, regressor.predict(TEST, return_cov=True)
    expected = model.likelihood(model(regressor.standardize(TEST)))
    assert regressor.route_ == route
    assert len(model.train_targets) == 60
    np.testing.assert_allclose(mean, regressor.y_mean_ + regressor.y_scale_ * expected.mean.detach().numpy(), atol=1e-5)
    theirs = expected.covariance_matrix
    if route == "sparse" and not OLDER_GPYTORCH:
        # GPyTorch drops what the inducing points miss of the prior covariance between two test rows.
        kernel, x = model.covar_module, regressor.standardize(TEST)
        theirs = theirs + dense(kernel.base_kernel, x) - dense(kernel, x)
    np.testing.assert_allclose(covariance / regressor.y_scale_**2, theirs.detach(), atol=1e-5)

    loaded = pickle.loads(pickle.dumps(regressor))
    np.testing.assert_allclose(loaded.predict(TEST, return_std=True), [mean, np.sqrt(covariance.diagonal())], rtol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_leave_one_out_is_what_leaving_out_gives(route, monkeypatch):
    for module in ("lazy_covariance", "left_out"):
        monkeypatch.setattr(f"gp_deker._solvers.{module}.rows_in_a_solve", lambda _: 7)
    regressor = quick(route=route, num_inducing=10).fit(*table(30))
    model = regressor.model_
    (x,), residual = model.train_inputs, (model.train_targets - model.mean_module.constant).detach().numpy()
    covariance = (dense(model.covar_module, x) + model.likelihood.training_noise.diag()).detach().numpy()
    for row, error, variance in zip(*map(np.asarray, regressor._ensemble.members[0].left_out), strict=True):
        rest = np.arange(30) != row
        weights = np.linalg.solve(covariance[rest][:, rest], covariance[rest, row])
        assert error == pytest.approx(residual[row] - weights @ residual[rest], abs=1e-5)
        assert variance == pytest.approx(covariance[row, row] - weights @ covariance[rest, row], rel=1e-3)


def test_the_mixture_has_the_moments_of_its_models():
    regressor = InfiniteWidthRegressor([NNGPKernel(1), MaternKernel], calibrate=False).fit(*table(40))
    parts = [model.likelihood(model(regressor.standardize(TEST))) for model in regressor.models_]
    mixture = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor(regressor.weights_)),
        torch.distributions.Normal(
            *(torch.stack([getattr(p, name) for p in parts], -1) for name in ("mean", "stddev"))
        ),
    )
    mean, std = regressor.predict(TEST, return_std=True)
    np.testing.assert_allclose((mean - regressor.y_mean_) / regressor.y_scale_, mixture.mean.detach(), atol=1e-8)
    np.testing.assert_allclose(std / regressor.y_scale_, mixture.stddev.detach(), atol=1e-8)


def test_weights_go_to_the_better_predictions():
    errors = np.random.default_rng(0).normal(size=(2, 500)) * [[1.0], [5.0]]
    assert stacking_weights(errors, np.ones((2, 500)) * [[1.0], [25.0]])[0] > 0.95


@pytest.mark.parametrize("claimed", [[1.0, 4.0], [0.1, 0.4], [4.0, 1.0]])
def test_weights_give_the_best_mean_whatever_variances_are_claimed(claimed):
    """Independent errors are best averaged by their precisions."""
    errors = np.random.default_rng(0).normal(size=(2, 20_000)) * [[1.0], [2.0]]
    variances = np.outer(claimed, np.ones(20_000))
    np.testing.assert_allclose(stacking_weights(errors, variances), [0.8, 0.2], atol=0.01)


def test_a_kernel_starts_from_the_best_fit_so_far(monkeypatch):
    """The first kernel has one lengthscale, and so cannot tell the third that ten columns are useless."""
    monkeypatch.setattr(_regressor, "train", spy := Mock(wraps=_regressor.train))
    InfiniteWidthRegressor([NNGPKernel(1), MaternKernel, MaternKernel]).fit(*table(200, 12))
    _, second, third = spy.call_args.args[0].models
    assert third.iterations < second.iterations / 2
    assert third.loss == pytest.approx(second.loss, abs=0.01)


@pytest.mark.parametrize("route", ["exact", "neighbors"])
def test_a_kernel_that_takes_no_batches_fits_blocks_and_neighbourhoods(route):
    class Unbatched(MaternKernel):
        def forward(self, x1, x2, **params):
            assert x1.dim() == 2
            return super().forward(x1, x2, **params)

    x, y = table(500)
    own, stock = (InfiniteWidthRegressor(each, route=route).fit(x, y) for each in (Unbatched, MaternKernel))
    assert np.abs(own.predict(TEST) - curve(TEST)).mean() < 0.1
    np.testing.assert_allclose(own.predict(TEST), stock.predict(TEST), atol=1e-4)


def test_all_forms_of_a_prediction_agree(default):
    (mean, std), (_, covariance) = default.predict(TEST, return_std=True), default.predict(TEST, return_cov=True)
    np.testing.assert_allclose(default.predict(TEST), mean)
    np.testing.assert_allclose(covariance.diagonal(), std**2)
    np.testing.assert_allclose(default.predict_interval(TEST, 0.8), norm.interval(0.8, mean, std))
    both = norm.interval([0.5, 0.99], mean[:2, None], std[:2, None])
    np.testing.assert_allclose(default.predict_interval(TEST[:2], [0.5, 0.99]), both)
    with pytest.raises(ValueError, match="flat list"):
        default.predict_interval(TEST[:2], [[0.5], [0.99]])
    np.testing.assert_allclose(default.predict_quantiles(TEST, [0.9, 0.2]), norm.ppf([[0.9], [0.2]], mean, std).T)
    assert (default.predict(TEST, return_std=True, include_noise=False)[1] < std).all()
    samples = default.sample_y(TEST, 20_000)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), samples - mean[:, None])
    np.testing.assert_allclose(whitened @ whitened.T / 20_000, np.eye(12), atol=0.04)


def test_training_runs_from_the_prior_to_the_posterior_mean(default):
    start, middle, end = (default.predict(TEST, return_std=True, t=t) for t in (0, 10.0, math.inf))
    assert np.ptp(start[0]) < 1e-12
    np.testing.assert_allclose(end[0], default.predict(TEST), atol=1e-6)
    assert start[1].mean() > middle[1].mean() > end[1].mean()


@pytest.mark.parametrize("t", [10.0, math.inf])
def test_a_training_time_on_the_sparse_route_is_that_of_the_exact_gp(t):
    exact, sparse = (quick(route=route, num_inducing=60).fit(*table(60)) for route in ("exact", "sparse"))
    np.testing.assert_allclose(*(each.predict(TEST, return_std=True, t=t) for each in (sparse, exact)), atol=1e-4)


@pytest.mark.parametrize("t", [None, 10.0])
def test_means_and_variances_share_the_columns_between_test_and_training_rows(t, monkeypatch):
    regressor, shapes, forward = quick().fit(*table(30)), [], NNGPKernel.forward

    def recording(*arguments, **keywords):
        shapes.append((result := forward(*arguments, **keywords)).shape)
        return result

    monkeypatch.setattr(NNGPKernel, "forward", recording)
    regressor.predict(table(17, seed=1)[0], return_std=True, t=t)
    assert shapes.count((17, 30)) + shapes.count((30, 17)) == 1


def test_bad_requests(default):
    with pytest.raises(ValueError, match="return_std or for return_cov"):
        default.predict(TEST, True, True)
    with pytest.raises(ValueError, match="t must be"):
        default.predict(TEST, t=-1)
    with pytest.raises(ValueError, match=r"For 95%, pass 0\.95"):
        default.predict_interval(TEST, 95)
    with pytest.raises(ValueError, match=r"For 5%, pass 0\.05"):
        default.predict_quantiles(TEST, [5, 95])
    with pytest.raises(MemoryError, match="return_std=True"):
        default.predict(np.zeros((500_000, 3)), return_cov=True)


def test_calibration_follows_uneven_noise():
    def noise(x):
        return np.where(x[:, 0] > 0, 0.5, 0.05)

    x, y = table(3000, seed=1, noise=noise)
    loud = x[:, 0] > 0

    def scores(calibrate, seed):
        mean, std = quick(calibrate=calibrate).fit(*table(400, seed=seed, noise=noise)).predict(x, return_std=True)
        return log_likelihood((mean, std), y), coverage((mean, std), y), coverage((mean[loud], std[loud]), y[loud])

    # One training set leaves the loud half's coverage uncertain by two points, so it is averaged over six.
    calibrated = np.array([scores(True, seed) for seed in (0, 2, 3, 4, 5, 6)])
    (log_score, _, _), (plain_log_score, _, plain_loud_coverage) = calibrated[0], scores(False, 0)
    _, overall_coverages, loud_coverages = calibrated.T
    assert log_score > plain_log_score + 0.2
    assert plain_loud_coverage < 0.88 < loud_coverages.mean()
    assert 0.92 < overall_coverages.min() <= overall_coverages.max() < 0.98


def test_calibration_costs_little_where_the_gp_is_right():
    x = torch.randn(2300, 2)
    prior = GP(x, x[:, 0], NNGPKernel(1), noise=0.01)
    x, y = x.numpy(), prior.likelihood(prior(x)).covariance_matrix.detach().numpy()
    y = np.linalg.cholesky(y) @ np.random.default_rng(0).normal(size=2300)
    scores = [quick(calibrate=c).fit(x[:300], y[:300]).predict(x[300:], return_std=True) for c in (True, False)]
    assert log_likelihood(scores[0], y[300:]) > log_likelihood(scores[1], y[300:]) - 0.04


@pytest.mark.parametrize("rows", [18, 19, 28, 38])
def test_one_outlier_does_not_widen_every_interval(rows):
    x = np.linspace(-3, 3, rows)[:, None]
    y = np.sin(1.5 * x[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=rows) + 10 * (np.arange(rows) == rows // 3)
    assert np.median(quick().fit(x, y).predict(x[1:] - 0.05, return_std=True)[1]) < 0.3


@pytest.mark.parametrize("rows", [50, 200])
def test_intervals_hold_beyond_the_data(rows):
    rng, covered = np.random.default_rng(0), []
    for function in (lambda x: np.sin(1.5 * x), lambda x: np.exp(-x * x), np.abs):
        x, test = rng.uniform(-3, 3, (rows, 1)), rng.uniform(3, 5, (200, 1)) * rng.choice([-1, 1], (200, 1))
        y, fresh = (function(each[:, 0]) + 0.1 * rng.normal(size=len(each)) for each in (x, test))
        covered.append(coverage(InfiniteWidthRegressor().fit(x, y).predict(test, return_std=True), fresh))
    assert min(covered) >= 0.85


def test_steps_with_their_trend_go_on_as_the_value_does_for_one_more_range():
    steps, cells = Steps.of(np.r_[-1, np.linspace(0, 1, 50) ** 2, 3]), np.linspace(-9, 11, 41)
    value = -1 + (steps(cells) + steps.trend(cells)) @ (steps.high - steps.low)
    np.testing.assert_allclose(value, cells.clip(-5, 7), atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_intervals_allow_for_the_slope_that_a_few_rows_end_with(seed):
    x, beyond = np.linspace(-3, 3, 30)[:, None], np.array([[-4.0], [4.0]])
    y = x[:, 0] * np.sin(x[:, 0]) - 1 + 0.1 * np.random.default_rng(seed).normal(size=30)
    straight_on = 3 * np.sin(3) - 1 + np.sin(3) + 3 * np.cos(3)
    assert (InfiniteWidthRegressor().fit(x, y).predict_interval(beyond)[0] < straight_on).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_stationary_kernel_finds_a_wave_that_steps_can_follow_too(seed):
    x = (rng := np.random.default_rng(seed)).uniform(-3, 3, (100, 1))
    assert InfiniteWidthRegressor().fit(x, np.sin(3 * x[:, 0]) + 0.1 * rng.normal(size=100)).weights_[-1] > 0.3


@pytest.mark.parametrize("kernel", [None, NNGPKernel(2, active_dims=(0, 2)), NNGPKernel(1, origin=0.5), MaternKernel])
def test_one_row_alone_is_predicted_as_among_many(kernel):
    regressor = InfiniteWidthRegressor(kernel).fit(*table(40))
    alone = [regressor.predict(row[None], return_std=True) for row in 2 * TEST]
    np.testing.assert_allclose(np.hstack(alone), regressor.predict(2 * TEST, return_std=True), rtol=1e-7)


def test_the_route_goes_by_size_or_by_the_kernel(monkeypatch):
    monkeypatch.setattr(_routes, "total_bytes", lambda device: 3 * 8 * 3 * 50**2)
    assert [quick(num_inducing=10).fit(*table(n)).route_ for n in (50, 51)] == ["exact", "sparse"]
    assert quick(num_inducing=50).fit(*table(51)).route_ == "neighbors"
    assert quick(kernel=NNGPKernel(1, matrix_free=True)).fit(*table(20)).route_ == "matrix_free"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"route": "exact"}, r"route='exact' with 400000 rows.* GB are free.*route='sparse'"),
        ({"route": "sparse", "num_inducing": 300_000}, "Lower num_inducing"),
        ({"num_inducing": 10, "subset_size": 400_000}, "Lower subset_size"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_fitting(keywords, message, monkeypatch):
    monkeypatch.setattr("gp_deker.estimators._hyperparameters.KernelFit.fit", None)
    with pytest.raises(MemoryError, match=message):
        quick(**keywords).fit(*table(400_000, 2))


def test_yacht_beats_mc_dropout(uci):
    x, y, x_test, y_test = (each.numpy() for each in uci("yacht", raw=True))
    prediction = InfiniteWidthRegressor().fit(x, y).predict(x_test, return_std=True)
    assert np.sqrt(np.mean((prediction[0] - y_test) ** 2)) < 0.67
    assert log_likelihood(prediction, y_test) > -1.25


def test_a_pickle_holds_no_square_matrix():
    x, y = table(150)
    regressor = quick().fit(x, y)
    regressor.predict(x[:2], return_std=True)
    assert len(pickle.dumps(regressor)) < 8 * len(x) ** 2


def test_a_table_that_is_far_too_long_is_refused_before_it_is_encoded(monkeypatch):
    monkeypatch.setattr("gp_deker.estimators._encoding.TableEncoding.of", None)
    with pytest.raises(MemoryError, match="route='exact' with 400000 rows"):
        quick(route="exact").fit(*table(400_000, 2))
