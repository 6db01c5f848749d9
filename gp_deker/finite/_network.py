"""The network of finite width that a kernel describes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._checks import Train, check_count, check_train
from ..kernels._network import NetworkKernel
from ._description import InputScaling, finite_depth, unwrap


class LayerTrace(NamedTuple):
    """A layer's scaled inputs, whose inner products are the covariance that it adds, and its pre-activation."""

    inputs: Tensor
    pre_activation: Tensor


class Network(torch.nn.Module):
    """A fully connected network with one output, in the parameterisation of an NNGP or NTK kernel.

    A layer computes ``√(w/fan_in)·W·φ(h) + √b·β + √(g/D)·U·x + a·h``. ``weights[l]`` holds its standard normal
    ``[W, U, β]`` side by side. The hyperparameters are copied from the kernel and stay fixed.

    :param kernel: An unbatched :class:`~gp_deker.NNGPKernel` or :class:`~gp_deker.NTKernel`, bare or scaled.
    :param in_features: The number of columns of the inputs, inactive ones included.
    :param width: Units in each hidden layer.
    :param depth: Hidden layers, in place of the kernel's. Required if that is infinite.
    :param generator: The source of the initial weights, on the kernel's device.
    """

    def __init__(
        self,
        kernel: Kernel,
        in_features: int,
        width: int,
        *,
        depth: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        base, self.output_std = unwrap(kernel, NetworkKernel, "an NNGPKernel or an NTKernel")
        depth = finite_depth(base.depth, "depth", depth, "layers")
        width = check_count("width", width)
        self.scaling = InputScaling(kernel, base, check_count("in_features", in_features))
        self.activation, self.residual = base.activation, base.residual
        self.weight_std, self.bias_std, self.input_std = (
            variance.item() ** 0.5 for variance in (base.weight_variance, base.bias_variance, base.input_variance)
        )

        features, biased = self.scaling.out_features, self.bias_std > 0
        columns = [features + biased] + [width + features * (self.input_std > 0) + biased] * depth
        self.weights = torch.nn.ParameterList(
            torch.randn(rows, fan_in, generator=generator, dtype=base.dtype, device=base.device)
            for rows, fan_in in zip([width] * depth + [1], columns, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        """The outputs for ``... x D`` inputs, with shape ``...``."""
        return self.output_std * self._trace(x)[-1].pre_activation.squeeze(-1)

    def _trained_layers(self, train: Train) -> slice:
        return slice(0 if check_train(train) == "all" else -1, None)

    def _trained(self, train: Train) -> dict[str, Tensor]:
        """The parameters that a mode of training moves, by name."""
        return dict(list(self.named_parameters())[self._trained_layers(train)])

    def _trace(self, x: Tensor, shifts: Mapping[int, Tensor] | None = None) -> list[LayerTrace]:
        """Every layer's values. ``shifts`` are added to those layers' pre-activations, to differentiate in them."""
        x = self.scaling(x) / math.sqrt(self.scaling.out_features)
        bias = [torch.full_like(x[..., :1], self.bias_std)] if self.bias_std else []
        injected = [self.input_std * x] if self.input_std else []
        trace: list[LayerTrace] = []
        for layer, weight in enumerate(self.weights):
            skip: Tensor | float = 0.0
            if trace:
                below = trace[-1].pre_activation
                parts = [self.weight_std / math.sqrt(below.size(-1)) * self.activation(below), *injected]
                skip = self.residual * below[..., : len(weight)] if self.residual else 0.0
            else:
                parts = [self.weight_std * x]
            inputs = torch.cat([*parts, *bias], dim=-1)
            if shifts and layer in shifts:
                skip = skip + shifts[layer]
            trace.append(LayerTrace(inputs, inputs @ weight.mT + skip))
        return trace
