"""The graph of nodes while it grows, and the conditions under which each kind of node has a limit."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..axis import Maps
from ..description import Description, Node
from ..junctions import Concatenate, Product
from ..norms import Affine, Normalize
from ..operation import Operation
from ..pointwise import Activate, Scale
from ..preprocessing import Recorded
from ..spatial import Fold, Input, Pool, Tokens
from ..weights import Weights
from .expression import VARIABLE, Expression
from .places import PADDING, ROWS, Units
from .refusals import NOT_GAUSSIAN, NoLimitError, Scope
from .symbols import Content, Symbol
from .tape import Tape

_NOT_GAUSSIAN_AFTER = Activate, Concatenate, Fold, Product


class _Facts(NamedTuple):
    units: Units
    #: The layers of weights whose outputs reach the node with no other weights in between. The inputs have none.
    roots: frozenset[int]
    is_gaussian: bool
    #: Whether any of its channels have the limit of all. That is so for hidden ones, and not for those of the inputs.
    are_alike: bool
    #: Whether its channels have different gains or shifts.
    is_uneven: bool
    #: For a concatenation, the node that each channel comes from.
    parts: Tensor | None = None


class Builder:
    """A concatenation stays at the top: whatever comes between it and the next weights is applied to each part."""

    def __init__(self, rows: Tensor, scope: Scope) -> None:
        self._input_shape, self.scope, self.tape = tuple(rows.shape[1:]), scope, Tape(rows)
        self.nodes: list[Node] = []
        self._facts: list[_Facts] = []
        self._applied: dict[tuple[int, Expression], int] = {}
        #: What each node of inputs reads.
        self._read: dict[int, Recorded] = {}

    def value(self, node: int | None, numbers: Tensor) -> Symbol:
        return Symbol(Content(node, VARIABLE, self.scope), numbers)

    def inputs(self, recorded: Recorded) -> Symbol:
        return Symbol(Content(None, VARIABLE, self.scope, recorded.block), recorded.numbers)

    def recorded(self, value: Symbol) -> Recorded:
        """A value that no weights have been applied to, on the tape."""
        node, expression = value.content.node, value.content.expression
        recorded = Recorded(value.content.block if node is None else self._on_tape(node).block, value.numbers)
        return recorded if expression == VARIABLE else self.tape.add(expression, recorded)

    def units(self, node: int) -> Units:
        return self._facts[node].units

    def parts(self, node: int) -> Tensor:
        """For each channel, the node that it comes from. That is the node itself unless it is a concatenation."""
        parts = self._facts[node].parts
        return torch.full((self.units(node).channels,), node, device="cpu") if parts is None else parts

    def add(self, operation: Operation, source: int) -> int:
        """The place of a new node that keeps the channels of its source."""
        if (parts := self._facts[source].parts) is not None:
            return self.join(for_each(parts, partial(self.add, operation)))
        below = self.nodes[source]
        if isinstance(below.operation, Fold) and type(operation) in (Activate, Affine, Scale):
            return self.add(below.operation, self.add(operation, *below.sources))
        if isinstance(operation, Activate) and self.is_inputs(source):
            return self._add_input(self.tape.add("finite", operation, self._on_tape(source)))
        if isinstance(operation, Activate) and not self.is_gaussian(source):
            raise NoLimitError(NOT_GAUSSIAN)
        return self.add_node(operation, (source,))

    def add_node(
        self, operation: Operation, sources: tuple[int, ...], channels: int = 0, *, is_uneven: bool = False
    ) -> int:
        """Just this node, with the channels of its first source unless their number is given."""
        place, facts = len(self.nodes), [self._facts[source] for source in sources]
        if any(each.is_uneven for each in facts) and not (operation.maps or isinstance(operation, Scale | Concatenate)):
            raise NoLimitError("comes after gains or shifts that differ between channels. Let a Linear come first.")
        grid = operation.grid if isinstance(operation, Input) else facts[0].units[:2]
        grid = grid if operation.maps is None else (operation.maps[0].targets, operation.maps[1].targets)
        units = Units(*grid, channels or facts[0].units.channels)
        if isinstance(operation, Weights | Input):
            is_hidden = isinstance(operation, Weights)
            own = _Facts(units, frozenset([place] * is_hidden), is_hidden, are_alike=is_hidden, is_uneven=False)
        else:
            # In the limit, the other parts of a norm only give it constants.
            facts = facts[:1] if isinstance(operation, Normalize) else facts
            roots = frozenset[int]().union(*(each.roots for each in facts))
            # No channel of these is independent of the others.
            roots |= {place} if isinstance(operation, Product) or (len(sources) > 1 and not roots) else set()
            is_gaussian = all(each.is_gaussian for each in facts) and not isinstance(operation, _NOT_GAUSSIAN_AFTER)
            are_alike = all(each.are_alike for each in facts) and not (is_uneven or isinstance(operation, Fold))
            is_any_uneven = is_uneven or any(each.is_uneven for each in facts)
            own = _Facts(units, roots, is_gaussian and not is_uneven, are_alike, is_any_uneven)
        self.nodes.append(Node(operation, sources, grid, self.scope.name if sources else ""))
        self._facts.append(own)
        return place

    def add_pool(self, node: int, maps: Maps) -> int:
        return node if all(each.is_identity for each in maps) else self.add(Pool(maps), node)

    def join(self, parts: Tensor) -> int:
        """The concatenation that has these :meth:`parts`."""
        sources, counts = parts.unique(return_counts=True)
        shares = tuple(count / len(parts) for count in counts.tolist())
        place = self.add_node(Concatenate(shares), tuple(sources.tolist()), len(parts))
        self._facts[place] = self._facts[place]._replace(parts=parts)
        return place

    def with_parts(self, node: int, channels: Tensor, parts: Tensor) -> int:
        """A node with the same units, in which these channels come from these nodes. No tensor holds any others."""
        if self._facts[node].parts is None and len(parts.unique()) == 1:
            return int(parts[0])
        return self.join(parts[:1].repeat(self.units(node).channels).index_put_((channels,), parts))

    def read_channels(self, node: int, channels: Tensor) -> int:
        """What weights that read these channels of the node see."""
        self.check_all_channels(node, channels)
        if self._facts[node].parts is None:
            return node
        parts = self.parts(node)[channels]
        return int(parts[0]) if len(parts.unique()) == 1 else self.join(parts)

    def add_inputs(self, value: Symbol, numbers: Tensor) -> Symbol:
        """The inputs as a node. Their numbers are ``rows x height x width x channels``, as the result's are."""
        node = self._add_input(Recorded(value.content.block, numbers))
        return Symbol(Content(node, value.content.expression, value.content.scope), self.units(node).numbers())

    def add_tokens(self, ids: Recorded, size: int, padding: int | None) -> int:
        return self._add_input(ids, partial(Tokens, size=size, padding=padding))

    def node_of(self, value: Symbol) -> int:
        """The node that holds the value's elementwise function."""
        node, expression = value.content.node, value.content.expression
        assert node is not None
        if (node, expression) not in self._applied:
            current, self.scope = self.scope, value.content.scope
            self._applied[node, expression] = self._apply(node, expression)
            self.scope = current
        return self._applied[node, expression]

    def straightened(self, value: Symbol) -> Symbol:
        """Takes ``a·h + b`` for a gain and a shift, which unlike an activation keep a Gaussian Gaussian."""
        node, expression = value.content.node, value.content.expression
        if node is None or (line := expression.line()) is None or not (line.slope and line.intercept):
            return value
        return self.value(self.add(Affine(gain=line.slope, shift=line.intercept), node), value.numbers)

    def check_all_channels(self, node: int, channels: Tensor) -> None:
        """Of a part whose channels are not alike, a layer has to read all or none."""
        if self._facts[node].are_alike:
            return
        parts = self.parts(node)
        for part, count in zip(*parts[channels.unique()].unique(return_counts=True), strict=True):
            if not self._facts[part].are_alike and count != (parts == part).sum():
                raise NoLimitError(
                    "reads only some of the channels of the inputs, of a flattened part or of uneven gains. Select "
                    "them earlier."
                )

    def is_concatenation(self, node: int | None) -> bool:
        return node is not None and self._facts[node].parts is not None

    def are_alike(self, node: int) -> bool:
        return self._facts[node].are_alike

    def roots(self, node: int) -> frozenset[int]:
        return self._facts[node].roots

    def is_inputs(self, node: int | None) -> bool:
        """Whether no weights have been applied yet."""
        return node is None or not self._facts[node].roots

    def is_gaussian(self, node: int | None) -> bool:
        return node is not None and self._facts[node].is_gaussian

    def finish(self, output: int) -> tuple[Description, list[int]]:
        """The description of the nodes that the output reads, and the places that they had."""
        live = {output}
        for place in range(output, -1, -1):
            live.update(self.nodes[place].sources if place in live else ())
        kept = {place: new for new, place in enumerate(sorted(live))}
        read = {place: recorded.block for place, recorded in self._read.items() if place in live}
        preprocessing, nodes = self.tape.finish(set(read.values())), []
        for place in kept:
            node = self.nodes[place]
            if preprocessing and place in read and isinstance(node.operation, Input):
                start = sum(size for block, size in preprocessing.outputs.items() if block < read[place])
                features = tuple(start + each for each in node.operation.features)
                node = node._replace(operation=replace(node.operation, features=features))
            nodes.append(node._replace(sources=tuple(kept[source] for source in node.sources)))
        axis = self._channel_axis(min(read))
        return Description(tuple(nodes), self._input_shape, axis, preprocessing=preprocessing), list(kept)

    def _add_input(self, recorded: Recorded, kind: Callable[..., Input] = Input) -> int:
        numbers, features = recorded.numbers, self.tape.blocks[recorded.block].size(1)
        if len(numbers) != ROWS or (numbers[0] >= features).any() or (numbers[0] == PADDING).any():
            raise NoLimitError("does not keep one row of the batch in each index of the first dimension. Keep it so.")
        node = self.add_node(kind(tuple(numbers.shape[1:3]), tuple(numbers[0].flatten().tolist())), (), numbers.size(3))
        self._read[node] = recorded
        return node

    def _on_tape(self, node: int) -> Recorded:
        """The units of a node that no weights come before."""
        if node in self._read:
            return self.tape.add("clone", self._read[node])
        operation, (source,), *_ = self.nodes[node]
        return self.tape.add("finite", operation, self._on_tape(source))

    def _apply(self, node: int, expression: Expression) -> int:
        if expression.is_boolean():
            raise NoLimitError(f"has the step function {expression} as an activation. Use a steep sigmoid.")
        before, function, after = expression.factored()
        if not (before and after):
            raise NoLimitError("multiplies by zero. Leave that branch out.")
        if function is not None and not self.is_gaussian(node) and (line := expression.line()) is not None:
            return self.add(Affine(gain=line.slope, shift=line.intercept), node)
        node = node if before == 1 else self.add(Scale(before), node)
        if function is not None:
            try:
                activation = function.activation()
            except ValueError:
                raise NoLimitError(f"computes {function}, which is not finite for all z. Use one that is.") from None
            node = self.add(Activate(activation), node)
        return node if after == 1 else self.add(Scale(after), node)

    def _channel_axis(self, first: int) -> int:
        operation = self.nodes[first].operation
        assert isinstance(operation, Input)
        if self.tape.blocks[self._read[first].block].size(1) != math.prod(self._input_shape):
            return 0
        at_one_position = torch.tensor(operation.features[: self.units(first).channels], device="cpu")
        indices = torch.unravel_index(at_one_position, self._input_shape)
        if len(axes := [axis for axis, index in enumerate(indices) if len(index.unique()) > 1]) == 1:
            return axes[0]
        return 0


def for_each(labels: Tensor, node_for: Callable[[int], int]) -> Tensor:
    """A node in place of each label. It is asked for once for each distinct one."""
    distinct, places = labels.unique(return_inverse=True)
    return labels.new_tensor([*map(node_for, distinct.tolist())])[places]
