"""A fitted kernel between new rows and the same training rows, call after call."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._engine import dense
from .._numerics.stages import EAGER
from .._recursions.recursion import Recursion, Rows
from .._support.checks import is_finite
from .._support.lazy_kernels import active_part, lazy_matrix, unscaled
from ._base import RecursiveKernel

# Up to this many new rows, most of a call's time would go to the training rows' own terms and to the lazy operators.
_FEW_ROWS = 8


class NewCovariances(NamedTuple):
    #: New rows x training rows.
    cross: LinearOperator
    #: Among the new rows, if it was asked for.
    prior: LinearOperator | None


class _Terms(NamedTuple):
    recursion: Recursion
    hyperparameters: dict[str, Tensor]
    rows: Rows
    scale: Tensor | int


class FixedSide:
    """It takes no gradients, and the kernel must not change while it is in use."""

    def __init__(self, kernel: Kernel, rows: Tensor) -> None:
        self._kernel, self._rows = kernel, rows

    @torch.no_grad()
    def __call__(self, x: Tensor, *, with_prior: bool) -> NewCovariances:
        if len(x) <= _FEW_ROWS and self._terms is not None:
            recursion, hyperparameters, known, scale = self._terms
            new = recursion.rows(active_part(self._kernel, x), hyperparameters)
            sides = [known, new] if with_prior else [known]
            matrices = [scale * dense.matrix(recursion, new, side, EAGER) for side in sides]
            # The kernel's own call explains an overflow.
            if all(map(is_finite, matrices)):
                cross, *prior = map(DenseLinearOperator, matrices)
                return NewCovariances(cross, *prior or [None])
        prior_matrix = lazy_matrix(self._kernel, x, x) if with_prior else None
        return NewCovariances(lazy_matrix(self._kernel, x, self._rows), prior_matrix)

    @cached_property
    def _terms(self) -> _Terms | None:
        """``None`` unless the kernel is one of this package's, and reads its inputs as they are."""
        base, scales = unscaled(self._kernel)
        if not isinstance(base, RecursiveKernel) or base._preprocessing is not None or "origin" in base._learnable:
            return None
        if not isinstance(recursion := base._recursion, Recursion):
            return None
        rows = active_part(self._kernel, self._rows)
        rows, _, hyperparameters = base._prepare(rows, rows)
        scale = math.prod(each.outputscale for each in scales)
        return _Terms(recursion, hyperparameters, recursion.rows(rows, hyperparameters), scale)
