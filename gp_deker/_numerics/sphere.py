"""Rows that are all equally long, which gives any of the kernels a constant variance."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sphere:
    """Its radius gives the first layer an input of unit size, whether or not that averages over the features."""

    is_averaged: bool

    def radius(self, features: int) -> float:
        return features**0.5 if self.is_averaged else 1.0

    def __call__(self, x: Tensor, lengthscale: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled rows on the sphere, and a lengthscale that leaves them there."""
        return lift_to_sphere(x / lengthscale, self.radius(x.size(-1) + 1)), torch.ones_like(lengthscale[..., :1])


def lift_to_sphere(rows: Tensor, radius: float) -> Tensor:
    """The inverse stereographic projection, which adds a column. Rows with a mean square of 1 land on the equator.

    Doumont et al. (arXiv 2512.00170) use it before a linear kernel.
    """
    square = rows.square().sum(-1, keepdim=True) / rows.size(-1)
    return torch.cat([2 / rows.size(-1) ** 0.5 * rows, square - 1], dim=-1) * (radius / (square + 1))
