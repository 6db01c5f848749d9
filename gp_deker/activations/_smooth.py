"""Smooth activations with closed-form moments, and those that are sums of error functions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair
from ._base import Activation

# tanh z ≈ Σ weight·erf(slope·z). The sum is itself an activation, so its kernel is positive semi-definite.
_TANH_WEIGHTS = (
    0.016220061821013904,
    0.14811882343005767,
    0.34781896094268294,
    0.3428686816431533,
    0.13312172536838637,
    0.011851746794705215,
)
_TANH_SLOPES = (
    0.40023346827543244,
    0.5493728575479286,
    0.743646127956599,
    0.9975409730781442,
    1.3271253796859324,
    1.7730424679895693,
)


class _Smoothed:
    """The pair after independent noise of the given variances is added to ``u`` and ``v``.

    ``sine`` is its correlation and ``cosine`` is ``√(1 - sine²)``, formed without cancellation so that it stays
    positive at any variance. ``precision`` is one over the product of its standard deviations.
    """

    def __init__(self, pair: GaussianPair, noise1: Tensor | float, noise2: Tensor | float) -> None:
        precision1, precision2 = (pair.variance1 + noise1).rsqrt(), (pair.variance2 + noise2).rsqrt()
        noise_fraction1, noise_fraction2 = noise1 * precision1.square(), noise2 * precision2.square()
        self.precision = precision1 * precision2
        self.signal = (pair.std1 * precision1) * (pair.std2 * precision2)
        self.sine = self.signal * pair.correlation
        noise_fraction = torch.addcmul(noise_fraction1, 1 - noise_fraction1, noise_fraction2)
        self.cosine = (noise_fraction + self.signal.square() * pair.sine_squared).sqrt()

    @property
    def arcsine(self) -> Tensor:
        return torch.atan2(self.sine, self.cosine)

    @property
    def arcsine_slope(self) -> Tensor:
        """The arc sine's derivative in the original covariance."""
        return self.precision / self.cosine


class _Odd(Activation):
    def mean(self, std: Tensor) -> Tensor:
        return torch.zeros_like(std)


@dataclass(frozen=True, repr=False)
class Erf(_Odd):
    """The error function."""

    def __call__(self, z: Tensor) -> Tensor:
        return torch.erf(z)

    def product(self, pair: GaussianPair) -> Tensor:
        return 2 / math.pi * self._smoothed(pair).arcsine

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return 2 / math.pi * self._smoothed(pair).arcsine_slope

    def _smoothed(self, pair: GaussianPair) -> _Smoothed:
        if "erf" not in pair._shared:
            pair._shared["erf"] = _Smoothed(pair, 0.5, 0.5)
        return pair._shared["erf"]


@dataclass(frozen=True, repr=False)
class Tanh(_Odd):
    """The hyperbolic tangent. Its moments come from six error functions and are good to 6e-7."""

    _cost = 36
    _compile_effort = 20.0

    def __call__(self, z: Tensor) -> Tensor:
        return torch.tanh(z)

    def product(self, pair: GaussianPair) -> Tensor:
        weights, terms = self._terms(pair)
        return (weights * terms.arcsine).sum((0, 1))

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        weights, terms = self._terms(pair)
        return (weights * terms.arcsine_slope).sum((0, 1))

    def _terms(self, pair: GaussianPair) -> tuple[Tensor, _Smoothed]:
        """Every pair of error functions, along two new leading dimensions."""
        shape = (-1, *[1] * max(pair.std1.dim(), pair.std2.dim(), pair.versine.dim()))
        weights = pair.versine.new_tensor(_TANH_WEIGHTS).view(shape)
        noise = 0.5 / pair.versine.new_tensor(_TANH_SLOPES).view(shape).square()
        return 2 / math.pi * weights.unsqueeze(1) * weights, _Smoothed(pair, noise.unsqueeze(1), noise)


@dataclass(frozen=True, repr=False)
class Sigmoid(Activation):
    """The logistic function, ``(1 + tanh(z/2))/2``."""

    _cost, _compile_effort = Tanh._cost, Tanh._compile_effort

    def __call__(self, z: Tensor) -> Tensor:
        return torch.sigmoid(z)

    def product(self, pair: GaussianPair) -> Tensor:
        return (1 + Tanh().product(pair._scaled(0.5))) / 4

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return Tanh().derivative_product(pair._scaled(0.5)) / 16

    def mean(self, std: Tensor) -> Tensor:
        return torch.full_like(std, 0.5)


@dataclass(frozen=True, repr=False)
class GELU(Activation):
    """``z·Φ(z)``, with Φ the normal distribution function."""

    _cost = 3

    def __call__(self, z: Tensor) -> Tensor:
        return torch.nn.functional.gelu(z)

    def product(self, pair: GaussianPair) -> Tensor:
        gate = _Smoothed(pair, 1.0, 1.0)
        bend = pair.std1 * pair.std2 * gate.signal * gate.cosine + gate.sine.square() * gate.arcsine_slope
        return pair.covariance / 4 + (pair.covariance * gate.arcsine + bend) / (2 * math.pi)

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        gate = _Smoothed(pair, 1.0, 1.0)
        spread = 1 / (1 + pair.variance1) + 1 / (1 + pair.variance2) + gate.arcsine_slope.square()
        return 0.25 + (gate.arcsine + gate.sine / gate.cosine * spread) / (2 * math.pi)

    def mean(self, std: Tensor) -> Tensor:
        return std.square() * (2 * math.pi * (1 + std.square())).rsqrt()


@dataclass(frozen=True, repr=False)
class Sin(_Odd):
    """The sine."""

    def __call__(self, z: Tensor) -> Tensor:
        return torch.sin(z)

    def product(self, pair: GaussianPair) -> Tensor:
        # The difference of the two exponentials would cancel at small variances.
        return self.derivative_product(pair) * pair.covariance.tanh()

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return (torch.exp(-pair.squared_distance / 2) + torch.exp(-pair._reflected().squared_distance / 2)) / 2
