"""What a fitted estimator makes of a table's columns."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from .._support.checks import check_count, deviations_of_interval
from .._support.memory import stored_table
from ._text import keep_as_written

# A column's effect is drawn at this many of its values, and averaged over this many rows.
_VALUES, _ROWS = 30, 50


def plot_relevances(regressor: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the most relevant columns.

    :param regressor: A regressor with one target, or a classifier, that was fitted on a table.
    :param top: The most columns to show.
    :param ax: The axes to draw on. By default new ones.

    Example::

        from gp_deker.estimators import InfiniteWidthRegressor

        regressor = InfiniteWidthRegressor(NNGPKernel).fit(x_test.numpy(), y_test.numpy())
        ax = plot_relevances(regressor)
    """
    _check_one_target(regressor)
    if not hasattr(regressor, "relevances_"):
        raise ValueError("This classifier has learned no relevances of columns. Fit it on a table, by this release.")
    ranked = sorted(regressor.relevances_, key=regressor.relevances_.get)[-check_count("top", top) :]
    if ax is None:
        ax = pyplot.subplots(figsize=(5, 1 + len(ranked) / 4), layout="constrained")[1]
    ax.barh(range(len(ranked)), [regressor.relevances_[name] for name in ranked], tick_label=list(map(str, ranked)))
    ax.set_xlabel("share of the inverse lengthscales")
    keep_as_written(*ax.get_yticklabels())
    return ax


def plot_effect(regressor: Any, X: Any, column: Hashable, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw the partial dependence on one column: the mean prediction if all rows of ``X`` had the same value there.

    The band is the uncertainty of that mean, without noise. A classifier gets each class's mean probability, with no
    band. Like any partial dependence, it may rest on combinations of values that never occur.

    :param regressor: A regressor with one target, or a classifier, that was fitted on a table.
    :param X: A table like the one that it was fitted on. The mean is over at most 50 of its rows.
    :param column: A DataFrame's name for it, or its position in an array.
    :param level: The probability that the band holds.
    :param ax: The axes to draw on. By default new ones.

    Example::

        from gp_deker.estimators import InfiniteWidthRegressor

        regressor = InfiniteWidthRegressor(NNGPKernel).fit(x_test.numpy(), y_test.numpy())
        ax = plot_effect(regressor, x_test.numpy(), column=0)
    """
    _check_one_target(regressor)
    sweep = _Sweep.of(stored_table(X), column)
    values, rows = np.unique(sweep.cells, return_index=True)
    chosen = _spread_out(len(values), _VALUES)
    tables, deviations, are_levels = (
        map(sweep.table, rows[chosen]),
        deviations_of_interval(level),
        values.dtype.kind in "Ub",
    )
    across = values[chosen].astype(str) if are_levels else values[chosen]
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    if is_classifier(regressor):
        lines = ax.plot(across, [regressor.predict_proba(each).mean(0) for each in tables], "o" if are_levels else "-")
        # A legend leaves out the labels that it is made with if they start with an underscore.
        for text, name in zip(ax.legend(lines, [" "] * len(lines)).get_texts(), regressor.classes_, strict=True):
            text.set_text(str(name))
            keep_as_written(text)
    else:
        predictions = [regressor.predict(each, return_cov=True, include_noise=False) for each in tables]
        centre = np.array([mean.mean() for mean, _ in predictions])
        reach = deviations * np.sqrt([max(covariance.mean(), 0) for _, covariance in predictions])
        if are_levels:
            ax.errorbar(across, centre, reach, fmt="o")
        else:
            (line,) = ax.plot(across, centre)
            ax.fill_between(across, centre - reach, centre + reach, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.set(xlabel=str(column), ylabel="mean probability" if is_classifier(regressor) else "mean prediction")
    keep_as_written(ax.xaxis.label, *(ax.get_xticklabels() if are_levels else ()))
    return ax


class _Sweep(NamedTuple):
    """A column's cells that are not missing, and for each a sample of the table with that cell in every row."""

    cells: NDArray[Any]
    table: Callable[[int], Any]

    @classmethod
    def of(cls, X: Any, column: Any) -> "_Sweep":
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        names = frame.columns if isinstance(frame, nw.DataFrame) else list(range(np.shape(X)[-1]))
        if column not in names:
            raise ValueError(f"X has no column {column!r}. Choose one of {names}.")
        if isinstance(frame, nw.DataFrame):
            sample, series = frame[_spread_out(len(frame), _ROWS).tolist()], frame.get_column(column).drop_nulls()
            if series.dtype.is_float():
                series = series.filter(~series.is_nan())
            is_quantity = series.dtype.is_numeric() or series.dtype.is_temporal()
            cells = series.to_numpy() if is_quantity else np.array(series.to_list(), dtype=str)
            return cls(cells, lambda row: sample.with_columns(series[[int(row)] * len(sample)]).to_native())
        array = np.asarray(X)
        rows, cells = array[_spread_out(len(array), _ROWS)], array[:, column]
        cells = np.array([cell for cell in cells if cell is not None and cell == cell])
        return cls(cells, lambda row: np.insert(np.delete(rows, column, 1), column, cells[row], 1))


def _spread_out(count: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _check_one_target(regressor: Any) -> None:
    check_is_fitted(regressor)
    if hasattr(regressor, "estimators_"):
        raise ValueError("The regressor has several targets. Pass one of its estimators_.")
