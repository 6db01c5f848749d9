"""The routes whose time is linear in the rows: the regressor's neighbours, and the classifier's features."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

from gp_deker import NTKernel
from gp_deker._solvers.left_out import leave_out_by_features
from gp_deker._solvers.neighbors import NeighborPosterior, NeighborSearch
from gp_deker._solvers.ridge import WeightSpace
from gp_deker.estimators import InfiniteWidthClassifier, _class_features, _regressor, _routes, _trial

from ..support import dense
from .support import covered, curve, quick, table

TEST, FRESH = table(1000, seed=1, noise=0.3)


def posterior(count, n=40):
    kernel, x, y, noise = NTKernel(2).requires_grad_(False), torch.randn(n, 3), torch.randn(n), 0.1 + torch.rand(n)
    search = NeighborSearch(x.numpy(), np.array([1.0, 3.0, 0.5]))
    return NeighborPosterior(kernel, x, y, noise, search, count, 3), kernel, x, y, noise


def test_with_all_rows_as_neighbours_it_is_the_exact_posterior():
    (local, kernel, x, y, noise), test = posterior(64), torch.randn(7, 3)
    weights = torch.linalg.solve(dense(kernel, x) + noise.diag(), cross := kernel(x, test).to_dense())
    covariance = dense(kernel, test) - cross.T @ weights
    torch.testing.assert_close(tuple(local.predict(test, "covariance")), (y @ weights, covariance))
    torch.testing.assert_close(local.predict(test, "variance").spread, covariance.diagonal())


def test_the_covariance_is_that_of_the_errors_in_draws_from_the_prior():
    (local, kernel, x, y, noise), test = posterior(4), 0.5 * torch.randn(6, 3)
    functions = torch.linalg.cholesky(dense(kernel, torch.cat([x, test]))) @ torch.randn(46, 100_000)
    # The mean is linear in the targets.
    weights = torch.stack([y.copy_(unit) is y and local.predict(test, None).mean for unit in torch.eye(40)], 1)
    errors = functions[40:] - weights @ (functions[:40] + noise.sqrt()[:, None] * torch.randn(40, 100_000))
    covariance = local.predict(test, "covariance").spread
    assert (weights != 0).sum(1).tolist() == [4] * 6
    torch.testing.assert_close(covariance, errors.cov(), atol=0.015 * covariance.max().item(), rtol=0)
    torch.testing.assert_close(covariance.diagonal(), local.predict(test, "variance").spread)


@pytest.mark.parametrize(("count", "size"), [(64, 1), (64, 7), (5, 20)])
def test_a_group_is_never_among_its_own_neighbours(count, size):
    (local, kernel, x, y, noise), groups = posterior(count), torch.arange(40) // size
    before = local.left_out(torch.arange(size), groups)
    y[:size] += 100
    torch.testing.assert_close(local.left_out(torch.arange(size), groups).error, before.error + 100)
    if count > 40:
        noisy = dense(kernel, x) + noise.diag()
        weights = torch.linalg.solve(noisy[size:, size:], noisy[size:, :size])
        torch.testing.assert_close(before.error, y[:size] - 100 - y[size:] @ weights)
        torch.testing.assert_close(before.variance, (noisy[:size, :size] - noisy[:size, size:] @ weights).diagonal())


@pytest.mark.parametrize("kernel", [quick().kernel, MaternKernel])
def test_neighbours_find_the_relevant_columns_and_are_calibrated(kernel):
    (x, y), (test, fresh) = (table(n, 20, seed, noise=0.3) for seed, n in enumerate([1500, 1000]))
    regressor = pickle.loads(pickle.dumps(quick(kernel=kernel, route="neighbors").fit(x, y)))
    assert np.sqrt(np.mean((regressor.predict(test) - curve(test)) ** 2)) < 0.15
    for level in (0.5, 0.95):
        assert covered(regressor, test, fresh, level) == pytest.approx(level, abs=0.04)
    assert regressor.sample_y(test[:5], 3).shape == (5, 3)
    assert np.ptp(regressor.predict(test[:5], t=0.0)) < 1e-9


def test_auto_takes_neighbours_unless_far_rows_help(monkeypatch):
    monkeypatch.setattr(_regressor, "FEW_ROWS", 1000)
    monkeypatch.setattr(_trial, "_FEW_INDUCING", 200)
    x, noise = table(1500, 8)[0], np.random.default_rng(1).normal(size=1500)
    rough, smooth = np.cumsum(table(1500, 2, 2)[0][:, 0])[x[:, 0].argsort().argsort()], x.sum(1) + np.abs(x).sum(1)
    assert quick().fit(x[:, :2], rough + 0.1 * noise).route_ == "neighbors"
    assert quick().fit(x, smooth + 0.1 * noise).route_ == "exact"


@pytest.mark.parametrize("inducing", [1000, 400])
def test_auto_averages_a_weak_signal_over_all_rows(inducing, monkeypatch):
    if inducing < 1000:
        # Half of this memory holds just that many inducing rows.
        monkeypatch.setattr(_routes, "total_bytes", lambda device: 2 * 8 * (9000 * inducing + 4 * inducing**2))
    random = np.random.default_rng(0)
    x, test = random.normal(size=(2, 6000, 30))
    regressor = quick(subset_size=1000).fit(x, 0.06 * x.sum(1) + random.normal(size=6000))
    signal = 0.06 * test.sum(1)
    assert np.mean((regressor.predict(test) - signal) ** 2) < 0.2 * signal.var()
    assert len(regressor.model_.covar_module.inducing_points) == inducing


@pytest.mark.parametrize("sizes", [[1] * 30, [1, 2, 2, 6, 7, 12], [15, 15]])
def test_leaving_out_a_group_of_any_size_is_a_fit_of_the_features_without_it(sizes):
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(30)]
    features, deviation, y = torch.randn(30, 6), 0.3 + torch.rand(30), torch.randn(30, 2)
    covariance, scaled = features @ features.T + deviation.square().diag(), features / deviation[:, None]
    root = torch.linalg.cholesky(scaled.T @ scaled + torch.eye(6))
    left_out = leave_out_by_features(groups, torch.linalg.solve(covariance, y), deviation, scaled.__getitem__, root)
    for row, error, variance in zip(*left_out, strict=True):
        rest = groups != groups[row]
        weights = torch.linalg.solve(covariance[rest][:, rest], covariance[rest, row])
        torch.testing.assert_close(error, y[row] - weights @ y[rest])
        torch.testing.assert_close(variance, covariance[row, row] - weights @ covariance[rest, row])


def test_two_huge_groups_need_no_matrix_of_their_own():
    features, groups = torch.randn(400_000, 3), torch.arange(400_000) % 2
    y = features @ torch.tensor([[1.0], [-2.0], [0.5]]) / features.norm(dim=1, keepdim=True)
    left_out = WeightSpace(features).condition(torch.ones(400_000), y + torch.randn_like(y)).left_out(groups)
    torch.testing.assert_close(left_out, y, atol=0.03, rtol=0)


def test_a_long_table_keeps_its_steps_only_if_they_pay(monkeypatch):
    monkeypatch.setattr(_regressor, "FEW_ROWS", 500)
    x, noise = np.exp(3 * table(600)[0]), 0.1 * np.random.default_rng(1).normal(size=600)
    skewed = quick(target_transform=None).fit(x, curve(np.log(x) / 3) + noise)
    plain = quick(target_transform=None).fit(np.log(x), np.log(x).sum(1) + noise)
    assert plain.standardize(x).shape[1] == 3 < skewed.standardize(x).shape[1]


def test_a_smooth_first_kernel_does_not_misjudge_a_long_rough_table(monkeypatch):
    def afresh(*arguments):
        """The two regressors' trials end a little apart, and their fits are to start alike."""
        (trial := _trial.best_trial(*arguments)).prepared.guide.forget_start()
        return trial

    monkeypatch.setattr(_regressor, "FEW_ROWS", 500)
    monkeypatch.setattr(_regressor, "best_trial", afresh)
    x = table(600)[0][:, :1]
    y = x[:, 0] + np.cumsum(np.random.default_rng(1).standard_t(3, 600))[x[:, 0].argsort().argsort()] / 50
    kernels = [LinearKernel(), LinearKernel(), MaternKernel(0.5)]
    mixed, alone = (quick(kernel=each, target_transform=None).fit(x, y) for each in (kernels, kernels[2]))
    assert mixed.distrusted_rows_.tolist() == alone.distrusted_rows_.tolist()
    torch.testing.assert_close(mixed.models_[2].likelihood.training_noise, alone.model_.likelihood.training_noise)


