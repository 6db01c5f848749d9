"""A described module's layers at a finite width."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import assert_never

from .._modules.description import Description, Input, Node, Nonlinear, Norm, Pool, Scale, Sum, Weights
from .._positions.axis import Maps
from ..kernels._module import ModuleKernel


class Part(NamedTuple):
    """A layer's weights or its bias."""

    #: What its inputs are multiplied by. Those of the weights are also divided by the root of their number.
    gain: float
    #: Of the parameters at the start.
    std: float
    trains: bool


class Matrix(NamedTuple):
    """How a layer of weights is parameterised."""

    weight: Part
    bias: Part | None

    def inputs(self, taps: Tensor) -> Tensor:
        bias = [] if self.bias is None else [torch.full_like(taps[..., :1], self.bias.gain)]
        return torch.cat([self.weight.gain * taps, *bias], dim=-1)

    def by_column(self, field: str, like: Tensor) -> Tensor:
        """A field of the parts, for each column of the matrix."""
        values = like.new_full(like.shape[-1:], getattr(self.weight, field))
        if self.bias is not None:
            values[-1] = getattr(self.bias, field)
        return values


def matrices_of(kernel: ModuleKernel) -> list[Matrix]:
    """Under ``"standard"`` the real fan-in stays in the gain, so that all widths have the module's tangent kernel."""
    layers = kernel._description.weights.values()
    variances = (each.flatten().expand(len(layers)).tolist() for each in (kernel.weight_variance, kernel.bias_variance))
    matrices = []
    for layer, is_biased, w, b in zip(layers, kernel._biased, *variances, strict=True):
        if kernel.parameterization == "ntk":
            matrices.append(Matrix(Part(w**0.5, 1.0, True), Part(b**0.5, 1.0, True) if is_biased else None))
        else:
            weight = Part(layer.fan_in**0.5, (w / layer.fan_in) ** 0.5, layer.trains_weight)
            matrices.append(Matrix(weight, Part(1.0, b**0.5, layer.trains_bias) if layer.has_bias else None))
    return matrices


def run_layers(description: Description, rows: Tensor, apply_weights: Callable[[Tensor], Tensor]) -> Tensor:
    """From ``n x features`` to ``n x units``. In between, units are ``n x height x width x channels``.

    :param apply_weights: Applies the next layer of weights to its taps, whose squares add up to their mean square.
    """
    results: list[Tensor] = []
    for node in description.nodes:
        results.append(_run(node, [results[source] for source in node.sources] or [rows], apply_weights))
    return results[-1][:, 0, 0]


def _run(node: Node, sources: list[Tensor], apply_weights: Callable[[Tensor], Tensor]) -> Tensor:
    units = sources[0]
    match operation := node.operation:
        case Input(features):
            return units.index_select(-1, torch.tensor(features, device=units.device)).unflatten(-1, (*node.grid, -1))
        case Weights(maps):
            return apply_weights(_windows(units, maps).flatten(3) / units.size(-1) ** 0.5)
        case Pool(maps):
            return _windows(units, maps).sum((3, 4))
        case Nonlinear(activation):
            return activation(units)
        case Norm(eps):
            return torch.nn.functional.layer_norm(units, units.shape[-1:], eps=eps)
        case Scale(factor):
            return factor * units
        case Sum():
            return units + sources[1]
    assert_never(operation)


def _windows(units: Tensor, maps: Maps) -> Tensor:
    """``n x height x width x window height x window width x channels``, times their weights."""
    return maps[1].gather(maps[0].gather(units, 1), 3).transpose(2, 3)
