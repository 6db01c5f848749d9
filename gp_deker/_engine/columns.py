"""Batches of vectors as the columns of one product."""

import torch
from torch import Tensor


class Columns:
    """Turns the batch dimensions that only the vectors have into columns, so that the matrix is used once."""

    def __init__(self, own: torch.Size, *others: torch.Size) -> None:
        self._own, self._batch = own, torch.broadcast_shapes(own, *others)
        self._padded = (1,) * (len(self._batch) - len(own)) + tuple(own)
        self._extra = tuple(i for i, size in enumerate(self._batch) if size != self._padded[i])
        self._last = tuple(range(-len(self._extra), 0))

    def fold(self, vectors: Tensor) -> Tensor:
        moved = vectors.expand(*self._batch, -1, -1).movedim(self._extra, self._last)
        return moved.flatten(-1 - len(self._extra)).reshape(self._own.numel(), vectors.size(-2), self._width(vectors))

    def unfold(self, product: Tensor, columns: int) -> Tensor:
        kept = [size for i, size in enumerate(self._batch) if i not in self._extra]
        extra = [self._batch[i] for i in self._extra]
        return product.reshape(*kept, product.size(-2), columns, *extra).movedim(self._last, self._extra)

    def _width(self, vectors: Tensor) -> int:
        return vectors.size(-1) * torch.Size(self._batch[i] for i in self._extra).numel()
