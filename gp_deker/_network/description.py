"""A network's operations as a graph, with neither its weights nor its hidden widths."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from typing_extensions import Self

from .._saved import saved_as
from ..activations import Activation
from .junctions import Sum
from .norms import Affine
from .operation import Operation
from .pointwise import Activate, Scale
from .preprocessing import Preprocessing
from .spatial import Input, Pool
from .weights import Weights


@saved_as("node")
class Node(NamedTuple):
    operation: Operation
    #: Places among the nodes, before its own.
    sources: tuple[int, ...]
    #: The height and width of its output. A sequence has one row of positions, and a plain vector has one position.
    grid: tuple[int, int] = (1, 1)
    #: The name of the submodule that it came from.
    name: str = ""


@saved_as("network")
@dataclass(frozen=True, eq=False)
class Description:
    """The last node is the output, and reads all the others."""

    nodes: tuple[Node, ...]
    #: ``None`` takes rows of any length.
    input_shape: tuple[int, ...] | None = None
    #: The dimension of that shape which holds the channels.
    channel_axis: int = 0
    #: Whether all that follows the first weights is repeated for ever.
    is_endless: bool = False
    #: What turns a row into the features that the nodes read, unless those are the row itself.
    preprocessing: Preprocessing | None = None

    @classmethod
    def fully_connected(
        cls, activation: Activation, depth: int | float, residual: float, *, biased: bool, injected: bool
    ) -> Self:
        """The network of ``NNGPKernel(depth, activation, residual=residual)``."""
        activate, weights = Activate(activation), Weights(biased, injected)
        nodes = [Node(Input(), ()), Node(Weights(biased), (0,))]
        for _ in range(1 if depth == math.inf else int(depth)):
            below = len(nodes) - 1
            nodes += [Node(activate, (below,)), Node(weights, (below + 1,))]
            if residual:
                nodes += [Node(Scale(residual), (below,)), Node(Sum(), (below + 2, below + 3))]
        return cls(tuple(nodes), is_endless=depth == math.inf)

    def parameterized(self, biased: Sequence[bool], *, is_standard: bool) -> Self:
        """:param biased: For each layer of weights, whether its bias has a variance."""
        layers = zip(self.weights, biased, strict=True)
        return self.changed({place: {"biased": own, "is_standard": is_standard} for place, own in layers})

    def changed(self, fields: Mapping[int, Mapping[str, Any]]) -> Self:
        """With other values of some fields, for the operations at these places."""
        nodes: list[Any] = list(self.nodes)
        for place, own in fields.items():
            nodes[place] = nodes[place]._replace(operation=replace(nodes[place].operation, **own))
        return replace(self, nodes=tuple(nodes))

    @cached_property
    def drawn(self) -> dict[int, dict[str, Any]]:
        """By place, what was read from the values of the module's parameters and differs from its default."""
        changes = (
            {name: value for name in each.drawn if (value := getattr(each, name)) != getattr(type(each), name)}
            for each, *_ in self.nodes
        )
        return {place: own for place, own in enumerate(changes) if own}

    def with_drawn(self, drawn: Mapping[int, Mapping[str, Any]]) -> Self:
        """With this in place of :attr:`drawn`."""
        kinds = {place: type(self.nodes[place].operation) for place in self.drawn}
        defaults = {place: {name: getattr(kind, name) for name in kind.drawn} for place, kind in kinds.items()}
        return self if drawn == self.drawn else self.changed(defaults).changed(drawn)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copies of a kernel share it, and so their schedule and their compiled code.
        return self

    @cached_property
    def weights(self) -> dict[int, Weights]:
        """By their places among the nodes, in the order in which they run."""
        return {place: node.operation for place, node in enumerate(self.nodes) if isinstance(node.operation, Weights)}

    @property
    def names_of_weights(self) -> list[str]:
        """The submodule that each layer of weights came from."""
        return [self.nodes[place].name for place in self.weights]

    @property
    def features(self) -> int:
        """How many the nodes of a module read from."""
        return sum(self.preprocessing.outputs.values()) if self.preprocessing else math.prod(self.input_shape or ())

    def first_weights_before(self, place: int) -> int | None:
        """The weights that read the inputs, if this node's source is only a scaled, shifted or pooled copy of them."""

        def origin(reader: int, passing: Any) -> int:
            source = self.nodes[reader].sources[0]
            return origin(source, passing) if isinstance(self.nodes[source].operation, passing) else source

        weights = origin(place, Affine | Scale | Pool)
        is_first = weights in self.weights and isinstance(self.nodes[origin(weights, Scale | Pool)].operation, Input)
        return weights if is_first else None

    @cached_property
    def last_readers(self) -> dict[int, int]:
        """For each node but the output, the place of the last one that reads it."""
        return {source: place for place, node in enumerate(self.nodes) for source in node.sources}

    @cached_property
    def activations(self) -> list[Activation]:
        return [node.operation.activation for node in self.nodes if isinstance(node.operation, Activate)]

    @cached_property
    def has_positions(self) -> bool:
        return any(node.grid != (1, 1) for node in self.nodes)

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether scaling the inputs and the biases by c > 0 scales the output by c."""
        return self.preprocessing is None and all(node.operation.is_homogeneous for node in self.nodes)

    @cached_property
    def ends_in_readout(self) -> bool:
        """Whether the output is linear in the last weights, and no branch passes them by."""
        return all(node.operation.is_linear for node in self.nodes[max(self.weights) + 1 :])

    def run(self, rows: Tensor, apply_weights: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The ``... x units`` outputs at a finite width, from rows after any preprocessing.

        :param apply_weights: Gets the number of a layer of weights, and what :meth:`Weights.finite` gives.
        """
        results, numbers = dict[int, Tensor](), iter(range(len(self.weights)))
        for place, (operation, sources, *_) in enumerate(self.nodes):
            units = operation.finite(*([results[source] for source in sources] or [rows]))
            results = {source: each for source, each in results.items() if self.last_readers[source] > place}
            if isinstance(operation, Weights):
                units = apply_weights(next(numbers), units) + operation.bias_mean
            results[place] = units
        return units.flatten(rows.dim() - 1)

    def lines(self) -> list[str]:
        """One for each node."""
        lines = []
        for place, (operation, sources, (height, width), _) in enumerate(self.nodes):
            origin = "" if sources in ((), (place - 1,)) else f" of {' and '.join(map(str, sources))}"
            lines.append(f"{operation}{origin}" + ("" if height == width == 1 else f" at {height}x{width}"))
        return lines

    def checksum_of_positions(self) -> str:
        """Tells apart what the lines do not, such as circular and zero padding."""
        places: list[object] = []
        for operation in (node.operation for node in self.nodes):
            places += [operation.features] if isinstance(operation, Input) else []
            for each in operation.maps or ():
                places.append((each.windows, [f"{weight:.6g}" for row in each.weights for weight in row]))
        return f"{zlib.crc32(repr(places).encode()):08x}"
