"""A covariance that is computed only as far as it is read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, SupportsIndex

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, RootLinearOperator
from torch import Tensor

from .._support.autograd import first_order
from .._support.memory import require_memory

_CHUNK_ENTRIES = 2**22
# An iterative solve pays for the whole kernel matrix at each step, however few its columns.
_SMALLEST_CHUNK = 64


def chunk_size(entries_for_each: int, smallest: int = _SMALLEST_CHUNK) -> int:
    """How many test points to take at a time, if each has this many entries of a test x train matrix."""
    return max(smallest, _CHUNK_ENTRIES // entries_for_each)


def rows_in_a_solve(entries_for_each: int) -> int:
    """Each solve reads the whole factorisation, which few rows would not repay."""
    entries_for_each = max(1, entries_for_each)
    return max(chunk_size(entries_for_each), min(1024, 2**24 // entries_for_each))


def chunks(rows: int, entries_for_each: int) -> list[slice]:
    """At least one slice of that many rows."""
    size = rows_in_a_solve(entries_for_each)
    return [slice(start, start + size) for start in range(0, max(1, rows), size)]


class LazyMoments:
    """Computes the variances or the whole covariance when first asked, in the grad mode of its creation."""

    def __init__(self, variance: Callable[[], Tensor], covariance: Callable[[], Tensor]) -> None:
        self._variance, self._covariance = variance, covariance
        self._grad_enabled = torch.is_grad_enabled()

    @cached_property
    def variance(self) -> Tensor:
        with torch.set_grad_enabled(self._grad_enabled):
            return first_order(self._variance())

    @cached_property
    def covariance(self) -> Tensor:
        with torch.set_grad_enabled(self._grad_enabled):
            return first_order(self._covariance())


class LazyCovariance(LinearOperator):
    """Gives its diagonal with no test x test matrix. For anything else it turns into the dense operator.

    :param mean: Lends its shape, dtype and device.
    """

    def __init__(self, mean: Tensor, moments: LazyMoments) -> None:
        super().__init__(mean, moments=moments)
        self._mean, self._moments = mean, moments

    def _size(self) -> torch.Size:
        return torch.Size((*self._mean.shape, self._mean.size(-1)))

    def _diagonal(self) -> Tensor:
        return self._moments.variance.to(self._mean).expand(self._mean.shape).contiguous()

    def to_dense(self) -> Tensor:
        what = f"The covariance of {self.size(-1)} points"
        require_memory(self.numel() * self._mean.element_size(), self.device, what, "Read the variances alone.")
        return self._moments.covariance.to(self._mean).expand(self.shape)

    def evaluate_kernel(self) -> LinearOperator:
        return DenseLinearOperator(self.to_dense())

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        # GPyTorch's own would add jitter where training has left no variance.
        covariance = self._moments.covariance
        root, failed = torch.linalg.cholesky_ex(covariance)
        if failed.any():
            values, vectors = torch.linalg.eigh(covariance)
            root = vectors * values.clamp_min(torch.finfo(values.dtype).tiny).sqrt().unsqueeze(-2)
        return RootLinearOperator(root.to(self._mean).expand(self.shape))

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def representation(self) -> tuple[Tensor, ...]:
        return self.evaluate_kernel().representation()

    def representation_tree(self) -> Any:
        return self.evaluate_kernel().representation_tree()

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self.evaluate_kernel()._getitem(*indices)

    def _get_indices(self, *indices: Any) -> Tensor:
        return self.evaluate_kernel()._get_indices(*indices)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return LazyCovariance(self._mean.expand(*batch_shape, -1), self._moments)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self.evaluate_kernel()._unsqueeze_batch(dim)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self.evaluate_kernel()._permute_batch(*dims)

    def detach(self) -> LinearOperator:
        return self.evaluate_kernel().detach()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A pickle holds the values, and not the model and the solver that would compute them.
        return DenseLinearOperator, (self.to_dense(),)
