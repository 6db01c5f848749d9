"""What a column's cells hold: numbers, dates, durations or the names of levels."""

import datetime
import functools
from collections import Counter
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._table import Array, Column
from ._text import Kind, Meaning, read_text, seconds_since_1970

# Up to this many values, such as 2, 3, 4 and "5 or more", can be levels although most look like numbers.
_FEW_VALUES = 12
# Text that is rarer than this among numbers is a stray entry.
_STRAY_SHARE = 0.1


def kind_of(column: Column) -> Kind:
    """Text that mostly spells numbers or dates counts as those, so that reading it names the entries that do not."""
    if column.is_categorical:
        return "level"
    if column.cells.dtype.kind not in "OUST":
        return _kind_of_dtype(column.cells.dtype)
    present = column.cells[~_without_blanks(column).missing]
    counts = Counter(each.kind for each in _meanings(column, present))
    if counts["level"] > _STRAY_SHARE * len(present) and len(set(map(str, present))) <= _FEW_VALUES:
        return "level"
    return max(sorted(counts), key=counts.__getitem__, default="number")


def as_numbers(column: Column, kind: Kind) -> Array:
    """Missing cells are NaN. Durations are in seconds, and dates in seconds since 1970 in UTC."""
    column = _without_blanks(column)
    cells, numbers = column.cells[~column.missing], np.full(len(column.cells), np.nan)
    if cells.dtype.kind in "OUST":
        numbers[~column.missing] = [each.value if each.kind == kind else np.nan for each in _meanings(column, cells)]
    elif _kind_of_dtype(cells.dtype) == kind and cells.dtype.kind != "c":
        numbers[~column.missing] = _seconds(cells) if cells.dtype.kind in "mM" else cells
    if (unread := np.isnan(numbers) & ~column.missing).any():
        remedy = {
            "number": "pandas.to_numeric, or read_csv's na_values, decimal and thousands",
            "date": "pandas.to_datetime and the format that it has",
            "duration": "pandas.to_timedelta",
        }[kind]
        raise ValueError(
            f"{column} holds {column.first(unread)}, which cannot be read as a {kind}; {unread.sum()} cell(s) cannot. "
            f"Convert the column, for example with {remedy}. If it names levels, fit with the dtype 'category'."
        )
    if (infinite := np.isinf(numbers)).any():
        raise ValueError(f"{column} holds {column.first(infinite)}. Replace infinite values, with NaN if unknown.")
    return numbers


def _without_blanks(column: Column) -> Column:
    """Text that is empty, or that spells NaN, is missing too."""
    if column.cells.dtype.kind not in "OUST":
        return column
    blank = [isinstance(cell, str) and cell.strip().lower() in ("", "nan") for cell in column.cells]
    return column._replace(missing=column.missing | np.array(blank, dtype=bool))


def _kind_of_dtype(dtype: np.dtype[Any]) -> Kind:
    return "date" if dtype.kind == "M" else "duration" if dtype.kind == "m" else "number"


def _meanings(column: Column, cells: NDArray[Any]) -> list[Meaning]:
    read_once = functools.cache(read_text)
    return [read_once(cell) if isinstance(cell, str) else _read_object(column, cell) for cell in cells]


def _read_object(column: Column, cell: Any) -> Meaning:
    # A pandas Period stands for its start.
    match cell := getattr(cell, "start_time", cell):
        case datetime.datetime():
            return Meaning("date", seconds_since_1970(cell))
        case datetime.date() | np.datetime64():
            return Meaning("date", _seconds(np.datetime64(cell)))
        case datetime.timedelta() | np.timedelta64():
            return Meaning("duration", _seconds(np.timedelta64(cell)))
        case datetime.time():
            since_midnight = datetime.datetime.combine(datetime.date.min, cell, tzinfo=None) - datetime.datetime.min
            return Meaning("duration", since_midnight.total_seconds())
    try:
        return Meaning("number", float(cell))
    except ValueError:
        return Meaning("number")
    except TypeError as error:
        if isinstance(cell, Number):
            return Meaning("number")
        raise TypeError(f"{column} holds {cell!r}: {error}. Drop the column, or split it into several.") from error


def _seconds(times: Any) -> Any:
    since = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
    return since / np.timedelta64(1, "s")
