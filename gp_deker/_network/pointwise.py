"""The operations without weights that act on each position by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.magnify import Zoom, magnified_versine, squared_separation
from .._numerics.pair import GaussianPair
from .._saved import saved_as
from ..activations._base import Activation, Integrals, Nonlinearity
from .layer import Hyperparameters, Layer, PairState, RowState
from .operation import Operation, OverChannels, Role


class ActivationTerms(NamedTuple):
    """The root mean squares of an activation's input and output."""

    std: Tensor
    rms: Tensor
    integrals: Integrals | None = None


# A homogeneous activation gives the same angle at every scale.
_ANY_SCALE = ActivationTerms(torch.ones(()), torch.ones(()))


@saved_as("activation")
@dataclass(frozen=True)
class Activate(Operation, Layer):
    """``φ(h)``, for a Gaussian h. A homogeneous φ, such as ReLU, acts on the angle alone and needs no row terms."""

    activation: Activation
    #: From its role in one kernel.
    below_trained: bool = False
    magnify: bool = False

    @property
    def is_homogeneous(self) -> bool:
        return self.activation._homogeneous

    @property
    def cost(self) -> int:  # type: ignore[override]
        return self.activation._cost

    def __str__(self) -> str:
        return repr(self.activation)

    def finite(self, units: Tensor) -> Tensor:
        return self.activation(units)

    def layers(self, role: Role) -> list[Layer]:
        return [Activate(self.activation, role.below_trained, role.magnify)]

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, ActivationTerms | None]:
        integrals = self.activation._integrate(state.std, derivative=self.below_trained)
        terms = ActivationTerms(state.std, self.activation._rms(state.std), integrals)
        if state.stays_zero is not None and not self.activation._vanishes_at_zero:
            state = state.never_zero()
        return state._replace(std=terms.rms), None if self.activation._homogeneous else terms

    def pairs(self, state: PairState, left: ActivationTerms | None, right: ActivationTerms | None) -> PairState:
        if left is None or right is None:
            left = right = _ANY_SCALE
        pair = state.pair(left.std, right.std)._with_integrals(left.integrals, right.integrals)
        versine = self.activation._versine(pair, left.rms, right.rms)
        if self.magnify:
            versine = magnified_versine(lambda zoom: self._versine_at(zoom, pair), versine, squared_separation(pair))
        tangent = state.tangent
        if tangent is not None:
            tangent = tangent * self.activation._correlation_slope(pair, left.rms, right.rms)
        return state._replace(versine=versine, coversine=None, tangent=tangent)

    def nonlinearity_inputs(self, terms: ActivationTerms | None) -> Iterator[tuple[Nonlinearity, Tensor]]:
        if terms is not None:
            yield self.activation, terms.std

    def _versine_at(self, zoom: Zoom, pair: GaussianPair) -> Tensor:
        pair = zoom.pair(pair)
        return self.activation._versine(pair, self.activation._rms(pair.std1), self.activation._rms(pair.std2))


@saved_as("scale")
@dataclass(frozen=True)
class Scale(Operation, Layer):
    """``factor·h``."""

    factor: float

    is_linear = True

    def __str__(self) -> str:
        return f"Scale({self.factor:.6g})"

    def finite(self, units: Tensor) -> Tensor:
        return self.factor * units

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state._replace(std=abs(self.factor) * state.std), None


@saved_as("layer norm")
@dataclass(frozen=True)
class Normalize(Operation, Layer):
    """Layer normalisation of a Gaussian h. Its units' mean tends to 0, and their variance to that of one unit."""

    eps: float

    @classmethod
    def from_torch(
        cls, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> OverChannels:
        is_plain = (weight is None or (weight == 1).all()) and (bias is None or not bias.any())
        refusal = (
            "has a gain other than 1 or a shift other than 0. Call its reset_parameters(), and write a common gain as "
            "a product with a number."
        )
        return OverChannels(cls(eps), range(-len(normalized_shape), 0), "" if is_plain else refusal)

    def __str__(self) -> str:
        return f"LayerNorm(eps={self.eps:g})"

    def finite(self, units: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(units, units.shape[-1:], eps=self.eps)

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state._replace(std=state.std * (state.std.square() + self.eps).rsqrt()), None
