"""Rows that are all equally long, which gives any of the kernels a constant variance."""

import torch
from torch import Tensor


def lift_to_sphere(rows: Tensor, radius: float) -> Tensor:
    """The inverse stereographic projection, which adds a column. Rows with a mean square of 1 land on the equator.

    Doumont et al. (arXiv 2512.00170) use it before a linear kernel.
    """
    square = rows.square().mean(-1, keepdim=True)
    return torch.cat([2 / rows.size(-1) ** 0.5 * rows, square - 1], dim=-1) * (radius / (square + 1))
