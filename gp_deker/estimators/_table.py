"""A user's table or targets as plain NumPy columns, or an error that names the column."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from .._support.memory import stored_table
from .._support.threads import GLOBAL_STATE_LOCK

Array = NDArray[np.float64]
#: Positions of rows, or numbers for their groups.
Places = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Column(NamedTuple):
    """Its name is its position if the table has no names."""

    name: Hashable
    cells: NDArray[Any]
    missing: NDArray[np.bool_]
    #: Whether its dtype says so.
    is_categorical: bool = False

    def __str__(self) -> str:
        return f"Column {self.name!r} of X"

    def first(self, rows: NDArray[np.bool_]) -> str:
        """The first of these rows and its cell, for a message."""
        row = int(rows.argmax())
        cell = self.cells[row]
        return f"{cell.item() if isinstance(cell, np.number | np.str_) else cell!r} in row {row}"

    def select(self, rows: NDArray[Any]) -> "Column":
        return self._replace(cells=self.cells[rows], missing=self.missing[rows])


def read_table(estimator: BaseEstimator, table: Any, *, reset: bool) -> list[Column]:
    """scikit-learn checks the shape, and records or checks the names."""
    table = stored_table(table)
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame) and not frame.columns:
        raise ValueError("X has no columns. If it comes from a file, check the separator that it was read with.")
    with GLOBAL_STATE_LOCK:
        if isinstance(frame, nw.DataFrame) and len(frame):
            columns = [_from_series(series) for series in frame.iter_columns()]
            _check_places(estimator, [column.name for column in columns], reset=reset)
        else:
            columns, table = _from_array(table)
        try:
            validate_data(estimator, table, reset=reset, skip_check_array=True)
        except ValueError as error:
            if isinstance(frame, nw.DataFrame) or not hasattr(estimator, "feature_names_in_"):
                raise
            raise ValueError(f"X must have the columns {list(estimator.feature_names_in_)}. {error}") from error
    return columns


def split_targets(targets: Any) -> list[Any]:
    """The columns of a two-dimensional array or a DataFrame. Anything else is one column."""
    frame = nw.from_native(targets, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return [series.to_native() for series in frame.iter_columns()]
    array = np.asanyarray(targets)
    return list(array.T) if array.ndim == 2 else [targets]


def read_numbers(name: str, values: Any, rows: int) -> Array:
    """One finite number for each row."""
    if values is None:
        raise ValueError("The regressor requires y to be passed, but the target y is None.")
    with GLOBAL_STATE_LOCK:
        column = column_or_1d(values, warn=True)
    if column.dtype.kind in "mM":
        raise ValueError(
            f"{name} holds times, which may be missing (NaT) and have no one unit. Pass numbers, for example "
            "durations / numpy.timedelta64(1, 's')."
        )
    try:
        numbers = np.where(np.ravel(_mask(values)), np.nan, column).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}. Convert it, or drop those rows.") from error
    if len(numbers) != rows:
        raise ValueError(f"Found inconsistent numbers of samples: X has {rows} rows, and {name} has {len(numbers)}.")
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        raise ValueError(
            f"{name} has {len(bad)} missing (NaN) or infinite value(s), the first in row {bad[0]}. Drop those rows."
        )
    return numbers


def read_amounts(name: str, values: Any, rows: int) -> Array:
    """A number of at least 0 for each row, or one for all."""
    amounts = read_numbers(name, np.full(rows, values) if np.isscalar(values) else values, rows)
    if amounts.min() < 0:
        raise ValueError(f"{name} is {amounts.min():g} in row {amounts.argmin()}. Negative values have no meaning.")
    return amounts


def read_weights(sample_weight: Any, rows: int) -> Array:
    weights = read_amounts("sample_weight", 1.0 if sample_weight is None else sample_weight, rows)
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give some row a positive weight.")
    return weights


def read_groups(groups: Any, kept: NDArray[np.bool_]) -> Places | None:
    """A number for the group of each row that is kept."""
    if groups is None:
        return None
    names = np.asarray(groups, dtype=object)
    if names.shape not in (kept.shape, (*kept.shape, 1)):
        raise ValueError(f"groups must have one name for each of X's {len(kept)} rows; got shape {names.shape}.")
    if (missing := is_missing(names.ravel()) & kept).any():
        raise ValueError(f"groups is missing in row {missing.argmax()}. Give such a row a name of its own.")
    known: dict[Hashable, int] = {}
    trimmed = (name.strip() if isinstance(name, str) else name for name in names.ravel()[kept])
    numbers = np.array([known.setdefault(name, len(known)) for name in trimmed])
    if len(known) < 2:
        raise ValueError("All rows are in one group, so nothing shows how groups differ. Leave groups out.")
    return numbers


def _from_series(series: Any) -> Column:
    is_categorical = series.dtype in (nw.Categorical, nw.Enum)
    cells = np.array(series.to_list(), dtype=object) if is_categorical else series.to_numpy()
    name = series.name.item() if isinstance(series.name, np.generic) else series.name
    return Column(name, cells, series.is_null().to_numpy() | is_missing(cells), is_categorical)


def _from_array(table: Any) -> tuple[list[Column], NDArray[Any]]:
    # NumPy would turn the numbers in a list into text, if there is any text beside them.
    given = np.array(table, dtype=object) if isinstance(table, list | tuple) else table
    cells = check_array(given, dtype=None, ensure_all_finite=False, input_name="X")
    masked = np.broadcast_to(_mask(table), cells.shape)
    return [Column(i, each, masked[:, i] | is_missing(each)) for i, each in enumerate(cells.T)], cells


def _mask(values: Any) -> Any:
    return values.mask if np.ma.isMaskedArray(values) else False


def is_missing(cells: NDArray[Any]) -> NDArray[np.bool_]:
    if cells.dtype != object:
        return cells != cells
    return np.array([cell == "<NA>" if isinstance(cell, str) else _is_gap(cell) for cell in cells], dtype=bool)


def _is_gap(cell: Any) -> bool:
    # pandas' own missing value has no truth value, so it is known by its name.
    return cell is None or str(cell) == "<NA>" or bool(np.any(cell != cell))


def least_distinct_rows(columns: list[Column]) -> int:
    """A quick lower bound, from the column of numbers whose first cells differ most."""
    numbers = [each.cells for each in columns if each.cells.dtype.kind in "fiu"]
    return len(np.unique(max(numbers, key=lambda cells: len(np.unique(cells[:1000])), default=[])))


def _check_places(estimator: BaseEstimator, names: list[Hashable], *, reset: bool) -> None:
    """scikit-learn ignores names that are not text, and does not say which are out of order."""
    if reset:
        estimator._column_names = names
    known = getattr(estimator, "_column_names", [])
    if set(names) == set(known) and (
        moved := [name for name, wanted in zip(names, known, strict=True) if name != wanted]
    ):
        raise ValueError(
            f"X has in another place the column(s) {moved}. Pass X[{known}].\n"
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
        )
