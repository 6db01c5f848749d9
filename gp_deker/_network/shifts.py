"""What becomes of a shift, such as a bias's mean: an activation takes it in, or it is added to the covariance."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair, safe_sqrt
from ..activations import Elementwise
from ..activations._base import Integrals, Nonlinearity
from ..activations._piecewise_linear import _TwoSlopes, has_two_slopes
from ..activations._shifted import Cut, own_moments, products
from .layer import Hyperparameters, Layer, PairState, RowState
from .norms import mean_square
from .operation import Operation
from .pointwise import Activate


class AbsorbTerms(NamedTuple):
    """Each over the new std."""

    old_std: Tensor
    old_mean: Tensor
    mean: Tensor
    spread: Tensor


@dataclass(frozen=True)
class Absorb(Operation, Layer):
    """Adds the shift to the units. The covariance loses the product of the old means, and gains that of the new.

    :param spread: That of an :class:`Affine` just before it.
    """

    spread: float = 0.0

    def __str__(self) -> str:
        return "Absorb"

    def finite(self, units: Tensor) -> Tensor:
        return units

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, AbsorbTerms]:
        old_mean = state.or_zeros(state.mean)
        mean = old_mean if state.shift is None else old_mean + state.shift
        std = _resolved(mean_square(state) + self.spread**2, state.std)
        terms = AbsorbTerms(state.std / std, old_mean / std, mean / std, self.spread / std)
        return state._replace(std=std, mean=mean, shift=None, loadings=None), terms

    def pairs(self, state: PairState, left: AbsorbTerms, right: AbsorbTerms) -> PairState:
        gaps = AbsorbTerms(*((one - two).square() for one, two in zip(left, right, strict=True)))
        weight = left.old_std * right.old_std
        versine = weight * state.versine + (gaps.old_std - gaps.old_mean + gaps.mean + gaps.spread) / 2
        tangent = None if state.tangent is None else weight * state.tangent
        return state._replace(versine=versine, coversine=None, tangent=tangent)


class OwnMoments(NamedTuple):
    """``E[φ]`` and ``E[φ²]``, and the row terms that the moments of pairs need."""

    mean: Tensor
    square: Tensor
    terms: Any


class MomentTerms(NamedTuple):
    std: Tensor
    rms: Tensor
    own: Any


class ActivateOther(Activate):
    """An activation whose input is no centred Gaussian, so that its own moments do not apply."""

    is_homogeneous = False

    @abstractmethod
    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Any) -> OwnMoments: ...

    @abstractmethod
    def _products(self, pair: GaussianPair, left: Any, right: Any, slopes: bool) -> tuple[Tensor, Tensor | None]:
        """``E[φ(u)·φ(v)]``, and ``E[φ′(u)·φ′(v)]`` if ``slopes`` asks for it."""

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, Any]:
        mean, square, own = self._own_moments(state.std, state.or_zeros(state.shift), state.loadings)
        terms = MomentTerms(state.std, _resolved(square, state.std), own)
        if not self.activation._vanishes_at_zero:
            state = state.never_zero()
        return state._replace(std=terms.rms, mean=mean, shift=None, loadings=None), terms

    def pairs(self, state: PairState, left: Any, right: Any) -> PairState:
        pair = state.pair(left.std, right.std)
        product, slopes = self._products(pair, left.own, right.own, state.tangent is not None)
        versine, tangent = 1 - product / left.rms / right.rms, None
        if state.tangent is not None and slopes is not None:
            tangent = state.tangent * slopes * (left.std / left.rms) * (right.std / right.rms)
            if state.plain is not None and has_two_slopes(self.activation) and self.activation._kink:
                state.plain.has_cusp = True
        # Of a unit that is nearly always off, the moments are rounding errors.
        return state._replace(versine=pair._corrected(versine, versine.clamp(0, 2)), coversine=None, tangent=tangent)

    def nonlinearity_inputs(self, terms: Any) -> Iterator[tuple[Nonlinearity, Tensor]]:
        return iter(())


class ShiftedRays(ActivateOther):
    """A piecewise linear activation of a Gaussian with a mean."""

    activation: _TwoSlopes
    cost = 24

    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Any) -> OwnMoments:
        cut = Cut.of(shift, std)
        return OwnMoments(*own_moments(self.activation._left_slope, cut, std), cut)

    def _products(self, pair: GaussianPair, left: Cut, right: Cut, slopes: bool) -> tuple[Tensor, Tensor]:
        return products(self.activation._left_slope, pair, left, right)


class ShiftedSine(ActivateOther):
    """By ``sin(u + c) = sin u·cos c + cos u·sin c``. Its row terms are ``(cos c, sin c)``."""

    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Any) -> OwnMoments:
        own = shift.cos(), shift.sin()
        square, _ = self._products(GaussianPair.identical(std), own, own, slopes=False)
        return OwnMoments(torch.exp(-std.square() / 2) * own[1], square, own)

    def _products(self, pair: GaussianPair, left: Any, right: Any, slopes: bool) -> tuple[Tensor, Tensor]:
        of_sines, of_cosines = self.activation.product(pair), self.activation.derivative_product(pair)
        cosines, sines = (one * two for one, two in zip(left, right, strict=True))
        return of_sines * cosines + of_cosines * sines, of_cosines * cosines + of_sines * sines


class ShiftedSeries(ActivateOther):
    """Any other activation of a Gaussian with a mean, by the Hermite series of ``φ(· + mean)``."""

    @cached_property
    def _series(self) -> Elementwise:
        return self.activation if isinstance(self.activation, Elementwise) else Elementwise(self.activation)

    @property
    def cost(self) -> int:  # type: ignore[override]
        return self._series._cost

    def _own_moments(self, std: Tensor, shift: Tensor, loadings: Any) -> OwnMoments:
        def coefficients(function: Callable[[Tensor], Tensor]) -> Tensor:
            return self._series._coefficients(lambda z: function(z + shift), std[..., 0])

        series, slopes = (
            coefficients(self._series),
            coefficients(self._series._derivative) if self.below_trained else None,
        )
        return OwnMoments(series[..., :1], series.square().sum(-1, keepdim=True), Integrals(None, series, slopes))

    def _products(self, pair: GaussianPair, left: Any, right: Any, slopes: bool) -> tuple[Tensor, Tensor | None]:
        pair = pair._with_integrals(left, right)
        return self._series.product(pair), self._series.derivative_product(pair) if slopes else None

    def nonlinearity_inputs(self, terms: Any) -> Iterator[tuple[Nonlinearity, Tensor]]:
        yield self._series, terms.std


def _resolved(square: Tensor, scale: Tensor) -> Tensor:
    """The root of a mean square that was found by subtraction from numbers of this scale."""
    return safe_sqrt(torch.maximum(square, (torch.finfo(scale.dtype).eps * scale).square()))
