"""From a network's description to a recursion: the usual one if it has no positions, and otherwise the spatial one."""

import functools
import math
from collections import Counter
from dataclasses import replace
from types import UnionType

from .._network.axis import identity_maps
from .._network.description import Description
from .._network.junctions import Junction, Product, Sum
from .._network.layer import Layer
from .._network.norms import Normalize
from .._network.operation import Operation, Role
from .._network.pointwise import Activate, Scale
from .._network.shifts import Absorb
from .._network.spatial import Input
from .._network.weights import FirstWeights, ReadInput, Weights
from .._numerics.sphere import Sphere
from .._support.checks import Train
from .equilibrium import Equilibrium, SettledTangent
from .expansion import expand
from .graph import Graph, Vertex
from .positions.nodes import Chain, Mix, SpatialNode
from .positions.recursion import AnyRecursion, SpatialRecursion
from .recursion import Recursion
from .ties import HoldTies


@functools.lru_cache(maxsize=32)
def recursion_of(
    description: Description, train: Train | None, progress: bool, sphere: Sphere | None = None
) -> AnyRecursion:
    """:param train: The layers whose tangent kernel is wanted, or ``None`` for the NNGP."""
    lowering = _Lowering(*expand(description), train)
    return lowering.without_positions(sphere) if lowering.has_plain_input() else lowering.with_positions(progress)


