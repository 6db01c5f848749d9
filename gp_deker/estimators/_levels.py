"""The names of levels, and finding a known one again after a file's reader has given its column another type."""

import functools
import math
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._table import Column
from ._text import read_text

# pandas reads these as missing, and polars as text.
_SPELLINGS_OF_MISSING = {"", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"}


def levels_in(column: Column) -> NDArray[np.object_]:
    """Each training cell's level. In a file that was read in parts, the text 01 and the number 1 may both occur."""
    cells = zip(column.cells, column.missing, strict=True)
    return as_levels(
        column, {"" if missing else name_of(cell) for cell, missing in cells if missing or isinstance(cell, str)}
    )


def as_levels(column: Column, known: Iterable[str]) -> NDArray[np.object_]:
    """The known level that each cell stands for, or else the cell's own name. That of a missing cell is ``""``."""
    alike = spellings(known)

    @functools.cache
    def find(name: str, is_as_written: bool) -> list[str]:
        candidates = alike.get(_sense(name), [name])
        return [name] if is_as_written and name in candidates else candidates

    found = [
        find("", True) if missing else find(name_of(cell), isinstance(cell, str))
        for cell, missing in zip(column.cells, column.missing, strict=True)
    ]
    if (is_ambiguous := np.array([len(each) > 1 for each in found])).any():
        raise ValueError(
            f"{column} holds {column.first(is_ambiguous)}, which may be any of the levels "
            f"{found[is_ambiguous.argmax()]}. Spell it as in training, and keep it as text: with pandas, pass "
            "dtype=str and keep_default_na=False to read_csv."
        )
    return np.array([each[0] for each in found], dtype=object)


def spellings(names: Iterable[str]) -> dict[Hashable, list[str]]:
    """The names in groups that mean the same, such as Ely and ely, or 01 and 1."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[_sense(name)].append(name)
    return groups


def name_of(cell: Any) -> str:
    """Without spaces at the ends, and in one Unicode form. 2.0 is 2, since a gap makes a column of integers float."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return unicodedata.normalize("NFC", str(cell).strip().replace("\N{NO-BREAK SPACE}", " "))


def _sense(name: str) -> Hashable:
    """A key that is equal for all spellings of a level, whether its column was read as text or as numbers."""
    if name.casefold() in _SPELLINGS_OF_MISSING:
        return ""
    kind, value = read_text(name)
    if math.isnan(value):
        # Case, full-width letters and a full stop at the end are ways of typing, unless training told them apart.
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".") or name
    if name.isdecimal():
        # A float would round a long code.
        return kind, int(name)
    # In float32, 0.1 is 0.10000000149011612.
    is_single = kind == "number" and abs(value) < 2**24 and float(np.float32(value)) == value
    return kind, float(str(np.float32(value))) if is_single else value
