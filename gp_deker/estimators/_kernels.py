"""The estimators' kernels, and what their lengthscales say about the columns."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
from numpy.typing import NDArray

from .._fitting.start import with_inputs
from ..kernels import DEKERKernel, NNGPKernel, NTKernel
from ._table import Array, is_wide

KernelLike: TypeAlias = Kernel | Callable[..., Kernel]

#: Piecewise linear, smooth, and rough. The ReLU kernels start near where fits to standardised tables end.
DEFAULT_KERNELS: tuple[Callable[..., Kernel], ...] = (
    partial(NNGPKernel, depth=1, bias_variance=2.0),
    partial(NTKernel, depth=2, activation="erf"),
    partial(DEKERKernel, depth=1, bias_variance=2.0, regularization=0.5, data_variance=0.1),
)


def build_kernels(choice: KernelLike | Sequence[KernelLike] | None, rows: int, features: int) -> list[ScaleKernel]:
    """Scaled kernels of the estimator's own. A class or a function is called with ``ard_num_dims``."""
    choices = DEFAULT_KERNELS if choice is None else choice if isinstance(choice, list | tuple) else [choice]
    if not choices:
        raise ValueError("kernel is empty. Pass at least one, or None for the default kernels.")
    ard_num_dims = None if is_wide(rows, features) else features
    kernels = []
    for each in choices:
        kernel = each(ard_num_dims=ard_num_dims) if callable(each) and not isinstance(each, Kernel) else each
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel, its class, a list of those, or None; got {each!r}.")
        if kernel.batch_shape:
            raise ValueError(f"kernel has batch_shape={tuple(kernel.batch_shape)}. Pass a list of unbatched kernels.")
        kernel = copy.deepcopy(kernel)
        kernels.append(kernel if isinstance(kernel, ScaleKernel) else ScaleKernel(kernel))
    return kernels


def relevances(kernel: Kernel, varies: NDArray[np.bool_]) -> Array:
    """Inverse lengthscales that sum to 1, with 0 for a constant or unused column."""
    columns = torch.arange(len(varies), device=kernel.raw_outputscale.device)
    total: Array = np.zeros(len(varies))
    for part, seen in with_inputs(
        kernel, columns if kernel.active_dims is None else columns.index_select(0, kernel.active_dims)
    ):
        if part.has_lengthscale:
            np.add.at(total, seen.cpu().numpy(), part.lengthscale.detach().reciprocal().cpu().numpy().ravel())
    total = np.where(varies, total if total.any() else 1.0, 0.0)
    return total / total.sum() if total.any() else total
