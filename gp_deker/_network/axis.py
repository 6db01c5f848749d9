"""What a convolution or a pooling does along one axis of the positions."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._saved import saved_as
from .._support.memory import require_memory

Indices: TypeAlias = NDArray[np.int64]

SMALLER_STATE = "Use smaller inputs, or a stride before the first pooling, or a Flatten in place of the pooling."
# Sorting the links into blocks keeps several copies of them.
_BYTES_FOR_A_LINK = 160


class Links(NamedTuple):
    """A sparse matrix: target number ``target[i]`` gets ``weight[i]`` times source number ``source[i]``."""

    target: Indices
    source: Indices
    weight: NDArray[np.float64]


@saved_as("axis map")
@dataclass(frozen=True)
class AxisMap:
    """Each target position reads a window of source positions, each with a weight. Padding has the weight 0.

    :param size: The number of source positions.
    :param pools: Whether a window is added up. Otherwise each place in it, a *tap*, meets random weights of its own.
    """

    size: int
    windows: tuple[tuple[int, ...], ...]
    weights: tuple[tuple[float, ...], ...]
    pools: bool

    @classmethod
    def of(cls, size: int, windows: Tensor, weights: Tensor, *, pools: bool) -> "AxisMap":
        """From two ``targets x window`` tensors."""
        rows = (tuple(map(tuple, each.tolist())) for each in (windows, weights))
        return cls(size, next(rows), next(rows), pools and windows.size(-1) > 1)

    @classmethod
    def identity(cls, size: int) -> "AxisMap":
        return cls(size, tuple((position,) for position in range(size)), ((1.0,),) * size, pools=False)

    @property
    def targets(self) -> int:
        return len(self.windows)

    @property
    def is_identity(self) -> bool:
        return self == self.identity(self.size)

    @property
    def window(self) -> int:
        return len(self.windows[0])

    def gather(self, values: Tensor, dim: int, power: int | None = None) -> Tensor:
        """The windows times their weights, as ``targets x window`` in place of dimension ``dim ≥ 0``.

        :param power: Takes this power of the weights' sizes instead.
        """
        windows, weights = torch.tensor(self.windows, device=values.device), values.new_tensor(self.weights)
        weights = weights if power is None else weights.abs() ** power
        taken = values.index_select(dim, windows.flatten()).unflatten(dim, (self.targets, -1))
        return taken * weights.view(*weights.shape, *[1] * (values.dim() - dim - 1))

    def links(self, pairs: Indices) -> Links:
        """How the covariances of these pairs of targets follow from those of pairs of sources.

        The pair ``(p, q)`` among n positions has the number ``p·n + q``. A link's target is a place in ``pairs``.
        """
        windows, weights = np.array(self.windows), np.array(self.weights)
        count = windows.shape[1] ** (1 + self.pools)
        what = f"Listing the pairs of {self.size} positions"
        require_memory(len(pairs) * count * _BYTES_FOR_A_LINK, torch.device("cpu"), what, SMALLER_STATE)
        left, right = np.divmod(pairs, self.targets)
        # In a pool every place of one window meets every place of the other. Taps are independent, and meet their like.
        one, two = (np.s_[left, :, None], np.s_[right, None, :]) if self.pools else (left, right)
        source = (windows[one] * self.size + windows[two]).reshape(len(pairs), count)
        weight = (weights[one] * weights[two]).reshape(len(pairs), count)
        return Links(weight.nonzero()[0], source[weight != 0], weight[weight != 0])


#: For the vertical and the horizontal axis. A sequence has one row of positions, and a plain vector has one position.
Maps: TypeAlias = tuple[AxisMap, AxisMap]


def identity_maps(grid: tuple[int, int]) -> Maps:
    return AxisMap.identity(grid[0]), AxisMap.identity(grid[1])


def windows_of(units: Tensor, maps: Maps) -> Tensor:
    """``n x height x width x window height x window width x channels``, times their weights."""
    return maps[1].gather(maps[0].gather(units, 1), 3).transpose(2, 3)


def window_in_words(maps: Maps) -> str:
    return "x".join(str(each.window) for each in maps)
