"""The layers of a neural network, each with its rule at infinite width and at finite width."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.angles import Embedding, embed
from .._numerics.magnify import Zoom, magnified_versine, squared_separation
from .._numerics.pair import GaussianPair
from ..activations._base import Activation, Integrals, Nonlinearity
from .layer import Hyperparameters, Layer, PairState, RowState


class FinitePass(NamedTuple):
    """What the layers need from a network of finite width while it computes its output."""

    #: The inputs over the lengthscale and over the root of their number of features.
    inputs: Tensor
    #: The square root of each variance, under the variance's name.
    stds: Mapping[str, float | Tensor]
    #: Applies the network's next matrix of standard normal weights.
    apply_weights: Callable[[Tensor], Tensor]

    def linear(self, parts: list[Tensor], biased: bool) -> Tensor:
        """The next weights, applied to these parts side by side."""
        bias = [self.stds["bias_variance"] * torch.ones_like(self.inputs[..., :1])] if biased else []
        return self.apply_weights(torch.cat([*parts, *bias], dim=-1))


class NetworkLayer(Layer):
    """A layer that also exists at finite width."""

    @abstractmethod
    def finite(self, units: Tensor, network: FinitePass) -> Tensor:
        """The layer's output for ``... x width`` units."""


@dataclass(frozen=True)
class Input:
    """The first layer, ``√(w/D)·W·x + √b·β``. It starts the states from the inputs.

    :param weight_variance: The name of w.
    :param injected: Whether later layers read the input again, with weights of variance ``input_variance``.
    """

    weight_variance: str
    biased: bool
    injected: bool
    trained: bool

    def embed(
        self, x: Tensor, lengthscale: Tensor, hyperparameters: Hyperparameters
    ) -> tuple[Embedding, Embedding | None]:
        scale = lengthscale.reciprocal() / math.sqrt(x.size(-1))

        def through(weight_variance: str) -> Embedding:
            return embed(x, hyperparameters.stds[weight_variance] * scale, hyperparameters.stds.get("bias_variance"))

        return through(self.weight_variance), through("input_variance") if self.injected else None

    def finite(self, network: FinitePass) -> Tensor:
        return network.linear([network.stds[self.weight_variance] * network.inputs], self.biased)


class ActivationTerms(NamedTuple):
    """The root mean squares of an activation's input and output."""

    std: Tensor
    rms: Tensor
    integrals: Integrals | None = None


# A homogeneous activation gives the same angle at every scale.
_ANY_SCALE = ActivationTerms(torch.ones(()), torch.ones(()))


@dataclass(frozen=True)
class Activate(NetworkLayer):
    """``φ(h)``, for a Gaussian h. A homogeneous φ, such as ReLU, acts on the angle alone and needs no row terms.

    :param below_trained: Whether the layers below are trained, so that a tangent kernel passes through.
    :param magnify: Whether to spend three times the work on keeping the digits of tiny versines.
    """

    activation: Activation
    below_trained: bool
    magnify: bool = False

    @property
    def cost(self) -> int:  # type: ignore[override]
        return self.activation._cost

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, ActivationTerms | None]:
        integrals = self.activation._integrate(state.std, derivative=self.below_trained)
        terms = ActivationTerms(state.std, self.activation._rms(state.std), integrals)
        if state.stays_zero is not None and not self.activation._vanishes_at_zero:
            state = state._replace(stays_zero=torch.zeros_like(state.stays_zero))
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

    def finite(self, units: Tensor, network: FinitePass) -> Tensor:
        return self.activation(units)

    def nonlinearity_inputs(self, terms: ActivationTerms | None) -> Iterator[tuple[Nonlinearity, Tensor]]:
        if terms is not None:
            yield self.activation, terms.std

    def _versine_at(self, zoom: Zoom, pair: GaussianPair) -> Tensor:
        pair = zoom.pair(pair)
        return self.activation._versine(pair, self.activation._rms(pair.std1), self.activation._rms(pair.std2))


class SumTerms(NamedTuple):
    """For a sum of two independent parts, each part's standard deviation over the sum's."""

    main: Tensor
    added: Tensor


def add_rows(main_std: Tensor, added_std: Tensor) -> tuple[Tensor, SumTerms]:
    std = torch.hypot(main_std, added_std)
    inverse = std.reciprocal()
    return std, SumTerms(main_std * inverse, added_std * inverse)


