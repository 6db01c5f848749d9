"""Amounts of training, as times of gradient flow or as steps of gradient descent, and the search for the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

Amount = float | Tensor
_MOST_SWINGING_STEPS = 300


class Descent(NamedTuple):
    """How the weights are moved, for a loss that is a mean over this many training points."""

    learning_rate: float
    momentum: float
    points: int

    def stability_limit(self, largest_eigenvalue: float) -> float:
        """The learning rate at which gradient descent begins to diverge."""
        return 2 * (1 + self.momentum) * self.points / largest_eigenvalue if largest_eigenvalue else math.inf


@dataclass(frozen=True)
class Schedule:
    """``amounts`` (1-D, float64) of training at ``rate``, the learning rate over the number of training points."""

    amounts: Tensor
    rate: float
    discrete: bool
    #: Whether the user gave one number, so that results have no time dimension.
    scalar: bool = False
    momentum: float = 0.0
    #: Whether to train once more, from rest, on the error that is left.
    twice: bool = False

    @classmethod
    def parse(
        cls,
        t: Amount | None,
        steps: Amount | None,
        descent: Descent,
        device: torch.device,
        largest_eigenvalue: Callable[[], float],
    ) -> "Schedule":
        """Check a user's ``t`` or ``steps``. Only steps need the eigenvalue."""
        if (t is None) == (steps is None):
            raise ValueError("Pass either t, a time of gradient flow, or steps, a number of gradient descent steps.")
        learning_rate, momentum, points = descent
        if momentum and steps is None:
            raise ValueError(
                f"Training with momentum={momentum:g} has no continuous time. Pass steps=... in place of t."
            )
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
        if steps is not None and learning_rate >= (limit := descent.stability_limit(largest_eigenvalue())):
            raise ValueError(
                f"Gradient descent diverges at learning_rate={learning_rate:g}: the largest stable rate here is "
                f"{limit:.6g}. Lower it, or use continuous time t."
            )
        # A copy, since variances are computed later and the caller may change the tensor by then.
        return cls(
            amounts.to(device, copy=True).reshape(-1),
            learning_rate / points,
            steps is not None,
            amounts.dim() == 0,
            momentum,
        )

    def each(self) -> list["Schedule"]:
        return [replace(self, amounts=amount) for amount in self.amounts.split(1)]

    def doubled(self) -> "Schedule":
        return replace(self, twice=True)

    def response(self, eigenvalues: Tensor) -> Tensor:
        """``(1 - decay)/λ`` for positive eigenvalues ``... x 1 x n``: one row for each amount."""
        endless = (self.amounts == math.inf).unsqueeze(-1)
        amounts = self.amounts.unsqueeze(-1).masked_fill(endless, 0.0)
        shrink = self.rate * eigenvalues
        if self.momentum:
            learned = _learned_with_momentum(shrink, self.momentum, amounts.detach())
        elif self.discrete:
            gentle = shrink < 0.5
            learned = torch.where(
                gentle,
                -torch.expm1(amounts * torch.log1p(-shrink * gentle)),
                1 - (1 - shrink) ** amounts,
            )
        else:
            learned = -torch.expm1(-amounts * shrink)
        learned = learned * (2 - learned) if self.twice else learned
        return learned.masked_fill(endless, 1.0) / eigenvalues


def _learned_with_momentum(shrink: Tensor, momentum: float, steps: Tensor) -> Tensor:
    """``1 - r`` after these many steps of ``v ← momentum·v - shrink·r`` and ``r ← r + v``, from r = 1 and v = 0.

    A step is the identity plus ``[[a, b], [c, d]]``. Squaring it in that form keeps the digits of a tiny ``shrink``.
    """
    a, b, c, d = -shrink, torch.full_like(shrink, momentum), -shrink, torch.full_like(shrink, momentum - 1)
    change = velocity = torch.zeros_like(shrink * steps)
    while steps.any():
        takes, left = steps % 2, 1 + change
        change, velocity = change + takes * (a * left + b * velocity), velocity + takes * (c * left + d * velocity)
        a, b, c, d = a * (2 + a) + b * c, b * (2 + a + d), c * (2 + a + d), d * (2 + d) + b * c
        steps = (steps / 2).floor()
    return -change


def best_amount(
    losses: Callable[[Tensor], Tensor], descent: Descent, eigenvalue_range: tuple[float, float], tolerance: float
) -> float:
    """:param losses: Gives one for each of a vector of amounts.
    :param tolerance: The result is infinite if training to the end is within this of the least loss.
    """
    # Nothing happens before the fastest mode has begun to move, or after the slowest has settled.
    slowest, fastest = (value * descent.learning_rate / descent.points for value in eigenvalue_range)
    if not fastest:
        return math.inf
    grid = torch.arange(math.log(1e-3 / fastest), math.log(1e2 / slowest), 0.5, dtype=torch.float64, device="cpu")
    *on_grid, at_start, at_end = losses(torch.cat([grid.exp(), grid.new_tensor([0.0, math.inf])])).tolist()
    least, best = min(zip(on_grid, grid.tolist(), strict=True))
    refined = minimize_scalar(
        lambda log_time: losses(grid.new_tensor([log_time]).exp()).item(), bounds=(best - 0.5, best + 0.5)
    )
    candidates = [(at_start, 0.0), (least, math.exp(best)), (refined.fun, math.exp(refined.x))]
    if descent.momentum:
        # The loss swings from step to step until the momentum has died down, which a coarse grid would miss.
        early = torch.arange(1, min(_MOST_SWINGING_STEPS, 14 / (1 - descent.momentum))).to(grid)
        candidates += zip(losses(early).tolist(), early.tolist(), strict=True)
    loss, amount = min(candidates)
    return math.inf if at_end <= loss + tolerance else amount
