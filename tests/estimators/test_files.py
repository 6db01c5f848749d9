"""A column means the same at prediction as in training, whichever type a file's reader has given it."""

import io
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from gp_deker.estimators import InfiniteWidthClassifier
from gp_deker.estimators._text import read_text

from .support import quick, table

NOISE = 0.01 * np.sin(np.arange(60))


def csv(cells):
    return io.StringIO("code,same\n" + "".join(f"{cell},1\n" for cell in cells))


def fitted_on(frame):
    """Its rows go through three levels, whose targets are 0, 10 and 5."""
    return quick().fit(frame, [0, 10, 5] * 20 + NOISE)


READERS = {
    "pandas": pd.read_csv,
    "pandas, as text": lambda file: pd.read_csv(file, dtype=str, keep_default_na=False),
    "pandas, as categories": lambda file: pd.read_csv(file).astype("category"),
    "polars": lambda file: pl.read_csv(file, try_parse_dates=True),
}


@pytest.mark.parametrize(
    "levels",
    [
        ("01", "02", "A3"),
        ("TRUE", "FALSE", "unknown"),
        ("1", "2", "3+"),
        ("1.50", "2.0", "other"),
        ("1e3", "+5", "x"),
        ("None", "Brick", "Stone"),
        ("NA", "007", "EU"),
        ("2020-01-01", "2020-02-01", "never"),
        ("1_10", "11_0", "1_1_0"),
        ("9007199254740993", "9007199254740992", "other"),
    ],
    ids="/".join,
)
@pytest.mark.parametrize("training", READERS)
def test_a_part_of_the_levels_in_another_type_is_the_same_levels(levels, training):
    regressor = fitted_on(READERS[training](csv(levels * 20)))
    for read in READERS.values():
        np.testing.assert_allclose(regressor.predict(read(csv(levels[:2]))), [0, 10], atol=0.05)


@pytest.mark.parametrize(
    ("levels", "typed"),
    [
        (["Ely", "Rye", "Bath"], ["ely", "RYE"]),
        (["New York", "Straße", "x"], ["new  york", "STRASSE"]),
        (["Ely", "St Ives", "x"], ["Ely.", "\uff33t\xa0Ives"]),
    ],
)
def test_another_case_is_the_same_level(levels, typed):
    regressor = fitted_on(pd.DataFrame({"town": levels * 20}))
    np.testing.assert_allclose(regressor.predict(pd.DataFrame({"town": typed})), [0, 10], atol=0.05)


@pytest.mark.parametrize(("levels", "unclear"), [(["Ely", "ely", "Rye"], "ELY"), (["01", "1", "A3"], 1)])
def test_levels_that_training_told_apart_are_never_guessed(levels, unclear):
    with pytest.warns(UserWarning, match="count as two levels"):
        regressor = fitted_on(pd.DataFrame({"code": levels * 20}))
    np.testing.assert_allclose(regressor.predict(pd.DataFrame({"code": levels})), [0, 10, 5], atol=0.05)
    with pytest.raises(ValueError, match=rf"Column 'code' of X holds {unclear!r} in row 0.*dtype=str"):
        regressor.predict(pd.DataFrame({"code": [unclear]}))


def test_a_file_that_was_read_in_parts_has_each_level_once():
    parts = pd.concat([pd.read_csv(csv(["01", "02", "A3"] * 10)), pd.read_csv(csv(["01", "02"] * 15))])
    regressor = quick().fit(parts, [0, 10, 5] * 10 + [0, 10] * 15 + NOISE)
    features = regressor.standardize(parts)
    assert features[:2].equal(features[-2:])


@pytest.mark.parametrize("training", [np.float32, np.float64])
@pytest.mark.parametrize("prediction", [np.float32, np.float64, str])
def test_fractions_as_levels_in_any_precision(training, prediction):
    doses = np.array([0.1, 0.2, 0.7])
    regressor = fitted_on(pd.DataFrame({"dose": pd.Categorical(np.tile(doses, 20).astype(training))}))
    actual = regressor.predict(pd.DataFrame({"dose": doses.astype(prediction)}))
    np.testing.assert_allclose(actual, [0, 10, 5], atol=0.05)


MONTHS = pd.period_range("2019-01", periods=18, freq="M")