def add_pairs(main: PairState, added: PairState | None, left: SumTerms, right: SumTerms) -> PairState:
    """The state of a sum of two independent parts. ``None`` stands for a bias, which is the same for all rows."""
    # This is one minus the weighted correlations, as a sum of non-negative terms so that a tiny result stays accurate.
    weight = left.main * right.main
    mismatch = (left.main - right.main).square() + (left.added - right.added).square()
    versine = torch.add(weight * main.versine, mismatch, alpha=0.5)
    tangent = None if main.tangent is None else weight * main.tangent
    if added is not None:
        weight = left.added * right.added
        versine = torch.addcmul(versine, weight, added.versine)
        if added.tangent is not None:
            tangent = weight * added.tangent if tangent is None else torch.addcmul(tangent, weight, added.tangent)
    return main._replace(versine=versine, coversine=None, tangent=tangent)


@dataclass(frozen=True)
class Dense(NetworkLayer):
    """``√(w/fan_in)·W·h + √b·β + √(g/D)·U·x``, where the bias and the injected input are optional.

    :param trained: Whether the layer's weights add to the tangent kernel.
    """

    biased: bool
    injected: bool
    trained: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, SumTerms | None]:
        std = hyperparameters.stds["weight_variance"] * state.std
        if not (self.biased or self.injected):
            # Later layers divide by it, also after it has underflowed.
            return state._replace(std=std.clamp_min(math.sqrt(torch.finfo(std.dtype).tiny))), None
        assert state.source_std is not None
        std, terms = add_rows(std, state.source_std)
        return state._replace(std=std), terms

    def pairs(self, state: PairState, left: SumTerms | None, right: SumTerms | None) -> PairState:
        if left is not None and right is not None:
            source = PairState(state.source_versine) if self.injected and state.source_versine is not None else None
            state = add_pairs(state, source, left, right)
        if not self.trained:
            return state
        # The layer's own weights add its covariance to the tangent kernel.
        own = 1 - state.versine
        return state._replace(tangent=own if state.tangent is None else own + state.tangent)

    def finite(self, units: Tensor, network: FinitePass) -> Tensor:
        parts = [network.stds["weight_variance"] / math.sqrt(units.size(-1)) * units]
        if self.injected:
            parts.append(network.stds["input_variance"] * network.inputs)
        return network.linear(parts, self.biased)


@dataclass(frozen=True)
class Serial(NetworkLayer):
    """Layers one after another. Its row terms are a tuple with those of each."""

    layers: tuple[NetworkLayer, ...]

    @property
    def cost(self) -> int:  # type: ignore[override]
        return sum(layer.cost for layer in self.layers)

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, tuple[Any, ...]]:
        all_terms = []
        for layer in self.layers:
            state, terms = layer.rows(state, hyperparameters)
            all_terms.append(terms)
        return state, tuple(all_terms)

    def pairs(self, state: PairState, left: tuple[Any, ...], right: tuple[Any, ...]) -> PairState:
        for layer, left_terms, right_terms in zip(self.layers, left, right, strict=True):
            state = layer.pairs(state, left_terms, right_terms)
        return state

    def finite(self, units: Tensor, network: FinitePass) -> Tensor:
        for layer in self.layers:
            units = layer.finite(units, network)
        return units

    def nonlinearity_inputs(self, terms: tuple[Any, ...]) -> Iterator[tuple[Nonlinearity, Tensor]]:
        for layer, own_terms in zip(self.layers, terms, strict=True):
            yield from layer.nonlinearity_inputs(own_terms)


class ResidualTerms(NamedTuple):
    branch: Any
    sum: SumTerms


@dataclass(frozen=True)
class Residual(NetworkLayer):
    """``branch(h) + weight·h``. The branch must end in a layer of weights, which makes the two parts independent."""

    branch: NetworkLayer
    weight: float

    @property
    def cost(self) -> int:  # type: ignore[override]
        return self.branch.cost

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, ResidualTerms]:
        after, branch_terms = self.branch.rows(state, hyperparameters)
        std, sum_terms = add_rows(after.std, self.weight * state.std)
        return after._replace(std=std), ResidualTerms(branch_terms, sum_terms)

    def pairs(self, state: PairState, left: ResidualTerms, right: ResidualTerms) -> PairState:
        return add_pairs(self.branch.pairs(state, left.branch, right.branch), state, left.sum, right.sum)

    def finite(self, units: Tensor, network: FinitePass) -> Tensor:
        # The output layer is narrower than its input, and takes the first units.
        after = self.branch.finite(units, network)
        return after + self.weight * units[..., : after.size(-1)]

    def nonlinearity_inputs(self, terms: ResidualTerms) -> Iterator[tuple[Nonlinearity, Tensor]]:
        return self.branch.nonlinearity_inputs(terms.branch)
