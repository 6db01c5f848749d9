"""Columns as people have them give what a clean table gives."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gp_deker import NNGPKernel
from gp_deker.estimators import InfiniteWidthClassifier
from gp_deker.estimators._cells import as_numbers
from gp_deker.estimators._table import Column
from gp_deker.metrics import coverage

from .support import quick, table

EFFECTS = {"north": 0.0, "south": 2.0, "east": -1.0, "west": 0.5}


def sales(n, seed=0):
    rng = np.random.default_rng(seed)
    region, size, days = rng.choice(list(EFFECTS), n), rng.normal(size=n).round(3), rng.integers(0, 700, n)
    frame = pd.DataFrame(
        {
            "region": pd.Series(region).mask(np.arange(n) % 17 == 0),
            "size": np.where(np.arange(n) % 9 == 1, np.nan, size),
            "day": pd.Series(np.datetime64("2020-01-01", "s") + days * 86400).mask(np.arange(n) % 23 == 2),
            "colour": rng.choice(["red", "green", "blue"], n),
        }
    )
    y = frame["region"].map(EFFECTS).fillna(4) + frame["size"].fillna(3) + (frame["day"] > "2021") * (days - 366) / 200
    return frame, y.to_numpy() + 0.1 * rng.normal(size=n)


FRAME, Y = sales(150)
NEW, NEW_Y = sales(200, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(FRAME, Y)


def test_text_gaps_and_dates_are_learned(fitted):
    assert fitted.score(NEW, NEW_Y) > 0.98
    assert list(fitted.relevances_) == list(FRAME)
    assert fitted.relevances_["colour"] < 0.2 * fitted.relevances_["region"]
    assert sum(fitted.relevances_.values()) == pytest.approx(1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(NEW), fitted.predict(NEW))


def test_a_part_of_a_column_has_one_lengthscale(fitted):
    lengthscale = fitted.model_.covar_module.base_kernel.lengthscale
    assert lengthscale.numel() > 10
    # The levels of two columns, the value, steps and gaps of two more, and the date's year and week.
    assert len(lengthscale.log().round(decimals=9).unique()) == 2 + 2 * 3 + 2


def as_csv(frame):
    return io.StringIO(frame.to_csv(index=False))


FORMS = {
    "read_csv": lambda frame: pd.read_csv(as_csv(frame)),
    "all text": lambda frame: pd.read_csv(as_csv(frame), dtype=str, keep_default_na=False),
    "categories": lambda frame: frame.astype({"region": "category", "colour": "category"}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.astype(object),
    "padded": lambda frame: frame.assign(
        region=" " + frame["region"].where(frame.index % 2 == 0, frame["region"] + " ")
    ),
    "time zone": lambda frame: frame.assign(day=frame["day"].dt.tz_localize("UTC").dt.tz_convert("Etc/GMT+5")),
    "nanoseconds": lambda frame: frame.astype({"day": "datetime64[ns]"}),
    "python dates": lambda frame: frame.assign(day=frame["day"].dt.date),
    "polars": lambda frame: pl.read_csv(as_csv(frame)),
    "polars, typed": lambda frame: pl.read_csv(
        as_csv(frame), schema_overrides={"day": pl.Date, "region": pl.Categorical}
    ),
    "polars, milliseconds": lambda frame: pl.read_csv(as_csv(frame), schema_overrides={"day": pl.Date}).cast(
        {"day": pl.Datetime("ms", "UTC")}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_is_the_same(fitted, form):
    np.testing.assert_array_equal(fitted.standardize(FORMS[form](NEW)), fitted.standardize(NEW))
    with pytest.warns(UserWarning, match="max_iter"):
        again = quick(max_iter=1).fit(FORMS[form](FRAME), Y)
    np.testing.assert_array_equal(again.standardize(NEW), fitted.standardize(NEW))


@pytest.mark.parametrize(
    "form",
    [
        lambda hours: np.ma.masked_invalid(hours).filled(np.nan),
        lambda hours: np.ma.masked_equal(np.nan_to_num(hours, nan=-999), -999),
        lambda hours: [[None if np.isnan(each) else each] for (each,) in hours],
        lambda hours: hours.astype("m8[h]"),
        lambda hours: hours.astype("m8[h]") + np.datetime64("1999-12-31", "ms"),
        lambda hours: pl.DataFrame({"t": hours[:, 0].astype("m8[h]").astype("m8[us]")}),
        lambda hours: pd.DataFrame({"t": pd.to_timedelta(hours[:, 0], unit="h")}),
        lambda hours: [[None if np.isnan(each) else datetime.time(int(each))] for (each,) in hours],
    ],
)
def test_gaps_and_times_in_arrays(form):
    hours = np.array([*range(20), np.nan, np.nan])[:, None]
    y = np.r_[np.sin(hours[:20, 0] / 4), 3.0, 3.1]
    features = [quick().fit(each, y).standardize(each) for each in (form(hours), hours)]
    np.testing.assert_allclose(*features, atol=1e-9)


def test_a_date_is_not_taken_for_a_number(fitted):
    with pytest.raises(ValueError, match=r"Column 'day' of X holds 18262 in row 0, which cannot be read as a date"):
        fitted.predict(NEW.assign(day=18262))
    with pytest.raises(ValueError, match=r"Column 'size' of X holds .*2020.* cannot be read as a number"):
        fitted.predict(NEW.assign(size=pd.Timestamp("2020-01-01")))


def test_an_unseen_level_is_as_uncertain_as_levels_differ():
    rng = np.random.default_rng(0)
    effects, shop, x = rng.normal(size=240), np.arange(240) % 40, rng.normal(size=240)

    def rows(shop):
        return pd.DataFrame({"shop": [f"shop {each}" for each in shop], "x": x}), effects[shop] + x + 0.1 * np.sin(
            99 * x
        )

    regressor, (new, y) = quick().fit(*rows(shop)), rows(40 + np.arange(240) % 200)
    assert coverage(regressor.predict(new, return_std=True), y) > 0.85
    assert np.median(regressor.predict(rows(shop)[0].assign(x=0.0), return_std=True)[1]) < 0.3


def test_a_gap_that_training_never_had(fitted):
    full = quick().fit(FRAME.fillna({"size": 0.0}), Y)
    with pytest.warns(UserWarning, match=r"Column 'size' of X has 23 missing value\(s\), the first in row 1"):
        assert np.isfinite(full.predict(NEW)).all()


def test_many_levels_share_a_feature():
    x, y = table(600)
    frame = pd.DataFrame({"x": x[:, 0], "code": pd.Categorical(np.arange(600) // 2)})
    with pytest.warns(UserWarning, match="max_iter"), pytest.warns(UserWarning, match="'code' of X has 300 levels"):
        assert quick(max_iter=1, subset_size=50).fit(frame, y).standardize(frame).shape == (600, 1 + 16 + 101)


def test_a_few_codes_may_look_like_numbers():
    doors = np.array(["2", "3", "4", "5more"] * 10)
    y = (doors == "3") + 0.01 * np.sin(np.arange(40))
    regressor = quick().fit(pd.DataFrame({"doors": doors}), y)
    np.testing.assert_allclose(regressor.predict(pd.DataFrame({"doors": [2.0, 3.0, 4.0]})), [0, 1, 0], atol=0.02)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [([True, False] * 2, [" true", "FALSE", "True", "false"]), (["é", "b"] * 2, ["é", "b", "e\u0301", "b"])],
)
def test_other_ways_to_type_a_value_are_the_same(clean, typed):
    one, two = (pd.DataFrame({"size": NEW_Y[:40], "kind": cells * 10}) for cells in (clean, typed))
    np.testing.assert_array_equal(*(quick().fit(each, Y[:40]).standardize(each) for each in (one, two)))


def test_numbered_answers_are_levels():
    frame = pd.DataFrame({"insured": ["1. Yes", "2. No"] * 20})
    np.testing.assert_allclose(quick().fit(frame, [0, 5] * 20 + 0.01 * Y[:40]).predict(frame[:2]), [0, 5], atol=0.1)


def test_a_file_read_with_the_wrong_separator():
    frame = pd.read_csv(io.StringIO(FRAME.to_csv(sep=";")))
    with pytest.raises(ValueError, match=r"no columns.*separator"):
        quick().fit(frame.iloc[:, :-1], Y)


def test_two_spellings_are_pointed_out():
    with pytest.warns(UserWarning, match="Column 'colour' of X has both 'Red' and 'red'"):
        quick().fit(FRAME.assign(colour=FRAME["colour"].mask(FRAME.index == 3, "Red"))[:30], Y[:30])


@pytest.mark.parametrize("column", [np.diff(np.arange(61) * 0.1), np.nan, "same", 7])
def test_a_constant_column_changes_nothing(column):
    x, y = table(60)
    frame = pd.DataFrame(x, columns=list("abc"))
    regressor = quick().fit(frame.assign(d=column), y)
    actual = regressor.predict((frame + 0.5).assign(d=np.float32(0.1)), return_std=True)
    np.testing.assert_array_equal(actual, quick().fit(frame, y).predict(frame + 0.5, return_std=True))


def test_numbered_columns_may_not_swap():
    x, y = table(20, 2)
    frame = pd.DataFrame(x, columns=[2019, 2020])
    regressor = quick().fit(frame, y)
    assert list(regressor.relevances_) == [2019, 2020]
    with pytest.raises(ValueError, match=r"another place the column\(s\) \[2020, 2019\]"):
        regressor.predict(frame[[2020, 2019]])


def test_a_kernel_that_counts_columns_gets_them_as_they_are():
    x, y = table(30)
    frame = pd.DataFrame({"same": 1.0, "x": x[:, 0], "grade": pd.Categorical(np.arange(30) % 3)})
    regressor = quick(kernel=NNGPKernel(1, ard_num_dims=3))
    assert regressor.fit(frame, y).standardize(frame).shape == (30, 3)
    with pytest.raises(ValueError, match=r"Column 'grade' of X holds text.*Pass its class"):
        regressor.fit(frame.assign(grade=["a", "b"] * 15), y)


def test_the_classifier_takes_the_same_tables():
    classifier = InfiniteWidthClassifier().fit(FRAME, Y > 1)
    assert classifier.score(NEW, NEW_Y > 1) > 0.88
    np.testing.assert_array_equal(classifier.predict_proba(FORMS["polars"](NEW)), classifier.predict_proba(NEW))


@pytest.mark.parametrize(
    "text", ["2024-03-01T11:30:00.5Z", "2024-03-01 12:30:00.50 +0100", "2024-03-01T06:30:00,500000000-05"]
)
def test_iso_times_are_read_alike_on_every_python(text):
    column = Column("time", np.array([text], dtype=object), np.array([False]))
    assert as_numbers(column, "date").tolist() == [pd.Timestamp("2024-03-01 11:30:00.5", tz="UTC").timestamp()]
