"""The moments of a piecewise linear activation of Gaussians that have a mean."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._numerics.pair import GaussianPair
from .._numerics.plain import angle_with_constant_ends

# Beyond this many standard deviations, the normal density is 0 in float64.
_FAR = 40.0
# Half of a Gauss-Legendre rule, which takes the smooth, even integrand of a triangle to float64's accuracy.
_RULE = [(node**2, weight) for node, weight in np.transpose(np.polynomial.legendre.leggauss(20)).tolist() if node > 0]


class Cut(NamedTuple):
    """Where zero cuts a Gaussian z. Tensors are ``... x n x 1``."""

    mean: Tensor
    #: The mean over the std.
    score: Tensor
    #: ``P(z > 0)``.
    above: Tensor
    #: The std times the standard normal density at the score.
    edge: Tensor

    @classmethod
    def of(cls, mean: Tensor, std: Tensor) -> "Cut":
        # Dividing first could overflow in the backward pass.
        score = mean / torch.maximum(std, mean.abs() / _FAR)
        return cls(mean, score, _distribution(score), std * _density(score))

    @property
    def rectified(self) -> Tensor:
        """``E[max(z, 0)]``."""
        return self.mean * self.above + self.edge


def own_moments(left_slope: float, cut: Cut, std: Tensor) -> tuple[Tensor, Tensor]:
    """``E[φ(z)]`` and ``E[φ(z)²]``."""
    positive = cut.mean * cut.rectified + std.square() * cut.above
    square = left_slope**2 * (cut.mean.square() + std.square()) + (1 - left_slope**2) * positive
    return left_slope * cut.mean + (1 - left_slope) * cut.rectified, square


def products(left_slope: float, pair: GaussianPair, one: Cut, two: Cut) -> tuple[Tensor, Tensor]:
    """``E[φ(u)·φ(v)]`` and ``E[φ′(u)·φ′(v)]``, where ``φ(z) = left_slope·z + (1 - left_slope)·max(z, 0)``."""
    eps = torch.finfo(pair.versine.dtype).eps
    # At a correlation of ±1 the angle and the conditional scores are constants. That keeps two derivatives right.
    is_inside = pair.sine_squared > eps**2
    angle, sine = angle_with_constant_ends(pair, is_inside)

    def score_given_zero(own: Cut, other: Cut) -> Tensor:
        gap = own.score - other.score + pair.versine * other.score
        return torch.where(is_inside, gap / sine, gap.detach().sign() / eps)

    first, second = score_given_zero(one, two), score_given_zero(two, one)
    first_above, second_above = _distribution(first), _distribution(second)
    # Nicholson's (1943) form of P(u > 0, v > 0).
    triangles = _triangle(one.score, one.above, second, second_above) + _triangle(
        two.score, two.above, first, first_above
    )
    both = (one.above + two.above) / 2 - angle / (2 * math.pi) + triangles

    linear = one.mean * two.mean + pair.covariance
    mixed = one.mean * two.rectified + two.mean * one.rectified + pair.covariance * (one.above + two.above)
    corner = torch.where(is_inside, sine, 0.0) * one.edge * pair.std2 * _density(second)
    rectified = linear * both + one.mean * two.edge * first_above + two.mean * one.edge * second_above + corner
    slope, bend = left_slope, 1 - left_slope
    return (
        slope**2 * linear + slope * bend * mixed + bend**2 * rectified,
        slope**2 + slope * bend * (one.above + two.above) + bend**2 * both,
    )


def _triangle(base: Tensor, base_above: Tensor, height: Tensor, height_above: Tensor) -> Tensor:
    """The signed standard normal mass of the triangle with the corners (0, 0), (base, 0) and (base, height)."""
    # A steep triangle is a rectangle less a flat one.
    is_flat = height.abs() <= base.abs()
    long, short = torch.where(is_flat, base, height).square(), torch.where(is_flat, height, base).square()
    long, total = long + torch.finfo(long.dtype).eps, torch.zeros_like(long)
    for node_squared, weight in _RULE:
        radius_squared = torch.add(long, short, alpha=node_squared)
        total = torch.addcdiv(total, torch.expm1(-0.5 * radius_squared), radius_squared, value=-weight / (2 * math.pi))
    flat = base * height * total
    return torch.where(is_flat, flat, (base_above - 0.5) * (height_above - 0.5) - flat)


def _distribution(z: Tensor) -> Tensor:
    return torch.erfc(z * -math.sqrt(0.5)) / 2


def _density(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z.square()) / math.sqrt(2 * math.pi)
