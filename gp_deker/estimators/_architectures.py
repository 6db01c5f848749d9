"""Two convolutional networks whose NNGPs classify small images well."""

from collections.abc import Callable

import torch
from torch import nn

from ..kernels import NNGPKernel
from ..kernels._network import NetworkKernel


def _convolutions(channels: int, count: int) -> list[nn.Module]:
    """The kernel does not depend on the hidden widths, so they are those of the inputs."""
    return [each for _ in range(count) for each in (nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.ReLU())]


def _pooling() -> nn.Module:
    return nn.AvgPool2d(2, ceil_mode=True)


def _myrtle5(channels: int) -> list[nn.Module]:
    """From Shankar et al., "Neural Kernels Without Tangents" (2020)."""
    return [
        *_convolutions(channels, 2),
        _pooling(),
        *_convolutions(channels, 1),
        _pooling(),
        *_convolutions(channels, 1),
    ]


def _patches(channels: int) -> list[nn.Module]:
    """A quarter of the positions make a sixteenth of the pairs."""
    patches = [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(channels, channels, 2, stride=2, bias=False), nn.ReLU()]
    stages = [_convolutions(channels, 2) for _ in range(3)]
    return [*patches, *stages[0], _pooling(), *stages[1], _pooling(), *stages[2]]


ARCHITECTURES: dict[str, Callable[[int], list[nn.Module]]] = {"patches": _patches, "myrtle5": _myrtle5}


def default_architecture(shape: tuple[int, ...], is_exact: bool) -> str:
    """At the full resolution, where that costs no more than the exact kernel of a 32 x 32 image's patches."""
    return "myrtle5" if shape[1] * shape[2] <= (16 if is_exact else 64) ** 2 else "patches"


def kernel_named(name: str, shape: tuple[int, ...]) -> NetworkKernel:
    """In float32, which is twice as fast and classifies as well."""
    # The weights make no difference, and so draw nothing from the user's random numbers.
    with torch.device("meta"):
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(shape[0], 1, bias=False)
        module = nn.Sequential(*ARCHITECTURES[name](shape[0]), *head).to_empty(device="cpu")
    for weights in module.parameters():
        nn.init.zeros_(weights)
    return NNGPKernel.from_module(module, shape, weight_variance=2.0, bias_variance=0.0).float()
