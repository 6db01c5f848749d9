"""Exponential families for :class:`~gp_deker.DEKERKernel`, from Tsuchida and Ong (2023).

A family with log partition A and canonical parameter R(z) enters the kernel through ρ = R′ and σ = (A∘R)′. The symbols
in the moments are those of :mod:`gp_deker.activations`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import activations
from ._numerics.angles import zero_row_offset
from ._numerics.pair import GaussianPair
from ._support.component import built_in
from .activations._base import Integrals, Nonlinearity
from .activations._elementwise import ActivationLike, as_activation

__all__ = ["Bernoulli", "CanonicalLink", "Erf", "Family", "Linear", "ReLU"]


class _MomentTerms(NamedTuple):
    """What an update needs from each row: its data's moments, and one over the root mean square of its gradient."""

    data_rms: Tensor
    data_mean: Tensor
    scale: Tensor


class Family(Nonlinearity, ABC):
    """A family. A subclass gives ρ, σ and their Gaussian moments, as broadcasting torch code.

    The moments must not branch on tensor values, and an instance must not change once it is in use.

    Example::

        class Gaussian(Family):
            def rho(self, z):
                return torch.ones_like(z)

            def sigma(self, z):
                return z

            def moments(self, pair):
                return 1.0, 0.0, 0.0, pair.covariance

        gram = DEKERKernel(family=Gaussian())(x_test).to_dense()
    """

    _MOMENT_NAMES = ("moments",)
    _SHORTCUT_NAMES = ("_homogeneous", "_row_terms", "_versine")

    @abstractmethod
    def rho(self, z: Tensor) -> Tensor:
        """``ρ(z)``."""

    @abstractmethod
    def sigma(self, z: Tensor) -> Tensor:
        """``σ(z)``."""

    @abstractmethod
    def moments(self, pair: GaussianPair) -> tuple[Tensor | float, Tensor | float, Tensor | float, Tensor]:
        """``E[ρ(u)ρ(v)]``, ``E[ρ(u)σ(v)]``, ``E[σ(u)ρ(v)]`` and ``E[σ(u)σ(v)]``."""

    @property
    def min_regularization(self) -> float:
        """The regularization above which the kernel has a fixed point."""
        return 0.0

    def _gradient_product(self, pair: GaussianPair, data_product: Tensor, mean1: Tensor, mean2: Tensor) -> Tensor:
        """``E[g·g′]`` for the likelihood's gradient ``g = Y·ρ(u) - σ(u)``: the next kernel value times λ²."""
        rho_rho, rho_sigma, sigma_rho, sigma_sigma = self.moments(pair)
        return data_product * rho_rho - mean1 * rho_sigma - mean2 * sigma_rho + sigma_sigma

    def _row_terms(self, std: Tensor, data_rms: Tensor, data_mean: Tensor, gradient_rms: Tensor) -> Any:
        return _MomentTerms(data_rms, data_mean, gradient_rms.reciprocal())

    def _versine(self, pair: GaussianPair, data_versine: Tensor, left: Any, right: Any) -> Tensor:
        """One minus the next correlation, from :meth:`_row_terms` of both rows."""
        data_product = left.data_rms * (1 - data_versine) * right.data_rms
        return (
            1 - self._gradient_product(pair, data_product, left.data_mean, right.data_mean) * left.scale * right.scale
        )


@built_in
class CanonicalLink(Family):
    """The family with ρ = 1 and σ = φ. Its moments are 1, E[φ(v)], E[φ(u)] and E[φ(u)φ(v)].

    :param activation: φ, as anything that :class:`~gp_deker.NNGPKernel` accepts.

    Example::

        kernel = DEKERKernel(family=CanonicalLink("gelu"))
    """

    activation: activations.Activation

    def __init__(self, activation: ActivationLike) -> None:
        object.__setattr__(self, "activation", as_activation(activation))

    def rho(self, z: Tensor) -> Tensor:
        return torch.ones_like(z)

    def sigma(self, z: Tensor) -> Tensor:
        return self.activation(z)

    def moments(self, pair: GaussianPair) -> tuple[float, Tensor, Tensor, Tensor]:
        left, right = pair._integrals
        mean1, mean2 = (left.mean, right.mean) if left else map(self.activation.mean, (pair.std1, pair.std2))
        return 1.0, mean2, mean1, self.activation.product(pair)

    @property
    def min_regularization(self) -> float:
        return math.sqrt(self.activation._gain)

    @property
    def _cost(self) -> int:  # type: ignore[override]
        return self.activation._cost + 1

    @property
    def _compile_effort(self) -> float:  # type: ignore[override]
        return self.activation._compile_effort

    def _integrate(self, std: Tensor, *, derivative: bool) -> Integrals:
        integrals = self.activation._integrate(std, derivative=derivative) or Integrals()
        return integrals._replace(mean=self.activation.mean(std))

    def _check_range(self, stds: Sequence[Tensor]) -> None:
        self.activation._check_range(stds)


@built_in
class Linear(CanonicalLink):
    """Gaussian data with a linear mean: σ(z) = z. The moments are 1, 0, 0 and k.

    Example::

        kernel = DEKERKernel(family=Linear())  # or "linear"
    """

    def __init__(self) -> None:
        super().__init__("identity")


