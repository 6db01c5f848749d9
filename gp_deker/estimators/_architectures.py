"""Convolutional networks whose NNGPs classify small images well."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

from .._network.pointwise import Activate
from ..activations._exponential import NormalizedExp
from ..kernels import NNGPKernel
from ..kernels._network import NetworkKernel

Architecture = Literal["ckn", "patches", "myrtle5"]


def _convolutions(channels: int, count: int) -> list[nn.Module]:
    """The kernel does not depend on the hidden widths, so they are those of the inputs."""
    return [each for _ in range(count) for each in (nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.ReLU())]


def _pooling() -> nn.Module:
    return nn.AvgPool2d(2, ceil_mode=True)


def _readout(channels: int, parts: int) -> list[nn.Module]:
    """From the averages over ``parts x parts`` parts of the image."""
    return [nn.AdaptiveAvgPool2d(parts), nn.Flatten(), nn.Linear(channels * parts**2, 1, bias=False)]


def _ckn(channels: int, side: int) -> list[nn.Module]:
    """After Mairal's convolutional kernel networks. Its poolings overlap, so that a small shift changes little."""
    # A large image gets larger patches, at about 32 x 32 positions.
    stride, pooling = max(1, round(side / 32)), nn.AvgPool2d(4, 2, padding=1, ceil_mode=True)
    reach = 3 * stride // 2
    patches = [nn.Conv2d(channels, channels, 2 * reach + 1, stride, padding=reach, bias=False), nn.ReLU()]
    stages = [patches, *(_convolutions(channels, 1) for _ in range(2))]
    return [*(layer for stage in stages for layer in (*stage, pooling)), *_readout(channels, 2)]


def _myrtle5(channels: int, side: int) -> list[nn.Module]:
    """From Shankar et al., "Neural Kernels Without Tangents" (2020)."""
    stages = [_convolutions(channels, count) for count in (2, 1, 1)]
    return [*stages[0], _pooling(), *stages[1], _pooling(), *stages[2], *_readout(channels, 1)]


def _patches(channels: int, side: int) -> list[nn.Module]:
    """A quarter of the positions make a sixteenth of the pairs."""
    patches = [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(channels, channels, 2, stride=2, bias=False), nn.ReLU()]
    stages = [_convolutions(channels, 2) for _ in range(3)]
    return [*patches, *stages[0], _pooling(), *stages[1], _pooling(), *stages[2], *_readout(channels, 1)]


_LAYERS: dict[str, Callable[[int, int], list[nn.Module]]] = {"ckn": _ckn, "patches": _patches, "myrtle5": _myrtle5}


def kernel_named(name: str, shape: tuple[int, ...]) -> NetworkKernel:
    """In float32, which is twice as fast and classifies as well."""
    # The weights make no difference, and so draw nothing from the user's random numbers.
    with torch.device("meta"):
        module = nn.Sequential(*_LAYERS[name](shape[0], max(shape[1:]))).to_empty(device="cpu")
    for weights in module.parameters():
        nn.init.zeros_(weights)
    kernel = NNGPKernel.from_module(module, shape, weight_variance=2.0, bias_variance=0.0).float()
    if name == "ckn":
        # A module's activations are read as elementwise, so ReLUs have stood in for this one.
        nodes = enumerate(kernel._description.nodes)
        places = [place for place, node in nodes if isinstance(node.operation, Activate)]
        changes = {place: {"activation": NormalizedExp()} for place in places}
        kernel._module = kernel._description = kernel._description.changed(changes)
    return kernel
