"""Quantiles under heavy tails, bounds and many zeros, against fresh targets."""

import numpy as np
import pytest
from scipy.special import expit

from .support import covered, curve, quick, table

X, RNG = table(4500)[0], np.random.default_rng(1)
TRAIN, TEST, LEVELS = slice(500), slice(500, None), np.arange(1, 100) / 100
NORMAL, UNIFORM = RNG.normal(size=4500), RNG.random(4500)


def fitted(y):
    return quick().fit(X[TRAIN], y[TRAIN])


@pytest.mark.parametrize("noise", [RNG.standard_t(2, 4500), RNG.exponential(size=4500), 4 * UNIFORM])
def test_every_level_is_calibrated(noise):
    regressor = fitted(y := curve(X) + 0.3 * noise)
    for level in (0.2, 0.5, 0.8, 0.95, 0.99):
        # Three standard errors of a coverage that 500 rows have set and 4000 measure.
        margin = 3 * np.sqrt(level * (1 - level) * (1 / 500 + 1 / 4000))
        assert covered(regressor, X[TEST], y[TEST], level) == pytest.approx(level, abs=margin)


@pytest.mark.parametrize(
    ("y", "value"),
    [
        (np.where(expit(X[:, 0]) > UNIFORM, np.exp((X[:, 1] + NORMAL) / 2), 0), 0),
        ((curve(X) - 1 + NORMAL / 2).clip(0), 0),
        (RNG.poisson(np.exp(curve(X) - 1.5)), 0),
        (np.where(UNIFORM < 0.6, X[:, 0] + NORMAL, 0), 0),
        ((50 + 10 * (curve(X) + NORMAL / 2)).clip(max=65), 65),
    ],
    ids=["hurdle", "censored", "counts", "either sign", "capped"],
)
def test_a_value_that_many_share_keeps_its_mass(y, value):
    regressor = fitted(y)
    quantiles, share = regressor.predict_quantiles(X[TEST], LEVELS), np.mean(y[TEST] == value)
    assert (np.diff(quantiles) >= 0).all()
    assert np.mean(quantiles == value) == pytest.approx(share, abs=0.05)
    assert np.mean(regressor.sample_y(X[TEST][:500], 20) == value) == pytest.approx(share, abs=0.06)
    assert 0.92 < covered(regressor, X[TEST], y[TEST]) < 0.99
    assert regressor.predict(X[TEST]).mean() == pytest.approx(y[TRAIN].mean(), abs=0.1 * y.std())


@pytest.mark.parametrize(("unit", "rows"), [(1, 40), (1, 500), (100, 500), (-7, 500)])
def test_a_share_stays_within_its_bounds(unit, rows):
    y = unit * expit(2 * X[:, 0] + 1.5 * NORMAL)
    regressor = quick().fit(X[:rows], y[:rows])
    ends = np.array(regressor.predict_interval(X[TEST], 0.99)) / unit
    assert 0 <= ends.min() <= ends.max() <= 1
    assert covered(regressor, X[TEST], y[TEST]) > 0.88


def test_bounded_noise_does_not_stop_a_trend():
    x = UNIFORM[:500, None]
    assert quick().fit(x, 10 * x[:, 0] + 6 * UNIFORM[500:1000]).predict([[1.6]])[0] > 17


@pytest.mark.parametrize("rows", [4, 8])
def test_a_handful_of_rows_gives_honest_intervals(rows):
    y, starts = X[:, 0] + 0.3 * NORMAL, range(0, 20 * rows, rows)
    fits = (quick().fit(X[start : start + rows, :2], y[start : start + rows]) for start in starts)
    assert 0.9 < np.mean([covered(each, X[TEST, :2], y[TEST]) for each in fits]) < 0.99
