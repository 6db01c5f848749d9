"""A module's variances: one for all its layers of weights, or one for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._network.description import Description
from .._network.from_torch.draws import bias_estimates, uniform_layers, weight_variances
from .._network.from_torch.reader import Reading
from .._saved import saved_as
from ._hyperparameter import Hyperparameter

LayerValues: TypeAlias = float | Sequence[float] | Tensor


@saved_as("bias variances")
class BiasVariances(Hyperparameter):
    """A list reads and is set with 0 for each layer without a bias. Those have no parameter, and no prior."""

    def _shown(self, kernel: Kernel, learnable: Tensor) -> Tensor:
        if not kernel._lists_biases or learnable.size(-1) == kernel.depth + 1:
            return learnable
        zeros = learnable.new_zeros(*learnable.shape[:-1], kernel.depth + 1)
        return zeros.index_copy(-1, _biased(kernel, zeros.device).nonzero()[:, 0], learnable)

    def _learnable_part(self, kernel: Kernel, value: Tensor) -> Tensor:
        if not kernel._lists_biases or value.shape[-1:] != (kernel.depth + 1,):
            return value
        biased = _biased(kernel, value.device)
        if value[..., ~biased].any():
            raise ValueError(
                f"Cannot set bias_variance={value.tolist()}: the kernel was built without that term in the layers "
                f"{(~biased).nonzero()[:, 0].tolist()}. Keep those at 0, or build it with a non-zero start for them."
            )
        return value[..., biased]


def _biased(kernel: Kernel, device: torch.device) -> Tensor:
    return torch.tensor([each.biased for each in kernel._description.weights.values()], device=device)


class Start(NamedTuple):
    """The last dimension of both has one entry, or one for each layer that has such a variance."""

    weight: Tensor
    bias: Tensor
    biased: tuple[bool, ...]
    lists_biases: bool


@torch.no_grad()
def with_estimates(
    reading: Reading, weight: LayerValues | None, bias: LayerValues | None
) -> tuple[Description, LayerValues, LayerValues]:
    """What is left out is estimated from the module's own parameters, and then so is their distribution."""
    description, parameters, _ = reading
    biases = None
    if bias is None:
        biases = bias_estimates(description, parameters)
        bias = [each.variance for each in biases]
    if weight is None:
        weight = weight_variances(description, parameters)
        description = description.changed(uniform_layers(description, parameters, biases))
    means = {place: {"bias_mean": each.mean} for place, each in zip(description.weights, biases or (), strict=False)}
    return description.changed(means), weight, bias


def starting_variances(description: Description, weight: LayerValues, bias: LayerValues) -> Start:
    names = description.names_of_weights
    has_bias = torch.tensor([each.has_bias for each in description.weights.values()], device="cpu")
    weights, biases = _checked("weight_variance", weight, names), _checked("bias_variance", bias, names)
    if biases.dim() == 0:
        biased = has_bias & (biases != 0)
        return Start(torch.atleast_1d(weights), biases.view(1) * biased.any(), tuple(biased.tolist()), False)
    biased = (biases != 0).view(-1, len(names)).any(0)
    for name, is_wrong in zip(names, biased & ~has_bias, strict=True):
        if is_wrong:
            raise ValueError(f"bias_variance={bias} gives {name!r} a variance, but it has no bias. Put 0 in its place.")
    return Start(torch.atleast_1d(weights), biases[..., biased], tuple(biased.tolist()), bool(biased.any()))


def _checked(name: str, value: Any, layers: list[str]) -> Tensor:
    tensor = Hyperparameter.as_tensor(name, value).clone(memory_format=torch.contiguous_format)
    if tensor.dim() and tensor.size(-1) != len(layers):
        raise ValueError(
            f"{name} has {tensor.size(-1)} entries, but the module runs {len(layers)} layers of weights: "
            f"{layers}. Pass one number, or one for each of them."
        )
    return tensor
