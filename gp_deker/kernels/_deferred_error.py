"""Raising from a kernel without damaging it."""

from typing import NoReturn

import torch
from linear_operator import LinearOperator
from torch import Tensor


class DeferredError(LinearOperator):
    """A kernel matrix that could not be computed. Any use of its values raises the error that stopped it.

    While GPyTorch evaluates a lazy kernel it sets ``active_dims`` to ``None``, on a wrapping ``ScaleKernel`` too,
    and an exception at that moment leaves it so for good: the model would silently go on with all columns.
    Returning this operator lets GPyTorch restore it first.
    """

    def __init__(self, anchor: Tensor, rows: int, columns: int, error: Exception) -> None:
        super().__init__(anchor, rows=rows, columns=columns, error=error)
        self._anchor, self._rows, self._columns, self._error = anchor, rows, columns, error

    def _size(self) -> torch.Size:
        return torch.Size((*self._anchor.shape[:-2], self._rows, self._columns))

    def _transpose_nonbatch(self) -> "DeferredError":
        return DeferredError(self._anchor, self._columns, self._rows, self._error)

    def _matmul(self, rhs: Tensor) -> NoReturn:
        raise self._error

    def to_dense(self) -> NoReturn:
        raise self._error