class _Lowering:
    def __init__(self, description: Description, needs_means: bool, needs_loadings: bool, train: Train | None) -> None:
        self._needs_means, self._needs_loadings = needs_means, needs_loadings
        self._description, self._nodes, self._train = description, description.nodes, train
        places = list(description.weights)
        self._first, self._columns = places[0], {place: column for column, place in enumerate(places)}
        chosen = {None: [], "all": places, "readout": places[-1:]}[train]
        self._trained = {place for place in chosen if not description.weights[place].is_frozen}
        if train is not None and not self._trained:
            raise ValueError(
                "The tangent kernel is zero, since the layers that would train are frozen. Call "
                "module.requires_grad_() before from_module, or use parameterization='ntk'."
            )
        self._is_piecewise_linear = all(each.is_homogeneous for each, *_ in self._nodes if isinstance(each, Activate))
        # A piecewise linear layer never amplifies an error in the correlation. Only the NTK reads the angle itself.
        self._needs_exact_angles = not self._is_piecewise_linear or train == "all" or description.is_endless
        self._is_read_again = any(isinstance(node.operation, Input) for node in self._nodes[self._first :])

    def has_plain_input(self) -> bool:
        """Whether there are no positions, and the first weights read all of the inputs, as any later reader does."""
        description, start, first = self._description, self._nodes[0].operation, self._first
        operations = [node.operation for node in self._nodes]
        return description.input_shape is None or (
            type(start) is Input
            and sorted(start.features) == list(range(description.features))
            and not description.has_positions
            and all(isinstance(each, Scale) for each in operations[1:first])
            and all(source >= first for node in self._nodes[first + 1 :] for source in node.sources)
            and all(each == start for each in operations if isinstance(each, Input))
            and all(each.is_identity for operation in operations for each in operation.maps or ())
            and all(each.is_over_own_channels for each in operations if isinstance(each, Normalize))
            # The first weights tell which rows are tied.
            and self._do_all_follow(Activate, {first})
            and not (self._is_read_again and self._needs_means)
        )

    def without_positions(self, sphere: Sphere | None) -> Recursion:
        description, first = self._description, self._description.weights[self._first]
        layers, close_layers, equilibrium = self._segments(self._trained), None, None
        if description.is_endless:
            # The fixed point forgets the first layer, so the injected input takes its place.
            start = FirstWeights("input_variance", first.biased, injected=False, trained=False)
            (trained,), (frozen,), layers = layers, self._segments(trained=set()), ()
            tangent = {None: None, "readout": trained, "all": SettledTangent(trained)}[self._train]
            equilibrium = Equilibrium(frozen, tangent, cost=6 * trained.cost)
        else:
            before = [node.operation for node in self._nodes[: self._first]]
            factor = math.prod(each.factor for each in before if isinstance(each, Scale))
            injected = any(each.injected for each in description.weights.values())
            is_trained = self._first in self._trained and not first.is_standard
            start = FirstWeights("weight_variance", first.biased, injected, is_trained, factor, self._is_read_again)
            close_layers = None if self._is_piecewise_linear else self._segments(self._trained, magnify=True)
        is_biased_later = not first.biased and any(each.biased for each in description.weights.values())
        return Recursion(
            start,
            layers,
            equilibrium,
            homogeneous=description.is_homogeneous and not is_biased_later,
            needs_exact_angles=self._needs_exact_angles,
            close_layers=close_layers,
            compile_effort=max((each._compile_effort for each in description.activations), default=1.0),
            sphere=sphere,
            needs_loadings=self._needs_loadings,
            stand_in=self.with_positions(progress=False) if self._is_read_again else None,
        )

    def with_positions(self, progress: bool) -> SpatialRecursion:
        readers = Counter(source for node in self._nodes for source in node.sources)
        nodes: list[SpatialNode] = []
        result_of: list[int] = []
        for place, (operation, read, grid, _) in enumerate(self._nodes):
            sources = tuple(result_of[source] for source in read)
            if moves := _moves(operation, sources, grid):
                sources = tuple(range(len(nodes), len(nodes) + len(moves)))
                nodes += moves
            chain = self._chain(place, sources)
            # Without positions there are higher derivatives, which need the linear steps apart from the others.
            goes_on = (
                self._description.has_positions and len(read) == 1 == readers[read[0]] and place not in self._columns
            )
            if chain and goes_on and isinstance(before := nodes[sources[0]], Chain):
                nodes[sources[0]] = _joined(before, chain)
            elif chain:
                nodes.append(chain)
                sources = (len(nodes) - 1,)
            result_of.append(sources[0])
        biases = {place for place, each in self._description.weights.items() if each.biased}
        biased = self._do_all_follow(Activate | Normalize | Absorb, biases)
        return SpatialRecursion(
            tuple(nodes), self._needs_exact_angles, progress, biased, self._needs_means, self._needs_loadings
        )

    def _chain(self, place: int, sources: tuple[int, ...]) -> Chain | None:
        """What a node does after any moves."""
        (operation, _, grid, _), column = self._nodes[place], self._columns.get(place, 0)
        layers = self._layers(place, self._trained, first_column=column)
        if isinstance(operation, Activate) and self._needs_exact_angles:
            layers.insert(0, HoldTies(by_rounding=True))
        graph = Graph.in_series(layers, range(column, column + 1))
        if isinstance(operation, Product):
            return Chain(sources, grid, graph, is_linear=True, trains=False)
        return (
            Chain(sources[:1], grid, graph, operation.is_linear, place in self._trained, sources[1:])
            if layers
            else None
        )

    def _do_all_follow(self, kind: type | UnionType, places: set[int]) -> bool:
        """Whether one of these nodes comes before each operation of this kind."""
        follows: list[bool] = []
        for place, node in enumerate(self._nodes):
            sources = node.sources[:1] if isinstance(node.operation, Normalize) else node.sources
            follows.append(place in places or any(follows[source] for source in sources))
        return all(follows[place] for place, node in enumerate(self._nodes) if isinstance(node.operation, kind))

    def _layers(self, place: int, trained: set[int], magnify: bool = False, first_column: int = 0) -> list[Layer]:
        role = Role(
            self._columns.get(place, 0) - first_column,
            place in trained,
            self._train == "all",
            magnify,
            self._needs_means,
        )
        return self._nodes[place].operation.layers(role)

    def _segments(self, trained: set[int], magnify: bool = False) -> tuple[Layer, ...]:
        """The nodes after the first weights. They are cut where nothing passes by, so that equal pieces share code."""
        vertices = list(Graph.in_series(self._layers(self._first, trained)[1:]).vertices)
        segments, vertex_of = [], {self._first: len(vertices)}
        # The columns of the variances that the present piece reads.
        start, stop = 0 if vertices else 1, 1
        for place, (operation, read, *_) in enumerate(self._nodes[self._first + 1 :], start=self._first + 1):
            sources, layers = tuple(vertex_of[source] for source in read), self._layers(place, trained, magnify, start)
            if isinstance(operation, Activate) and sources != (0,):
                layers.insert(0, HoldTies(by_rounding=False))
            elif isinstance(operation, Input):
                sources, layers = (0,), [ReadInput()]
            for layer in [operation] if isinstance(operation, Junction) else layers:
                vertices.append(Vertex(layer, sources))
                sources = (len(vertices),)
            stop += isinstance(operation, Weights)
            is_passed_by = any(self._description.last_readers[earlier] > place for earlier in vertex_of)
            vertex_of[place] = len(vertices)
            if isinstance(operation, Weights | Sum) and not is_passed_by and Graph(tuple(vertices)).cost:
                segments.append(Graph(tuple(vertices), range(start, stop)))
                vertices, vertex_of, start = [], {place: 0}, stop
        return (*segments, Graph(tuple(vertices), range(start, stop))) if vertices else tuple(segments)


def _moves(operation: Operation, sources: tuple[int, ...], grid: tuple[int, int]) -> list[SpatialNode]:
    """The nodes that bring an operation's pairs of positions together."""
    if isinstance(operation, Input):
        return [operation]
    if isinstance(operation, Product):
        return [Mix((source,), identity_maps(grid), after=sources) for source in sources]
    if isinstance(operation, Sum) or not all(each.is_identity for each in operation.maps or ()):
        return [Mix(sources, operation.maps or identity_maps(grid))]
    return []


def _joined(first: Chain, second: Chain) -> Chain:
    layers = [layer for chain in (first, second) for layer, _ in chain.layers.vertices]
    return replace(
        first, layers=Graph.in_series(layers, first.layers.columns), is_linear=first.is_linear and second.is_linear
    )
