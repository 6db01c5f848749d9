"""A GP's predictions for its own training rows, each without its group, in closed form."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._saved import saved_as
from .._support.memory import require_memory
from .lazy_covariance import rows_in_a_solve

# The inverse of a Cholesky factor is computed in this many strips of columns.
_STRIPS = 6


@saved_as("left out")
class LeftOut(NamedTuple):
    """For some training rows, the error and the variance of predicting each one's target from the other groups."""

    rows: Tensor
    error: Tensor
    variance: Tensor


def leave_out(
    rows: Tensor, groups: Tensor, solved: Tensor, precisions: Callable[[Tensor], Tensor], entries_a_row: int
) -> LeftOut:
    """A group's errors have as their covariance the inverse of its block of the inverse covariance.

    :param solved: The inverse covariance times the targets, which may have several columns.
    :param precisions: Gives those blocks, for the ``groups x size`` rows of some groups of one size.
    """
    error, variance = torch.zeros_like(solved), solved.new_zeros(len(solved))
    for members in _groups_of_one_size(rows, groups, entries_a_row):
        covariance = torch.linalg.inv(precisions(members))
        error[members] = torch.einsum("gij,gj...->gi...", covariance, solved[members])
        variance[members] = covariance.diagonal(dim1=1, dim2=2)
    return LeftOut(rows, error[rows], variance[rows])


def leave_out_by_factor(groups: Tensor, solved: Tensor, factor: Tensor) -> LeftOut:
    """:param factor: The covariance's Cholesky factor."""
    # The inverse factor is 0 above its diagonal. Skipping that part takes half the time of a whole inverse.
    columns, width = torch.eye(len(factor), dtype=factor.dtype, device=factor.device), math.ceil(len(factor) / _STRIPS)
    for first in range(0, len(factor), width):
        strip = columns[first : first + width, first:]
        strip.copy_(torch.linalg.solve_triangular(factor[first:, first:], strip.T, upper=False).T)

    def precisions(members: Tensor) -> Tensor:
        own = columns[members]
        return torch.einsum("gin,gjn->gij", own, own)

    return leave_out(torch.arange(len(groups)).to(groups), groups, solved, precisions, len(factor))


def leave_out_by_features(
    groups: Tensor, solved: Tensor, deviation: Tensor, features: Callable[[Tensor], Tensor], root: Tensor
) -> LeftOut:
    """For a kernel of low rank, in time and memory that are linear in a group's size.

    :param deviation: That of each row's noise.
    :param features: Gives those of some rows, over their deviations.
    :param root: The Cholesky factor of the precision of the features' coefficients.
    """
    rows, rank = torch.arange(len(groups)).to(groups), len(root)
    residual = solved.reshape(len(rows), -1) * deviation.unsqueeze(-1)
    error, variance = torch.empty_like(residual), torch.empty_like(deviation)
    for members in _groups_of_one_size(rows, groups, rank):
        whitened = torch.linalg.solve_triangular(root, features(members.flatten()).T, upper=False)
        whitened = whitened.T.reshape(*members.shape, rank)
        if members.size(1) <= rank:
            covariance = _inverse_of_complement(whitened @ whitened.mT)
            error[members], variance[members] = covariance @ residual[members], covariance.diagonal(dim1=1, dim2=2)
        else:
            # By Woodbury's identity, the same covariance is 1 + gain·whitenedᵀ.
            gain = whitened @ _inverse_of_complement(whitened.mT @ whitened)
            error[members] = residual[members] + gain @ (whitened.mT @ residual[members])
            variance[members] = 1 + torch.linalg.vecdot(gain, whitened)
    return LeftOut(rows, (error * deviation.unsqueeze(-1)).view_as(solved), variance * deviation**2)


def _inverse_of_complement(products: Tensor) -> Tensor:
    """Of ``1 - products``. The margin keeps that positive where a row has no noise."""
    unit = torch.eye(products.size(-1), dtype=products.dtype, device=products.device)
    return torch.linalg.inv((1 + 100 * torch.finfo(unit.dtype).eps) * unit - products)


def _groups_of_one_size(rows: Tensor, groups: Tensor, entries_a_row: int) -> Iterator[Tensor]:
    """All the rows, in batches of ``groups x size``."""
    ordered = rows[groups[rows].argsort(stable=True)]
    sizes = groups.bincount()[groups[ordered]]
    for size in sizes.unique().tolist():
        needed, what = 32 * size * min(size, entries_a_row), f"Leaving out a group of {size} rows"
        require_memory(needed, groups.device, what, "Use smaller groups, or a sample of their rows.")
        yield from ordered[sizes == size].view(-1, size).split(max(1, rows_in_a_solve(entries_a_row) // size))
