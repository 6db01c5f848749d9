"""Watching the torch calls of a forward pass, and tapping its linear and convolution layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class Tap(NamedTuple):
    """A layer's use of its weight or its bias. The derivative in that follows from the one in the layer's result."""

    #: The result's.
    shape: torch.Size
    #: Which of those dimensions holds the units. The others are the positions, and any rows.
    unit_dim: int
    fan_in: int
    #: Gives what the units read at each position, along that same dimension. For a bias it is ``None``.
    inputs: Callable[[], Tensor] | None

    @property
    def units(self) -> int:
        return self.shape[self.unit_dim]

    @property
    def positions(self) -> int:
        return self.shape.numel() // self.units

    def by_position(self, tensor: Tensor, *leading: int) -> Tensor:
        """The inputs or a derivative in the result, as ``leading x positions x numbers``."""
        return tensor.movedim(self.unit_dim, -1).reshape(*leading, -1, tensor.size(self.unit_dim))


class Calls(TorchFunctionMode):
    """Notes which calls read these tensors.

    :param shift: Gives what to add to a tapped layer's result, from the tensor's name and that result.
    """

    def __init__(self, tensors: Mapping[str, Tensor], shift: Callable[[str, Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self._names, self._shift = {id(tensor): name for name, tensor in tensors.items()}, shift
        self.uses: list[str] = []
        self.taps: dict[str, Tap] = {}
        #: A running copy of the module holds plain tensors, so any parameter comes from outside it.
        self.reads_other_parameters = False
        #: How many numbers each result holds, before the first use and from then on.
        self.sizes_before: list[int] = []
        self.sizes_after: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size):
            map_aggregate((*args, kwargs), self._note_argument)
            map_aggregate(result, self._note_result)
        # Grad mode is off in a custom autograd function, whose own backward has to give the derivative.
        if not ((function is functional.linear or function in _CONVOLUTIONS) and torch.is_grad_enabled()):
            return result
        arguments = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        for role in ("weight", "bias"):
            name = self._names.get(id(arguments.get(role)))
            if name is not None and (tap := _tap(function, arguments, role, result)) is not None:
                self.taps[name] = tap
                result = result if self._shift is None else result + self._shift(name, result)
        return result

    def _note_argument(self, argument: Any) -> None:
        self.reads_other_parameters |= isinstance(argument, nn.Parameter) and argument.requires_grad
        if id(argument) in self._names:
            self.uses.append(self._names[id(argument)])

    def _note_result(self, result: Any) -> None:
        if isinstance(result, Tensor):
            (self.sizes_after if self.uses else self.sizes_before).append(result.numel())


def _tap(function: Any, arguments: dict[str, Any], role: str, result: Tensor) -> Tap | None:
    weight = arguments["weight"]
    if weight.dim() < 2 or not result.numel():
        return None
    unit_dim = 1 - weight.dim()
    if role == "bias":
        return Tap(result.shape, unit_dim, 1, None) if arguments["bias"].shape == weight.shape[:1] else None
    if arguments.get("groups", 1) != 1:
        return None
    # The module may go on to change the layer's input in place.
    inputs = arguments["input"].clone()
    read = partial(_patches, function, arguments | {"input": inputs}) if function in _CONVOLUTIONS else lambda: inputs
    return Tap(result.shape, unit_dim, weight.shape[1:].numel(), read)


def _patches(convolve: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
    """The same convolution with a filter that picks each pixel of each channel. Unlike ``unfold`` it takes any."""
    _, channels, *window = arguments["weight"].shape
    picks = torch.eye(math.prod(window)).to(arguments["weight"]).repeat(channels, 1).view(-1, 1, *window)
    return convolve(**arguments | {"weight": picks, "bias": None, "groups": channels})
