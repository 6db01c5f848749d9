"""A kernel matrix that is never stored."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, SumLinearOperator, ZeroLinearOperator
from torch import Tensor

from .._numerics.records import Layout, detached, flatten
from .._numerics.stages import Runner
from .._recursions.positions.recursion import AnyRecursion, AnyRows
from .._saved import saved_as
from .._support.autograd import first_order
from . import dense
from .columns import Columns
from .derivatives import flat_batch
from .packing import PackedRows
from .policy import choose_runner
from .products import bilinear_gradients, multiply
from .tiles import Tiling

# An entry by itself needs its own copy of two rows' terms, and costs about this many entries of a block.
_PAIRED_COST = 16


@saved_as("operator plan")
class OperatorPlan:
    """How to get entries from flat row terms. A pickle holds the kernel and one row, from which the rest follows."""

    def __init__(self, kernel: Any, row: Tensor, hyperparameters: dict[str, Tensor]) -> None:
        self.kernel, self._example = kernel, detached((row.clone(), hyperparameters))

    @cached_property
    def recursion(self) -> AnyRecursion:
        return self.kernel._recursion

    @cached_property
    def layout(self) -> Layout:
        """Of one side's rows."""
        return Layout.of(self.recursion.rows(*self._example))

    @cached_property
    def count(self) -> int:
        return self.layout.tensors


class _Unstored(DenseLinearOperator):
    """A matrix with no structure, like its base class, but one whose ``tensor`` is computed only if it is asked for.

    linear_operator multiplies two operators elementwise exactly if one is of that class. For any others it multiplies
    root decompositions, which add jitter or are of low rank.
    """

    # The base class would store the matrix for these.
    __init__, _check_args = LinearOperator.__init__, LinearOperator._check_args
    _t_matmul, _sum_batch = LinearOperator._t_matmul, LinearOperator._sum_batch

    @property
    def tensor(self) -> Tensor:
        return self.to_dense()

    def _prod_batch(self, dim: int) -> LinearOperator:
        return DenseLinearOperator(self.tensor.prod(dim))

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, LinearOperator) and not isinstance(other, DiagLinearOperator | ZeroLinearOperator):
            return _UnstoredSum(self, other)
        return LinearOperator.__add__(self, other)


@saved_as("unstored sum")
class _UnstoredSum(SumLinearOperator, _Unstored):
    """A sum with an unstored matrix, which is multiplied as exactly as that."""

    __add__ = _Unstored.__add__


