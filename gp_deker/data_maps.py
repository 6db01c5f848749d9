"""Data maps for :class:`~gp_deker.DEKERKernel`: random functions Γ that turn an input into data Y = Γ(x).

They are those of Tsuchida and Ong (2023). Below, Q has standard normal entries, v² is the kernel's ``data_variance``
and m its ``data_mean``. The moments are C = E[Y·Y′] and μ = E[Y].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from . import activations
from ._numerics.pair import GaussianPair
from ._support.component import Component, built_in

__all__ = ["RBF", "ArcCos", "DataMap", "Erf", "Linear", "Zero"]

_Normal = Callable[..., Tensor]


class DataMap(Component, ABC):
    """A data map. A subclass gives the moments of one coordinate of Y, as broadcasting torch code, and a sampler.

    The inputs come as the pair ``(q·x, q·x′)`` for a standard normal vector q: its standard deviations are the
    inputs' norms and its covariance is their inner product. An instance must not change once it is in use.

    Example::

        class Noise(DataMap):
            def product(self, inputs, data_variance, data_mean):
                return data_variance * torch.ones_like(inputs.covariance)

            def sample(self, x, size, data_variance, data_mean, normal):
                return data_variance.sqrt() * normal(size).expand(len(x), size)

        gram = DEKERKernel(data_map=Noise())(x_test).to_dense()
    """

    #: The kernel's hyperparameters that the map reads. The others arrive as zeros.
    hyperparameters: ClassVar[tuple[str, ...]] = ("data_variance",)

    _MOMENT_NAMES = ("product",)
    _SHORTCUT_NAMES = ("_homogeneous", "_versine")
    # Whether Γ(c·x) = c·Γ(x) for c > 0.
    _homogeneous = False

    @abstractmethod
    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        """``E[Y·Y′]``."""

    def mean(self, norm: Tensor, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        """``E[Y]`` for an input of this norm. Zero, unless overridden."""
        return torch.zeros_like(norm)

    @abstractmethod
    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        """One draw of Γ, applied to the ``n x D`` inputs: ``n x size``. ``normal(*shape)`` draws standard normals."""

    def _versine(
        self, inputs: GaussianPair, rms1: Tensor, rms2: Tensor, data_variance: Tensor, data_mean: Tensor
    ) -> Tensor:
        """One minus the cosine between Y and Y′."""
        return 1 - self.product(inputs, data_variance, data_mean) * (rms1.reciprocal() * rms2.reciprocal())

    def _is_zero(self, has_variance: bool, has_mean: bool) -> bool:
        """Whether Y vanishes everywhere when the kernel has just these hyperparameters."""
        one = torch.ones(1, dtype=torch.float64, device="cpu")
        return bool(self.product(GaussianPair.identical(one), one * has_variance, one * has_mean) == 0)


@built_in
class Linear(DataMap):
    r"""``v·Qx``.

    .. math::

        C = v^2\, x \cdot x', \qquad \mu = 0

    Example::

        kernel = DEKERKernel(data_map=Linear())  # or "linear"
    """

    _homogeneous = True

    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return data_variance * inputs.covariance

    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        return data_variance.sqrt() * x @ normal(x.size(-1), size)

    def _versine(self, inputs: GaussianPair, *unused_scales: Tensor) -> Tensor:
        return inputs.versine


@built_in
class ArcCos(DataMap):
    r"""``A ⊙ ReLU(Qx)`` with ``A ~ N(m, v²)``. With θ for the angle between the inputs, by Cho and Saul (2009):

    .. math::

        C &= (v^2 + m^2) \frac{\|x\| \|x'\|}{2\pi}\big(\sin\theta + (\pi - \theta)\cos\theta\big) \\
        \mu &= \frac{m \|x\|}{\sqrt{2\pi}}

    Example::

        kernel = DEKERKernel(data_map=ArcCos())  # or "arccos"
    """

    hyperparameters = ("data_variance", "data_mean")
    _homogeneous = True

    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return (data_variance + data_mean.square()) * activations.ReLU().product(inputs)

    def mean(self, norm: Tensor, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return data_mean * activations.ReLU().mean(norm)

    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        return (data_mean + data_variance.sqrt() * normal(size)) * (x @ normal(x.size(-1), size)).relu()

    def _versine(self, inputs: GaussianPair, *unused_scales: Tensor) -> Tensor:
        return activations.ReLU()._versine(inputs)


@built_in
class RBF(DataMap):
    r"""``A ⊙ (cos Qx, sin Qx)`` with ``A ~ N(m, v²)``.

    .. math::

        C = \frac{v^2 + m^2}{2} e^{-\|x - x'\|^2/2}, \qquad \mu = \frac{m}{2} e^{-\|x\|^2/2}

    Example::

        kernel = DEKERKernel(data_map=RBF())  # or "rbf"
    """

    hyperparameters = ("data_variance", "data_mean")

    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return (data_variance + data_mean.square()) / 2 * (1 - RBF._versine(self, inputs))

    def mean(self, norm: Tensor, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return data_mean / 2 * torch.exp(-norm.square() / 2)

    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        phases = x @ normal(x.size(-1), (size + 1) // 2)
        waves = torch.cat([phases.cos(), phases.sin()], dim=-1)[..., :size]
        return (data_mean + data_variance.sqrt() * normal(size)) * waves

    def _versine(self, inputs: GaussianPair, *unused_scales: Tensor) -> Tensor:
        return -torch.expm1(-inputs.squared_distance / 2)


@built_in
class Erf(DataMap):
    r"""``erf(Qx/√2)`` plus noise of variance v² that is the same for all inputs. By Williams (1997):

    .. math::

        C = \frac{2}{\pi}\arcsin\frac{x \cdot x'}{\sqrt{(1 + \|x\|^2)(1 + \|x'\|^2)}} + v^2, \qquad \mu = 0

    Example::

        kernel = DEKERKernel(data_map=Erf())  # or "erf"
    """

    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return activations.Erf().product(inputs._scaled(math.sqrt(0.5))) + data_variance

    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        return torch.erf(x @ normal(x.size(-1), size) / math.sqrt(2)) + data_variance.sqrt() * normal(size)

    def _versine(
        self, inputs: GaussianPair, rms1: Tensor, rms2: Tensor, data_variance: Tensor, data_mean: Tensor
    ) -> Tensor:
        # Below rounding level the Lipschitz bound is closer to the truth than the subtraction's noise.
        bound = inputs.squared_distance / (rms1 * rms2) / math.pi
        subtracted = super()._versine(inputs, rms1, rms2, data_variance, data_mean)
        return inputs._corrected(subtracted, torch.where(bound < torch.finfo(bound.dtype).eps, bound, subtracted))


@built_in
class Zero(DataMap):
    """No data: C = μ = 0. The kernel is then a bias-free NNGP, and ``data_variance`` is ignored.

    Example::

        kernel = DEKERKernel(data_map=Zero())  # or "zero"
    """

    hyperparameters = ()
    _homogeneous = True

    def product(self, inputs: GaussianPair, data_variance: Tensor, data_mean: Tensor) -> Tensor:
        return torch.zeros_like(inputs.versine)

    def sample(self, x: Tensor, size: int, data_variance: Tensor, data_mean: Tensor, normal: _Normal) -> Tensor:
        return x.new_zeros(*x.shape[:-1], size)


_NAMED: dict[str, Callable[[], DataMap]] = {"arccos": ArcCos, "linear": Linear, "rbf": RBF, "erf": Erf, "zero": Zero}