@pytest.mark.parametrize(
    "periods",
    [
        MONTHS,
        MONTHS.astype(str),
        MONTHS.strftime("%b %Y"),
        MONTHS.strftime("%Y/%m/%d"),
        MONTHS.strftime("%Y-%m-01 00:00:00 UTC"),
        pd.period_range("2019Q1", periods=18, freq="Q"),
        pd.period_range("2019Q1", periods=18, freq="Q").astype(str),
        pd.period_range("2019-01-07", periods=18, freq="W").astype(str),
    ],
    ids=lambda periods: f"{periods[0]!r}",
)
def test_periods_follow_their_trend(periods):
    frame = pd.DataFrame({"period": periods})
    regressor = quick().fit(pd.concat([frame[:16]] * 3), np.tile(np.arange(16), 3) + 5 * NOISE[:48])
    np.testing.assert_allclose(regressor.predict(frame[16:]), [16, 17], atol=0.2)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2020-05", "2020-05-01"),
        ("Q3 2020", "2020-07-01"),
        ("2020-W05", "2020-01-27"),
        ("5 Jan 2020", "2020-01-05"),
        ("2020.01.05", "2020-01-05"),
        ("2020-05-01 12:00:00 UTC", "2020-05-01 12:00"),
        ("Fri, 01 May 2020 12:00:00 +0200", "2020-05-01 10:00"),
    ],
)
def test_dates_that_leave_no_doubt_are_read(text, moment):
    assert read_text(text) == ("date", pd.Timestamp(moment, tz="UTC").timestamp())


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("date", ["01/02/2024", "13.02.2024", "Jan-20", "05/2020", "2020-05-01 12:00 CST", "2020-05-01 12:00 UTC+3"]),
        ("number", ["12 kg", "1,5", "1.234.567", "(12)", "$1,200.50", "12 %", "<5"]),
        ("duration", ["12:30", "25:30:00", "1 days 02:00:00"]),
        ("level", ["A3", "3+", "10-19", "1000-2000", "4711-05", "2019-20", "3rd", "16:9", "May", "Q1", "1.5Fin"]),
    ],
)
def test_other_texts_get_no_value(kind, texts):
    assert [(each.kind, math.isnan(each.value)) for each in map(read_text, texts)] == [(kind, True)] * len(texts)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.coo_array, lambda x: pl.DataFrame(x).lazy()])
def test_sparse_and_lazy_tables(form):
    x, y = table(30)
    np.testing.assert_array_equal(quick().fit(form(x), y).predict(form(x + 1)), quick().fit(x, y).predict(x + 1))
    ours, plain = (InfiniteWidthClassifier().fit(each, y > 1).predict_proba(each) for each in (form(x), x))
    np.testing.assert_array_equal(ours, plain)


def test_a_sparse_table_that_cannot_be_stored():
    with pytest.raises(MemoryError, match=r"sparse X.*TruncatedSVD"):
        quick().fit(sparse.csr_array((10**6, 10**6)), np.zeros(10**6))


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (["Adelie", "Gentoo"] * 2, ["Adelie ", "Gentoo", "Adelie", " Gentoo"]),
        (["é", "b"] * 2, ["é", "b", "e\u0301", "b"]),
        ([True, False] * 2, pd.Series([True, False] * 2, dtype=object)),
        ([3, 7] * 2, pd.Series([3, 7] * 2, dtype=object)),
    ],
)
def test_other_ways_to_type_a_label_are_the_same(clean, typed):
    x, typed = np.array([[0.0], [1.0], [0.1], [1.1]]), pd.Series(typed)
    ours, plain = (InfiniteWidthClassifier().fit(x, each) for each in (typed, clean))
    assert ours.classes_.tolist() == plain.classes_.tolist()
    np.testing.assert_array_equal(ours.predict_proba(x), plain.predict_proba(x))
    assert ours.score(x, typed) == plain.score(x, typed) == 1


def test_labels_that_are_blank_or_differ_in_case_are_pointed_out():
    with pytest.raises(ValueError, match=r"1 missing.*row 2"):
        InfiniteWidthClassifier().fit(np.eye(3), ["a", "b", " "])
    with pytest.warns(UserWarning, match="both 'Adelie' and 'adelie'"):
        InfiniteWidthClassifier().fit(np.eye(4), ["Adelie", "adelie"] * 2)
