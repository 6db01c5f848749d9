"""Smooth activations with closed-form moments, and those that are sums of error functions."""

import math
from functools import cached_property

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair
from .._support.component import built_in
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

    @cached_property
    def arcsine(self) -> Tensor:
        return torch.atan2(self.sine, self.cosine)

    @cached_property
    def arcsine_slope(self) -> Tensor:
        """The arc sine's derivative in the original covariance."""
        return self.precision / self.cosine


def _smoothed(pair: GaussianPair, noise: float) -> _Smoothed:
    """With the same noise on both sides."""
    return pair._shared(f"noise {noise}", lambda: _Smoothed(pair, noise, noise))


class _Odd(Activation):
    def mean(self, std: Tensor) -> Tensor:
        return torch.zeros_like(std)


@built_in
class Erf(_Odd):
    r"""The error function. Its moment is from Williams (1997). With :math:`P = (1 + 2q_1)(1 + 2q_2)`:

    .. math::

        E[\phi(u)\phi(v)] &= \frac{2}{\pi}\arcsin\frac{2k}{\sqrt P} \\
        E[\phi'(u)\phi'(v)] &= \frac{4}{\pi\sqrt{P - 4k^2}}

    Example::

        kernel = NNGPKernel(activation=Erf())  # or "erf"
    """

    def __call__(self, z: Tensor) -> Tensor:
        return torch.erf(z)

    def product(self, pair: GaussianPair) -> Tensor:
        return 2 / math.pi * _smoothed(pair, 0.5).arcsine

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return 2 / math.pi * _smoothed(pair, 0.5).arcsine_slope


@built_in
class Tanh(_Odd):
    r"""The hyperbolic tangent, whose moments have no closed form.

    A sum :math:`\sum_i c_i \operatorname{erf}(a_i z)` of six :class:`Erf` stands in for it, which is good to 6e-7 for
    variances from 0.01 to 100. With :math:`P_{ij} = (1 + 2a_i^2 q_1)(1 + 2a_j^2 q_2)`:

    .. math::

        E[\phi(u)\phi(v)] &= \frac{2}{\pi}\sum_{ij} c_i c_j \arcsin\frac{2 a_i a_j k}{\sqrt{P_{ij}}} \\
        E[\phi'(u)\phi'(v)] &= \frac{4}{\pi}\sum_{ij}\frac{c_i c_j a_i a_j}{\sqrt{P_{ij} - 4 a_i^2 a_j^2 k^2}}

    Example::

        kernel = NNGPKernel(activation=Tanh())  # or "tanh"
    """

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

        def compute() -> tuple[Tensor, _Smoothed]:
            shape = (-1, *[1] * max(pair.std1.dim(), pair.std2.dim(), pair.versine.dim()))
            weights = pair.versine.new_tensor(_TANH_WEIGHTS).view(shape)
            noise = 0.5 / pair.versine.new_tensor(_TANH_SLOPES).view(shape).square()
            return 2 / math.pi * weights.unsqueeze(1) * weights, _Smoothed(pair, noise.unsqueeze(1), noise)

        return pair._shared("tanh", compute)


@built_in
class Sigmoid(Activation):
    r"""The logistic function. It is ``(1 + tanh(z/2))/2``, so its moments follow from :class:`Tanh`'s.

    .. math::

        E[\phi(u)\phi(v)] &= \frac{1 + E[\tanh\frac{u}{2} \tanh\frac{v}{2}]}{4} \\
        E[\phi'(u)\phi'(v)] &= \frac{E[\tanh'\frac{u}{2} \tanh'\frac{v}{2}]}{16}

    Example::

        kernel = NNGPKernel(activation=Sigmoid())  # or "sigmoid"
    """

    _cost, _compile_effort = Tanh._cost, Tanh._compile_effort

    def __call__(self, z: Tensor) -> Tensor:
        return torch.sigmoid(z)

    def product(self, pair: GaussianPair) -> Tensor:
        return (1 + Tanh().product(self._halved(pair))) / 4

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return Tanh().derivative_product(self._halved(pair)) / 16

    def mean(self, std: Tensor) -> Tensor:
        return torch.full_like(std, 0.5)

    def _halved(self, pair: GaussianPair) -> GaussianPair:
        return pair._shared("halved", lambda: pair._scaled(0.5))


@built_in
class GELU(Activation):
    r"""``z·Φ(z)``, with Φ the normal distribution function. Its moment is from Tsuchida et al. (2021).

    With :math:`R = (1 + q_1)(1 + q_2)`:

    .. math::

        E[\phi(u)\phi(v)] &= \frac{k}{4} + \frac{1}{2\pi}\left(k \arcsin\frac{k}{\sqrt R}
            + \frac{q_1 q_2 + k^2 (1 - q_1 q_2)/R}{\sqrt{R - k^2}}\right) \\
        E[\phi'(u)\phi'(v)] &= \frac{1}{4} + \frac{1}{2\pi}\left(\arcsin\frac{k}{\sqrt R}
            + \frac{k}{\sqrt{R - k^2}}\left(\frac{1}{1 + q_1} + \frac{1}{1 + q_2} + \frac{1}{R - k^2}\right)\right)

    Example::

        kernel = NNGPKernel(activation=GELU())  # or "gelu"
    """

    _cost = 3

    def __call__(self, z: Tensor) -> Tensor:
        return torch.nn.functional.gelu(z)

    def product(self, pair: GaussianPair) -> Tensor:
        gate = _smoothed(pair, 1.0)
        bend = pair.std1 * pair.std2 * gate.signal * gate.cosine + gate.sine.square() * gate.arcsine_slope
        return pair.covariance / 4 + (pair.covariance * gate.arcsine + bend) / (2 * math.pi)

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        gate = _smoothed(pair, 1.0)
        spread = 1 / (1 + pair.variance1) + 1 / (1 + pair.variance2) + gate.arcsine_slope.square()
        return 0.25 + (gate.arcsine + gate.sine / gate.cosine * spread) / (2 * math.pi)

    def mean(self, std: Tensor) -> Tensor:
        return std.square() * (2 * math.pi * (1 + std.square())).rsqrt()


@built_in
class Sin(_Odd):
    r"""The sine. Its moments follow from the Gaussian's characteristic function.

    .. math::

        E[\phi(u)\phi(v)] = e^{-(q_1 + q_2)/2}\sinh k, \qquad E[\phi'(u)\phi'(v)] = e^{-(q_1 + q_2)/2}\cosh k

    Example::

        kernel = NNGPKernel(activation=Sin())  # or "sin"
    """

    def __call__(self, z: Tensor) -> Tensor:
        return torch.sin(z)

    def product(self, pair: GaussianPair) -> Tensor:
        # The difference of the two exponentials would cancel at small variances. A subclass may change either moment.
        return Sin.derivative_product(self, pair) * pair.covariance.tanh()

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return (torch.exp(-pair.squared_distance / 2) + torch.exp(-pair._reflected().squared_distance / 2)) / 2
