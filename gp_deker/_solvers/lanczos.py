"""Block Lanczos: eigenpairs of a symmetric operator within the Krylov space of some vectors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._support.memory import total_bytes

# The projected matrix is decomposed again and again, which beyond this size takes longer than the products.
_MAX_BASIS = 6144
_FIRST_STEPS = 4
_GROWTH = 1.25


class Ritz(NamedTuple):
    """``basis · matrix · basisᵀ = vectors · diag(values) · vectorsᵀ``, for a basis of k orthonormal rows."""

    values: Tensor
    vectors: Tensor
    basis: Tensor


def block_width(size: int) -> int:
    """A product costs little more for this many vectors than for one, and the space then needs far fewer steps."""
    return min(size, max(16, min(64, size // 64)))


def block_lanczos(matrix: LinearOperator, rows: Tensor) -> Iterator[Ritz]:
    """Ever larger spaces, each extending the last, until they fill the whole space or the memory allowed.

    :param rows: At most :func:`block_width` starting vectors. Seeded random ones make up the number.
    """
    size, generator = matrix.size(-1), torch.Generator().manual_seed(0)
    batch_shape, width = torch.broadcast_shapes(matrix.batch_shape, rows.shape[:-2]), block_width(size)
    affordable = total_bytes(rows.device) // (8 * rows.element_size() * size * batch_shape.numel())
    largest = min(size, max(2 * _FIRST_STEPS * width, min(_MAX_BASIS, affordable)))

    random = torch.randn(width, size, generator=generator, dtype=rows.dtype, device="cpu").to(rows.device)
    block = random.expand(*batch_shape, -1, -1).clone()
    block[..., : rows.size(-2), :] = rows
    basis, projected = block.new_empty(*batch_shape, 0, size), block.new_empty(*batch_shape, 0, 0)
    while (known := basis.size(-2)) < largest:
        added = min(largest - known, width * max(_FIRST_STEPS, math.ceil(known * (_GROWTH - 1) / width)))
        basis = torch.nn.functional.pad(basis, (0, 0, 0, added))
        projected = torch.nn.functional.pad(projected, (0, added, 0, added))
        for start in range(known, known + added, width):
            stop = min(start + width, largest)
            basis[..., start:stop, :] = _orthonormalize(block[..., : stop - start, :], basis[..., :start, :], random)
            block = (matrix @ basis[..., start:stop, :].mT).mT
            projected[..., start:stop, :stop] = block @ basis[..., :stop, :].mT
        values, vectors = torch.linalg.eigh(projected)
        yield Ritz(values, vectors, basis)


def _orthonormalize(block: Tensor, basis: Tensor, random: Tensor) -> Tensor:
    # Noise at rounding level gives a direction to a row that is zero or lies in the space already.
    limits = torch.finfo(block.dtype)
    noise = block.abs().mean(-1, keepdim=True).clamp_min(limits.tiny**0.25) * limits.eps
    block = block + noise * random[: block.size(-2)].roll(basis.size(-2), -1)
    for _ in range(2):
        block = torch.linalg.qr((block - block @ basis.mT @ basis).mT).Q.mT
    return block
