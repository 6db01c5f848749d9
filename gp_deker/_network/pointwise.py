"""An activation of a centred Gaussian, and a constant factor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.magnify import Zoom, magnified_versine, squared_separation
from .._numerics.pair import GaussianPair
from .._saved import saved_as
from ..activations._base import Activation, Integrals, Nonlinearity
from .layer import Hyperparameters, Layer, PairState, RowState
from .operation import Operation, Role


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
    gives_mean: bool = False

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
        return [replace(self, below_trained=role.below_trained, magnify=role.magnify, gives_mean=role.needs_means)]

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, ActivationTerms | None]:
        integrals = self.activation._integrate(state.std, derivative=self.below_trained)
        terms = ActivationTerms(state.std, self.activation._rms(state.std), integrals)
        if state.stays_zero is not None and not self.activation._vanishes_at_zero:
            state = state.never_zero()
        mean = self.activation.mean(state.std) if self.gives_mean else None
        return state._replace(std=terms.rms, mean=mean, loadings=None), None if self.activation._homogeneous else terms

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
        return state.scaled(self.factor), None
