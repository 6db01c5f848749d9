"""Wild cells and targets, useless columns, groups, seasons and rare classes, against the truth or a simple peer."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LassoCV, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from gp_deker.estimators import InfiniteWidthClassifier

from .support import covered, curve, quick, table

(X, Y), (TEST, FRESH) = table(150), table(500, seed=1)


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2))


def with_cells(array, place, values):
    changed = array.copy()
    changed[place] = values
    return changed


@pytest.fixture(scope="module")
def clean():
    return quick().fit(X, Y)


@pytest.mark.parametrize(("place", "cell"), [((5, 0), 999), ((9, 1), -1e12), ((3, 2), 1e300)])
def test_a_wild_cell_is_one_odd_row(clean, place, cell):
    x = with_cells(X, place, cell)
    assert rmse(quick().fit(x, Y).predict(TEST), FRESH) < 1.25 * rmse(clean.predict(TEST), FRESH)
    assert InfiniteWidthClassifier().fit(x, Y > 0.8).score(TEST, FRESH > 0.8) > 0.9


@pytest.mark.parametrize(("rows", "wrong"), [([7], 1000), ([7], -1e15), ([3, 50, 51, 99], [40, 900, -60, 40])])
def test_wild_targets_are_named_and_do_no_harm(clean, rows, wrong):
    regressor = quick().fit(X, with_cells(Y, rows, wrong))
    (mean, std), (clean_mean, clean_std) = (each.predict(TEST, return_std=True) for each in (regressor, clean))
    assert regressor.distrusted_rows_.tolist() == rows
    assert not len(clean.distrusted_rows_)
    assert rmse(mean, FRESH) < 1.25 * rmse(clean_mean, FRESH)
    assert np.median(std / clean_std) < 1.25


@pytest.mark.parametrize("transform", [None, "auto"])
def test_a_deviation_counts_wild_errors_that_recur(transform):
    (x, y), random = table(800, noise=0.1), np.random.default_rng(1)
    y[::40] += random.choice([-0.8, 0.8], 20)
    regressor = quick(target_transform=transform).fit(x, y)
    mean, std = regressor.predict(TEST, return_std=True)
    expected = np.mean((mean - curve(TEST)) ** 2) + 0.1**2 + 0.8**2 / 40
    assert np.mean(std**2) == pytest.approx(expected, rel=0.15)
    np.testing.assert_allclose(regressor.predict(TEST[:5], return_cov=True)[1].diagonal(), std[:5] ** 2)
    lower, upper = regressor.predict_interval(TEST, 0.5)
    if transform is None:
        np.testing.assert_allclose(upper - lower, 2 * 0.67449 * std, rtol=1e-4)
    else:
        assert np.median(upper - lower) == pytest.approx(2 * 0.67449 * 0.1, rel=0.15)


@pytest.mark.parametrize("route", ["exact", "sparse", "matrix_free"])
def test_a_mistyped_price_on_every_route(route):
    price, weights = 1000 * np.exp(Y), np.arange(150) != 2
    regressor = quick(route=route).fit(X, with_cells(price, 20, 1000 * price[20]), weights)
    assert regressor.distrusted_rows_.tolist() == [20]
    assert rmse(np.log(regressor.predict(TEST) / 1000), FRESH) < 0.2


def test_a_wild_target_among_replicates():
    x = np.repeat(X[:30], 5, axis=0)
    regressor = quick().fit(x, with_cells(curve(x) + Y - curve(X), 12, 500))
    assert regressor.distrusted_rows_.tolist() == [12]
    assert np.abs(regressor.predict(x) - curve(x)).max() < 0.2


def test_far_targets_that_agree_are_trusted():
    def truth(x):
        return 100.0 * (x[:, 2] > 0)

    x, test = (np.column_stack([each[:, :2], np.arange(len(each)) % 30 == 0]) for each in (X, TEST))
    assert rmse(quick().fit(x, truth(x) + Y).predict(test), truth(test) + FRESH) < 0.5


@pytest.mark.parametrize("columns", [21, 60])
def test_useless_columns_cost_little(columns):
    (x, y), (test, fresh) = table(200, columns), table(500, columns, seed=1)
    regressor, classifier = quick().fit(x, y), InfiniteWidthClassifier().fit(x, y > 0.8)
    assert rmse(regressor.predict(test), fresh) < 0.2
    assert classifier.score(test, fresh > 0.8) > 0.87
    for relevances in (regressor.relevances_, classifier.relevances_):
        assert set(sorted(relevances, key=relevances.get)[-2:]) == {"x0", "x1"}


def test_a_few_of_500_columns_are_found():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 500))
    y = x[:, :5] @ [1.5, 1, -1, 0.7, 0.5] + 0.7 * rng.normal(size=500)
    ours, lasso = (each.fit(x[:120], y[:120]) for each in (quick(), LassoCV()))
    assert rmse(ours.predict(x[120:]), y[120:]) < 1.1 * rmse(lasso.predict(x[120:]), y[120:])
    assert covered(ours, x[120:], y[120:]) > 0.88


@pytest.mark.parametrize(("step", "period", "cycles"), [("4D", 365.25 / 4, 2), ("D", 7, 15), ("h", 24, 6)])
def test_a_date_brings_its_seasons(step, period, cycles):
    known, steps = int(cycles * period), np.arange(int((cycles + 1) * period))
    frame = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=len(steps), freq=step)})
    season = 2 * np.sin(2 * np.pi * steps / period)
    y = season + 0.4 * np.random.default_rng(0).normal(size=len(steps))
    assert rmse(quick().fit(frame[:known], y[:known]).predict(frame[known:]), season[known:]) < 0.25


def patients(count, seed):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(count), 6)
    x = rng.normal(size=(count, 3))[groups] + rng.normal(size=(6 * count, 3)) * [0.1, 0.1, 1]
    return x, curve(x) + 0.6 * rng.normal(size=count)[groups] + 0.2 * rng.normal(size=6 * count), groups


@pytest.mark.parametrize("route", ["exact", "sparse"])
def test_intervals_hold_for_new_groups(route):
    (test, fresh, _), tables = patients(300, 9), [patients(50, seed) for seed in range(8)]
    fits = [quick(route=route).fit(x, y, groups=[f"patient {each}" for each in groups]) for x, y, groups in tables]
    assert 0.92 < np.mean([covered(each, test, fresh) for each in fits]) < 0.98
    assert covered(quick().fit(*tables[0][:2]), test, fresh) < 0.9


def test_left_out_probabilities_are_those_of_new_groups():
    (test, fresh, _), gaps = patients(300, 9), {"given": [], "not given": []}
    for x, y, groups in (patients(50, seed) for seed in range(3)):
        for name, given in zip(gaps, (groups, None), strict=True):
            fit = InfiniteWidthClassifier().fit(x, y > 0.8, groups=given)
            gaps[name].append(log_loss(fresh > 0.8, fit.predict_proba(test)) - log_loss(y > 0.8, fit.left_out_proba_))
    assert abs(np.mean(gaps["given"])) < 0.1 < 0.2 < np.mean(gaps["not given"])


@pytest.mark.parametrize("estimator", [quick(), InfiniteWidthClassifier()], ids=["regressor", "classifier"])
@pytest.mark.parametrize(
    ("groups", "message"),
    [(range(5), "each of X's 6 rows"), ([1, 2, 3, None, 1, 2], "missing in row 3"), (["a", "a "] * 3, "in one group")],
)
def test_bad_groups(estimator, groups, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X[:6], np.arange(6) % 2, groups=groups)


@pytest.mark.parametrize("y", [Y[:90], Y[:90].round()], ids=["continuous", "whole"])
def test_a_common_factor_in_the_weights_changes_nothing_with_repeated_inputs(y):
    x = np.tile(X[:30], (3, 1))
    plain, heavy = (quick().fit(x, y, weight).predict(X[:60], return_std=True) for weight in (1, 1000))
    np.testing.assert_allclose(heavy, plain, rtol=1e-9)


def test_the_order_of_repeated_rows_with_known_noise_changes_nothing():
    x, known, order = np.tile(X[:20], (3, 1)), np.repeat([0.01, 4.0, 0.5], 20), np.arange(60)[::-1]
    y = curve(x) + known**0.5 * np.random.default_rng(0).normal(size=60)
    fits = (quick().fit(x[rows], y[rows], noise_variance=known[rows]) for rows in (order, np.sort(order)))
    np.testing.assert_allclose(*(each.predict(X[:40], return_std=True) for each in fits), rtol=1e-5)


def test_the_classifier_takes_copies_as_weights_without_a_unit():
    x, labels, weights = X[:60], Y[:60] > 0.8, 1 + np.arange(60) % 3

    def probabilities(*data):
        return InfiniteWidthClassifier().fit(*data).predict_proba(X)

    np.testing.assert_allclose(probabilities(np.tile(x, (3, 1)), np.tile(labels, 3)), probabilities(x, labels))
    copied = probabilities(np.repeat(x, weights, axis=0), np.repeat(labels, weights))
    np.testing.assert_allclose(probabilities(x, labels, 1000 * weights), copied)


def test_a_class_weight_shifts_the_odds():
    labels = np.arange(150) % 2
    classifier = InfiniteWidthClassifier().fit(X, labels, np.where(labels, 2.5, 1.0))
    assert classifier.predict_proba(TEST)[:, 1].mean() == pytest.approx(2.5 / 3.5, abs=0.03)


@pytest.mark.parametrize("are_copies", [True, False])
def test_a_row_that_recurs_keeps_its_label_only_if_such_rows_agree(are_copies):
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(150), 1 + np.arange(150) % 3)
    labels = rng.integers(2, size=150)[rows] if are_copies else rng.integers(2, size=len(rows))
    own = InfiniteWidthClassifier().fit(X[rows], labels).predict_proba(X[rows])[np.arange(len(rows)), labels].mean()
    assert own > 0.95 if are_copies else own < 0.6


@pytest.mark.parametrize("seed", [0, 1])
def test_useless_columns_give_the_class_frequencies(seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(5), [280, 80, 24, 12, 4]))
    predicted = InfiniteWidthClassifier().fit(table(400, 8, seed)[0], labels).predict_proba(table(500, 8, 9)[0])
    np.testing.assert_allclose(predicted.mean(0), [0.7, 0.2, 0.06, 0.03, 0.01], rtol=0.1)


def test_a_rare_class_is_ranked_as_by_logistic_regression():
    gaps = []
    for rng in map(np.random.default_rng, range(3)):
        x = rng.normal(size=(5000, 8))
        y = rng.random(5000) < expit(x[:, :3] @ [1.2, 0.9, 0.6] - 4.7)
        fits = (each.fit(x[:1000], y[:1000]) for each in (LogisticRegression(), InfiniteWidthClassifier()))
        gaps.append(np.subtract(*(roc_auc_score(y[1000:], each.predict_proba(x[1000:])[:, 1]) for each in fits)))
    assert np.mean(gaps) < 0.02


def test_classes_that_follow_thresholds():
    def rule(x):
        return (x[:, 0] > 0.37) * (1 + (x[:, 1] > -0.2))

    x, test = table(300, 5)[0], table(2000, 5, seed=1)[0]
    assert InfiniteWidthClassifier().fit(x, rule(x)).score(test, rule(test)) > 0.99


def test_a_classifiers_pickle_is_about_the_size_of_its_table():
    x, y = table(600, 10)
    classifier = InfiniteWidthClassifier(fit_kernel=False).fit(x, y > 0.8)
    classifier.predict(x)
    assert len(pickle.dumps(classifier)) < 3 * x.nbytes
