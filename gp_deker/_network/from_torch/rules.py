"""What each of torch's layers adds to the graph. The arguments have torch's names, since a call may use keywords."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..axis import Maps, identity_maps
from ..operation import OverChannels
from ..weights import Weights
from .builder import Builder, Symbol
from .expression import Expression
from .places import PADDING, Picture, Reduction, Units, check_unpadded, varies_in_sum
from .refusals import NoLimitError, check_pool
from .windows import Sizes, convolution_maps, pooling_maps


class Parameters(NamedTuple):
    weight: nn.Parameter
    bias: nn.Parameter | None


class Rules(Builder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: Those of each node of weights.
        self.parameters: dict[int, Parameters] = {}
        self._used: set[int] = set()

    def linear(self, input: Symbol, weight: Any, bias: Any = None) -> Symbol:
        parameters, shape = self._unshared(weight, bias), input.numbers.shape
        _check_shape(input, shape[-1] == weight.size(-1), f"{weight.size(-1)} features")
        if input.content.node is None:
            input = self.add_inputs(input, input.numbers.reshape(shape[0], -1, (1, *shape[1:])[-2], shape[-1]))
        node = self.node_of(input)
        sums = Reduction.of(input.numbers.reshape(shape), self.units(node))
        channels = sums.terms.channel
        if not varies_in_sum(channels) and len(channels.unique()) > 1:
            raise NoLimitError(
                "mixes positions with the same weights for every channel. Move the channels to the last dimension, "
                "or put a Flatten before it."
            )
        self.check_all_channels(node, channels)
        result = self._add_weights(node, sums.maps(self.units(node), power=0.5, pools=False), parameters)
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
        parameters, shape = self._unshared(weight, bias), input.numbers.shape
        if groups != 1:
            raise NoLimitError(f"has groups={groups}. Use groups=1.")
        fits = len(shape) == weight.dim() and shape[1] == weight.size(1)
        _check_shape(input, fits, f"{weight.size(1)} channels and {weight.dim() - 2} dimension(s) of positions")
        node, picture = self._picture(input)
        maps = convolution_maps(shape[2:], weight.shape[2:], stride, padding, dilation)
        result = self._add_weights(node, picture.read_by(maps, self.units(node)), parameters)
        return self._laid_out(result, picture, len(shape))

    def pooling(
        self, input: Symbol, *args: Any, function: Callable[..., Tensor], dimensions: int, **kwargs: Any
    ) -> Symbol:
        def pool(x: Tensor) -> Tensor:
            return function(x, *args, **kwargs)

        shape = input.numbers.shape
        _check_shape(input, len(shape) == 2 + dimensions, f"channels and {dimensions} dimension(s) of positions")
        check_pool(shape[2:], pool(torch.zeros(1, 1, *shape[2:], dtype=torch.float64, device="cpu")).shape[2:])
        return self._pooled(input, pooling_maps(pool, shape[2:]))

    def average(
        self, input: Symbol, dim: Sizes | None = None, keepdim: bool = False, *, power: float, **aliases: Any
    ) -> Symbol:
        """:param power: 1 for a mean and 0 for a sum."""
        dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
        rank = input.numbers.dim()
        dims = range(rank) if dim is None else sorted(each % rank for each in ([dim] if isinstance(dim, int) else dim))
        numbers = _joined_last(input.numbers, dims)
        if input.content.node is None:
            input = self.add_inputs(input, numbers.reshape(len(numbers), 1, -1, numbers.size(-1)).mT)
            numbers = input.numbers.mT.reshape(numbers.shape)
        node = self.node_of(input)
        sums = Reduction.of(numbers, self.units(node))
        if varies_in_sum(sums.terms.channel):
            raise NoLimitError("adds up the channels. Use a Linear with one output.")
        result = self.add_pool(node, sums.maps(self.units(node), power=power, pools=True))
        numbers = sums.numbers_of(self.units(result)).gather(-1, sums.terms.channel[..., :1]).squeeze(-1)
        for each in dims if keepdim else ():
            numbers = numbers.unsqueeze(each)
        return self.value(result, numbers)

    def over_channels(self, input: Symbol, *args: Any, read: Callable[..., OverChannels], **kwargs: Any) -> Symbol:
        """:param read: Takes the call's other arguments."""
        self._check_gaussian(input.content.node, input.content.expression.slope() is not None)
        node, (operation, dims, refusal) = self.node_of(input), read(*args, **kwargs)
        at = self.units(node).coordinates(_joined_last(input.numbers, dims))
        if any(map(varies_in_sum, (at.row, at.down, at.across))):
            raise NoLimitError("normalises over positions. Permute the channels to the end, and normalise them alone.")
        if refusal:
            raise NoLimitError(refusal)
        return self.value(self.add(operation, (node,)), input.numbers.clone())

    def sum(self, one: Symbol, two: Symbol) -> Symbol:
        if self.is_inputs(one.content.node) or self.is_inputs(two.content.node):
            raise NoLimitError(
                "adds the inputs, whose width is fixed, to a branch. Start with a Linear or a convolution."
            )
        if one.numbers.shape != two.numbers.shape:
            raise NoLimitError("adds branches of different shapes. Give both the same shape.")
        if not self._are_aligned(one, two) and one.numbers.dim() in (3, 4):
            # A shortcut may skip positions, as x[..., ::2, ::2] does.
            *_, height, width = _as_image(one.numbers).shape
            maps = identity_maps((height, width))
            one, two = self._pooled(one, maps), self._pooled(two, maps)
        if not self._are_aligned(one, two):
            raise NoLimitError("adds branches whose positions or channels do not line up. Lay both out alike.")
        return self.value(self.add_sum(self.node_of(one), self.node_of(two)), one.numbers.clone())

    def elementwise(self, input: Symbol, expression: Expression) -> Symbol:
        """``expression`` goes on from the input's own, or from those of other values of the same units."""
        if expression.slope() is None:
            # Other calls may be parts of one activation, as in h * tanh(softplus(h)).
            is_whole_activation = self.scope.kind.__module__ == nn.ReLU.__module__
            self._check_gaussian(
                input.content.node, not is_whole_activation or input.content.expression.slope() is not None
            )
            check_unpadded(input.numbers)
        result = self.value(input.content.node, input.numbers.clone())
        result.content.expression = expression
        return result

    def output(self, value: Symbol) -> int:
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

    def _check_gaussian(self, node: int | None, is_linear_in_node: bool) -> None:
        if self.is_inputs(node):
            raise NoLimitError(
                "acts on the inputs, which are not Gaussian. Apply it to the data beforehand, or put a Linear or a "
                "convolution before it."
            )
        if not (is_linear_in_node and self.is_gaussian(node)):
            raise NoLimitError("has an input that is not Gaussian. Put a Linear or a convolution directly before it.")

    def _unshared(self, weight: Any, bias: Any) -> Parameters:
        for parameter in (weight,) if bias is None else (weight, bias):
            if not isinstance(parameter, nn.Parameter):
                raise NoLimitError(
                    "has weights that are not a plain nn.Parameter. Use one, and scale the layer's output."
                )
            if id(parameter) in self._used:
                raise NoLimitError("shares its weights with an earlier call. Give each call a layer of its own.")
            self._used.add(id(parameter))
        if weight.dim() < 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise NoLimitError("has weights or a bias that its units share. Give each unit its own, as nn.Linear does.")
        return Parameters(weight, bias)

    def _add_weights(self, node: int, maps: Maps, parameters: Parameters) -> int:
        weight, bias = parameters
        trains = {"trains_weight": weight.requires_grad, "trains_bias": bias is not None and bias.requires_grad}
        operation = Weights(maps=maps, fan_in=weight[0].numel(), has_bias=bias is not None, **trains)
        result = self.add(operation, (node,), Units(maps[0].targets, maps[1].targets, len(weight)))
        self.parameters[result] = parameters
        return result

    def _picture(self, value: Symbol) -> tuple[int, Picture]:
        numbers = _as_image(value.numbers)
        if value.content.node is None:
            is_real = numbers != PADDING
            inner = numbers[:, :, is_real[0, 0].any(1)][..., is_real[0, 0].any(0)]
            value = self.add_inputs(value, inner.movedim(1, -1))
            numbers = numbers.masked_scatter(is_real, value.numbers.movedim(-1, 1))
        node = self.node_of(value)
        picture = Picture.of(numbers, self.units(node))
        if self.is_inputs(node):
            self.check_all_channels(node, numbers[numbers != PADDING] % self.units(node).channels)
        return node, picture

    def _pooled(self, value: Symbol, maps: Maps) -> Symbol:
        node, picture = self._picture(value)
        result = self.add_pool(node, picture.read_by(maps, self.units(node)))
        pooled = self._laid_out(result, picture, value.numbers.dim())
        return Symbol(pooled.content, pooled.numbers[:, : value.numbers.size(1)].contiguous())

    def _laid_out(self, node: int, picture: Picture, rank: int) -> Symbol:
        numbers = picture.numbers_of(self.units(node))
        return self.value(node, numbers if rank == 4 else numbers.squeeze(2))

    def _are_aligned(self, *values: Symbol) -> bool:
        units = [self.units(self.node_of(value)) for value in values]
        one, two = (value.numbers // each.channels for value, each in zip(values, units, strict=True))
        return units[0][:2] == units[1][:2] and torch.equal(one, two) and bool((one != PADDING).all())


def _joined_last(numbers: Tensor, dims: Sequence[int]) -> Tensor:
    return numbers.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))


def _as_image(numbers: Tensor) -> Tensor:
    return numbers if numbers.dim() == 4 else numbers.unsqueeze(2)


def _check_shape(value: Symbol, fits: bool, expected: str) -> None:
    if not fits:
        shape = tuple(value.numbers.shape[1:])
        raise NoLimitError(f"expects {expected}, but gets the shape {shape} for one input. Check input_shape.")
