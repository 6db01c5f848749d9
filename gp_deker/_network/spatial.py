"""The operations that only pick or average positions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._saved import saved_as
from .axis import Maps, window_in_words, windows_of
from .operation import Operation


@saved_as("input")
@dataclass(frozen=True)
class Input(Operation):
    """:param features: For each position in turn, the features of a row that are its channels. By default all are."""

    grid: tuple[int, int] = (1, 1)
    features: tuple[int, ...] = ()

    is_linear, sources = True, ()

    @property
    def channels(self) -> int:
        return len(self.features) // (self.grid[0] * self.grid[1])

    def __str__(self) -> str:
        return f"Input({self.channels})"

    def finite(self, rows: Tensor) -> Tensor:
        if not self.features:
            return rows
        return rows.index_select(-1, torch.tensor(self.features, device=rows.device)).unflatten(-1, (*self.grid, -1))


@saved_as("pool")
@dataclass(frozen=True)
class Pool(Operation):
    maps: Maps

    is_linear = True

    def __str__(self) -> str:
        return f"Pool({window_in_words(self.maps)})"

    def finite(self, units: Tensor) -> Tensor:
        return windows_of(units, self.maps).sum((3, 4))
