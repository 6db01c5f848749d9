"""The layers that a torch module's limit needs besides a fully connected network's, and a graph to join them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.angles import Embedding
from .._numerics.plain import with_value
from ..activations._base import Nonlinearity
from .layer import Hyperparameters, Layer, PairState, RowState
from .network_layers import Dense, Input, SumTerms, add_pairs, add_rows
from .ties import hold_ties

# A covariance that is a sum over taps and channels is off by a few roundings.
_ROUNDINGS_OF_A_SUM = 8


class OwnVariances(NamedTuple):
    """Which columns of the kernel's two variances belong to one layer of weights."""

    weight_variance: int
    bias_variance: int | None

    @property
    def biased(self) -> bool:
        return self.bias_variance is not None

    def select(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        columns = {name: column for name, column in self._asdict().items() if column is not None}
        return Hyperparameters(
            *({name: each[name].narrow(-1, column, 1) for name, column in columns.items()} for each in hyperparameters)
        )


@dataclass(frozen=True)
class ModuleInput:
    """An :class:`Input` with variances of its own, which reads the inputs times a factor."""

    variances: OwnVariances
    trained: bool
    factor: float

    @property
    def biased(self) -> bool:
        return self.variances.biased

    def embed(
        self, x: Tensor, lengthscale: Tensor, hyperparameters: Hyperparameters
    ) -> tuple[Embedding, Embedding | None]:
        layer = Input("weight_variance", self.biased, injected=False, trained=self.trained)
        return layer.embed(x, lengthscale / self.factor, self.variances.select(hyperparameters))


@dataclass(frozen=True)
class ModuleDense(Layer):
    """A :class:`Dense` with variances of its own."""

    variances: OwnVariances
    trained: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, SumTerms | None]:
        own = self.variances.select(hyperparameters)
        after, terms = self._dense.rows(state._replace(source_std=own.stds.get("bias_variance")), own)
        state = state._replace(std=after.std)
        return _never_zero(state) if self.variances.biased else state, terms

    def pairs(self, state: PairState, left: SumTerms | None, right: SumTerms | None) -> PairState:
        return self._dense.pairs(state, left, right)

    @property
    def _dense(self) -> Dense:
        return Dense(self.variances.biased, injected=False, trained=self.trained)


class StandardTerms(NamedTuple):
    gain: Tensor
    #: The constant part over the row's std, and one over that std.
    constant: Tensor | None = None
    inverse_std: Tensor | None = None


@dataclass(frozen=True)
class StandardTangent(Layer):
    """What the layer of weights before it adds to the tangent kernel in the standard parameterisation.

    With that layer's covariance K, this is ``fan_in·(K - b)/w``, and 1 for a bias.

    :param fan_in: 0 if the weights are frozen.
    """

    variances: OwnVariances
    fan_in: int
    trains_bias: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, StandardTerms]:
        own = self.variances.select(hyperparameters).values
        gain = (self.fan_in / own["weight_variance"]).expand_as(state.std)
        if not (self.trains_bias or self.variances.biased):
            return state, StandardTerms(gain)
        constant, inverse = float(self.trains_bias) - gain * own.get("bias_variance", 0.0), state.std.reciprocal()
        return _never_zero(state), StandardTerms(gain, constant * inverse, inverse)

    def pairs(self, state: PairState, left: StandardTerms, right: StandardTerms) -> PairState:
        own = left.gain * (1 - state.versine)
        if left.constant is not None and right.inverse_std is not None:
            own = torch.addcmul(own, left.constant, right.inverse_std)
        return state._replace(tangent=own if state.tangent is None else own + state.tangent)


class _KeepsAngles(Layer):
    def pairs(self, state: PairState, left: None, right: None) -> PairState:
        return state


@dataclass(frozen=True)
class Multiply(_KeepsAngles):
    """``factor·h``."""

    factor: float

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state._replace(std=abs(self.factor) * state.std), None


@dataclass(frozen=True)
class Normalize(_KeepsAngles):
    """Layer normalisation of a Gaussian h. Its units' mean tends to 0, and their variance to that of one unit."""

    eps: float

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state._replace(std=state.std * (state.std.square() + self.eps).rsqrt()), None


@dataclass(frozen=True)
class HoldTies(Layer):
    """Goes before an activation that would amplify a rounding error at correlation ±1.

    :param by_rounding: Whether to take all that is within rounding of ±1 for ±1, as for equal patches of two images.
    """

    by_rounding: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state, None

    def pairs(self, state: PairState, left: None, right: None) -> PairState:
        state = hold_ties(state)
        if not self.by_rounding:
            return state
        versine, margin = state.versine, _ROUNDINGS_OF_A_SUM * torch.finfo(state.versine.dtype).eps
        held = versine.masked_fill(versine < margin, 0).masked_fill(versine > 2 - margin, 2)
        return state._replace(versine=held if state.plain is None else with_value(versine, held))


class Vertex(NamedTuple):
    #: ``None`` adds two independent sources.
    layer: Layer | None
    #: 0 is the graph's input, and i is the result of its i-th vertex, counting from 1.
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Graph(Layer):
    """Layers and sums, each of which reads earlier ones. Its row terms are a tuple with those of each."""

    vertices: tuple[Vertex, ...]
    #: Those of the kernel's variances that it reads, if not all. Its layers count theirs from the first of these.
    columns: range | None = field(default=None, compare=False)

    @classmethod
    def in_series(cls, layers: Sequence[Layer]) -> "Graph":
        return cls(tuple(Vertex(layer, (source,)) for source, layer in enumerate(layers)))

    @property
    def cost(self) -> int:  # type: ignore[override]
        return sum(layer.cost for layer, _ in self.vertices if layer is not None)

    def select(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        if (columns := self.columns) is None:
            return hyperparameters
        kept = [each if columns else {} for each in hyperparameters]
        return Hyperparameters(
            *({name: t.narrow(-1, columns.start, len(columns)) for name, t in each.items()} for each in kept)
        )

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, tuple[Any, ...]]:
        states, all_terms = [state], []
        for layer, sources in self.vertices:
            inputs = [states[source] for source in sources]
            state, terms = _sum_of_rows(*inputs) if layer is None else layer.rows(inputs[0], hyperparameters)
            states.append(state)
            all_terms.append(terms)
        return state, tuple(all_terms)

    def pairs(self, state: PairState, left: tuple[Any, ...], right: tuple[Any, ...]) -> PairState:
        states = [state]
        for (layer, sources), *terms in zip(self.vertices, left, right, strict=True):
            first, last = states[sources[0]], states[sources[-1]]
            states.append(add_pairs(first, last, *terms) if layer is None else layer.pairs(first, *terms))
        return states[-1]

    def nonlinearity_inputs(self, terms: tuple[Any, ...]) -> Iterator[tuple[Nonlinearity, Tensor]]:
        for (layer, _), own_terms in zip(self.vertices, terms, strict=True):
            if layer is not None:
                yield from layer.nonlinearity_inputs(own_terms)


def _sum_of_rows(one: RowState, two: RowState) -> tuple[RowState, SumTerms]:
    std, terms = add_rows(one.std, two.std)
    stays_zero = None if one.stays_zero is None or two.stays_zero is None else one.stays_zero * two.stays_zero
    return one._replace(std=std, stays_zero=stays_zero), terms


def _never_zero(state: RowState) -> RowState:
    return state if state.stays_zero is None else state._replace(stays_zero=torch.zeros_like(state.stays_zero))
