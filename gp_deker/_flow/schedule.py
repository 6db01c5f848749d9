"""Amounts of training, as times of gradient flow or as steps of gradient descent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor

Amount = float | Tensor


def stability_limit(points: int, largest_eigenvalue: float) -> float:
    """The learning rate at which gradient descent begins to diverge."""
    return 2 * points / largest_eigenvalue if largest_eigenvalue else math.inf


@dataclass(frozen=True)
class Schedule:
    """``amounts`` (1-D, float64) of training at ``rate``, the learning rate over the number of training points."""

    amounts: Tensor
    rate: float
    discrete: bool
    #: Whether the user gave one number, so that results have no time dimension.
    scalar: bool = False

    @classmethod
    def parse(
        cls,
        t: Amount | None,
        steps: Amount | None,
        learning_rate: float,
        rows: Tensor,
        largest_eigenvalue: Callable[[], float],
    ) -> "Schedule":
        """Check a user's ``t`` or ``steps`` for training on ``... x n x k`` rows. Only steps need the eigenvalue."""
        if (t is None) == (steps is None):
            raise ValueError("Pass either t, a time of gradient flow, or steps, a number of gradient descent steps.")
        name, value = ("t", t) if steps is None else ("steps", steps)
        try:
            amounts = torch.as_tensor(float(value) if isinstance(value, Real) else value, dtype=torch.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a number or a 1-D tensor; got {name}={value!r}.") from None
        if amounts.dim() > 1 or amounts.numel() == 0:
            raise ValueError(f"{name} must be a number or a non-empty 1-D tensor; got shape {tuple(amounts.shape)}.")
        if not (amounts >= 0).all():
            raise ValueError(f"{name} cannot be negative or NaN; got {name}={value}. Use 0 to math.inf.")
        if steps is not None and (amounts != amounts.round()).any():
            raise ValueError(f"steps must be whole numbers; got steps={value}. Use t for continuous time.")
        points = rows.size(-2)
        if steps is not None and learning_rate >= (limit := stability_limit(points, largest_eigenvalue())):
            raise ValueError(
                f"Gradient descent diverges at learning_rate={learning_rate:g}: the largest stable rate here is "
                f"{limit:.6g}. Lower it, or use continuous time t."
            )
        # A copy, since variances are computed later and the caller may change the tensor by then.
        return cls(
            amounts.to(rows.device, copy=True).reshape(-1),
            learning_rate / points,
            steps is not None,
            amounts.dim() == 0,
        )

    def each(self) -> list["Schedule"]:
        return [replace(self, amounts=amount) for amount in self.amounts.split(1)]

    def doubled(self) -> "Schedule":
        return replace(self, amounts=2 * self.amounts)

    def response(self, eigenvalues: Tensor) -> Tensor:
        """``(1 - decay)/λ`` for positive eigenvalues ``... x 1 x n``: one row for each amount."""
        endless = (self.amounts == math.inf).unsqueeze(-1)
        amounts = self.amounts.unsqueeze(-1).masked_fill(endless, 0.0)
        shrink = self.rate * eigenvalues
        if self.discrete:
            gentle = shrink < 0.5
            learned = torch.where(
                gentle,
                -torch.expm1(amounts * torch.log1p(-shrink * gentle)),
                1 - (1 - shrink) ** amounts,
            )
        else:
            learned = -torch.expm1(-amounts * shrink)
        return learned.masked_fill(endless, 1.0) / eigenvalues
