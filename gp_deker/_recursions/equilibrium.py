"""A layer that is applied infinitely often: its fixed point is solved for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._network.layer import Hyperparameters, Layer, PairState, RowState
from .._numerics.fixed_point import Point, Solution, solve
from .._numerics.pair import safe_sqrt
from .._numerics.plain import PlainRunner
from .._numerics.stages import Runner
from .ties import hold_ties


@dataclass(frozen=True)
class SettledTangent(Layer):
    """The limit of a trained layer's tangent kernel, for a versine that is at its fixed point already."""

    layer: Layer

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, Any]:
        return self.layer.rows(state, hyperparameters)

    def pairs(self, state: PairState, left: Any, right: Any) -> PairState:
        # The layer is affine in the tangent kernel, so two values give its intercept and its slope.
        zeros = torch.zeros_like(state.versine)
        at_zero, at_one = (self.layer.pairs(state._replace(tangent=t), left, right).tangent for t in (zeros, zeros + 1))
        assert at_zero is not None
        assert at_one is not None
        return state._replace(tangent=at_zero / (1 - (at_one - at_zero)))


@dataclass(frozen=True)
class Equilibrium:
    """:param tangent_layer: Applied once at the fixed point, with the same row terms, to give a tangent kernel.
    :param cost: Of the whole solve, per entry, in ReLU layers.
    """

    layer: Layer
    tangent_layer: Layer | None
    cost: int

    def solve_variances(self, state: RowState, hyperparameters: Hyperparameters, run: Runner) -> Solution:
        update = _VarianceUpdate(self.layer)
        with torch.no_grad():
            start, moving = run.inline(update.start, state, hyperparameters)
        return solve(update, Point(start, state), hyperparameters, None, run, moving=moving)

    def solve_versines(
        self, state: PairState, left: Any, right: Any, run: Runner, *, cusp: bool, guess: Tensor | None = None
    ) -> Solution:
        """The search starts at correlation 0, from where it reaches the stable root and not the unstable ones at ±1.

        Pairs that sit exactly on one of those stay there, as they do under exact iteration.

        :param cusp: Whether small versines are both computed and needed to the accuracy of an angle.
        :param guess: The solution to rounding, if an earlier pass has found it.
        """
        update = _VersineUpdate(self.layer, state.plain)
        with torch.no_grad():
            start, moving = run.inline(update.start, state, left, right, guess)
        point = Point(start, state.source_versine)
        return solve(update, point, left, right, run, moving=moving, upper=2.0, noise_power=0.5 * cusp)


@dataclass(frozen=True)
class _VarianceUpdate:
    layer: Layer

    def __call__(self, point: Point, hyperparameters: Hyperparameters, right: None) -> Tensor:
        return self.layer.next_std(point.constants._replace(std=safe_sqrt(point.value)), hyperparameters).square()

    def start(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[Tensor, Tensor]:
        """Where the search starts, and which values it moves."""
        return self(Point(state.std.square(), state), hyperparameters, None), torch.ones_like(state.std)


@dataclass(frozen=True)
class _VersineUpdate:
    layer: Layer
    plain: PlainRunner | None

    def __call__(self, point: Point, left: Any, right: Any) -> Tensor:
        state = PairState(point.value, source_versine=point.constants, plain=self.plain)
        return self.layer.pairs(state, left, right).versine

    def start(self, state: PairState, left: Any, right: Any, guess: Tensor | None) -> tuple[Tensor, Tensor]:
        """Where the search starts, and which values it moves."""
        start = hold_ties(state._replace(versine=torch.ones_like(state.versine))).versine
        if state.opposite is not None:
            image = self(Point(torch.full_like(start, 2.0), state.source_versine), left, right)
            start = torch.where(state.opposite & (hold_ties(state._replace(versine=image)).versine == 2), 2.0, start)
        moving = start == 1
        return start if guess is None else torch.where(moving, guess.clamp(0, 2), start), moving.to(start.dtype)
