"""What torch's layers of weights and poolings add to the graph, and what the other rules build on.

The arguments of all rules have torch's names, since a call may use keywords.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..axis import AxisMap, Maps
from ..weights import Weights
from .builder import Builder
from .expression import Expression
from .places import PADDING, Picture, Reduction, check_unpadded, varies_in_sum
from .refusals import NOT_GAUSSIAN, NoLimitError, Scope, check_pool
from .symbols import Symbol
from .windows import Sizes, convolution_maps, pooling_maps, transposed_maps


class Parameters(NamedTuple):
    weight: nn.Parameter
    bias: nn.Parameter | None


class Rules(Builder):
    """:param dtype: That of the user's module. The one that is read is a copy in float64."""

    def __init__(self, rows: Tensor, scope: Scope, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(rows, scope)
        self.module, self.dtype = module, dtype
        #: Those of each node of weights.
        self.parameters: dict[int, Parameters] = {}
        #: Tensors that the module has made from its parameters, and that a rule has taken for such.
        self.derived: list[Tensor] = []
        self._used: set[int] = set()

    def linear(self, input: Symbol, weight: Any, bias: Any = None) -> Symbol:
        parameters = self.unshared(weight, bias)
        _check_shape(input, input.numbers.size(-1) == weight.size(-1), f"{weight.size(-1)} features")
        node, sums = self.reduction(input)
        if sums.is_over_positions_alone:
            raise NoLimitError(
                "mixes positions with the same weights for every channel. Move the channels to the last dimension, "
                "or put a Flatten before it."
            )
        maps = sums.maps(self.units(node), power=0.5, pools=False)
        result = self.add_weights(self.read_channels(node, sums.channels), maps, parameters, weight.shape)
        return self.value(result, sums.numbers_of(self.units(result)))

    def convolution(
        self,
        input: Symbol,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Symbol:
        parameters = self.unshared(weight, bias)
        return self._convolved(
            input,
            parameters,
            weight.shape,
            groups,
            partial(convolution_maps, stride=stride, padding=padding, dilation=dilation),
        )

    def transposed_convolution(
        self,
        input: Symbol,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Symbol:
        parameters, shape = self.unshared(weight, bias, units_dim=1), weight.transpose(0, 1).shape
        return self._convolved(
            input,
            parameters,
            shape,
            groups,
            partial(transposed_maps, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation),
        )

    def pooling(
        self, input: Symbol, *args: Any, function: Callable[..., Tensor], dimensions: int | None = None, **kwargs: Any
    ) -> Symbol:
        """Also for an interpolation, which takes any number of dimensions."""

        def pool(x: Tensor) -> Tensor:
            return function(x, *args, **kwargs)

        shape = input.numbers.shape
        if dimensions is None:
            self.check_hidden(input)
        else:
            _check_shape(input, len(shape) == 2 + dimensions, f"channels and {dimensions} dimension(s) of positions")
        check_pool(shape[2:], pool(torch.zeros(1, 1, *shape[2:], dtype=torch.float64, device="cpu")).shape[2:])
        return self.pooled(input, pooling_maps(pool, shape[2:]))

    def average(
        self, input: Symbol, dim: Sizes | None = None, keepdim: bool = False, *, power: float, **aliases: Any
    ) -> Symbol:
        """:param power: 1 for a mean and 0 for a sum."""
        dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
        rank = input.numbers.dim()
        dims = range(rank) if dim is None else sorted(each % rank for each in ([dim] if isinstance(dim, int) else dim))
        if rank == 5 and min(dims) >= 2 and (2 in dims) != (3 in dims):
            # Two dimensions of a volume share an axis, which a reduction has to cover wholly.
            pooled = self.pooling(input, dims, keepdim=True, function=torch.mean if power else torch.sum)
            return pooled if keepdim else Symbol(pooled.content, pooled.numbers.squeeze(tuple(dims)))
        numbers = input.numbers.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))
        if input.content.node is None:
            input = self.add_inputs(input, numbers.reshape(len(numbers), 1, -1, numbers.size(-1)).mT)
            numbers = input.numbers.mT.reshape(numbers.shape)
        node = self.node_of(input)
        sums = Reduction.of(numbers, self.units(node))
        if varies_in_sum(sums.terms.channel):
            raise NoLimitError("adds up the channels. Use a Linear with one output, or one of torch's norms.")
        result = self.add_pool(node, sums.maps(self.units(node), power=power, pools=True))
        numbers = sums.numbers_of(self.units(result)).gather(-1, sums.terms.channel[..., :1]).squeeze(-1)
        for each in dims if keepdim else ():
            numbers = numbers.unsqueeze(each)
        return self.value(result, numbers)

    def elementwise(self, input: Symbol, expression: Expression) -> Symbol:
        """``expression`` goes on from the input's own, or from those of other values of the same units."""
        if expression.slope() is None:
            self.check_hidden(input)
            # Other calls may be parts of one activation, as in h * tanh(softplus(h)).
            if self.scope.kind.__module__ == nn.ReLU.__module__ and input.content.expression.line() is None:
                raise NoLimitError(NOT_GAUSSIAN)
            if not (self.is_gaussian(node := input.content.node) or self.is_concatenation(node) or expression.line()):
                raise NoLimitError(NOT_GAUSSIAN)
            check_unpadded(input.numbers)
        return Symbol(replace(input.content, expression=expression, scope=self.scope), input.numbers.clone())

    def output(self, value: Symbol) -> int:
        value = self.straightened(value)
        if self.is_inputs(value.content.node) or not self.is_gaussian(node := self.node_of(value)):
            self.scope = value.content.scope
            raise NoLimitError("gives an output that is not Gaussian. End the module with a Linear.")
        sums = Reduction.of(value.numbers.reshape(-1, 1), self.units(node))
        if any(len(positions) > 1 for positions in sums.positions):
            raise NoLimitError(
                "has an output for each of several positions. End it with a global average pooling, or with a Flatten "
                "and a Linear."
            )
        return self.add_pool(node, sums.maps(self.units(node), power=0, pools=False))

    def check_hidden(self, *values: Symbol) -> None:
        """A call that has the inputs alone then goes on the tape."""
        if any(self.is_inputs(each.content.node) for each in values):
            raise NoLimitError(
                "applies a branch or a parameter to the inputs, whose width is fixed. Start with a Linear or a "
                "convolution."
            )

    def reduction(self, input: Symbol) -> tuple[int, Reduction]:
        """The node, and how the last dimension lies in it."""
        shape = input.numbers.shape
        if input.content.node is None:
            input = self.add_inputs(input, on_grid(input.numbers))
        node = self.node_of(input)
        return node, Reduction.of(input.numbers.reshape(shape), self.units(node))

    def unshared(self, weight: Any, bias: Any = None, units_dim: int = 0) -> Parameters:
        for parameter in (weight,) if bias is None else (weight, bias):
            if not isinstance(parameter, nn.Parameter):
                raise NoLimitError(
                    "has weights that are not a plain nn.Parameter. Use one, and scale the layer's output."
                )
            if id(parameter) in self._used:
                raise NoLimitError("shares its weights with an earlier call. Give each call a layer of its own.")
        if weight.dim() < 2 or (bias is not None and bias.shape != (weight.size(units_dim),)):
            raise NoLimitError("has weights or a bias that its units share. Give each unit its own, as nn.Linear does.")
        return Parameters(weight, bias)

    def add_weights(self, node: int, maps: Maps, parameters: Parameters, shape: Sequence[int]) -> int:
        """:param shape: The number of units, and then the shape of one unit's weights."""
        weight, bias = parameters
        trains = {"trains_weight": weight.requires_grad, "trains_bias": bias is not None and bias.requires_grad}
        operation = Weights(maps=maps, fan_in=math.prod(shape[1:]), has_bias=bias is not None, **trains)
        result = self.add_node(operation, (node,), shape[0])
        self.parameters[result] = parameters
        self._used.update(id(each) for each in parameters if each is not None)
        return result

    def pooled(self, value: Symbol, axes: list[AxisMap]) -> Symbol:
        """:param axes: A map for each dimension after the channels."""
        node, picture = self._picture(value)
        result = self.add_pool(node, picture.read_by(axes, self.units(node)))
        return self.value(result, picture.numbers_of(self.units(result), axes)[:, picture.channels])

    def _convolved(
        self,
        input: Symbol,
        parameters: Parameters,
        shape: Sequence[int],
        groups: int,
        maps_of: Callable[..., list[AxisMap]],
    ) -> Symbol:
        if groups != 1:
            raise NoLimitError(f"has groups={groups}. Use groups=1.")
        fits = input.numbers.dim() == len(shape) and input.numbers.size(1) == shape[1]
        _check_shape(input, fits, f"{shape[1]} channels and {len(shape) - 2} dimension(s) of positions")
        node, picture = self._picture(input)
        axes = maps_of(input.numbers.shape[2:], shape[2:])
        maps = picture.read_by(axes, self.units(node))
        result = self.add_weights(self.read_channels(node, picture.channels), maps, parameters, shape)
        return self.value(result, picture.numbers_of(self.units(result), axes))

    def _picture(self, value: Symbol) -> tuple[int, Picture]:
        numbers = value.numbers.reshape(*value.numbers.shape[:2], -1, value.numbers.size(-1))
        if value.content.node is None:
            is_real = numbers != PADDING
            inner = numbers[:, :, is_real[0, 0].any(1)][..., is_real[0, 0].any(0)]
            value = self.add_inputs(value, inner.movedim(1, -1))
            numbers = numbers.masked_scatter(is_real, value.numbers.movedim(-1, 1))
        node = self.node_of(value)
        return node, Picture.of(numbers, self.units(node))


def on_grid(numbers: Tensor) -> Tensor:
    """``rows x height x width x channels``, from a tensor with the channels last."""
    return numbers.reshape(len(numbers), -1, (1, *numbers.shape[1:])[-2], numbers.size(-1))


def _check_shape(value: Symbol, fits: bool, expected: str) -> None:
    if not fits:
        shape = tuple(value.numbers.shape[1:])
        raise NoLimitError(f"expects {expected}, but gets the shape {shape} for one input. Check input_shape.")
