"""The sum of two independent branches."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._saved import saved_as
from .layer import Hyperparameters, PairState, RowState
from .operation import Operation


class SumTerms(NamedTuple):
    """Each part's standard deviation over the sum's."""

    main: Tensor
    added: Tensor


@saved_as("sum")
@dataclass(frozen=True)
class Sum(Operation):
    """Its ``rows`` and ``pairs`` are like a layer's, with a state for each of its two sources."""

    is_homogeneous, cost = True, 0

    def __str__(self) -> str:
        return "Sum"

    def finite(self, main: Tensor, added: Tensor) -> Tensor:
        # An output layer is narrower than what passes it by, and takes the first units of that.
        return main + added[..., : main.size(-1)]

    def rows(self, main: RowState, added: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, SumTerms]:
        std, terms = add_stds(main.std, added.std)
        stays_zero = None if main.stays_zero is None or added.stays_zero is None else main.stays_zero * added.stays_zero
        return main._replace(std=std, stays_zero=stays_zero), terms

    def pairs(self, main: PairState, added: PairState | None, left: SumTerms, right: SumTerms) -> PairState:
        """``None`` stands for a bias, which is the same for all rows."""
        # This is one minus the weighted correlations, in non-negative terms so that a tiny result stays accurate.
        weight = left.main * right.main
        mismatch = (left.main - right.main).square() + (left.added - right.added).square()
        versine = torch.add(weight * main.versine, mismatch, alpha=0.5)
        tangent = None if main.tangent is None else weight * main.tangent
        if added is not None:
            weight = left.added * right.added
            versine = torch.addcmul(versine, weight, added.versine)
            if added.tangent is not None:
                tangent = weight * added.tangent if tangent is None else torch.addcmul(tangent, weight, added.tangent)
        return main._replace(versine=versine, coversine=None, tangent=tangent)


def add_stds(main: Tensor, added: Tensor) -> tuple[Tensor, SumTerms]:
    std = torch.hypot(main, added)
    inverse = std.reciprocal()
    return std, SumTerms(main * inverse, added * inverse)
