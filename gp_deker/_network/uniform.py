"""An activation after a first layer with few inputs and uniform weights, whose units are not Gaussian at any width."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from .._numerics.pair import GaussianPair
from .._support.autograd import recomputed, value_and_slope
from ..activations._piecewise_linear import has_two_slopes
from .shifts import ActivateOther, OwnMoments

#: With more inputs to a unit, the Gaussian limit is closer to the truth than the mean over the nodes is.
MOST_INPUTS = 12
#: Each pair of positions costs a product over all the nodes.
MOST_POSITIONS = 16
_NODES = 4096
_NUMBERS_IN_A_CHUNK = 2**22
# A kink is rounded off over this fraction of the std. Otherwise the mean over the nodes would be made of steps.
_ROUNDING = 0.001


class Unit(NamedTuple):
    """``loadings·ξ + shift``, where ξ holds its weights and then its bias, each with a variance of 1."""

    loadings: Tensor
    shift: Tensor


@dataclass(frozen=True, kw_only=True)
class ActivateUniform(ActivateOther):
    """The mean over fixed, quasi-random values of one unit's weights. As a feature map it is positive semi-definite."""

    #: For each entry of ξ, whether it is uniform or else Gaussian.
    is_uniform: tuple[bool, ...]

    cost, stays_eager = 1, True

    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Tensor) -> OwnMoments:
        def sums(nodes: Tensor) -> Tensor:
            values = self._rounded(std)(loadings @ nodes.T + shift)
            return torch.stack([values.sum(-1, keepdim=True), values.square().sum(-1, keepdim=True)])

        mean, square = self._mean(sums, std)
        return OwnMoments(mean, square, Unit(loadings, shift))

    def _products(self, pair: GaussianPair, left: Unit, right: Unit, slopes: bool) -> tuple[Tensor, Tensor | None]:
        def sums(nodes: Tensor) -> Tensor:
            one, two = (
                features(left.loadings @ nodes.T + left.shift, pair.std1),
                features(nodes @ right.loadings + right.shift, pair.std2),
            )
            return torch.stack([*map(torch.matmul, one, two)])

        def features(z: Tensor, std: Tensor) -> tuple[Tensor, ...]:
            function, step = self._rounded(std), torch.finfo(z.dtype).eps ** (1 / 3) * std
            if slopes and torch.jit.is_tracing():
                # A trace cannot record autograd. This is far more accurate than the mean over the nodes.
                return function(z), (function(z + step) - function(z - step)) / (2 * step)
            return value_and_slope(function, z) if slopes else (function(z),)

        means = self._mean(sums, max(pair.std1, pair.std2, key=Tensor.numel))
        return means[0], means[1] if slopes else None

    def _rounded(self, std: Tensor) -> Callable[[Tensor], Tensor]:
        if not has_two_slopes(self.activation):
            return self.activation
        slope, width = self.activation._left_slope, _ROUNDING * std
        return lambda z: torch.lerp(z, torch.addcmul(width.square(), z, z).sqrt(), (1 - slope) / 2)

    def _mean(self, sums: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        nodes = torch.tensor(_nodes(self.is_uniform), dtype=rows.dtype, device=rows.device)
        chunks = nodes.split(max(1, _NUMBERS_IN_A_CHUNK // max(1, int(rows.numel()))))
        if len(chunks) == 1:
            return sums(nodes) / _NODES
        return functools.reduce(torch.add, (recomputed(sums, each) for each in chunks)) / _NODES


class SineOfUniform(ActivateUniform):
    """For a sine the moments follow from ξ's characteristic function, which is a product of sincs."""

    stays_eager = False

    @property
    def cost(self) -> int:  # type: ignore[override]
        return 4 * len(self.is_uniform)

    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Tensor) -> OwnMoments:
        columns = loadings.split(1, -1)
        mean = (1 - self._shortfall(columns, 0 * shift)) * shift.sin()
        return OwnMoments(mean, self._shortfall([2 * each for each in columns], 2 * shift) / 2, Unit(loadings, shift))

    def _products(self, pair: GaussianPair, left: Unit, right: Unit, slopes: bool) -> tuple[Tensor, Tensor]:
        columns = list(zip(left.loadings.split(1, -1), right.loadings.split(1, -2), strict=True))
        apart = self._shortfall([one - two for one, two in columns], left.shift - right.shift)
        together = self._shortfall([one + two for one, two in columns], left.shift + right.shift)
        return (together - apart) / 2, 1 - (together + apart) / 2

    def _shortfall(self, loadings: Sequence[Tensor], shift: Tensor) -> Tensor:
        """``1 - E[cos(loadings·ξ + shift)]``, which keeps its digits when it is small."""
        total = 2 * (shift / 2).sin().square()
        for each, is_uniform in zip(loadings, self.is_uniform, strict=True):
            own = _one_minus_sinc(3**0.5 * each) if is_uniform else -(-each.square() / 2).expm1()
            total = total + (1 - total) * own
        return total


def _one_minus_sinc(z: Tensor) -> Tensor:
    is_small = z.abs() < 0.5
    small, large = torch.where(is_small, z, 0.0).square(), torch.where(is_small, 1.0, z)
    series = torch.zeros_like(z)
    for order in range(14, 0, -2):
        series = small / (order * (order + 1)) * (1 - series)
    return torch.where(is_small, series, 1 - large.sin() / large)


def uniform_like(normal: Tensor) -> Tensor:
    """Standard normal numbers as uniform ones of the same variance."""
    return math.sqrt(3) * torch.erf(normal / math.sqrt(2))


@functools.cache
def _nodes(is_uniform: tuple[bool, ...]) -> NDArray[np.float64]:
    """Sobol points and their mirror images, adjusted so that their covariance is exactly the identity."""
    count = _NODES // 2
    points = qmc.Sobol(len(is_uniform), scramble=False).random(count) + 0.5 / count
    # The mirror images fill the other half of the first axis.
    points[:, 0] /= 2
    half = np.where(is_uniform, math.sqrt(3) * (2 * points - 1), ndtri(points))
    values, vectors = np.linalg.eigh(half.T @ half / len(half))
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return np.concatenate([half, -half])
