"""From a description to a recursion: the usual one if there are no positions, and otherwise the spatial one."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

from typing_extensions import assert_never

from .._checks import Train
from .._positions.axis import identity_maps
from .._positions.nodes import Chain, Mix, Pixels
from .._positions.nodes import Node as SpatialNode
from .._positions.recursion import AnyRecursion, SpatialRecursion
from .._recursions.layer import Layer
from .._recursions.module_layers import (
    Graph,
    HoldTies,
    ModuleDense,
    ModuleInput,
    Multiply,
    Normalize,
    OwnVariances,
    StandardTangent,
    Vertex,
)
from .._recursions.network_layers import Activate
from .._recursions.recursion import Recursion
from .description import Description, Input, Nonlinear, Norm, Parameterization, Pool, Scale, Sum, Weights


@dataclass(frozen=True)
class Limit:
    """One kernel of a described network. Its two variances have a column for each layer of weights.

    :param biased: For each layer of weights, whether its bias has a variance.
    :param train: The layers whose tangent kernel is wanted, or ``None`` for the NNGP.
    """

    description: Description
    parameterization: Parameterization
    biased: tuple[bool, ...]
    train: Train | None

    @property
    def trains_anything(self) -> bool:
        return any(map(self._trains, self.description.weights))

    @functools.lru_cache(maxsize=32)  # noqa: B019 - A limit holds no tensors.
    def recursion(self, progress: bool) -> AnyRecursion:
        if (factor := self._factor_of_plain_input()) is None:
            return SpatialRecursion(
                self._spatial_nodes(), self._needs_exact_angles, progress, self._are_activations_biased
            )
        first, activations = min(self.description.weights), self.description.activations
        return Recursion(
            ModuleInput(self._variances(first), self._trains(first) and self.parameterization == "ntk", factor),
            self._segments(magnify=False),
            equilibrium=None,
            homogeneous=self.description.is_homogeneous and not any(self.biased),
            needs_exact_angles=self._needs_exact_angles,
            close_layers=None if self._is_piecewise_linear else self._segments(magnify=True),
            compile_effort=max((each._compile_effort for each in activations), default=1.0),
        )

    @property
    def _is_piecewise_linear(self) -> bool:
        return all(activation._homogeneous for activation in self.description.activations)

    @property
    def _needs_exact_angles(self) -> bool:
        return not self._is_piecewise_linear or self.train == "all"

    @property
    def _are_activations_biased(self) -> bool:
        """Whether a bias has come before each of them."""
        nodes, own = self.description.nodes, dict(zip(self.description.weights, self.biased, strict=True))
        has_bias: list[bool] = []
        for place, node in enumerate(nodes):
            has_bias.append(own.get(place, False) or any(has_bias[source] for source in node.sources))
        return all(each for each, node in zip(has_bias, nodes, strict=True) if isinstance(node.operation, Nonlinear))

    def _variances(self, place: int, first_column: int = 0) -> OwnVariances:
        column = list(self.description.weights).index(place)
        return OwnVariances(column - first_column, column - first_column if self.biased[column] else None)

    def _trains(self, place: int) -> bool:
        weights = self.description.weights[place]
        is_chosen = self.train == "all" or (self.train == "readout" and place == max(self.description.weights))
        return is_chosen and (self.parameterization == "ntk" or weights.trains_weight or weights.trains_bias)

    def _layers(self, place: int, magnify: bool = False, first_column: int = 0) -> list[Layer]:
        """What a node does at each position by itself."""
        match operation := self.description.nodes[place].operation:
            case Weights():
                variances, trains = self._variances(place, first_column), self._trains(place)
                if not trains or self.parameterization == "ntk":
                    return [ModuleDense(variances, trains)]
                fan_in = operation.fan_in * operation.trains_weight
                return [ModuleDense(variances, False), StandardTangent(variances, fan_in, operation.trains_bias)]
            case Nonlinear(activation):
                return [Activate(activation, self.train is not None, magnify)]
            case Norm(eps):
                return [Normalize(eps)]
            case Scale(factor):
                return [Multiply(factor)]
            case Input() | Pool() | Sum():
                return []
        assert_never(operation)

    def _factor_of_plain_input(self) -> float | None:
        """If there are no positions, and a single layer of weights reads all of the inputs: what scales them first."""
        nodes, first = self.description.nodes, min(self.description.weights)
        start, *scales = (node.operation for node in nodes[:first])
        later = nodes[first + 1 :]
        is_plain = (
            isinstance(start, Input)
            and sorted(start.features) == list(range(self.description.features))
            and all(node.grid == (1, 1) for node in nodes)
            and all(node.sources and min(node.sources) >= first for node in later)
            and all(each.is_identity for w in self.description.weights.values() for each in w.maps)
            and not any(isinstance(node.operation, Pool) for node in nodes)
        )
        return math.prod(each.factor for each in scales if isinstance(each, Scale)) if is_plain else None

    def _segments(self, magnify: bool) -> tuple[Layer, ...]:
        """The nodes after the first weights. They are cut where nothing passes by, so that each piece is small."""
        nodes, first = self.description.nodes, min(self.description.weights)
        last_read = {source: place for place, node in enumerate(nodes) for source in node.sources}
        segments, vertex_of = [], {first: 0}
        # The columns of the variances that the present piece reads.
        start, stop = 0, 1
        vertices = [Vertex(layer, (0,)) for layer in self._layers(first)[1:]]
        vertex_of[first] = len(vertices)
        for place, node in enumerate(nodes[first + 1 :], start=first + 1):
            sources = tuple(vertex_of[source] for source in node.sources)
            layers: list[Layer | None] = [*self._layers(place, magnify, start)] or [None]
            if isinstance(node.operation, Nonlinear) and sources != (0,):
                layers.insert(0, HoldTies(by_rounding=False))
            for layer in layers:
                vertices.append(Vertex(layer, sources))
                sources = (len(vertices),)
            stop += isinstance(node.operation, Weights)
            is_passed_by = any(last_read[earlier] > place for earlier in vertex_of)
            vertex_of[place] = len(vertices)
            if isinstance(node.operation, Weights | Sum) and not is_passed_by and Graph(tuple(vertices)).cost:
                segments.append(Graph(tuple(vertices), range(start, stop)))
                vertices, vertex_of, start = [], {place: 0}, stop
        return (*segments, Graph(tuple(vertices), range(start, stop))) if vertices else tuple(segments)

    def _spatial_nodes(self) -> tuple[SpatialNode, ...]:
        readers = Counter(source for node in self.description.nodes for source in node.sources)
        # Without positions there are higher derivatives, which need the linear steps apart from the others.
        has_positions = any(node.grid != (1, 1) for node in self.description.nodes)
        nodes: list[SpatialNode] = []
        result_of: list[int] = []
        for place, node in enumerate(self.description.nodes):
            operation, sources = node.operation, tuple(result_of[source] for source in node.sources)
            if isinstance(operation, Input):
                nodes.append(Pixels(node.grid, operation.features))
            elif isinstance(operation, Sum):
                nodes.append(Mix(sources, identity_maps(node.grid)))
            elif isinstance(operation, Pool | Weights) and not all(each.is_identity for each in operation.maps):
                nodes.append(Mix(sources, operation.maps))
                sources = (len(nodes) - 1,)
            if layers := self._layers(place):
                if isinstance(operation, Nonlinear) and self._needs_exact_angles:
                    layers.insert(0, HoldTies(by_rounding=True))
                is_linear = isinstance(operation, Weights | Scale)
                trains = isinstance(operation, Weights) and self._trains(place)
                chain = Chain((sources[0],), node.grid, Graph.in_series(layers), is_linear, trains)
                before = nodes[sources[0]]
                goes_on = has_positions and readers[node.sources[0]] == 1 and not isinstance(operation, Weights)
                if isinstance(before, Chain) and goes_on:
                    nodes[sources[0]] = _joined(before, chain)
                    result_of.append(sources[0])
                    continue
                nodes.append(chain)
            result_of.append(len(nodes) - 1)
        return tuple(nodes)


def _joined(first: Chain, second: Chain) -> Chain:
    layers = [layer for chain in (first, second) for layer, _ in chain.layers.vertices if layer is not None]
    return replace(first, layers=Graph.in_series(layers), is_linear=first.is_linear and second.is_linear)
