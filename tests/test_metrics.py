"""The scores against SciPy and quadrature."""

import numpy as np
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from matplotlib import pyplot
from scipy.integrate import quad
from scipy.stats import norm

from gp_deker.metrics import coverage, crps, log_likelihood
from gp_deker.plotting import plot_reliability

MEAN, STD, Y = np.array([0.0, 1.0, -2.0, 5.0]), np.array([1.0, 0.1, 3.0, 0.5]), np.array([0.3, 1.25, -6.0, 5.0])


def distribution(mean, std):
    return MultivariateNormal(torch.tensor(mean), torch.tensor(std**2).diag_embed())


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_log_likelihood(unit):
    expected = norm.logpdf(unit * Y, unit * MEAN, unit * STD).mean()
    assert log_likelihood((unit * MEAN, unit * STD), unit * Y) == pytest.approx(expected, abs=1e-7)
    assert log_likelihood(distribution(unit * MEAN, unit * STD), unit * Y).item() == pytest.approx(expected, abs=1e-7)


def test_crps():
    def integral(mean, std, y):
        below = quad(lambda x: norm.cdf(x, mean, std) ** 2, y - 50, y, points=[y - 1])[0]
        return below + quad(lambda x: norm.sf(x, mean, std) ** 2, y, y + 50, points=[y + 1])[0]

    assert crps((MEAN, STD), Y) == pytest.approx(np.mean(list(map(integral, MEAN, STD, Y))), rel=1e-8)


def test_coverage():
    assert coverage((MEAN, STD), Y) == 0.75
    np.testing.assert_array_equal(coverage((MEAN, STD), list(Y), [0.1, 0.5, 0.9, 0.99]), [0.25, 0.5, 0.75, 1.0])


@pytest.mark.parametrize("score", [log_likelihood, crps, coverage])
def test_batches_and_tasks_are_scored_apart(score):
    expected = torch.tensor([score((MEAN, STD), Y), score((MEAN, 2 * STD), Y)])
    batch = distribution(np.stack([MEAN, MEAN]), np.stack([STD, 2 * STD]))
    torch.testing.assert_close(score(batch, torch.tensor(Y)), expected)
    tasks = MultitaskMultivariateNormal.from_batch_mvn(batch, task_dim=0)
    torch.testing.assert_close(score(tasks, np.column_stack([Y, Y])), expected)


@pytest.mark.parametrize(
    ("prediction", "y", "message"),
    [
        (MEAN, Y, "return_std=True"),
        ((MEAN, STD), Y[:, None], "squeeze"),
        ((MEAN, np.diag(STD)), Y, "mean and std have shapes"),
        ((MEAN, 0 * STD), Y, "std must be positive"),
        ((MEAN, STD), Y * np.nan, "y must be finite"),
    ],
)
def test_bad_input(prediction, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        log_likelihood(prediction, y)


def test_reliability_plot_shows_overconfidence():
    y = norm.ppf(np.linspace(0.001, 0.999, 999))
    ax = plot_reliability((0 * y, 1 + 0 * y), y, label="right")
    plot_reliability((0 * y, 0.5 + 0 * y), y, label="narrow", ax=ax)
    (levels, right), (_, narrow) = (line.get_data() for line in ax.lines[1:])
    pyplot.close("all")
    np.testing.assert_allclose(right, levels, atol=0.003)
    np.testing.assert_allclose(narrow, 2 * norm.cdf(norm.ppf((1 + levels) / 2) / 2) - 1, atol=0.003)


PERCENTILES = np.arange(1, 100) / 100


def test_scores_of_quantiles_approach_those_of_their_gaussian():
    levels = np.random.default_rng(0).permutation(np.linspace(0.0005, 0.9995, 1000))
    predicted = norm.ppf(levels, MEAN[:, None], STD[:, None])
    assert crps(predicted, Y, quantiles=levels) == pytest.approx(crps((MEAN, STD), Y), rel=1e-4)
    # A Gaussian's quantiles are interpolated exactly, however few are given.
    few, asked = [0.001, 0.6, 0.999], [0.1, 0.5, 0.9, 0.99]
    covered = coverage(norm.ppf(few, MEAN[:, None], STD[:, None]), Y, asked, quantiles=few)
    np.testing.assert_array_equal(covered, [0.25, 0.5, 0.75, 1.0])


def test_crps_of_skewed_quantiles():
    levels = np.linspace(0.0005, 0.9995, 1000)
    # That of a unit exponential distribution is y + 2·exp(−y) − 3/2.
    assert crps([-np.log1p(-levels)], [0.7], quantiles=levels) == pytest.approx(2 * np.exp(-0.7) - 0.8, rel=1e-4)


@pytest.mark.parametrize(
    ("quantiles", "columns", "message"),
    [([5, 95], 2, "For 5%, pass 0.05"), ([0.1, 0.9], 2, "0.025 and 0.975"), ([0.01, 0.99], 3, "a row of quantiles")],
)
def test_bad_quantiles(quantiles, columns, message):
    with pytest.raises(ValueError, match=message):
        coverage(np.zeros((len(Y), columns)), Y, quantiles=quantiles)


def test_reliability_plot_of_skewed_quantiles():
    y = -np.log1p(-np.linspace(0.001, 0.999, 999))
    ax = plot_reliability(np.tile(-np.log1p(-PERCENTILES), (len(y), 1)), y, quantiles=PERCENTILES)
    levels, covered = ax.lines[1].get_data()
    pyplot.close("all")
    assert levels[-1] == pytest.approx(0.98)
    np.testing.assert_allclose(covered, levels, atol=0.003)