@saved_as("matrix-free operator")
class MatrixFreeOperator(_Unstored):
    """``scale`` times a recursion's entries, which are recomputed tile by tile for every product.

    It owns its scale, so that it is still this operator under a ``ScaleKernel``.

    :param scale: ``... x 1 x 1``, with the batch shape of all the terms.
    :param terms: The left rows' terms, ``... x n x k`` each, and then the right rows' unless they are the same.
    """

    def __init__(self, scale: Tensor, *terms: Tensor, plan: OperatorPlan) -> None:
        super().__init__(scale, *terms, plan=plan)
        self._scale, self._terms, self._plan = scale, terms, plan
        self._left, self._right, self._symmetric = terms[: plan.count], terms[-plan.count :], len(terms) == plan.count

    @classmethod
    def between(cls, plan: OperatorPlan, left: AnyRows, right: AnyRows) -> "MatrixFreeOperator":
        """The counterpart of :func:`dense.matrix`."""
        terms = [first_order(term) for term in flatten(left if left is right else (left, right))]
        one, two, plan.layout = left.like, right.like, Layout.of(left)
        operator = cls(one.new_ones(1, 1), *terms, plan=plan)
        return operator._expand_batch(torch.broadcast_shapes(one.shape[:-2], two.shape[:-2]))

    def _size(self) -> torch.Size:
        return torch.Size((*self._scale.shape[:-2], self._left[0].size(-2), self._right[0].size(-2)))

    def _transpose_nonbatch(self) -> LinearOperator:
        return self if self._symmetric else MatrixFreeOperator(self._scale, *self._right, *self._left, plan=self._plan)

    def _expand_batch(self, batch_shape: Sequence[int]) -> "MatrixFreeOperator":
        expanded = (each.expand(*batch_shape, -1, -1) for each in (self._scale, *self._terms))
        return MatrixFreeOperator(*expanded, plan=self._plan)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1 or (torch.is_grad_enabled() and (self.requires_grad or rhs.requires_grad)):
            # `matmul` calls this method again, with a matrix and grad mode off, and takes care of the gradient.
            return self.matmul(rhs)
        columns = Columns(self.batch_shape, rhs.shape[:-2])
        product = multiply(*self._tiled(self._terms), columns.fold(rhs.to(self.dtype)))
        return columns.unfold(product, rhs.size(-1)) * self._scale

    @torch.no_grad()
    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Tensor | None, ...]:
        if left_vecs.dim() == 1:
            left_vecs, right_vecs = left_vecs.unsqueeze(-1), right_vecs.unsqueeze(-1)
        columns = Columns(self.batch_shape, left_vecs.shape[:-2], right_vecs.shape[:-2])
        left, right = columns.fold(left_vecs.to(self.dtype)), columns.fold(right_vecs.to(self.dtype))
        # The tiling takes the terms packed, and autograd unpacks their gradients.
        leaves = [term.detach().requires_grad_() for term in self._terms]
        with torch.enable_grad():
            tiling, terms = self._tiled(leaves)
        of_scale = None
        if self._scale.requires_grad:
            of_scale = (left * multiply(tiling, terms, right)).sum((-2, -1)).view(self._scale.shape)
        if not any(term.requires_grad for term in self._terms):
            return of_scale, *(None for _ in self._terms)
        of_terms = bilinear_gradients(tiling, terms, left * self._scale.reshape(-1, 1, 1), right)
        return of_scale, *torch.autograd.grad(terms, leaves, of_terms)

    def to_dense(self) -> Tensor:
        if not self.numel():
            return self._scale.new_zeros(self.shape)
        left = self._plan.layout.fill(self._left)
        right = left if self._symmetric else self._plan.layout.fill(self._right)
        return dense.matrix(self._plan.recursion, left, right, self._runner(self._distinct)) * self._scale

    def _diagonal(self) -> Tensor:
        return self._paired(self._left, self._right) * self._scale[..., 0]

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_positions), (columns, column_positions) = (
            i.unique(return_inverse=True) for i in (row_index, col_index)
        )
        *batch, row_index, col_index = torch.broadcast_tensors(*batch_indices, row_index, col_index)
        if self.batch_shape.numel() * len(rows) * len(columns) <= _PAIRED_COST * row_index.numel():
            # Pivoted Cholesky asks for whole rows and columns, entry by entry.
            block = self._getitem(rows, columns, *[slice(None)] * len(batch)).to_dense()
            return block[(*batch, row_positions, column_positions)]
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
        return super()._mul_matrix(other)

    def _paired(self, left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
        if not left[0].numel():
            return left[0].new_zeros(left[0].shape[:-1])
        layout, run = self._plan.layout, self._runner(left[0].shape[:-1].numel())
        return dense.paired(self._plan.recursion, layout.fill(left), layout.fill(right), run)

    @property
    def _distinct(self) -> int:
        """How many entries have to be computed."""
        return self.numel() // (2 if self._symmetric else 1)

    def _runner(self, entries: int) -> Runner:
        features = self._left[0].size(-1)
        return choose_runner(self._plan.kernel.evaluation, self._plan.recursion, entries, features, self._scale)

    def _tiled(self, terms: Sequence[Tensor]) -> tuple[Tiling, list[Tensor]]:
        stream = iter(terms)
        sides = [PackedRows.of(self._plan.layout.fill(stream)) for _ in range(1 if self._symmetric else 2)]
        tiling = dense.tiling_of(self._plan.recursion, sides, self._runner(self._distinct), self.batch_shape.numel())
        return tiling, [flat_batch(tensor, self.batch_shape) for side in sides for tensor in side.tensors]


def is_matrix_free(operator: LinearOperator | Tensor) -> bool:
    """Whether an evaluated operator is a :class:`MatrixFreeOperator`, or a sum with one."""
    if isinstance(operator, SumLinearOperator):
        return any(map(is_matrix_free, operator.linear_ops))
    return isinstance(operator, MatrixFreeOperator)
