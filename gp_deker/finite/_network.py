"""The network of finite width that a kernel describes."""

import math
from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn.functional import linear

from .._network.uniform import uniform_like
from .._saved import Saved
from .._support.checks import Train, check_choice, check_count
from .._support.memory import require_memory
from ..kernels._network import NetworkKernel
from ._inputs import InputScaling, finite_depth, unwrap
from ._matrices import Matrix, run_network


class Network(Saved, torch.nn.Module):
    """A network with one output, in the parameterisation of an NNGP or NTK kernel.

    A fully connected kernel's layer computes ``√(w/fan_in)·W·φ(h) + √b·β + √(g/D)·U·x + a·h``, and ``weights[l]``
    holds its standard normal ``[W, U, β]`` side by side. A kernel from ``from_module`` gives its module's layers, with
    ``width`` channels or units in each hidden one. The hyperparameters are copied from the kernel and stay fixed.

    :param kernel: An unbatched :class:`~gp_deker.NNGPKernel` or :class:`~gp_deker.NTKernel`, bare or scaled.
    :param in_features: The number of columns of the inputs, inactive ones included.
    :param width: Units in each hidden layer.
    :param depth: Hidden layers, in place of the kernel's. Required if that is infinite.
    :param generator: The source of the initial weights, on the kernel's device.

    Example::

        network = Network(NTKernel(depth=2), in_features=3, width=64)
        outputs = network(x_test)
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
        width, self.scaling = check_count("width", width), InputScaling(kernel, base, in_features)
        if base.input_shape is None:
            depth = finite_depth(base.depth, "depth", depth, "layers")
            # Even describing a very deep network takes seconds.
            self._require_memory((depth - 1) * width**2, width, depth)
            self._description = base._fully_connected(depth)
        elif depth in (None, base.depth):
            self._description = base._description
        else:
            raise ValueError(f"The kernel's module fixes its depth at {base.depth}. Leave depth={depth} out.")
        if base.input_shape is not None and self.scaling.out_features != math.prod(base.input_shape):
            raise ValueError(
                f"in_features={in_features} does not match the kernel's input_shape={base.input_shape}, which has "
                f"{math.prod(base.input_shape)} features."
            )
        layers = self._description.weights.values()
        variances = base.weight_variance, base.bias_variance, base.input_variance
        self._matrices = list(map(Matrix.of, layers, *(each[0].expand(len(layers)).tolist() for each in variances)))
        self.weights = torch.nn.ParameterList()
        for layer, matrix, shape in zip(layers, self._matrices, self._shapes(width), strict=True):
            normal = torch.randn(shape, generator=generator, dtype=base.dtype, device=base.device)
            if layer.has_uniform_weight:
                normal[:, : layer.fan_in] = uniform_like(normal[:, : layer.fan_in])
            if layer.has_uniform_bias:
                normal[:, -1] = uniform_like(normal[:, -1])
            self.weights.append(normal.mul_(matrix.by_column("std", normal)))

    def forward(self, x: Tensor) -> Tensor:
        """The outputs for ``... x D`` inputs, with shape ``...``."""
        return self.output_std * self._run(x, self._multiply)[:, 0].view(x.shape[:-1])

    def _trained(self, train: Train) -> dict[str, Tensor]:
        """The parameters that a mode of training moves, by name."""
        layers = slice(0 if check_choice("train", train, Train) == "all" else -1, None)
        if not any(part and part.trains for matrix in self._matrices[layers] for part in matrix):
            raise ValueError(
                f"The layers of train={train!r} are frozen. Call module.requires_grad_() before from_module."
            )
        return dict(list(self.named_parameters())[layers])

    def _prior_features(self, x: Tensor) -> Tensor:
        """Their inner products are the output's covariance over draws of the readout, and over the last units."""

        def with_readout(readout: Callable[[Tensor], Tensor]) -> Tensor:
            return self._run(x, lambda i, inputs: readout(inputs) if self._is_readout(i) else self._multiply(i, inputs))

        stds = self._matrices[-1].by_column("std", self.weights[-1])
        if self._description.ends_in_readout:
            return self.output_std * with_readout(stds.mul)
        own, width = [], len(self.weights[0])

        def set_aside(inputs: Tensor) -> Tensor:
            own.append(stds * inputs)
            return inputs.new_zeros(len(x), width)

        # What passes the readout by is averaged over the units.
        past = with_readout(set_aside)
        return self.output_std * torch.cat([*own, past / math.sqrt(past.size(-1))], dim=-1)

    def _is_readout(self, layer: int) -> bool:
        """Such a layer has one unit. A module's has many if a branch passes it by or a norm follows."""
        description = self._description
        return layer == len(self._matrices) - 1 and (description.input_shape is None or description.ends_in_readout)

    def _shapes(self, width: int) -> list[tuple[int, int]]:
        """A pass over no rows shows each matrix's number of columns."""
        shapes, like = list[tuple[int, int]](), self.scaling.lengthscale

        def note_shape(layer: int, inputs: Tensor) -> Tensor:
            shapes.append((1 if self._is_readout(layer) else width, inputs.size(-1)))
            return inputs.new_empty(*inputs.shape[:-1], shapes[-1][0])

        self._run(like.new_empty(0, self.scaling.in_features), note_shape)
        self._require_memory(sum(map(math.prod, shapes)), width, len(shapes) - 1)
        return shapes

    def _require_memory(self, numbers: int, width: int, depth: int) -> None:
        like, what = self.scaling.lengthscale, f"A network of width {width} and depth {depth}"
        require_memory(numbers * like.element_size(), like.device, what, "Lower the width or the depth.")

    def _multiply(self, layer: int, inputs: Tensor) -> Tensor:
        matrix, weights = self._matrices[layer], self.weights[layer]
        if not all(part.trains for part in matrix if part):
            weights = weights.where(matrix.by_column("trains", weights) > 0, weights.detach())
        return linear(inputs, weights)

    def _run(self, x: Tensor, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
        rows = self.scaling(x).flatten(0, -2)
        return run_network(self._description, self._matrices, rows, multiply)
