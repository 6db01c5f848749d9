"""The tangent kernel of one finite network."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .._jacobians.linearization import Linearization, ModuleSnapshot
from .._jacobians.products import tangent_diagonal, tangent_kernel
from .._support.checks import check_module
from .._support.module_copies import is_trainable, tensors_of
from ._finite_width import FiniteWidthKernel


class EmpiricalNTKernel(FiniteWidthKernel):
    """``J(x)·J(x′)ᵀ``, where J is a module's Jacobian in the parameters that require gradients.

    With several outputs it is the mean of their kernels. It keeps a copy of the module as it is now, in eval mode, and
    has no hyperparameters: put it in a ``ScaleKernel``. The latest Gram matrix is kept, so a fit computes it once.

    :param module: Any module, trained or not, that takes a batch of inputs and returns one tensor. In eval mode it
        must not be random, and the rows of a batch must not interact.
    :param input_shape: Of one input, which the kernel takes flattened to a row. By default the module gets the rows.
    :param active_dims: The columns to use.

    Example::

        net = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        gram = EmpiricalNTKernel(net)(x_train).to_dense()
    """

    def __init__(
        self,
        module: nn.Module,
        input_shape: Sequence[int] | int | None = None,
        *,
        active_dims: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(input_shape, active_dims)
        self._trained = [name for name, each in tensors_of(check_module(module)).items() if is_trainable(each)]
        if not self._trained:
            raise ValueError("No parameter of the module requires a gradient. Call module.requires_grad_() first.")
        skeleton, tensors = ModuleSnapshot.of(module)
        # In a tuple the skeleton is no submodule, and as buffers the weights are nothing that a fit would move.
        self._skeleton = (skeleton,)
        self._buffer_names = {name: f"module/{name.replace('.', '/')}" for name in tensors}
        registered = dict([*module.named_parameters(), *module.named_buffers()])
        for name, tensor in tensors.items():
            # A state leaves out the parameters that the module's own does.
            self.register_buffer(self._buffer_names[name], tensor, persistent=name in registered)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The skeleton never changes, and may hold what cannot be copied.
        memo[id(self._skeleton)] = self._skeleton
        result = memo[id(self)] = object.__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    @property
    def _tensors(self) -> dict[str, Tensor]:
        """By their names in the module."""
        return {name: self.get_buffer(own) for name, own in self._buffer_names.items()}

    @property
    def _module_dtype(self) -> torch.dtype:
        return self._tensors[self._trained[0]].dtype

    def _entries(self, dtype: torch.dtype, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        linearization = Linearization(self._skeleton[0], self._tensors, dict.fromkeys(self._trained, 1.0)).to(dtype)
        return (tangent_diagonal if diag else tangent_kernel)(linearization, x1, x2)
