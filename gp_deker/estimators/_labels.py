"""A classifier's labels."""

import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .._support.threads import GLOBAL_STATE_LOCK
from ._levels import name_of, spellings
from ._table import is_missing

#: Twice as many as ImageNet has.
MAX_CLASSES = 2000


class Classes(NamedTuple):
    #: In order.
    labels: NDArray[Any]
    #: Each row's place among them.
    of_rows: NDArray[np.intp]


def read_classes(column: NDArray[Any]) -> Classes:
    """:param column: From :func:`read_labels`."""
    labels, of_rows = np.unique(column, return_inverse=True)
    is_continuous = column.dtype.kind == "f" and (column != column.round()).any()
    if len(labels) > MAX_CLASSES or is_continuous:
        raise ValueError(
            f"Unknown label type: y has {len(labels)} different values in {len(column)} rows"
            f"{', and is continuous' if is_continuous else ''}. The classifier takes up to {MAX_CLASSES} classes. "
            "For a quantity, use InfiniteWidthRegressor; otherwise merge the rarest classes."
        )
    with GLOBAL_STATE_LOCK:
        check_classification_targets(column)
    if len(labels) < 2:
        raise ValueError(f"y has only one class, {labels[0]}. Pass examples of at least two.")
    if isinstance(labels[0], str):
        for one, other, *_ in (each for each in spellings(map(str, labels)).values() if len(each) > 1):
            message = f"y has both {one!r} and {other!r}, which count as two classes. Spell them alike if they are one."
            warnings.warn(message, stacklevel=3)
    return Classes(labels, of_rows)


def read_labels(y: Any, known: NDArray[Any] | None = None) -> NDArray[Any]:
    """Texts that differ only in the spaces around them get one spelling: a known label's, or else the commonest."""
    with GLOBAL_STATE_LOCK:
        column = column_or_1d(y, warn=True)
    is_text = np.array([isinstance(each, str) for each in column], dtype=bool)
    is_blank = [text and not each.strip() for each, text in zip(column, is_text, strict=True)]
    if len(missing := np.flatnonzero(is_missing(column) | is_blank)):
        raise ValueError(f"y has {len(missing)} missing (NaN) label(s), the first in row {missing[0]}. Drop them.")
    if not is_text.any():
        return np.array(column.tolist()) if column.dtype == object else column
    if not is_text.all():
        raise ValueError("y mixes text and numbers. Give all labels one type, for example with y.astype(str).")
    counts = Counter(column.tolist())
    by_preference = sorted(counts, key=lambda each: (counts[each], each == name_of(each)))
    spelling = {name_of(each): each for each in [*by_preference, *([] if known is None else known.tolist())]}
    return np.array([spelling[name_of(each)] for each in column], dtype=object if column.dtype == object else None)
