"""The estimators' kernels, and what their lengthscales say about the columns."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from .._fitting.start import with_inputs
from .._support.lazy_kernels import active_part
from ..kernels import DEKERKernel, NNGPKernel, NTKernel
from ..kernels._base import RecursiveKernel
from ..kernels._finite_width import FiniteWidthKernel
from ._encoding import Detail, TableEncoding
from ._table import Array

KernelLike: TypeAlias = Kernel | Callable[..., Kernel]
KernelChoice: TypeAlias = KernelLike | Sequence[KernelLike] | None


def _stationary(ard_num_dims: int | None, active_dims: tuple[int, ...] | None = None) -> Kernel:
    """A sine network is stationary if its biases are large. A fit would shrink them, so they are fixed."""
    features = ard_num_dims if active_dims is None else len(active_dims)
    kernel = NNGPKernel(
        1, "sin", weight_variance=1.0, bias_variance=10.0, ard_num_dims=features, active_dims=active_dims
    )
    kernel.raw_weight_variance.requires_grad = kernel.raw_bias_variance.requires_grad = False
    return kernel


#: Piecewise linear, smooth, rough and stationary. They start near where fits to standardised tables end.
DEFAULT_KERNELS: tuple[Callable[..., Kernel], ...] = (
    partial(NNGPKernel, depth=1, bias_variance=2.0),
    partial(NTKernel, depth=2, activation="erf", weight_variance=0.7, bias_variance=0.3),
    partial(DEKERKernel, depth=1, bias_variance=2.0, regularization=0.5, data_variance=0.1),
    _stationary,
)


def build_kernels(choice: KernelChoice, ard_num_dims: int | None) -> list[ScaleKernel]:
    """Scaled kernels of the estimator's own. A class or a function is called with ``ard_num_dims``."""
    if not (choices := _listed(choice)):
        raise ValueError("kernel is empty. Pass at least one, or None for the default kernels.")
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


def kernels_for(choice: KernelChoice, encoding: TableEncoding) -> list[ScaleKernel]:
    """Steps are level beyond the data. So the stationary kernel goes without them, and returns to the mean there."""
    even = encoding.even_features
    without_steps = partial(_stationary, active_dims=None if even.all() else tuple(np.flatnonzero(even).tolist()))
    return build_kernels([without_steps if each is _stationary else each for each in _listed(choice)], len(even))


def _listed(choice: KernelChoice) -> Sequence[Any]:
    return DEFAULT_KERNELS if choice is None else choice if isinstance(choice, list | tuple) else [choice]


def detail_for(choice: KernelChoice, columns: int) -> Detail:
    """How a table is encoded for these kernels."""
    if any(
        part.active_dims is not None
        or isinstance(part, FiniteWidthKernel)
        or (isinstance(part, RecursiveKernel) and part.input_shape is not None)
        or (isinstance(given, Kernel) and part.ard_num_dims is not None)
        for given, kernel in zip(_listed(choice), build_kernels(choice, columns), strict=True)
        for part in kernel.modules()
        if isinstance(part, Kernel)
    ):
        return "position"
    return "steps" if all(with_lengthscales(each, 2) for each in build_kernels(choice, 2)) else "values"


def with_lengthscales(kernel: Kernel, features: int) -> list[Kernel]:
    """The parts of a kernel that learn a lengthscale for each feature."""
    parts = (part for part in kernel.modules() if getattr(part, "has_lengthscale", False))
    return [part for part in parts if part.raw_lengthscale.size(-1) == features and part.raw_lengthscale.requires_grad]


def active_features(kernel: Kernel, features: int) -> Tensor:
    """The places of those that it sees."""
    return active_part(kernel, torch.arange(features, device=kernel.raw_outputscale.device))


def relevances(kernel: Kernel, features: int) -> Array:
    """Inverse lengthscales with a mean square of 1. An unused feature has 0."""
    total: Array = np.zeros(features)
    for part, seen in with_inputs(kernel, active_features(kernel, features)):
        if part.has_lengthscale:
            np.add.at(total, seen.cpu().numpy(), part.lengthscale.detach().reciprocal().cpu().numpy().ravel())
    return total / np.sqrt(np.mean(total**2)) if total.any() else total + 1
