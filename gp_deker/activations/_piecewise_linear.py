"""Activations made of two rays: ReLU, leaky ReLU, the absolute value and the identity."""

import math
from abc import abstractmethod
from numbers import Real
from typing import TypeGuard

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair
from .._support.component import built_in
from ._base import Activation


class _TwoSlopes(Activation):
    """Slope 1 on the right of zero and ``_left_slope`` on the left."""

    _homogeneous = True
    _cost = 1

    @property
    @abstractmethod
    def _left_slope(self) -> float: ...

    @property
    def _mean_square_slope(self) -> float:
        return (1 + self._left_slope**2) / 2

    _gain = _mean_square_slope

    @property
    def _kink(self) -> float:
        """How much of ReLU's bend the function has: 0 for the identity, 2 for the absolute value."""
        return (1 - self._left_slope) ** 2 / (2 * self._mean_square_slope)

    def __call__(self, z: Tensor) -> Tensor:
        return torch.nn.functional.leaky_relu(z, self._left_slope)

    def product(self, pair: GaussianPair) -> Tensor:
        # A subclass may call these moments from its own, and then has the general shortcuts, which would call back.
        rms1, rms2 = (_TwoSlopes._rms(self, std) for std in (pair.std1, pair.std2))
        return rms1 * (1 - _TwoSlopes._versine(self, pair)) * rms2

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return self._mean_square_slope * _TwoSlopes._correlation_slope(self, pair)

    def mean(self, std: Tensor) -> Tensor:
        return std * ((1 - self._left_slope) / math.sqrt(2 * math.pi))

    def _rms(self, std: Tensor) -> Tensor:
        return math.sqrt(self._mean_square_slope) * std

    def _versine(self, pair: GaussianPair, *unused_scales: Tensor) -> Tensor:
        return pair._versine_after_kink(self._kink)

    def _correlation_slope(self, pair: GaussianPair, *unused_scales: Tensor) -> Tensor:
        # A straight line has no cusp, which reading the angle would report.
        return torch.rsub(pair.angle if self._kink else pair.versine, 1, alpha=self._kink / math.pi)


def has_two_slopes(activation: Activation) -> TypeGuard[_TwoSlopes]:
    """A user's subclass with moments of its own may be another function."""
    return isinstance(activation, _TwoSlopes) and activation._homogeneous


@built_in
class ReLU(_TwoSlopes):
    r"""``max(z, 0)``. Its moments are the arc-cosine kernels of Cho and Saul (2009).

    .. math::

        E[\phi(u)\phi(v)] &= \frac{s_1 s_2}{2\pi}\big(\sin\theta + (\pi - \theta)\cos\theta\big) \\
        E[\phi'(u)\phi'(v)] &= \frac{\pi - \theta}{2\pi}

    Example::

        kernel = NNGPKernel(activation=ReLU())  # or "relu"
    """

    _left_slope = 0.0


@built_in
class LeakyReLU(_TwoSlopes):
    r"""``z`` above zero and ``m·z`` below. It is ``m·z + (1 - m)·ReLU(z)``, so its moments follow from :class:`ReLU`'s.

    .. math::

        E[\phi(u)\phi(v)] &= m k + (1 - m)^2 \frac{s_1 s_2}{2\pi}\big(\sin\theta + (\pi - \theta)\cos\theta\big) \\
        E[\phi'(u)\phi'(v)] &= m + (1 - m)^2 \frac{\pi - \theta}{2\pi}

    :param negative_slope: m.

    Example::

        kernel = NNGPKernel(activation=LeakyReLU(0.2))
    """

    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        if not isinstance(self.negative_slope, Real) or not math.isfinite(self.negative_slope):
            raise ValueError(f"negative_slope must be a finite number, such as 0.2; got {self.negative_slope!r}.")
        object.__setattr__(self, "negative_slope", float(self.negative_slope))

    @property
    def _left_slope(self) -> float:
        return self.negative_slope


@built_in
class Abs(_TwoSlopes):
    r"""``|z|``: a :class:`LeakyReLU` with the slope -1.

    .. math::

        E[\phi(u)\phi(v)] &= \frac{s_1 s_2}{\pi}\big(2\sin\theta + (\pi - 2\theta)\cos\theta\big) \\
        E[\phi'(u)\phi'(v)] &= 1 - \frac{2\theta}{\pi}

    Example::

        kernel = NNGPKernel(activation=Abs())  # or "abs"
    """

    _left_slope = -1.0


@built_in
class Identity(_TwoSlopes):
    r"""``z``, which gives a deep linear network.

    .. math::

        E[\phi(u)\phi(v)] = k, \qquad E[\phi'(u)\phi'(v)] = 1

    Example::

        kernel = NNGPKernel(activation=Identity())  # or "identity"
    """

    _left_slope = 1.0
