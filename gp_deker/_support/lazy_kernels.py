"""Evaluating any GPyTorch kernel exactly, and safely from several threads.

GPyTorch's own ``evaluate_kernel`` switches a process-wide setting and clears the kernel's ``active_dims`` while it
works, and it multiplies some kernels through their roots. So sums, products and scales are taken apart here, and the
kernels in them are called directly.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import AddedDiagLinearOperator, DenseLinearOperator, SumLinearOperator
from torch import Tensor

from .threads import GLOBAL_STATE_LOCK


class Unscaled(NamedTuple):
    """The kernel inside any number of ``ScaleKernel``s, and those."""

    base: Kernel
    scales: tuple[ScaleKernel, ...]


def unscaled(kernel: Kernel) -> Unscaled:
    scales: tuple[ScaleKernel, ...] = ()
    while isinstance(kernel, ScaleKernel):
        kernel, scales = kernel.base_kernel, (*scales, kernel)
    return Unscaled(kernel, scales)


def lazy_matrix(kernel: Kernel, x1: Tensor, x2: Tensor) -> LazyEvaluatedKernelTensor:
    """``kernel(x1, x2)`` for inputs with all their columns, unevaluated whatever GPyTorch's settings say."""
    first = active_part(kernel, x1)
    return LazyEvaluatedKernelTensor(first, first if x2 is x1 else active_part(kernel, x2), kernel=kernel)


def active_part(kernel: Kernel, x: Tensor) -> Tensor:
    """The columns that the kernel sees."""
    with GLOBAL_STATE_LOCK:
        columns = kernel.active_dims
    return x if columns is None else x.index_select(-1, columns)


def evaluate(covariance: LinearOperator) -> LinearOperator:
    """The counterpart of ``covariance.evaluate_kernel()``."""
    if isinstance(covariance, LazyEvaluatedKernelTensor) and not covariance.last_dim_is_batch:
        return _evaluate(covariance.kernel, covariance.x1, covariance.x2, covariance.params)
    if isinstance(covariance, DenseLinearOperator):
        return covariance
    if type(covariance) is AddedDiagLinearOperator:
        signal, noise = covariance.linear_ops
        return evaluate(signal) + noise
    with GLOBAL_STATE_LOCK:
        return covariance.evaluate_kernel()


def gram_matrices(kernel: Kernel, x: Tensor) -> Tensor:
    """Of ``... x n x active columns``. A user's own kernel may take no batches, so it gets one matrix at a time."""
    packages = {type(part).__module__.split(".")[0] for part in (kernel, *kernel.sub_kernels())}
    if x.dim() > 2 and not packages <= {"gpytorch", "gp_deker"}:
        return torch.stack([gram_matrices(kernel, each) for each in x])
    return _evaluate(kernel, x, x, {}).to_dense()


def diagonal(covariance: LinearOperator) -> Tensor:
    with GLOBAL_STATE_LOCK:
        return covariance.diagonal(dim1=-2, dim2=-1)


def _evaluate(kernel: Kernel, x1: Tensor, x2: Tensor, params: dict[str, Any]) -> LinearOperator:
    if type(kernel) is ScaleKernel:
        # A ScaleKernel has its base kernel's active_dims, so the columns are selected already.
        base = _evaluate(kernel.base_kernel, x1, x2, params)
        scale = kernel.outputscale[..., None, None]
        return DenseLinearOperator(base.tensor * scale) if type(base) is DenseLinearOperator else base.mul(scale)
    if type(kernel) in (AdditiveKernel, ProductKernel):
        with GLOBAL_STATE_LOCK:
            parts = [part(x1, x2, **params) for part in kernel.kernels]
        parts = [evaluate(part) for part in parts]
        if type(kernel) is AdditiveKernel:
            return SumLinearOperator(*parts)
        return DenseLinearOperator(functools.reduce(operator.mul, (part.to_dense() for part in parts)))
    if any(kernel.sub_kernels()):
        # Any other wrapper calls the kernels inside it through GPyTorch.
        with GLOBAL_STATE_LOCK:
            return to_linear_operator(kernel.forward(x1, x2, diag=False, **params)).evaluate_kernel()
    return to_linear_operator(kernel.forward(x1, x2, diag=False, last_dim_is_batch=False, **params))
