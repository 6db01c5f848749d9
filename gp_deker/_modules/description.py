"""A torch module's layers as a graph, with neither its weights nor its hidden widths."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from typing_extensions import Self

from .._positions.axis import Maps
from ..activations import Activation

Parameterization = Literal["standard", "ntk"]


@dataclass(frozen=True)
class Input:
    """:param features: For each position in turn, the features of a row that are its channels."""

    features: tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """A ``Linear`` or a convolution.

    :param maps: The taps. Each has the weight ``1/√taps``, or 0 in the padding.
    :param fan_in: That of the real layer.
    :param trains_weight: Whether the real parameter requires a gradient.
    """

    maps: Maps
    fan_in: int
    has_bias: bool
    trains_weight: bool
    trains_bias: bool


@dataclass(frozen=True)
class Pool:
    maps: Maps


@dataclass(frozen=True)
class Nonlinear:
    activation: Activation


@dataclass(frozen=True)
class Norm:
    eps: float


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class Sum:
    """Of two independent sources."""


Operation: TypeAlias = Input | Weights | Pool | Nonlinear | Norm | Scale | Sum


class Node(NamedTuple):
    operation: Operation
    #: Places among the nodes, before its own.
    sources: tuple[int, ...]
    #: The height and width of its output. A sequence has one row of positions, and a plain vector has one position.
    grid: tuple[int, int]
    #: The name of the submodule that it came from.
    name: str


@dataclass(frozen=True, eq=False)
class Description:
    """The last node is the output, and reads all the others.

    :param channel_axis: The dimension of ``input_shape`` that the module takes for channels.
    """

    input_shape: tuple[int, ...]
    channel_axis: int
    nodes: tuple[Node, ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copies of a kernel share it, and so their schedule and their compiled code.
        return self

    @property
    def features(self) -> int:
        return math.prod(self.input_shape)

    @cached_property
    def weights(self) -> dict[int, Weights]:
        """By their places among the nodes, in the order in which they run."""
        return {place: node.operation for place, node in enumerate(self.nodes) if isinstance(node.operation, Weights)}

    @property
    def names_of_weights(self) -> list[str]:
        """The submodule that each layer of weights came from."""
        return [self.nodes[place].name for place in self.weights]

    @property
    def activations(self) -> list[Activation]:
        return [node.operation.activation for node in self.nodes if isinstance(node.operation, Nonlinear)]

    @property
    def is_homogeneous(self) -> bool:
        """Whether scaling the inputs and the biases by c > 0 scales the output by c."""
        normalizes = any(isinstance(node.operation, Norm) for node in self.nodes)
        return not normalizes and all(activation._homogeneous for activation in self.activations)

    @property
    def ends_in_readout(self) -> bool:
        """Whether the output is linear in the last weights, and no branch passes them by."""
        return all(isinstance(node.operation, Pool | Scale) for node in self.nodes[max(self.weights) + 1 :])
