"""Small versines of smooth functions, to a relative accuracy that ``1 - cosine`` cannot give.

For two nearly equal inputs, the versine of the outputs is quadratic in their separation. So it can be computed at a
separation many times as large, where the subtraction keeps its digits, and then scaled back.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .pair import GaussianPair


class Zoom(NamedTuple):
    """Moves two inputs apart about their middle, so that their squared separation grows by ``factor``."""

    factor: Tensor

    def values(self, one: Tensor, two: Tensor) -> tuple[Tensor, Tensor]:
        middle, half = (one + two) / 2, (one - two) / 2 * self.factor.sqrt()
        return middle + half, middle - half

    def pair(self, pair: GaussianPair) -> GaussianPair:
        return GaussianPair(*self.values(pair.std1, pair.std2), pair.versine * self.factor)


def squared_separation(pair: GaussianPair) -> Tensor:
    """How far apart u and v are, both absolutely and relative to their size."""
    return pair.squared_distance * (1 + 1 / (pair.std1 * pair.std2))


def magnified_versine(versine_at: Callable[[Zoom], Tensor], plain: Tensor, separation: Tensor) -> Tensor:
    """A versine with a relative error of about ``eps ** (2/3)``, however small it is.

    :param versine_at: The versine by subtraction, for inputs that are moved apart.
    :param plain: The same for the inputs as they are.
    :param separation: The inputs' squared separation, in units in which the function bends at about 1.
    """
    limits = torch.finfo(plain.dtype)
    factor = (limits.eps ** (1 / 3) / separation.detach().clamp_min(limits.tiny**0.75)).clamp_min(1)
    far, near = (versine_at(Zoom(each)) / each for each in (factor, factor / 2))
    # The two differ by the quartic term, which is linear in the factor. If they differ much, the function has a cusp.
    is_smooth = (far - near).abs() < 0.05 * far
    return torch.where((factor > 1) & is_smooth, far + 2 * (far - near) * (1 / factor - 1), plain)
