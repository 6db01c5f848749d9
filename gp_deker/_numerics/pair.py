"""A centred Gaussian pair, held so that small angles keep their digits."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

Shared = TypeVar("Shared")


def safe_sqrt(value: Tensor) -> Tensor:
    """A square root that is positive and has a finite derivative even after underflow."""
    return value.clamp_min(torch.finfo(value.dtype).tiny).sqrt()


class GaussianPair:
    """Jointly Gaussian, centred ``(u, v)``. All attributes broadcast against each other.

    :param std1: Standard deviation of ``u``.
    :param std2: Standard deviation of ``v``.
    :param versine: One minus their correlation.
    :param coversine: One plus their correlation, if it is known better than ``2 - versine``.

    Example::

        one = torch.ones(1)
        ReLU().product(GaussianPair(one, one, versine=one))  # independent u and v give 1/(2π)
    """

    # For each side, what the nonlinearity has integrated beforehand, if anything.
    _integrals: tuple[Any, Any] = (None, None)

    def __init__(self, std1: Tensor, std2: Tensor, versine: Tensor, coversine: Tensor | None = None) -> None:
        self.std1 = std1
        self.std2 = std2
        self.versine = versine
        self._coversine = coversine
        self._kept: dict[str, Any] = {}

    @classmethod
    def identical(cls, std: Tensor) -> "GaussianPair":
        """The pair ``(u, u)``."""
        return cls(std, std, torch.zeros_like(std))

    @property
    def variance1(self) -> Tensor:
        """Of ``u``."""
        return self.std1.square()

    @property
    def variance2(self) -> Tensor:
        """Of ``v``."""
        return self.std2.square()

    @cached_property
    def correlation(self) -> Tensor:
        """``cos θ``."""
        return 1 - self.versine

    @cached_property
    def covariance(self) -> Tensor:
        """``E[u·v]``."""
        return self.std1 * self.correlation * self.std2

    @cached_property
    def sine_squared(self) -> Tensor:
        """One minus the squared correlation, without cancellation."""
        return _sine_squared(self.versine, self._coversine)

    @property
    def squared_distance(self) -> Tensor:
        """``E[(u - v)²]``, without cancellation."""
        return (self.std1 - self.std2).square() + 2 * (self.std1 * self.std2) * self.versine

    @cached_property
    def angle(self) -> Tensor:
        """The arc cosine of the correlation. At 0 and π its derivative is the symmetric one, zero."""
        angle, sine = self._angle_and_sine
        if not self.versine.requires_grad:
            return angle
        slope = torch.where(sine > 0, sine.reciprocal(), 0.0)
        return torch.addcmul(angle, slope, self.versine - self.versine.detach())

    def _shared(self, name: str, compute: Callable[[], Shared]) -> Shared:
        """What both moments of an activation need, computed once."""
        if name not in self._kept:
            self._kept[name] = compute()
        return self._kept[name]

    def _with_integrals(self, left: Any, right: Any) -> "GaussianPair":
        self._integrals = left, right
        return self

    def _like(self, std1: Tensor, std2: Tensor, versine: Tensor, coversine: Tensor | None) -> "GaussianPair":
        return GaussianPair(std1, std2, versine, coversine)

    def _corrected(self, formula: Tensor, value: Tensor) -> Tensor:
        """``value``, which differs from ``formula`` by rounding and has its first derivatives."""
        return value

    def _scaled(self, factor: float) -> "GaussianPair":
        return self._like(factor * self.std1, factor * self.std2, self.versine, self._coversine)

    def _reflected(self) -> "GaussianPair":
        """The pair ``(u, -v)``."""
        coversine = 2 - self.versine if self._coversine is None else self._coversine
        return self._like(self.std1, self.std2, coversine, self.versine)

    @cached_property
    def _angle_and_sine(self) -> tuple[Tensor, Tensor]:
        """As constants."""
        versine = self.versine.detach()
        sine = _sine_squared(versine, None if self._coversine is None else self._coversine.detach()).sqrt_()
        return torch.atan2(sine, 1 - versine), sine

    def _versine_after_kink(self, strength: float) -> Tensor:
        """``versine - strength·(sin θ - θ cos θ)/π``: the versine after a piecewise linear activation."""
        # The bracket is stationary in θ at fixed cos θ, so holding θ constant gives the exact first derivative
        # and keeps the singular derivatives of the square root and the arc tangent out of the graph.
        angle, sine = self._angle_and_sine
        return torch.add(self.versine, torch.addcmul(sine - angle, angle, self.versine), alpha=-strength / math.pi)


def _sine_squared(versine: Tensor, coversine: Tensor | None) -> Tensor:
    return (versine * (2 - versine if coversine is None else coversine)).clamp_min(0)
