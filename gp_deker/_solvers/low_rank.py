"""A low-rank approximation of a kernel matrix from some of its columns."""

from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .._support.lazy_kernels import diagonal, evaluate

_BLOCKS = 16


class LowRank(NamedTuple):
    """``matrix ≈ factor·factorᵀ + diag(leftover)``, in float64, with the columns ``pivots`` matched."""

    factor: Tensor
    leftover: Tensor
    pivots: Tensor


@torch.no_grad()
def pivoted_cholesky(matrix: LinearOperator, rank: int, pivots: Tensor | None = None) -> LowRank:
    """Draw blocks of pivots in proportion to the variance left at each point, or use those given.

    linear_operator's own routine takes one pivot at a time and copies the factor for each, which is too slow for ranks
    in the thousands. The draws have a seed of their own, and all matrices of a batch share them.
    """
    leftover = diagonal(matrix).to(torch.float64, copy=True)
    size, generator = leftover.size(-1), torch.Generator().manual_seed(0)
    typical = leftover.mean(-1, keepdim=True).clamp_min(torch.finfo(matrix.dtype).tiny)
    factor = leftover.new_empty(*leftover.shape, rank)
    chosen = torch.empty(rank, dtype=torch.long, device=leftover.device) if pivots is None else pivots
    step = -(-rank // _BLOCKS)
    for start in range(0, rank, step):
        block = chosen[start : start + step]
        if pivots is None:
            # The largest ratios of weights to exponential waiting times are a weighted draw without replacement.
            waits = torch.empty(size, dtype=torch.float64, device="cpu").exponential_(generator=generator)
            urgency = (leftover / typical).reshape(-1, size).sum(0) / waits.to(leftover)
            block.copy_(urgency.index_fill(0, chosen[:start], -1.0).topk(len(block)).indices)
        known = factor[..., :start]
        columns = evaluate(matrix[..., block]).to_dense().double() - known @ known[..., block, :].mT
        root = _jittered_cholesky(columns[..., block, :], typical * torch.finfo(matrix.dtype).eps ** 0.7)
        new = torch.linalg.solve_triangular(root.mT, columns, upper=True, left=False)
        # The pivots' rows then hold the Cholesky factor of their own block, jitter included.
        new[..., block, :] = root
        factor[..., start : start + step] = new
        leftover.sub_(new.square().sum(-1)).clamp_min_(0)
    return LowRank(factor, leftover, chosen)


def _jittered_cholesky(matrix: Tensor, jitter: Tensor) -> Tensor:
    """The factor of a matrix that repeated rows may make singular. An approximation can afford the jitter."""
    for growth in (1, 1e2, 1e4):
        root, failed = torch.linalg.cholesky_ex(matrix + (growth * jitter).expand(matrix.shape[:-1]).diag_embed())
        if not failed.any():
            return root
    raise NotPSDError("The kernel matrix is not positive semi-definite beyond rounding.")
