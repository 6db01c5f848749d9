"""The network of finite width that a module's kernel describes."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._checks import Train, check_count
from .._memory import require_memory
from ..kernels._module import ModuleKernel
from ._description import InputScaling, unwrap
from ._module_layers import matrices_of, run_layers
from ._network import Network


class ModuleNetwork(Network):
    """What :class:`Network` is for a kernel from ``from_module``. ``weights[l]`` has the bias as its last column."""

    def __init__(
        self,
        kernel: Kernel,
        in_features: int,
        width: int,
        *,
        depth: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        base, self.output_std = unwrap(kernel, ModuleKernel, "a kernel from from_module")
        if depth not in (None, base.depth):
            raise ValueError(f"The kernel's module fixes its depth at {base.depth}. Leave depth={depth} out.")
        width = check_count("width", width)
        self.scaling = InputScaling(kernel, base, check_count("in_features", in_features))
        self._description, self._matrices = base._description, matrices_of(base)
        if self.scaling.out_features != self._description.features:
            raise ValueError(
                f"in_features={in_features} does not match the kernel's input_shape={base.input_shape}, which has "
                f"{self._description.features} features."
            )

        # A pass over no rows shows each matrix's number of columns.
        self.weights = torch.nn.ParameterList()

        def draw_weights(taps: Tensor) -> Tensor:
            matrix = self._matrices[len(self.weights)]
            inputs, is_readout = matrix.inputs(taps), self._is_readout(len(self.weights))
            shape = (1 if is_readout else width, inputs.size(-1))
            what = f"A layer of width {width}"
            require_memory(2 * shape[0] * shape[1] * base.dtype.itemsize, base.device, what, "Lower the width.")
            normal = torch.randn(shape, generator=generator, dtype=base.dtype, device=base.device)
            self.weights.append(normal * matrix.by_column("std", normal))
            return inputs @ normal.mT

        run_layers(self._description, self.scaling.lengthscale.new_empty(0, self._description.features), draw_weights)

    def forward(self, x: Tensor) -> Tensor:
        layers = zip(self._matrices, self.weights, strict=True)

        def apply_weights(taps: Tensor) -> Tensor:
            matrix, weights = next(layers)
            if not all(part.trains for part in matrix if part):
                weights = weights.where(matrix.by_column("trains", weights) > 0, weights.detach())
            return torch.nn.functional.linear(matrix.inputs(taps), weights)

        return self.output_std * run_layers(self._description, self._rows(x), apply_weights)[:, 0].view(x.shape[:-1])

    def _trained(self, train: Train) -> dict[str, Tensor]:
        if not any(part and part.trains for matrix in self._matrices[self._trained_layers(train)] for part in matrix):
            raise ValueError(
                f"The layers of train={train!r} are frozen. Call module.requires_grad_() before from_module."
            )
        return super()._trained(train)

    def _prior_features(self, x: Tensor) -> Tensor:
        """Their inner products are the output's covariance over draws of the readout, or over the last units."""
        layers = iter(range(len(self.weights)))

        def apply_weights(taps: Tensor) -> Tensor:
            matrix, weights = self._matrices[layer := next(layers)], self.weights[layer]
            inputs = matrix.inputs(taps)
            return inputs * matrix.by_column("std", weights) if self._is_readout(layer) else inputs @ weights.mT

        return (
            self.output_std * run_layers(self._description, self._rows(x), apply_weights) / len(self.weights[-1]) ** 0.5
        )

    def _is_readout(self, layer: int) -> bool:
        """Such a layer needs one unit. If a branch passes it by or a norm follows, the output is the first of many."""
        return layer == len(self._matrices) - 1 and self._description.ends_in_readout

    def _rows(self, x: Tensor) -> Tensor:
        return self.scaling(x).reshape(-1, self._description.features)
