"""Several layers and junctions as one layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .._network.junctions import Junction
from .._network.layer import Hyperparameters, Layer, PairState, RowState
from ..activations._base import Nonlinearity


class Vertex(NamedTuple):
    layer: Layer | Junction
    #: 0 is the graph's input, and i is the result of its i-th vertex, counting from 1.
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Graph(Layer):
    """Its row terms are a tuple with those of each vertex."""

    vertices: tuple[Vertex, ...]
    #: Those of the kernel's variances that it reads, if not all. Its layers count theirs from the first of these.
    columns: range | None = field(default=None, compare=False)

    @classmethod
    def in_series(cls, layers: Sequence[Layer | Junction], columns: range | None = None) -> "Graph":
        return cls(tuple(Vertex(layer, (source,)) for source, layer in enumerate(layers)), columns)

    @property
    def cost(self) -> int:  # type: ignore[override]
        return sum(layer.cost for layer, _ in self.vertices)

    @property
    def stays_eager(self) -> bool:  # type: ignore[override]
        return any(layer.stays_eager for layer, _ in self.vertices)

    def select(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        columns = self.columns
        return hyperparameters if columns is None else hyperparameters.columns(columns.start, len(columns))

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, tuple[Any, ...]]:
        states, all_terms = [state], []
        for layer, sources in self.vertices:
            arguments: list[Any] = [*(states[source] for source in sources), hyperparameters]
            state, terms = layer.rows(*arguments)
            states.append(state)
            all_terms.append(terms)
        return state, tuple(all_terms)

    def pairs(self, state: PairState, left: tuple[Any, ...], right: tuple[Any, ...]) -> PairState:
        states: list[Any] = [state]
        for (layer, sources), *terms in zip(self.vertices, left, right, strict=True):
            states.append(layer.pairs(*(states[source] for source in sources), *terms))
        return states[-1]

    def nonlinearity_inputs(self, terms: tuple[Any, ...]) -> Iterator[tuple[Nonlinearity, Tensor]]:
        for (layer, _), own_terms in zip(self.vertices, terms, strict=True):
            if isinstance(layer, Layer):
                yield from layer.nonlinearity_inputs(own_terms)
