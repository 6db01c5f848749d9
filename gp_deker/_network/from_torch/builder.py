"""The graph of nodes while it grows, and the conditions under which each kind of node has a limit."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..axis import Maps
from ..description import Description, Node
from ..operation import Operation
from ..pointwise import Activate, Scale
from ..spatial import Input, Pool
from ..sum import Sum
from ..weights import Weights
from .expression import VARIABLE, Expression
from .places import PADDING, ROWS, Units
from .refusals import NoLimitError, Scope


@dataclass
class Content:
    """What a tensor holds: an elementwise function of a node. Views of one tensor share it.

    :param node: ``None`` for the inputs, which become a node once a layer shows what it takes for their channels.
    :param scope: Where the function was last added to.
    """

    node: int | None
    expression: Expression
    scope: Scope


@dataclass(frozen=True)
class Symbol:
    """Stands in for a tensor that depends on the inputs.

    :param numbers: In the shape of the tensor, which of the node's units each element is.
    """

    content: Content
    numbers: Tensor


class _Facts(NamedTuple):
    units: Units
    #: The layers of weights whose outputs reach the node with no other weights in between. The inputs have none.
    roots: frozenset[int]
    is_gaussian: bool


class Builder:
    def __init__(self, input_shape: tuple[int, ...], scope: Scope) -> None:
        self._input_shape, self.scope = input_shape, scope
        self._nodes: list[Node] = []
        self._facts: list[_Facts] = []
        self._applied: dict[tuple[int, Expression], int] = {}

    def value(self, node: int | None, numbers: Tensor) -> Symbol:
        return Symbol(Content(node, VARIABLE, self.scope), numbers)

    def units(self, node: int) -> Units:
        return self._facts[node].units

    def add(self, operation: Operation, sources: tuple[int, ...], units: Units | None = None) -> int:
        """The place of the new node. Its units are those of its first source, unless they are given."""
        place, facts = len(self._nodes), [self._facts[source] for source in sources]
        roots = frozenset[int]().union(*(each.roots for each in facts))
        is_gaussian = bool(roots) and all(each.is_gaussian for each in facts) and not isinstance(operation, Activate)
        if isinstance(operation, Weights):
            roots, is_gaussian = frozenset([place]), True
        units = units or facts[0].units
        self._nodes.append(Node(operation, sources, (units.height, units.width), self.scope.name if sources else ""))
        self._facts.append(_Facts(units, roots, is_gaussian))
        return place

    def add_pool(self, node: int, maps: Maps) -> int:
        if all(each.is_identity for each in maps):
            return node
        return self.add(Pool(maps), (node,), Units(maps[0].targets, maps[1].targets, self.units(node).channels))

    def add_sum(self, one: int, two: int) -> int:
        first, second = self._facts[one], self._facts[two]
        if first.roots & second.roots or not (first.is_gaussian or second.is_gaussian):
            raise NoLimitError(
                "adds branches that are not independent. End all branches but one in a Linear or a convolution."
            )
        return self.add(Sum(), (one, two))

    def add_inputs(self, value: Symbol, numbers: Tensor) -> Symbol:
        """The inputs as a node. Their numbers are ``rows x height x width x channels``, as the result's are."""
        features = torch.Size(self._input_shape).numel()
        if len(numbers) != ROWS or (numbers[0] >= features).any() or (numbers[0] == PADDING).any():
            raise NoLimitError("does not keep one row of the batch in each index of the first dimension. Keep it so.")
        node = self.add(
            Input((numbers.size(1), numbers.size(2)), tuple(numbers[0].flatten().tolist())),
            (),
            Units(*numbers.shape[1:]),
        )
        return Symbol(Content(node, value.content.expression, value.content.scope), self.units(node).numbers())

    def node_of(self, value: Symbol) -> int:
        """The node that holds the value's elementwise function."""
        node, expression = value.content.node, value.content.expression
        assert node is not None
        if (node, expression) not in self._applied:
            current, self.scope = self.scope, value.content.scope
            self._applied[node, expression] = self._apply(node, expression)
            self.scope = current
        return self._applied[node, expression]

    def check_all_channels(self, node: int, channels: Tensor) -> None:
        """Hidden channels are alike, so that any part of them has the same limit. Those of the inputs are not."""
        if not self._facts[node].roots and len(channels.unique()) != self.units(node).channels:
            raise NoLimitError("reads some channels of the pooled inputs. Select them before the pooling.")

    def is_inputs(self, node: int | None) -> bool:
        """Whether no weights have been applied yet."""
        return node is None or not self._facts[node].roots

    def is_gaussian(self, node: int | None) -> bool:
        return node is not None and self._facts[node].is_gaussian

    def finish(self, output: int) -> tuple[Description, list[int]]:
        """The description of the nodes that the output reads, and the places that they had."""
        live = {output}
        for place in range(output, -1, -1):
            live.update(self._nodes[place].sources if place in live else ())
        kept = {place: new for new, place in enumerate(sorted(live))}
        nodes = [self._nodes[place] for place in kept]
        nodes = [node._replace(sources=tuple(kept[source] for source in node.sources)) for node in nodes]
        return Description(tuple(nodes), self._input_shape, self._channel_axis(min(kept))), list(kept)

    def _apply(self, node: int, expression: Expression) -> int:
        if expression.is_boolean():
            raise NoLimitError(f"has the step function {expression} as an activation. Use a steep sigmoid.")
        before, function, after = expression.factored()
        if not (before and after):
            raise NoLimitError("multiplies by zero. Leave that branch out.")
        node = node if before == 1 else self.add(Scale(before), (node,))
        if function is not None:
            try:
                node = self.add(Activate(function.activation()), (node,))
            except ValueError:
                raise NoLimitError(f"computes {function}, which is not finite for all z. Use one that is.") from None
        return node if after == 1 else self.add(Scale(after), (node,))

    def _channel_axis(self, first: int) -> int:
        operation = self._nodes[first].operation
        assert isinstance(operation, Input)
        at_one_position = torch.tensor(operation.features[: self.units(first).channels], device="cpu")
        indices = torch.unravel_index(at_one_position, self._input_shape)
        if len(axes := [axis for axis, index in enumerate(indices) if len(index.unique()) > 1]) == 1:
            return axes[0]
        return 0
