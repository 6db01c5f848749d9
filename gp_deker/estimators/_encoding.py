"""From a table's columns to the standardised features that a kernel sees."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder

from .._saved import saved_as
from .._support.threads import GLOBAL_STATE_LOCK
from ._cells import as_numbers, kind_of
from ._features import MISSING, FeatureSet, Indicators, SoftValue, Steps, View, features_of, seasons_of, thresholds_of
from ._levels import as_levels, levels_in, spellings
from ._rows import equal_rows
from ._standardizer import varies
from ._table import Array, Column, Mask, Places
from ._text import Kind

# The rarest levels beyond this many share a feature.
_MAX_LEVELS = 100
# Text is an identifier if more than half of the rows, and more than this many, have a value to themselves.
_MAX_LONE_LEVELS = 20

#: What a kernel can take: one feature at each column's position, any features, or also steps, which need lengthscales.
Detail: TypeAlias = Literal["position", "values", "steps"]


@saved_as("quantity")
@dataclass(frozen=True)
class Quantity:
    """A number, a date or a duration."""

    kind: Kind
    #: Whether any training cell is missing.
    marks_missing: bool = False

    def __call__(self, column: Column) -> Array:
        values = as_numbers(column, self.kind)
        missing = np.isnan(values)
        if missing.any() and not self.marks_missing:
            warnings.warn(
                f"{column} has {missing.sum()} missing value(s), the first in row {missing.argmax()}, and the fit "
                "learned nothing of such rows. They get a typical value, so their uncertainty is understated.",
                stacklevel=2,
            )
        return np.where(missing, MISSING, values)

    def parts(self, place: int, cells: Array, detail: Detail, sharp: Steps | None) -> list[FeatureSet]:
        present = cells[cells[:, place] != MISSING, place]
        value = SoftValue.of(present)
        views: list[View] = [value if varies(present) else value._replace(scale=np.inf)]
        if detail == "steps" and varies(present) and len(np.unique(present)) > 2:
            views += [Steps.of(present), *([] if sharp is None else [sharp])]
        if detail != "position" and self.kind == "date":
            views += seasons_of(present)
        gaps = [FeatureSet.of(place, Indicators(np.array([MISSING])), MISSING, cells)] if self.marks_missing else []
        return [FeatureSet.of(place, view, value.median, cells) for view in views] + gaps


@saved_as("levels")
@dataclass(frozen=True)
class Levels:
    """Numbers the levels. Unseen ones share the last number, and so are as unlike the others as any level is."""

    encoder: OneHotEncoder

    def __call__(self, column: Column) -> Array:
        places, unseen = self._places, len(self.indicators.values) - 1
        return np.array([places.get(level, unseen) for level in as_levels(column, places)], dtype=float)

    @property
    def indicators(self) -> Indicators:
        return Indicators(np.arange(min(len(self._places), _MAX_LEVELS) + 1.0))

    @cached_property
    def _places(self) -> dict[str, int]:
        (levels,) = self.encoder.categories_
        with GLOBAL_STATE_LOCK:
            return dict(zip(levels, np.asarray(self.encoder.transform(levels[:, None])).argmax(1), strict=True))


Reader: TypeAlias = Quantity | Levels | None


@saved_as("table encoding")
@dataclass(frozen=True)
class TableEncoding:
    """Reads each cell as one number, and makes features of those."""

    #: For each column. One that is constant in training has ``None``, and no feature.
    readers: tuple[Reader, ...]
    parts: list[FeatureSet]

    @classmethod
    def of(cls, columns: list[Column], detail: Detail, labels: Places | None = None) -> "TableEncoding":
        readers = tuple(_single(column) if detail == "position" else _reader(column) for column in columns)
        cells = cls(readers, []).cells(columns)
        sharp = {}
        if labels is not None and detail == "steps":
            distinct = equal_rows(cells, labels).first
            sharp = thresholds_of(cells[distinct], labels[distinct])
        # The scaling comes from the distinct rows, so that repeating a row does not change it.
        cells, parts = cells[equal_rows(cells).first], []
        for place, reader in enumerate(readers):
            if isinstance(reader, Levels):
                parts.append(FeatureSet.of(place, reader.indicators, MISSING, cells))
            elif reader is not None:
                parts += reader.parts(place, cells, detail, sharp.get(place))
        return cls(readers, parts or [FeatureSet.of(0, SoftValue(0.0, np.inf), 0.0, cells)])

    def cells(self, columns: list[Column]) -> Array:
        pairs = zip(self.readers, columns, strict=True)
        return np.column_stack([reader(column) if reader else np.zeros(len(column.cells)) for reader, column in pairs])

    def __call__(self, columns: list[Column]) -> Array:
        return features_of(self.parts, self.cells(columns))

    def trends(self, cells: Array) -> Array:
        """Steps are level beyond the data. This is what the features would gain there if they went on rising."""
        return np.hstack([part.trend(cells) for part in self.parts])

    @property
    def part_of_each_feature(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.parts)), [len(part.center) for part in self.parts])

    @property
    def even_features(self) -> Mask:
        """Unlike steps, these magnify no small difference."""
        return np.array([not part.has_steps for part in self.parts])[self.part_of_each_feature]

    def shares(self, relevances: Array) -> Array:
        """Each column's fraction of the features' relevances. Its parts add up as distances do."""
        _, first = np.unique(self.part_of_each_feature, return_index=True)
        varying = [not (isinstance(part.view, SoftValue) and part.view.scale == np.inf) for part in self.parts]
        columns = [part.column for part in self.parts]
        totals = np.sqrt(np.bincount(columns, relevances[first] ** 2 * varying, len(self.readers)))
        return totals / (totals.sum() or 1.0)


def _reader(column: Column) -> Reader:
    if (kind := kind_of(column)) == "level":
        return _levels(column)
    values = as_numbers(column, kind)
    present = values[~np.isnan(values)]
    has_gaps = len(present) < len(values)
    return Quantity(kind, has_gaps) if len(present) and (has_gaps or varies(present)) else None


def _single(column: Column) -> Quantity:
    if (kind := kind_of(column._replace(is_categorical=False))) == "level" or np.isnan(as_numbers(column, kind)).any():
        raise ValueError(
            f"{column} holds text or missing values, and so takes several features. But the kernel counts or picks "
            "columns, by ard_num_dims, active_dims or a module's input. Pass its class, or a functools.partial without "
            "those, or encode the column first."
        )
    return Quantity(kind)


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
