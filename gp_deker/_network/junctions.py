"""The operations that join branches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._saved import saved_as
from .._support.autograd import sum_of
from .layer import Hyperparameters, PairState, RowState
from .operation import Operation


class SumTerms(NamedTuple):
    """Each part's standard deviation over the sum's."""

    main: Tensor
    added: Tensor


class Junction(Operation):
    """Of two independent branches. Its ``rows`` and ``pairs`` are like a layer's, with a state for each."""

    cost, stays_eager = 0, False
    rows: Callable[..., tuple[RowState, Any]]
    pairs: Callable[..., PairState]


@saved_as("sum")
@dataclass(frozen=True)
class Sum(Junction):
    """At most one of the branches has a mean."""

    is_homogeneous = True

    def __str__(self) -> str:
        return "Sum"

    def finite(self, main: Tensor, added: Tensor) -> Tensor:
        # An output layer is narrower than what passes it by, and takes the first units of that.
        return main + added[..., : main.size(-1)]

    def rows(self, main: RowState, added: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, SumTerms]:
        std, terms = add_stds(main.std, added.std)
        stays_zero = None if main.stays_zero is None or added.stays_zero is None else main.stays_zero * added.stays_zero
        mean, shift = sum_of(main.mean, added.mean), sum_of(main.shift, added.shift)
        return main._replace(std=std, stays_zero=stays_zero, mean=mean, shift=shift, loadings=None), terms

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


@saved_as("product")
@dataclass(frozen=True)
class Product(Junction):
    """:param is_split: Whether the branches come from different channels of one layer, as in ``nn.GLU``."""

    is_split: bool = False

    def __str__(self) -> str:
        return "Product"

    def finite(self, one: Tensor, two: Tensor) -> Tensor:
        return one * (two.roll(1, -1) if self.is_split else two)

    def rows(self, one: RowState, two: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        std = (one.std * two.std).clamp_min(math.sqrt(torch.finfo(one.std.dtype).tiny))
        stays_zero = (
            None if one.stays_zero is None or two.stays_zero is None else one.stays_zero.maximum(two.stays_zero)
        )
        return one._replace(std=std, stays_zero=stays_zero, mean=product_mean(one.mean, two.mean), loadings=None), None

    def pairs(self, one: PairState, two: PairState, left: None, right: None) -> PairState:
        tangent = product_rule((1 - one.versine, one.tangent), (1 - two.versine, two.tangent))
        return one._replace(versine=one.versine + two.versine * (1 - one.versine), coversine=None, tangent=tangent)


@saved_as("concatenation")
@dataclass(frozen=True)
class Concatenate(Operation):
    """Only weights read it. To them it is the mean of its sources' covariances, with these shares of the channels."""

    shares: tuple[float, ...]

    is_homogeneous = True

    def __str__(self) -> str:
        return f"Concatenate({':'.join(f'{each:.6g}' for each in self.shares)})"

    def finite(self, *parts: Tensor) -> Tensor:
        # The inputs do not widen with the other parts, so each is scaled to keep its share.
        total = sum(each.size(-1) for each in parts)
        scaled = ((share * total / each.size(-1)) ** 0.5 * each for share, each in zip(self.shares, parts, strict=True))
        return torch.cat([*scaled], dim=-1)


def product_mean(one: Tensor | None, two: Tensor | None) -> Tensor | None:
    """Of independent factors. ``None`` is a mean of zero."""
    return None if one is None or two is None else one * two


def product_rule(one: tuple[Tensor, Tensor | None], two: tuple[Tensor, Tensor | None]) -> Tensor | None:
    """The tangent kernel of a product, from each factor's covariance and tangent kernel."""
    return sum_of(*(None if own is None else own * other for (_, own), (other, _) in ((one, two), (two, one))))


def add_stds(main: Tensor, added: Tensor) -> tuple[Tensor, SumTerms]:
    std = torch.hypot(main, added)
    inverse = std.reciprocal()
    return std, SumTerms(main * inverse, added * inverse)
