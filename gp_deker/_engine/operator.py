"""A kernel matrix that is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, RootLinearOperator, SumLinearOperator
from torch import Tensor

from .._first_order import first_order
from .._recursions.interface import Recursion, RowTerms, Tensors, regroup
from . import dense
from .columns import Columns
from .policy import RunnerChoice
from .products import bilinear_gradients, multiply
from .tiles import Tiling, tile_budget

# An entry by itself needs its own copy of two rows' terms, and costs about this many entries of a block.
_PAIRED_COST = 16


@dataclass(frozen=True)
class _Plan:
    recursion: Recursion
    choose_runner: RunnerChoice
    group_sizes: tuple[int, ...]


class MatrixFreeOperator(LinearOperator):
    """``scale`` times a recursion's entries, which are recomputed tile by tile for every product.

    It owns its scale, so that it is still this operator under a ``ScaleKernel``.

    :param scale: ``... x 1 x 1``, with the batch shape of all the terms.
    :param terms: The left rows' terms, ``... x n x k`` each, and then the right rows' unless they are the same.
    """

    def __init__(self, scale: Tensor, *terms: Tensor, plan: _Plan) -> None:
        super().__init__(scale, *terms, plan=plan)
        count = sum(plan.group_sizes)
        self._scale, self._terms, self._plan = scale, terms, plan
        self._left, self._right, self._symmetric = terms[:count], terms[-count:], len(terms) == count

    @classmethod
    def between(
        cls, recursion: Recursion, left: RowTerms, right: RowTerms, choose_runner: RunnerChoice
    ) -> "MatrixFreeOperator":
        """The counterpart of :func:`dense.matrix`."""
        terms = [first_order(term) for term in chain(*(left if left is right else left + right))]
        batch_shape = torch.broadcast_shapes(terms[0].shape[:-2], terms[-1].shape[:-2])
        plan = _Plan(recursion, choose_runner, tuple(map(len, left)))
        return cls(terms[0].new_ones(1, 1), *terms, plan=plan)._expand_batch(batch_shape)

    def _size(self) -> torch.Size:
        return torch.Size((*self._scale.shape[:-2], self._left[0].size(-2), self._right[0].size(-2)))

    def _transpose_nonbatch(self) -> LinearOperator:
        return self if self._symmetric else MatrixFreeOperator(self._scale, *self._right, *self._left, plan=self._plan)

    def _expand_batch(self, batch_shape: Sequence[int]) -> "MatrixFreeOperator":
        return MatrixFreeOperator(*(each.expand(*batch_shape, -1, -1) for each in self._args), plan=self._plan)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1 or (torch.is_grad_enabled() and (self.requires_grad or rhs.requires_grad)):
            # That comes back here with columns and without a graph, and differentiates by `_bilinear_derivative`.
            return self.matmul(rhs)
        columns = Columns(self.batch_shape, rhs.shape[:-2])
        product = multiply(*self._tiled(), columns.fold(rhs.to(self.dtype)))
        return columns.unfold(product, rhs.size(-1)) * self._scale

    @torch.no_grad()
    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Tensor | None, ...]:
        if left_vecs.dim() == 1:
            left_vecs, right_vecs = left_vecs.unsqueeze(-1), right_vecs.unsqueeze(-1)
        columns = Columns(self.batch_shape, left_vecs.shape[:-2], right_vecs.shape[:-2])
        left, right = columns.fold(left_vecs.to(self.dtype)), columns.fold(right_vecs.to(self.dtype))
        of_scale, wanted = None, [term.requires_grad for term in self._terms]
        if self._scale.requires_grad:
            of_scale = (left * multiply(*self._tiled(), right)).sum((-2, -1)).view(self._scale.shape)
        if not any(wanted):
            return of_scale, *(None for _ in wanted)
        of_terms = bilinear_gradients(*self._tiled(), wanted, left * self._scale.reshape(-1, 1, 1), right)
        return of_scale, *(each.view(term.shape) for each, term in zip(of_terms, self._terms, strict=True))

    def to_dense(self) -> Tensor:
        if not self.numel():
            return self._scale.new_zeros(self.shape)
        left = self._grouped(self._left)
        right = left if self._symmetric else self._grouped(self._right)
        return dense.matrix(self._plan.recursion, left, right, self._plan.choose_runner) * self._scale

    def _diagonal(self) -> Tensor:
        return self._paired(self._left, self._right) * self._scale[..., 0]

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_places), (columns, column_places) = (i.unique(return_inverse=True) for i in (row_index, col_index))
        *batch, row_index, col_index = torch.broadcast_tensors(*batch_indices, row_index, col_index)
        if self.batch_shape.numel() * len(rows) * len(columns) <= _PAIRED_COST * row_index.numel():
            # Pivoted Cholesky asks for whole rows and columns, entry by entry.
            block = self._getitem(rows, columns, *[slice(None)] * len(batch)).to_dense()
            return block[(*batch, row_places, column_places)]
        left, right = [t[(*batch, row_index)] for t in self._left], [t[(*batch, col_index)] for t in self._right]
        return self._paired(left, right) * self._scale[(*batch, 0, 0)]

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        terms = [term[(*batch_indices, row_index)] for term in self._left]
        same = row_index is col_index or (isinstance(row_index, slice) and row_index == col_index)
        if not (self._symmetric and same):
            terms += [term[(*batch_indices, col_index)] for term in self._right]
        return MatrixFreeOperator(self._scale[batch_indices], *terms, plan=self._plan)

    def _mul_constant(self, other: float | Tensor) -> LinearOperator:
        scale = first_order(self._scale * (other[..., None, None] if isinstance(other, Tensor) else other))
        return MatrixFreeOperator(scale.to(self.dtype), *self._terms, plan=self._plan)._expand_batch(scale.shape[:-2])

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        if other.shape[-2:] == (1, 1):
            return self._mul_constant(other.to_dense()[..., 0, 0])
        # The default multiplies root decompositions, which above 800 points are far from exact.
        return DenseLinearOperator(self.to_dense() * other.to_dense())

    def __add__(self, other: Any) -> LinearOperator:
        # To add a LinearKernel, the default would decompose this matrix.
        return SumLinearOperator(self, other) if type(other) is RootLinearOperator else super().__add__(other)

    def _grouped(self, terms: Sequence[Tensor]) -> RowTerms:
        return regroup(terms, self._plan.group_sizes)

    def _paired(self, left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
        if not left[0].numel():
            return left[0].new_zeros(left[0].shape[:-1])
        return dense.paired(self._plan.recursion, self._grouped(left), self._grouped(right), self._plan.choose_runner)

    def _tiled(self) -> tuple[Tiling, Tensors]:
        recursion, shape = self._plan.recursion, (self.batch_shape.numel(), *self.matrix_shape)
        run = self._plan.choose_runner(recursion, self.numel() // (2 if self._symmetric else 1), self._scale)
        budget = tile_budget(recursion.cost, self.device, run.compiles)
        tiling = Tiling(recursion, run, self._plan.group_sizes, shape, self._symmetric, budget)
        return tiling, tuple(term.reshape(shape[0], *term.shape[-2:]) for term in self._terms)


def is_matrix_free(operator: LinearOperator | Tensor) -> bool:
    """Whether an evaluated operator is a :class:`MatrixFreeOperator`, or a sum with one."""
    if isinstance(operator, SumLinearOperator):
        return any(map(is_matrix_free, operator.linear_ops))
    return isinstance(operator, MatrixFreeOperator)
