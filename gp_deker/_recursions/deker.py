"""The deep equilibrium kernel as a sequence of layers: one that makes the data, and then the updates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._network.layer import DataMoments, Hyperparameters, Layer, PairState, RowState
from .._numerics.angles import Embedding, embed
from .._numerics.magnify import Zoom, magnified_versine, squared_separation
from .._numerics.pair import GaussianPair, safe_sqrt
from .._numerics.sphere import Sphere
from ..activations._base import Integrals, Nonlinearity
from ..data_maps import DataMap
from ..families import Family
from .equilibrium import Equilibrium
from .recursion import Recursion


def deker_recursion(
    family: Family, data_map: DataMap, depth: int | float, biased: bool, sphere: Sphere | None = None
) -> Recursion:
    def layers(updates: int, magnify: bool = False) -> tuple[Layer, ...]:
        return (Data(data_map, magnify and not data_map._homogeneous), *(Update(family, magnify),) * updates)

    infinite = depth == math.inf
    return Recursion(
        Features(biased),
        layers(0 if infinite else int(depth)) if depth else (),
        Equilibrium(Update(family), None, cost=3 * family._cost) if infinite else None,
        homogeneous=family._homogeneous and data_map._homogeneous,
        needs_exact_angles=True,
        close_layers=None if infinite or not depth or family._homogeneous else layers(int(depth), magnify=True),
        compile_effort=family._compile_effort,
        sphere=sphere,
    )


@dataclass(frozen=True)
class Features:
    """The features that SGD starts from: the inputs over the lengthscale, and √b as one more coordinate."""

    biased: bool
    trained = False

    def embed(self, x: Tensor, lengthscale: Tensor, hyperparameters: Hyperparameters) -> tuple[Embedding, None]:
        return embed(x, lengthscale.reciprocal(), hyperparameters.stds.get("bias_variance")), None


class DataTerms(NamedTuple):
    norm: Tensor
    rms: Tensor
    data_variance: Tensor
    data_mean: Tensor


@dataclass(frozen=True)
class Data(Layer):
    """Adds the data that the map makes from the inputs to both states, and leaves the features as they are."""

    data_map: DataMap
    magnify: bool = False
    cost = 1

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, DataTerms]:
        norm, zero = state.std, state.std.new_zeros(())
        variance, mean = (
            hyperparameters.values.get(name, zero).expand_as(norm) for name in ("data_variance", "data_mean")
        )
        data = self._moments(norm, variance, mean)
        at_zero = None if state.stays_zero is None else self._moments(torch.zeros_like(norm), variance, mean)
        return state._replace(data=data, data_at_zero=at_zero), DataTerms(norm, safe_sqrt(data.square), variance, mean)

    def pairs(self, state: PairState, left: DataTerms, right: DataTerms) -> PairState:
        inputs = state.pair(left.norm, right.norm)
        parameters = left.data_variance, left.data_mean
        versine = self.data_map._versine(inputs, left.rms, right.rms, *parameters)

        def versine_at(zoom: Zoom) -> Tensor:
            apart = zoom.pair(inputs)
            rms1, rms2 = (safe_sqrt(self._moments(norm, *parameters).square) for norm in (apart.std1, apart.std2))
            return self.data_map._versine(apart, rms1, rms2, *parameters)

        if self.magnify:
            versine = magnified_versine(versine_at, versine, squared_separation(inputs))
        return state._replace(source_versine=versine)

    def _moments(self, norm: Tensor, variance: Tensor, mean: Tensor) -> DataMoments:
        square = self.data_map.product(GaussianPair.identical(norm), variance, mean)
        return DataMoments(square, self.data_map.mean(norm, variance, mean))


class UpdateTerms(NamedTuple):
    #: Of the features before the update.
    std: Tensor
    #: The record that the family's ``_row_terms`` gives.
    family: Any
    integrals: Integrals | None


@dataclass(frozen=True)
class Update(Layer):
    """One step of SGD: the new features are the likelihood's gradient over the regularization."""

    family: Family
    magnify: bool = False

    @property
    def cost(self) -> int:  # type: ignore[override]
        return self.family._cost

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, UpdateTerms]:
        assert state.data is not None
        rms, family_terms = self._rms_and_terms(state.std, state.data)
        if state.stays_zero is not None and state.data_at_zero is not None:
            # What the first update keeps at zero, all later ones do.
            unmoved = self._gradient_square(torch.zeros_like(rms), state.data_at_zero) == 0
            state = state._replace(stays_zero=state.stays_zero * unmoved, data_at_zero=None)
        terms = UpdateTerms(state.std, family_terms, self.family._integrate(state.std, derivative=False))
        return state._replace(std=rms / hyperparameters.values["regularization"]), terms

    def pairs(self, state: PairState, left: UpdateTerms, right: UpdateTerms) -> PairState:
        assert state.source_versine is not None
        pair = state.pair(left.std, right.std)._with_integrals(left.integrals, right.integrals)
        versine = self.family._versine(pair, state.source_versine, left.family, right.family)
        if self.magnify:
            versine = self._magnified(versine, pair, state.source_versine, left.family, right.family)
        return state._replace(versine=versine, coversine=None)

    def next_std(self, state: RowState, hyperparameters: Hyperparameters) -> Tensor:
        assert state.data is not None
        return safe_sqrt(self._gradient_square(state.std, state.data)) / hyperparameters.values["regularization"]

    def nonlinearity_inputs(self, terms: UpdateTerms) -> Iterator[tuple[Nonlinearity, Tensor]]:
        yield self.family, terms.std

    def _gradient_square(self, std: Tensor, data: DataMoments) -> Tensor:
        return self.family._gradient_product(GaussianPair.identical(std), data.square, data.mean, data.mean)

    def _rms_and_terms(self, std: Tensor, data: DataMoments) -> tuple[Tensor, Any]:
        rms = safe_sqrt(self._gradient_square(std, data))
        return rms, self.family._row_terms(std, safe_sqrt(data.square), data.mean, rms)

    def _magnified(self, versine: Tensor, pair: GaussianPair, data_versine: Tensor, left: Any, right: Any) -> Tensor:
        def versine_at(zoom: Zoom) -> Tensor:
            apart = zoom.pair(pair)
            rms1, rms2 = zoom.values(left.data_rms, right.data_rms)
            mean1, mean2 = zoom.values(left.data_mean, right.data_mean)
            _, one = self._rms_and_terms(apart.std1, DataMoments(rms1.square(), mean1))
            _, two = self._rms_and_terms(apart.std2, DataMoments(rms2.square(), mean2))
            return self.family._versine(apart, zoom.factor * data_versine, one, two)

        data_gap = (left.data_rms - right.data_rms).square() + (left.data_mean - right.data_mean).square()
        separation = squared_separation(pair) + data_versine + data_gap / (left.data_rms * right.data_rms)
        return magnified_versine(versine_at, versine, separation)
