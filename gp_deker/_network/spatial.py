"""The operations that read the inputs, and those that only pick or average positions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._saved import saved_as
from .axis import Maps, window_in_words, windows_of
from .layer import Hyperparameters, Layer, PairState, RowState
from .operation import Operation, Role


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

    def vectors(self, rows: Tensor) -> Tensor:
        """``... x height x width x channels``. Their inner products are the first covariances."""
        return self.finite(rows) / self.channels**0.5


@saved_as("tokens")
@dataclass(frozen=True)
class Tokens(Input, Layer):
    """One-hot inputs, from one feature with an id at each position. Their covariance is 1 for equal ids, or else 0.

    That is found from the ids' binary digits, which agree throughout only for equal ids.

    :param padding: An id that stands for zeros.
    :param are_fixed: Whether ``features`` are the ids themselves, as for a table of positions.
    """

    size: int = 1
    padding: int | None = None
    are_fixed: bool = False

    is_linear = False

    @property
    def channels(self) -> int:
        return self.size.bit_length()

    def __str__(self) -> str:
        padding = "" if self.padding is None else f", padding={self.padding}"
        return f"{'Positions' if self.are_fixed else 'Tokens'}({self.size}{padding})"

    def finite(self, rows: Tensor) -> Tensor:
        return (
            self._encoded(rows, lambda ids: (ids == torch.arange(self.size, device=ids.device)).to(rows.dtype))
            * self.size**0.5
        )

    def vectors(self, rows: Tensor) -> Tensor:
        places = torch.arange(self.channels, device=rows.device)
        signs = self._encoded(rows, lambda ids: (ids >> places & 1).to(rows.dtype) * 2 - 1)
        return signs / self.channels**0.5 + 0 * rows[..., None, None, :1]

    def layers(self, role: Role) -> list[Layer]:
        return [Tokens(size=self.size)]

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return RowState(state.std), None

    def pairs(self, state: PairState, left: None, right: None) -> PairState:
        return state._replace(versine=(state.versine > 1 / self.channels).to(state.versine.dtype))

    def _encoded(self, rows: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        if self.are_fixed:
            ids = (
                torch.tensor(self.features, device=rows.device).view(*self.grid, 1).expand(*rows.shape[:-1], -1, -1, -1)
            )
        else:
            ids = super().finite(rows).long()
        return encode(ids) if self.padding is None else encode(ids) * (ids != self.padding)


@saved_as("pool")
@dataclass(frozen=True)
class Pool(Operation):
    maps: Maps

    is_linear = True

    def __str__(self) -> str:
        return f"Pool({window_in_words(self.maps)})"

    def finite(self, units: Tensor) -> Tensor:
        return windows_of(units, self.maps).sum((3, 4))


@saved_as("fold")
@dataclass(frozen=True)
class Fold(Operation):
    """Turns positions into channels, as a ``Flatten`` before a concatenation does. Its maps are like a ``Linear``'s."""

    maps: Maps

    is_linear = True

    def __str__(self) -> str:
        return f"Flatten({window_in_words(self.maps)})"

    def finite(self, units: Tensor) -> Tensor:
        windows = windows_of(units, self.maps)
        return windows.flatten(3) * windows.shape[3:5].numel() ** 0.5
