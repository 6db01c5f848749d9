"""The regressor as a scikit-learn estimator, on awkward and on bad tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from gp_deker import NNGPKernel, NTKernel
from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.metrics import coverage

from .support import curve, quick, table


@pytest.fixture(autouse=True)
def _as_a_new_user(float32):
    pass


@pytest.fixture(scope="module")
def frame():
    x, y = table(80)
    frame = pd.DataFrame(x, columns=["speed", "load", "junk"])
    return frame, y, quick().fit(frame, y)


# Few iterations keep the dozens of fits short.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([InfiniteWidthRegressor(max_iter=3)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_scikit_learns_check_of_column_names():
    check_dataframe_column_names_consistency("InfiniteWidthRegressor", quick())


def test_pipeline_and_grid_search():
    x, y = table(60)
    kernels = [LinearKernel(), NTKernel(1, ard_num_dims=3)]
    search = GridSearchCV(make_pipeline(PCA(), quick()), {"infinitewidthregressor__kernel": kernels}, cv=2).fit(x, y)
    assert search.best_index_ == 1
    assert search.best_estimator_.predict(x[:4], return_std=True)[1].shape == (4,)
    assert (kernels[1].lengthscale == 1).all()


def test_units_and_offsets_do_not_matter():
    (x, y), (test, _) = table(70), table(10, seed=1)
    scale, offset = np.array([1e-9, -3.0, 1e200]), np.array([0.0, 1e4, 1e201])
    plain = InfiniteWidthRegressor().fit(x, y)
    other = InfiniteWidthRegressor().fit(x * scale + offset, 1e-7 * y + 1e-3)
    mean, std = other.predict(test * scale + offset, return_std=True)
    np.testing.assert_allclose([1e7 * (mean - 1e-3), 1e7 * std], plain.predict(test, return_std=True), atol=1e-5)


def test_relevances_by_name(frame):
    relevances = frame[2].relevances_
    assert list(relevances) == ["speed", "load", "junk"]
    assert min(relevances, key=relevances.get) == "junk"
    assert sum(relevances.values()) == pytest.approx(1)


def test_enough_rows_overrule_the_prior_on_relevances():
    relevances = quick().fit(*table(400)).relevances_
    assert relevances["x2"] < 0.1 * min(relevances["x0"], relevances["x1"])


def test_relevances_follow_active_dims():
    kernel = MaternKernel(active_dims=(0,)) + NNGPKernel(1, ard_num_dims=2, active_dims=(3, 1))
    relevances = InfiniteWidthRegressor(kernel).fit(*table(60, 4)).relevances_
    assert relevances["x2"] == 0
    assert relevances["x3"] < 0.1 * relevances["x1"]


def test_constant_integer_and_boolean_columns():
    x, y = table(80)
    flag, count = x[:, 2] > 0, np.arange(80) % 3
    data = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "same": 0.1, "flag": flag, "count": pd.array(count, dtype="Int64")}
    )
    regressor = quick().fit(data[:60], (y + 2 * flag + count)[:60])
    assert regressor.score(data[60:], (y + 2 * flag + count)[60:]) > 0.85
    assert regressor.relevances_["same"] == 0
    np.testing.assert_array_equal(regressor.predict(data.assign(same=1e6)), regressor.predict(data))


@pytest.mark.parametrize("value", [0.0, -7.3])
def test_a_constant_target(value):
    x, _ = table(30)
    mean, std = InfiniteWidthRegressor().fit(x[:20], np.full(20, value)).predict(x[20:], return_std=True)
    np.testing.assert_allclose(mean, value, atol=1e-9)
    assert ((std > 0) & (std < 0.01)).all()


@pytest.mark.parametrize("rows", [1, 2, 30])
def test_a_single_distinct_row(rows):
    y = np.arange(rows) % 2 * 2.0
    mean, std = quick().fit(np.ones((rows, 2)), y).predict([[1.0, 1.0], [0.0, 3.0]], return_std=True)
    np.testing.assert_allclose(mean, y.mean(), atol=1e-6)
    assert (std > 0.7 * y.std()).all()


def test_more_features_than_rows():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(340, 2))
    x, y = factors @ rng.normal(size=(2, 100)) + 0.3 * rng.normal(size=(340, 100)), curve(factors / 2)
    regressor = InfiniteWidthRegressor().fit(x[:40], y[:40])
    assert regressor.score(x[40:], y[40:]) > 0.8
    assert coverage(regressor.predict(x[40:], return_std=True), y[40:]) > 0.85


@pytest.mark.parametrize("rows", [25, 50, 51])
def test_a_wide_table_is_not_overconfident(rows):
    (x, y), (test, fresh) = table(rows, 50), table(300, 50, seed=1)
    assert coverage(InfiniteWidthRegressor().fit(x, y).predict(test, return_std=True), fresh) > 0.8


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda load: load.mask(load.index == 5, np.inf), r"Column 'load' of X holds inf in row 5.*NaN if unknown"),
        (lambda load: load.astype(object).mask(load.index == 5, "high"), r"Column 'load' of X holds 'high' in row 5"),
        (
            lambda load: load.astype(str).mask(load.index == 5, "?"),
            r"Column 'load' of X holds '\?' in row 5.*na_values",
        ),
        (lambda load: [f"{each:.2f}".replace(".", ",") for each in load], r"Column 'load' of X holds '-0,13'.*decimal"),
        (lambda load: [f"${abs(each):.2f}" for each in load], r"Column 'load' of X holds '\$0.13' in row 0"),
        (lambda load: [f"order {row}" for row in load.index], r"Column 'load' of X .*'order 0'"),
        (lambda load: [f"0{1 + row % 9}/02/2024" for row in load.index], r"Column 'load' of X holds '01/02/2024'"),
        (lambda load: [[each] for each in load], r"Column 'load' of X holds \["),
        (lambda load: load * 1j, r"Column 'load' of X holds"),
    ],
    ids=["inf", "text", "stray", "commas", "currency", "identifier", "ambiguous dates", "lists", "complex"],
)
def test_bad_columns_are_named_and_the_fit_is_kept(frame, column, message):
    data, y, regressor = frame
    bad, before = data.assign(load=column(data["load"])), regressor.predict(data)
    for call in (lambda: regressor.predict(bad), lambda: regressor.fit(bad[["load", "speed"]], y)):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    np.testing.assert_array_equal(regressor.predict(data), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.drop(columns="load"), "now missing:\n- load"),
        (lambda data: data.assign(extra=1), "unseen at fit time:\n- extra"),
        (lambda data: data[["speed", "junk", "load"]], r"another place the column\(s\) \['junk', 'load'\]"),
        (lambda data: data.to_numpy()[:, :2], r"must have the columns \['speed', 'load', 'junk'\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_mismatched_columns_are_named(frame, change, message):
    with pytest.raises(ValueError, match=message):
        frame[2].predict(change(frame[0]))


def test_bad_arrays_and_targets():
    x, y = table(10)
    with pytest.raises(ValueError, match="Column 1 of X holds 'a' in row 19"):
        quick().fit([[0.5, cell] for cell in [*range(19), "a"]], range(20))
    with pytest.raises(ValueError, match=r"2-dimensional|Reshape your data"):
        quick().fit(pd.Series(y, dtype="Float64"), y)
    with pytest.raises(ValueError, match="target y holds times"):
        quick().fit(x, np.array([*range(9), "NaT"], dtype="m8[s]"))
    with pytest.raises(ValueError, match=r"target y has 1 missing.*row 2"):
        quick().fit(x, np.ma.masked_array(y, np.arange(10) == 2))
    with pytest.raises(ValueError, match=r"target y has 1 missing.*row 9"):
        quick().fit(x, [*y[:-1], np.nan])
    with pytest.raises(ValueError, match="target y must hold numbers"):
        quick().fit(x, ["tall"] * 10)
    failed = quick(route="dense")
    with pytest.raises(ValueError, match=r"route='dense'.*'exact'"):
        failed.fit(x, y)
    with pytest.raises(NotFittedError):
        failed.predict(x)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kernel": "nngp"}, "kernel must be a GPyTorch kernel"),
        ({"kernel": []}, "kernel is empty"),
        ({"kernel": NNGPKernel(batch_shape=(2,))}, "batch_shape"),
        ({"kernel": NNGPKernel(ard_num_dims=5)}, "ard_num_dims=3"),
        ({"subset_size": 0}, "subset_size must be"),
        ({"device": "abacus"}, "device='abacus'"),
        ({"kernel": MaternKernel, "route": "matrix_free"}, "got a MaternKernel. Use route='sparse'"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**keywords).fit(*table(20))


def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        quick(max_iter=2).fit(*table(30))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_torchs_modes_change_nothing(mode):
    x, y = table(30)
    with mode():
        actual = quick().fit(x, y).predict(x + 1, return_std=True)
    np.testing.assert_allclose(actual, quick().fit(x, y).predict(x + 1, return_std=True), rtol=1e-9)


def test_fitting_leaves_torch_alone():
    state = torch.get_rng_state()
    with torch.no_grad():
        regressor = quick().fit(*table(30))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_default_dtype() == torch.float32
    assert regressor.model_.train_targets.dtype == torch.float64
    assert not hasattr(clone(regressor), "route_")


def test_a_later_format_is_refused(frame):
    with pytest.raises(RuntimeError, match=r"format 99.*Upgrade"):
        quick().__setstate__(frame[2].__getstate__() | {"_format": 99})