def test_many_rows_show_how_quiet_a_region_is():
    x, y = table(5000, 2, noise=lambda x: np.where(x[:, 0] > 0, 1.0, 0.1))
    regressor = quick(route="neighbors", target_transform=None).fit(x, y)
    quiet, loud = regressor.predict([[-1, 0.5], [1, 0.5]], return_std=True)[1]
    assert 0.1 < quiet < 0.22
    assert loud == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("thresholds", [[0.8], [0.0, 1.2]])
def test_features_of_a_table_classify_as_the_exact_kernel_does(thresholds):
    (x, y), weights = table(500, noise=0.3), 1 + np.arange(500) % 2
    exact, features = (
        InfiniteWidthClassifier(route=route, rank=100).fit(x, np.digitize(y, thresholds), weights, np.arange(500) // 3)
        for route in ("exact", "features")
    )
    features = pickle.loads(pickle.dumps(features))
    assert features.route_ == "features"
    assert np.abs(features.predict_proba(TEST) - exact.predict_proba(TEST)).mean() < 0.02
    assert np.abs(features.left_out_proba_ - exact.left_out_proba_).mean() < 0.02


def test_features_of_images_are_calibrated_and_digits_are_not_mirrored():
    images, labels = load_digits().images.astype(np.uint8), load_digits().target
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = order[:400], order[400:1000]
    classifier = InfiniteWidthClassifier(route="features", rank=512).fit(images[train], labels[train])
    probabilities = pickle.loads(pickle.dumps(classifier)).predict_proba(images[test])
    assert log_loss(labels[test], probabilities) < 0.15
    assert probabilities.max(1).mean() == pytest.approx(np.mean(probabilities.argmax(1) == labels[test]), abs=0.03)
    assert classifier.score(images[test, :, ::-1], labels[test]) < 0.7


def test_mirror_images_are_used_where_they_help(monkeypatch):
    monkeypatch.setattr(_class_features, "_TRIED", 150)
    images, labels = load_digits().images[:200].copy(), load_digits().target[:200]
    is_flipped = np.random.default_rng(0).random(200) < 0.5
    images[is_flipped] = images[is_flipped, :, ::-1]
    classifier = InfiniteWidthClassifier(route="features", rank=256).fit(images, labels)
    np.testing.assert_allclose(
        classifier.predict_proba(images[:, :, ::-1]), classifier.predict_proba(images), atol=0.01
    )
    assert classifier.score(images, labels) > 0.9


def test_bytes_are_never_all_turned_into_floats(monkeypatch):
    monkeypatch.setattr("gp_deker.estimators._class_inputs._SAMPLE_SIZE", 50)
    images = np.random.default_rng(0).integers(256, size=(1500, 24, 24, 3), dtype=np.uint8)
    classifier = InfiniteWidthClassifier(route="features", rank=16)
    monkeypatch.setattr("gp_deker.kernels._explicit_features.LayeredFeatures.batch_size", 10)
    classifier.fit(images[:20], np.arange(20) % 2)
    tracemalloc.start()
    classifier.fit(images, np.arange(1500) % 2).predict(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * images.nbytes


def test_large_images_are_turned_into_floats_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("gp_deker._support.memory._NUMBERS_AT_A_TIME", 2**16)
    images = np.random.default_rng(0).integers(256, size=(100, 100, 100, 3), dtype=np.uint8)
    classifier, peaks = InfiniteWidthClassifier(rank=16), []
    for count in (4, 100):
        tracemalloc.start()
        classifier.fit(images[:count], np.arange(count) % 2).predict(images[:count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert classifier.route_ == "features"
    assert peaks[1] - peaks[0] < 4 * images.nbytes


def test_the_classifiers_route_goes_by_size(monkeypatch):
    monkeypatch.setattr(_class_features, "_MOST_EXACT_ROWS", 30)
    routes = [InfiniteWidthClassifier().fit(TEST[:n], FRESH[:n] > 0.8).route_ for n in (30, 31)]
    assert routes == ["exact", "features"]
    assert InfiniteWidthClassifier().fit(np.tile(TEST[:30], (2, 1)), np.tile(FRESH[:30] > 0.8, 2)).route_ == "exact"
    with pytest.raises(ValueError, match=r"route='sparse'.*'features'"):
        InfiniteWidthClassifier(route="sparse").fit(TEST[:30], FRESH[:30] > 0.8)
    with pytest.raises(MemoryError, match="Lower the rank"):
        InfiniteWidthClassifier(route="features", rank=10**6).fit(load_digits().images[:30], np.arange(30) % 2)


@pytest.mark.parametrize("rank", [16, 256, 1025, 2049])
def test_an_images_probabilities_do_not_depend_on_its_batch_or_on_rounding(rank):
    digits = load_digits()
    classifier = InfiniteWidthClassifier(route="features", rank=rank).fit(digits.images[:200], digits.target[:200])
    images = digits.images[200:230]
    jittered = images * (1 + 2e-7 * np.random.default_rng(0).normal(size=images.shape))
    alone = np.concatenate([classifier.predict_proba(each[None]) for each in jittered])
    np.testing.assert_allclose(alone, classifier.predict_proba(images), atol=1e-3)
