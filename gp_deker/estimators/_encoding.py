"""From a table's columns to the standardised features that a kernel sees."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._cells import as_numbers, kind_of
from ._levels import as_levels, levels_in, spellings
from ._standardizer import Standardizer, is_wide, varies
from ._table import Array, Column
from ._text import Kind

# The rarest levels beyond this many share a feature.
_MAX_LEVELS = 100
# Text is an identifier if more than half of the rows, and more than this many, have a value to themselves.
_MAX_LONE_LEVELS = 20


@saved_as("quantity")
@dataclass(frozen=True)
class Quantity:
    """A number, a date or a duration. If any training cell is missing, a second feature says which."""

    kind: Kind
    fill: float
    marks_missing: bool = False

    @property
    def is_indicator(self) -> list[bool]:
        return [False, True] if self.marks_missing else [False]

    def __call__(self, column: Column) -> Array:
        values = as_numbers(column, self.kind)
        missing = np.isnan(values)
        if missing.any() and not self.marks_missing:
            warnings.warn(
                f"{column} has {missing.sum()} missing value(s), the first in row {missing.argmax()}, and the fit "
                "learned nothing of such rows. They get a typical value, so their uncertainty is understated.",
                stacklevel=2,
            )
        return np.column_stack([np.where(missing, self.fill, values), missing])[:, : len(self.is_indicator)]


@saved_as("levels")
@dataclass(frozen=True)
class Levels:
    """A feature for each level, and one for all unseen levels, which are then as unlike the others as any level is."""

    encoder: OneHotEncoder

    @property
    def is_indicator(self) -> list[bool]:
        return [True] * (min(len(self.encoder.categories_[0]), _MAX_LEVELS) + 1)

    def __call__(self, column: Column) -> Array:
        levels = as_levels(column, self.encoder.categories_[0])
        with GLOBAL_STATE_LOCK:
            known = np.asarray(self.encoder.transform(levels[:, None]))
        return np.column_stack([known, 1 - known.sum(1)])


@saved_as("encoding")
@dataclass(frozen=True)
class Encoding:
    #: For each column. One that is constant in training has ``None``, and no feature.
    encoders: tuple[Quantity | Levels | None, ...]
    standardizer: Standardizer

    @classmethod
    def of(cls, columns: list[Column], *, by_position: bool) -> "Encoding":
        """:param by_position: Whether a kernel counts or picks columns, so that each has to stay one feature."""
        encoders = tuple(_single(column) if by_position else _encoder(column) for column in columns)
        # The scaling comes from the distinct rows, so that repeating a row does not change it.
        distinct = np.unique(_features(encoders, columns), axis=0)
        # Centred on the mean, each row is minus the sum of the others. With more columns than rows, a kernel would then
        # predict each left-out target exactly, so a wide table is centred on the median.
        scaling = Standardizer.of(distinct, by_median=is_wide(len(distinct), sum(map(bool, encoders))))
        # Scaled by its own deviation, a rare level would lie far from everything.
        is_indicator = [flag for each in encoders if each for flag in each.is_indicator] or [False]
        scale, varying = np.where(is_indicator, 1.0, scaling.scale), scaling.varies | is_indicator
        return cls(encoders, replace(scaling, scale=scale, varies=varying))

    def __call__(self, columns: list[Column]) -> Array:
        return self.standardizer(_features(self.encoders, columns))

    @property
    def sources(self) -> NDArray[np.intp]:
        """The column that each feature comes from."""
        return np.array([i for i, each in enumerate(self.encoders) if each for _ in each.is_indicator] or [0])

    def shares(self, relevances: Array) -> Array:
        """Each column's fraction of the features' relevances. Its features have one lengthscale, which counts once."""
        totals, counts = (np.bincount(self.sources, each, len(self.encoders)) for each in (relevances, None))
        means = totals / counts.clip(1)
        return means / (means.sum() or 1.0)


def _features(encoders: tuple[Quantity | Levels | None, ...], columns: list[Column]) -> Array:
    parts = [encoder(column) for encoder, column in zip(encoders, columns, strict=True) if encoder]
    return np.hstack(parts) if parts else np.zeros((len(columns[0].cells), 1))


def _encoder(column: Column) -> Quantity | Levels | None:
    if (kind := kind_of(column)) == "level":
        return _levels(column)
    values = as_numbers(column, kind)
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    return Quantity(kind, np.median(present), has_gaps) if len(present) and (has_gaps or varies(present)) else None


def _single(column: Column) -> Quantity:
    if (kind := kind_of(column._replace(is_categorical=False))) == "level" or np.isnan(as_numbers(column, kind)).any():
        raise ValueError(
            f"{column} holds text or missing values, and so takes several features. But the kernel counts or picks "
            "columns, by ard_num_dims, active_dims or a module's input. Pass its class, or a functools.partial without "
            "those, or encode the column first."
        )
    return Quantity(kind, np.median(as_numbers(column, kind)))


def _levels(column: Column) -> Levels | None:
    levels = levels_in(column)
    names, counts = np.unique(levels[levels != ""], return_counts=True)
    if not column.is_categorical:
        if (counts == 1).sum() > max(_MAX_LONE_LEVELS, counts.sum() / 2):
            raise ValueError(
                f"{column} has {len(names)} different texts in {counts.sum()} rows, such as {names[0][:40]!r}, so it "
                "looks like an identifier or free text. Drop it, or give it the dtype 'category' if those are levels."
            )
        _warn_of_spellings(column, names)
    if len(names) + (levels == "").any() < 2:
        return None
    if counts[np.argsort(-counts)[_MAX_LEVELS:]].sum() > counts.sum() / 2:
        warnings.warn(
            f"{column} has {len(names)} levels, and only the {_MAX_LEVELS - 1} commonest are told apart. Drop it if it "
            "is an identifier, or encode it with sklearn.preprocessing.TargetEncoder.",
            stacklevel=2,
        )
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=_MAX_LEVELS, sparse_output=False)
    with GLOBAL_STATE_LOCK:
        return Levels(encoder.fit(levels[:, None]))


def _warn_of_spellings(column: Column, names: NDArray[np.object_]) -> None:
    if alike := next((each for each in spellings(names).values() if len(each) > 1), None):
        warnings.warn(
            f"{column} has both {alike[0]!r} and {alike[1]!r}, which count as two levels. Spell them alike if they "
            "are one, or give the column the dtype 'category'.",
            stacklevel=2,
        )
