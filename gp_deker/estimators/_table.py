"""A user's table as finite float64 numbers without units, or an error that names the column."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_consistent_length, column_or_1d, validate_data

from .._dependencies.threads import GLOBAL_STATE_LOCK

Array = NDArray[np.float64]


def read_features(estimator: BaseEstimator, table: Any, *, reset: bool) -> Array:
    """scikit-learn's validation, with the column added to its errors."""
    try:
        with GLOBAL_STATE_LOCK:
            _refuse_times(table)
            x = validate_data(estimator, table, reset=reset, dtype=np.float64, ensure_all_finite=False)
    except (TypeError, ValueError) as error:
        explanation = ("" if reset else _misplaced_columns(estimator, table)) or _first_text_column(table)
        if not explanation:
            raise
        raise (TypeError if _holds_objects(error) else ValueError)(f"{explanation}\n{error}") from error
    for name, column in zip(_labels(table, x.shape[1]), x.T, strict=True):
        _check_finite(f"Column {name!r} of X", column)
    return x


def read_targets(targets: Any, x: Array) -> Array:
    with GLOBAL_STATE_LOCK:
        column = column_or_1d(targets, warn=True)
    try:
        y = column.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The target y must hold numbers only: {error}. Convert it, or drop those rows.") from error
    check_consistent_length(x, y)
    _check_finite("The target y", y)
    return y


@dataclass(frozen=True)
class Standardizer:
    """A constant column becomes 0 whatever its later values, since the data say nothing of their effect."""

    center: Array
    scale: Array
    varies: NDArray[np.bool_]

    @classmethod
    def of(cls, values: Array, *, by_median: bool = False) -> "Standardizer":
        # Dividing first keeps the squares from overflowing.
        size = np.abs(values).max(0)
        size = np.where(size > 0, size, 1.0)
        unit = values / size
        varies = np.ptp(unit, axis=0) > 8 * np.finfo(np.float64).eps
        center = np.median(unit, axis=0) if by_median else unit.mean(0)
        return cls(center * size, np.where(varies, unit.std(0), 1.0) * size, varies)

    def __call__(self, values: Array) -> Array:
        return np.where(self.varies, (values - self.center) / self.scale, 0.0)


def is_wide(rows: int, features: int) -> bool:
    """Whether there are so few rows that a parameter for each column would fit the noise."""
    return rows < 4 * features


def _check_finite(what: str, column: Array) -> None:
    bad = np.flatnonzero(~np.isfinite(column))
    if len(bad):
        raise ValueError(
            f"{what} has {len(bad)} missing (NaN) or infinite value(s), the first in row {bad[0]}. Drop those rows, "
            "or impute the values, for example with sklearn.impute.SimpleImputer."
        )


def _labels(table: Any, count: int) -> list[Any]:
    return list(getattr(table, "columns", range(count)))


def _refuse_times(table: Any) -> None:
    """NumPy would turn a missing time into a huge number."""
    if any(getattr(dtype, "kind", "") in ("m", "M") for dtype in getattr(table, "dtypes", [])):
        raise ValueError("Dates and durations must be given as numbers.")


def _holds_objects(error: Exception) -> bool:
    return isinstance(error, TypeError) and "float()" in str(error)


def _first_text_column(table: Any) -> str:
    cells = np.asarray(table, dtype=object)
    if cells.ndim != 2:
        return ""
    for name, column in zip(_labels(table, cells.shape[1]), cells.T, strict=True):
        for row, cell in enumerate(column):
            try:
                if cell is not None:
                    complex(cell)
            except (TypeError, ValueError):
                return (
                    f"Column {name!r} of X holds {cell!r} in row {row}, which is not a number. Drop the column, or "
                    "encode it, for example with sklearn.preprocessing.OneHotEncoder."
                )
    return ""


def _misplaced_columns(estimator: BaseEstimator, table: Any) -> str:
    """scikit-learn names missing and unknown columns itself, but not those in the wrong order or without names."""
    expected = list(getattr(estimator, "feature_names_in_", []))
    if not hasattr(table, "columns"):
        return f"X must have the columns {expected}." if expected else ""
    given = list(table.columns)
    if given == expected or set(given) != set(expected):
        return ""
    moved = [name for name, wanted in zip(given, expected, strict=False) if name != wanted]
    return f"X has in another place the column(s) {moved}. Pass them in fit's order: X[estimator.feature_names_in_]."
