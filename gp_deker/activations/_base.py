"""The base class of activations, and the part of it that families share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair, safe_sqrt
from .._support.component import Component
from ._quadrature import hermite_rule


class Integrals(NamedTuple):
    """What a nonlinearity finds by quadrature, once for each row. Tensors are ``... x n x k``."""

    mean: Tensor | None = None
    #: The Hermite coefficients of the function, and of its derivative.
    series: Tensor | None = None
    derivative_series: Tensor | None = None


class Nonlinearity(Component):
    """What a recursion needs to know about an activation or a family, besides its moments."""

    # Whether scaling the inputs by c > 0 scales the output by c. For a family, the inputs are the data and the
    # features, and the output is the likelihood's gradient.
    _homogeneous = False
    # Work and memory per entry, in ReLU layers.
    _cost = 2
    # How many times more work than usual it takes to repay ``torch.compile``.
    _compile_effort = 1.0

    def _integrate(self, std: Tensor, *, derivative: bool) -> Integrals | None:
        """The moments get the result back in their pair's ``_integrals``, with those of the right side transposed."""
        return None

    def _check_range(self, stds: Sequence[Tensor]) -> None:
        """Warn if the moments are inaccurate at these standard deviations."""


class Activation(Nonlinearity, ABC):
    """An activation φ. A subclass gives the function and two Gaussian moments, as broadcasting torch code.

    The moments must not branch on tensor values, and an instance must not change once it is in use.

    Example::

        class Square(Activation):
            def __call__(self, z):
                return z.square()

            def product(self, pair):
                return pair.variance1 * pair.variance2 + 2 * pair.covariance.square()

            def derivative_product(self, pair):
                return 4 * pair.covariance

        gram = NTKernel(1, Square(), weight_variance=1.0)(x_test).to_dense()
    """

    _MOMENT_NAMES = ("product", "derivative_product")
    _SHORTCUT_NAMES = ("_homogeneous", "_rms", "_versine", "_correlation_slope", "_gain")
    # For a closed form that stands in for a user's function: that function's description as a series.
    _in_place_of: str | None = None

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor:
        """``φ(z)``."""

    @abstractmethod
    def product(self, pair: GaussianPair) -> Tensor:
        """``E[φ(u)·φ(v)]``."""

    @abstractmethod
    def derivative_product(self, pair: GaussianPair) -> Tensor:
        """``E[φ′(u)·φ′(v)]``."""

    def mean(self, std: Tensor) -> Tensor:
        """``E[φ(u)]``, for a DEKER's canonical link or a module's norms and shifts. By default, a quadrature."""
        nodes, weights = hermite_rule(std)
        return (self(std.unsqueeze(-1) * nodes) @ weights).squeeze(-1)

    def _rms(self, std: Tensor) -> Tensor:
        return safe_sqrt(self.product(GaussianPair.identical(std)))

    def _versine(self, pair: GaussianPair, rms1: Tensor, rms2: Tensor) -> Tensor:
        """One minus the cosine between ``φ(u)`` and ``φ(v)``."""
        return 1 - self.product(pair) * (rms1.reciprocal() * rms2.reciprocal())

    def _correlation_slope(self, pair: GaussianPair, rms1: Tensor, rms2: Tensor) -> Tensor:
        """The derivative of that cosine in the pair's correlation, by Price's theorem."""
        return self.derivative_product(pair) * (pair.std1 / rms1) * (pair.std2 / rms2)

    @property
    def _vanishes_at_zero(self) -> bool:
        return bool(self(torch.zeros(1, dtype=torch.float64, device="cpu")) == 0)

    @property
    def _gain(self) -> float:
        """The most that a layer of unit weight variance can amplify a change of covariance or of variance."""
        std = torch.logspace(-6, 4, 801, dtype=torch.float64, device="cpu")
        pair = GaussianPair.identical(std)
        variance_slope = self.product(pair).diff() / std.square().diff()
        # Below this the differences are rounding noise whenever φ(0) is not zero.
        resolved = std[1:] > 1e-2
        return max(self.derivative_product(pair).max().item(), variance_slope[resolved].max().item())