@built_in
class Bernoulli(CanonicalLink):
    """Binary data with a logistic mean. The moments are 1, ½, ½ and that of :class:`~gp_deker.activations.Sigmoid`.

    Example::

        kernel = DEKERKernel(family=Bernoulli())  # or "bernoulli"
    """

    def __init__(self) -> None:
        super().__init__("sigmoid")


class _ReLUTerms(NamedTuple):
    """The parts of a row's gradient, scaled so that ``data² - 2·mean·feature + feature² = 1``."""

    data: Tensor
    feature: Tensor
    mean: Tensor
    #: Half of what that sum exceeds 1 by for a row of zeros, where ρ(0)² is ¼ and not ½.
    excess: Tensor


@built_in
class ReLU(Family):
    r"""Gaussian data with mean ``max(z, 0)``: ρ is the step function, with ρ(0) = ½, and σ is the ReLU.

    E[ρ(u)ρ(v)] and E[σ(u)σ(v)] are the moments of :class:`gp_deker.activations.ReLU`, and

    .. math::

        E[\rho(u)\sigma(v)] = \frac{s_2 (1 + \cos\theta)}{\sqrt{8\pi}}

    Example::

        kernel = DEKERKernel(family=ReLU())  # or "relu"
    """

    _homogeneous = True

    def rho(self, z: Tensor) -> Tensor:
        return (1 + z.sign()) / 2

    def sigma(self, z: Tensor) -> Tensor:
        return z.relu()

    def moments(self, pair: GaussianPair) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        relu = activations.ReLU()
        rho_rho = torch.where(_is_zero(pair.std1) | _is_zero(pair.std2), 0.25, relu.derivative_product(pair))
        overlap = 1 - pair.versine / 2
        return rho_rho, relu.mean(pair.std2) * overlap, relu.mean(pair.std1) * overlap, relu.product(pair)

    @property
    def min_regularization(self) -> float:
        return math.sqrt(0.5)

    def _row_terms(self, std: Tensor, data_rms: Tensor, data_mean: Tensor, gradient_rms: Tensor) -> _ReLUTerms:
        scale = math.sqrt(0.5) / gradient_rms
        data = data_rms * scale
        excess = torch.where(_is_zero(std), data.detach().square() / 4, 0.0)
        return _ReLUTerms(data, std * scale, math.sqrt(2 / math.pi) * data_mean * scale, excess)

    def _versine(self, pair: GaussianPair, data_versine: Tensor, left: _ReLUTerms, right: _ReLUTerms) -> Tensor:
        # Each update takes a square root of the versine, so one rounding error in 1 - correlation would grow to
        # percents. Here the moments are arranged in terms that each vanish when the rows coincide.
        feature_gap, mean_gap = left.feature - right.feature, left.mean - right.mean
        mismatch = ((left.data - right.data).square() + feature_gap * (feature_gap - 2 * mean_gap)) / 2
        return (
            (mismatch - (left.excess - right.excess).abs())
            + left.data * right.data * (data_versine + (1 - data_versine) * pair.angle * (1 / math.pi))
            - (left.mean * right.feature + right.mean * left.feature) * pair.versine / 2
            + left.feature * right.feature * pair._versine_after_kink(1.0)
        )


def _is_zero(std: Tensor) -> Tensor:
    return std <= 2 * zero_row_offset(std.dtype)


@built_in
class Erf(Family):
    r"""Gaussian data with mean ``erf(z/√2)``: ρ(z) = √(2/π)·exp(-z²/2), and σ(z) = ρ(z)·erf(z/√2).

    The mixed moments are 0. With :math:`\Delta = (1 + q_1)(1 + q_2) - k^2`:

    .. math::

        E[\rho(u)\rho(v)] &= \frac{2}{\pi\sqrt\Delta} \\
        E[\sigma(u)\sigma(v)] &= \frac{4}{\pi^2\sqrt\Delta}
            \arcsin\frac{k}{\sqrt{(2\Delta - 1 - q_1)(2\Delta - 1 - q_2)}}

    Example::

        kernel = DEKERKernel(family=Erf())  # or "erf"
    """

    def rho(self, z: Tensor) -> Tensor:
        return math.sqrt(2 / math.pi) * torch.exp(-z.square() / 2)

    def sigma(self, z: Tensor) -> Tensor:
        return self.rho(z) * torch.erf(z / math.sqrt(2))

    def moments(self, pair: GaussianPair) -> tuple[Tensor, float, float, Tensor]:
        determinant = pair.variance1 * pair.sine_squared * pair.variance2
        spread = 1 + pair.variance1 + pair.variance2 + determinant
        rho_rho = 2 / math.pi * spread.rsqrt()
        scale = (spread + pair.variance2 + determinant).rsqrt() * (spread + pair.variance1 + determinant).rsqrt()
        return rho_rho, 0.0, 0.0, rho_rho * (2 / math.pi) * torch.asin(pair.covariance * scale)


_NAMED: dict[str, Callable[[], Family]] = {"relu": ReLU, "linear": Linear, "erf": Erf, "bernoulli": Bernoulli}
