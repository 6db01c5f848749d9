"""A finite network's matrices: how each is parameterised, and its shape."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._network.description import Description
from .._network.weights import Weights
from .._saved import saved_as


@saved_as("part of a matrix")
class Part(NamedTuple):
    """A layer's weights or its bias."""

    #: What its inputs are multiplied by.
    gain: float | Tensor
    #: Of the parameters at the start.
    std: float = 1.0
    trains: bool = True


@saved_as("matrix")
class Matrix(NamedTuple):
    """Its columns are the weights, those of any injected input, and any bias."""

    weight: Part
    bias: Part | None
    injected: Part | None = None

    @classmethod
    def of(cls, layer: Weights, w: Any, b: Any, g: Any) -> "Matrix":
        """From the three variances. The real fan-in stays in the gain, so that all widths have one tangent kernel."""
        if not layer.is_standard:
            return cls(Part(w**0.5), Part(b**0.5) if layer.biased else None, Part(g**0.5) if layer.injected else None)
        weight = Part(layer.fan_in**0.5, (w / layer.fan_in) ** 0.5, layer.trains_weight)
        return cls(weight, Part(1.0, b**0.5, layer.trains_bias) if layer.has_bias else None)

    def inputs(self, units: Tensor, rows: Tensor) -> Tensor:
        """One for each column."""
        injected = [] if self.injected is None else [self.injected.gain / rows.size(-1) ** 0.5 * rows]
        bias = [] if self.bias is None else [self.bias.gain * torch.ones_like(units[..., :1])]
        return torch.cat([self.weight.gain * units, *injected, *bias], dim=-1)

    def by_column(self, field: str, like: Tensor) -> Tensor:
        """A field of the parts, for each column."""
        values = like.new_full(like.shape[-1:], getattr(self.weight, field))
        if self.bias is not None:
            values[-1] = getattr(self.bias, field)
        return values


def run_network(
    description: Description, matrices: Sequence[Matrix], rows: Tensor, multiply: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """:param multiply: Applies the matrix with this number to its inputs."""
    return description.run(rows, lambda layer, units: multiply(layer, matrices[layer].inputs(units, rows)))
