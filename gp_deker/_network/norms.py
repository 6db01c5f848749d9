"""Normalisation layers. They only scale and shift each row, so they leave the pair states as they are."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._saved import saved_as
from .layer import Hyperparameters, Layer, RowState
from .operation import Operation


@saved_as("affine")
@dataclass(frozen=True, kw_only=True)
class Affine(Operation, Layer):
    """``gain·h + shift``.

    Gains and shifts that differ between the channels look to the next weights like common ones, together with a bias
    whose std is ``spread``.
    """

    gain: float = 1.0
    shift: float = 0.0
    spread: float = 0.0

    drawn = "gain", "shift", "spread"

    @staticmethod
    def are_even(gains: Tensor, shifts: Tensor) -> bool:
        return bool((gains == gains[0]).all() and (shifts == shifts[0]).all())

    @staticmethod
    def summary(gains: Tensor, shifts: Tensor) -> dict[str, float]:
        """The three fields, from a gain and a shift for each channel."""
        if Affine.are_even(gains, shifts):
            return {"gain": gains[0].item(), "shift": shifts[0].item(), "spread": 0.0}
        gain = gains.square().mean().sqrt().item()
        shift = (gains * shifts).mean().item() / gain
        return {"gain": gain, "shift": shift, "spread": max(0.0, shifts.square().mean().item() - shift**2) ** 0.5}

    @property
    def shifts(self) -> bool:
        return bool(self.shift or self.spread)

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return type(self) is Affine and not self.shifts

    def __str__(self) -> str:
        return f"Affine({', '.join(self._drawn_in_words())})"

    def finite(self, units: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(units.size(-1), device=units.device) % 2).to(units.dtype)
        return self.gain * units + self.shift + self.spread * signs

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        state = state if self.gain == 1 else state.scaled(self.gain)
        return state.shifted(self.shift) if self.shifts else state, None

    def _drawn_in_words(self) -> list[str]:
        return [f"{name}={getattr(self, name):.6g}" for name in self.drawn if getattr(self, name) != (name == "gain")]


@saved_as("layer norm")
@dataclass(frozen=True)
class Normalize(Affine):
    """A layer, group or RMS norm. Over infinitely many channels, its statistics are those of one unit."""

    eps: float
    centres: bool = True
    #: Whether it also averages over the vertical and the horizontal positions.
    axes: tuple[bool, bool] = (False, False)
    #: Its sources are the parts of a concatenation, with these shares of the channels. It returns the first.
    shares: tuple[float, ...] = (1.0,)

    @property
    def is_over_own_channels(self) -> bool:
        return not any(self.axes) and len(self.shares) == 1

    def __str__(self) -> str:
        over = [f"over {name}" for name, is_over in zip(("height", "width"), self.axes, strict=True) if is_over]
        shares = [":".join(f"{each:.6g}" for each in self.shares)] * (len(self.shares) > 1)
        settings = [f"eps={self.eps:g}", *over, *shares, *self._drawn_in_words()]
        return f"{'Layer' if self.centres else 'RMS'}Norm({', '.join(settings)})"

    def finite(self, *parts: Tensor) -> Tensor:
        centre = self._average([each.mean(-1, keepdim=True) for each in parts], 1) if self.centres else 0.0
        variance = self._average([(each - centre).square().mean(-1, keepdim=True) for each in parts], 1)
        return super().finite((parts[0] - centre) * (variance + self.eps).rsqrt())

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        if self.centres and self.is_over_own_channels:
            state = state._replace(shift=None)
        parts = [state, *state.peers]
        if self.centres and any(each.mean is not None or each.shift is not None for each in parts):
            centre = self._average([each.or_zeros(each.mean) + each.or_zeros(each.shift) for each in parts], 0)
            parts = [each.shifted(-centre) for each in parts]
        variance = self._average([mean_square(each) for each in parts], 0)
        return super().rows(parts[0]._replace(peers=()).scaled((variance + self.eps).rsqrt()), hyperparameters)

    def _average(self, parts: list[Tensor], height_dim: int) -> Tensor:
        total = functools.reduce(torch.add, map(torch.mul, parts, self.shares))
        dims = [height_dim + axis for axis, is_over in enumerate(self.axes) if is_over]
        return total.mean(dims, keepdim=True) if dims else total


def mean_square(state: RowState) -> Tensor:
    """With the shift."""
    if state.shift is None:
        return state.std.square()
    mean = state.or_zeros(state.mean)
    return ((state.std - mean) * (state.std + mean)).clamp_min(0) + (mean + state.shift).square()


class OverChannels(NamedTuple):
    """A call in a module that normalises."""

    operation: Normalize
    #: The call's input is viewed in this shape, and each index but the last picks one group of units.
    groups: Sequence[int]
    #: These broadcast against the input.
    gain: Any = None
    shift: Any = None


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> OverChannels:
    return OverChannels(Normalize(eps), (*input.shape[: -len(normalized_shape)], -1), weight, bias)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> OverChannels:
    operation = Normalize(torch.finfo(input.dtype).eps if eps is None else eps, centres=False)
    return layer_norm(input, normalized_shape, weight)._replace(operation=operation)


def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> OverChannels:
    gain, shift = (None if each is None else each.view(-1, *[1] * (input.dim() - 2)) for each in (weight, bias))
    return OverChannels(Normalize(eps), (len(input), num_groups, -1), gain, shift)
