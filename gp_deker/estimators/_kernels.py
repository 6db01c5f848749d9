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
from ..kernels._base import RecursiveKernel
from ..kernels._finite_width import FiniteWidthKernel
from ._standardizer import is_wide
from ._table import Array

KernelLike: TypeAlias = Kernel | Callable[..., Kernel]


def _stationary(ard_num_dims: int | None) -> Kernel:
    """A sine network is stationary if its biases are large. A fit would shrink them, so they are fixed."""
    kernel = NNGPKernel(1, "sin", weight_variance=1.0, bias_variance=10.0, ard_num_dims=ard_num_dims)
    kernel.raw_weight_variance.requires_grad = kernel.raw_bias_variance.requires_grad = False
    return kernel


#: Piecewise linear, smooth, rough and stationary. The ReLU kernels start near where fits to standardised tables end.
DEFAULT_KERNELS: tuple[Callable[..., Kernel], ...] = (
    partial(NNGPKernel, depth=1, bias_variance=2.0),
    partial(NTKernel, depth=2, activation="erf"),
    partial(DEKERKernel, depth=1, bias_variance=2.0, regularization=0.5, data_variance=0.1),
    _stationary,
)


def build_kernels(
    choice: KernelLike | Sequence[KernelLike] | None, rows: int, sources: NDArray[np.intp]
) -> list[ScaleKernel]:
    """Scaled kernels of the estimator's own. A class or a function is called with ``ard_num_dims``.

    :param sources: The table's column for each feature.
    """
    choices = DEFAULT_KERNELS if choice is None else choice if isinstance(choice, list | tuple) else [choice]
    if not choices:
        raise ValueError("kernel is empty. Pass at least one, or None for the default kernels.")
    ard_num_dims = None if is_wide(rows, len(set(sources))) else len(sources)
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


def go_by_position(choice: KernelLike | Sequence[KernelLike] | None, columns: int) -> bool:
    """Whether any of these kernels counts or picks the table's columns by itself."""
    choices = choice if isinstance(choice, list | tuple) else [choice]
    kernels = build_kernels(choice, 4 * columns, np.arange(columns))
    return any(
        part.active_dims is not None
        or isinstance(part, FiniteWidthKernel)
        or (isinstance(part, RecursiveKernel) and part.input_shape is not None)
        or (isinstance(given, Kernel) and part.ard_num_dims is not None)
        for given, kernel in zip(choices, kernels, strict=False)
        for part in kernel.modules()
        if isinstance(part, Kernel)
    )


def tied_lengthscales(kernel: Kernel, sources: NDArray[np.intp]) -> dict[torch.Tensor, torch.Tensor]:
    """Each vector of lengthscales, with a number that is the same for the features of one column."""
    ties = np.unique(sources, return_inverse=True)[1]
    lengthscales = (part.raw_lengthscale for part in kernel.modules() if getattr(part, "has_lengthscale", False))
    return {each: torch.tensor(ties, device=each.device) for each in lengthscales if each.size(-1) == len(ties)}


def relevances(kernel: Kernel, varies: NDArray[np.bool_]) -> Array:
    """Inverse lengthscales that sum to 1, with 0 for a constant or unused feature."""
    columns = torch.arange(len(varies), device=kernel.raw_outputscale.device)
    total: Array = np.zeros(len(varies))
    for part, seen in with_inputs(
        kernel, columns if kernel.active_dims is None else columns.index_select(0, kernel.active_dims)
    ):
        if part.has_lengthscale:
            np.add.at(total, seen.cpu().numpy(), part.lengthscale.detach().reciprocal().cpu().numpy().ravel())
    total = np.where(varies, total if total.any() else 1.0, 0.0)
    return total / total.sum() if total.any() else total
