"""A description in the operations that a recursion is made of. What each does depends on the nodes before it."""

from dataclasses import replace
from typing import NamedTuple

from .._network.description import Description, Node
from .._network.junctions import Concatenate, Product, Sum
from .._network.norms import Affine, Normalize
from .._network.operation import Operation
from .._network.pointwise import Activate, Scale
from .._network.shifts import Absorb, ShiftedRays, ShiftedSeries, ShiftedSine
from .._network.spatial import Fold, Input
from .._network.uniform import ActivateUniform, SineOfUniform
from .._network.weights import Weights
from ..activations import Sin
from ..activations._piecewise_linear import has_two_slopes


class Expansion(NamedTuple):
    description: Description
    #: Whether a shift meets units that have a mean of their own.
    needs_means: bool
    #: Whether an activation reads a first layer that is not Gaussian.
    needs_loadings: bool


def expand(description: Description) -> Expansion:
    graph, places = _Expanded(), list[int]()
    for place, node in enumerate(description.nodes):
        operation, sources = node.operation, [places[source] for source in node.sources]
        if isinstance(operation, Weights | Product | Concatenate | Fold):
            sources = [graph.absorbed(source) for source in sources]
        if isinstance(operation, Concatenate):
            # Covariances add as those of independent branches do.
            result, *others = (
                graph.add(Scale(share**0.5), [part], node)
                for share, part in zip(operation.shares, sources, strict=True)
            )
            for other in others:
                result = graph.add(Sum(), [result, other], node)
        elif isinstance(operation, Activate):
            result = graph.add(_activation(description, place, operation, sources[0] in graph.shifted), sources, node)
        else:
            result = graph.add(operation, sources, node)
        if isinstance(operation, Affine) and operation.spread:
            result = graph.add(Absorb(operation.spread), [result], node)
        places.append(result)
    graph.absorbed(places[-1])
    needs_loadings = any(isinstance(node.operation, ActivateUniform) for node in graph.nodes)
    return Expansion(
        replace(description, nodes=tuple(graph.nodes)), bool(graph.shifted & graph.with_mean), needs_loadings
    )


class _Expanded:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: The places of those whose row state may have a shift, and a mean.
        self.shifted, self.with_mean = set[int](), set[int]()
        self._absorbed: dict[int, int] = {}

    def add(self, operation: Operation, sources: list[int], like: Node) -> int:
        is_shifted, has_mean = (not each.isdisjoint(sources) for each in (self.shifted, self.with_mean))
        if isinstance(operation, Normalize) and operation.centres:
            is_shifted = has_mean or (is_shifted and not operation.is_over_own_channels)
        elif isinstance(operation, Activate | Absorb | Input | Weights):
            is_shifted, has_mean = False, not isinstance(operation, Weights)
        place = len(self.nodes)
        self.shifted.update([place] * (is_shifted or operation.shifts))
        self.with_mean.update([place] * has_mean)
        self.nodes.append(like._replace(operation=operation, sources=tuple(sources)))
        return place

    def absorbed(self, place: int) -> int:
        """The node with its shift added."""
        if place in self.shifted and place not in self._absorbed:
            self._absorbed[place] = self.add(Absorb(), [place], self.nodes[place])
        return self._absorbed.get(place, place)


def _activation(description: Description, place: int, usual: Activate, is_shifted: bool) -> Activate:
    activation, first = usual.activation, description.first_weights_before(place)
    if first is not None and ((layer := description.weights[first]).has_uniform_weight or layer.has_uniform_bias):
        is_uniform = (*[layer.has_uniform_weight] * layer.fan_in, layer.has_uniform_bias)
        return (SineOfUniform if type(activation) is Sin else ActivateUniform)(activation, is_uniform=is_uniform)
    if not is_shifted:
        return usual
    if has_two_slopes(activation):
        return ShiftedRays(activation)
    return (ShiftedSine if type(activation) is Sin else ShiftedSeries)(activation)
