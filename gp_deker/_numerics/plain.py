"""The formulas as plain torch code, whose derivatives are right at every order and in forward mode.

The usual evaluation holds some values constant, which keeps first derivatives exact and cheap and spoils all others.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from .pair import GaussianPair
from .stages import Runner


def with_value(formula: Tensor, value: Tensor) -> Tensor:
    """A more accurate value, with the derivatives of the formula that it corrects."""
    return value.detach() + (formula - formula.detach())


def angle_with_constant_ends(pair: GaussianPair, is_inside: Tensor) -> tuple[Tensor, Tensor]:
    """The angle and its sine. At the ends the angle is 0 or π, and the sine is 1, which is safe to divide by."""
    sine = torch.where(is_inside, pair.sine_squared, 1.0).sqrt()
    at_ends = math.pi * (pair.versine > 1).to(sine.dtype)
    return torch.where(is_inside, torch.atan2(sine, pair.correlation), at_ends), sine


class PlainRunner(Runner):
    """Serves one evaluation, and learns from it whether the kernel has a cusp or a jump at tied rows."""

    has_cusp = False


class PlainPair(GaussianPair):
    def __init__(self, std1: Tensor, std2: Tensor, versine: Tensor, coversine: Tensor | None, run: PlainRunner) -> None:
        super().__init__(std1, std2, versine, coversine)
        self._run = run

    @cached_property
    def sine_squared(self) -> Tensor:
        return with_value(self.versine * (2 - self.versine), super().sine_squared)

    @property
    def angle(self) -> Tensor:
        self._run.has_cusp = True
        return self._angle_and_sine[0]

    @cached_property
    def _angle_and_sine(self) -> tuple[Tensor, Tensor]:
        """At 0 and π they are constants. The bend after a kink is cubic there, so it keeps two derivatives."""
        angle, sine = angle_with_constant_ends(self, is_inside := self.sine_squared > 0)
        return angle, torch.where(is_inside, sine, 0.0)

    def _like(self, std1: Tensor, std2: Tensor, versine: Tensor, coversine: Tensor | None) -> GaussianPair:
        return PlainPair(std1, std2, versine, coversine, self._run)

    def _corrected(self, formula: Tensor, value: Tensor) -> Tensor:
        return with_value(formula, value)
