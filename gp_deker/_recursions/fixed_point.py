"""Elementwise fixed points by a bracketed Newton method, with implicit gradients."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .geometry import Separation
from .interface import EAGER, Runner, Stage, Tensors

MAX_ITERATIONS = 100


class Solution(NamedTuple):
    """``value = update(value)``, after ``iterations`` Newton steps."""

    update: Stage
    value: Tensor
    iterations: int
    #: Gives the update at ``value`` and its derivative, which is zero for entries that were held in place.
    linearize: Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Linearized:
    """The stage that gives an update and its elementwise derivative in the first state tensor."""

    update: Stage

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        image, pullback, *_ = torch.func.vjp(lambda value: self.update((value, *state[1:]), left, right)[0], state[0])
        return image, pullback(torch.ones_like(image))[0]


@dataclass(frozen=True)
class _NewtonStep:
    """One step on the state ``(value, lower, upper, moving, *constants)``.

    An entry whose ``moving`` flag has dropped to 0 is left alone, so that it does not depend on its neighbours.
    """

    update: Stage
    #: The update's rounding error is ``eps * value ** noise_power``.
    noise_power: float
    unbounded: bool

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        value, lower, upper, moving, *constants = state
        image, slope = _Linearized(self.update)((value, *constants), left, right)
        residual = image - value
        lower = torch.where(residual > 0, value, lower)
        upper = torch.where(residual < 0, value, upper)

        newton = (image - slope * value) / (1 - slope)
        eps = torch.finfo(value.dtype).eps
        trusted = (slope < 1) & (newton >= lower) & (newton <= upper)
        # A root on the bracket's edge, as for equal or opposite rows, is overshot by rounding alone.
        on_edge = (slope < 1) & ((newton - newton.clamp(lower, upper)).abs() <= 8 * eps * value)
        bisection = (lower + upper) / 2
        if self.unbounded:
            # The square root lifts a variance that starts near underflow in a few steps.
            bisection = torch.where(upper == math.inf, torch.maximum(4 * image, image.sqrt()), bisection)
        at_noise = residual.abs() <= 16 * eps * value**self.noise_power
        proposal = torch.where(trusted | on_edge, newton.clamp(lower, upper), torch.where(at_noise, value, bisection))
        # Newton's error squares, so the step that follows a change this small would be lost in rounding.
        tolerance = torch.where(trusted, 0.1 * math.sqrt(eps), eps)
        settled = at_noise | ((proposal - value).abs() <= tolerance * value)
        return torch.where(moving > 0, proposal, value), lower, upper, torch.where(settled, 0.0, moving)


def solve_variance(update: Callable[[Tensor], Tensor], start: Tensor) -> Solution:
    """The positive fixed point of a per-row variance map. Gradients reach whatever ``update`` closes over."""

    def stage(state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        return (update(state[0]),)

    with torch.no_grad():
        start = update(start.detach())
    return _solve(stage, (start,), (), (), EAGER, upper=math.inf, noise_power=1.0, moving=torch.ones_like(start))


def solve_versine(
    update: Stage, separation: Separation, constant: Tensor, left: Tensors, right: Tensors, run: Runner, *, cusp: bool
) -> Solution:
    """The limit of ``versine <- update(versine, constant)`` for every pair.

    The search starts at correlation 0, from where it reaches the stable root and not the unstable ones at ±1.
    Pairs that sit exactly on those stay there, as they do under exact iteration.

    :param cusp: Whether small versines are both computed and needed to the accuracy of an angle.
    """
    start = separation.pin(torch.ones_like(constant.detach()))
    if separation.coversine is not None:
        with torch.no_grad():
            (image,) = run(update, (torch.full_like(start, 2.0), constant), left, right)
        start = torch.where(separation.pin(image) == 2, 2.0, start)
    moving = (start == 1).to(start.dtype)
    if separation.guess is not None:
        start = torch.where(start == 1, separation.guess.clamp(0, 2), start)
    return _solve(update, (start, constant), left, right, run, upper=2.0, noise_power=0.5 * cusp, moving=moving)


def _solve(
    update: Stage,
    state: Tensors,
    left: Tensors,
    right: Tensors,
    run: Runner,
    *,
    upper: float,
    noise_power: float,
    moving: Tensor,
) -> Solution:
    start, *constants = state
    step = _NewtonStep(update, noise_power, unbounded=upper == math.inf)
    iterations = 0
    with torch.no_grad():
        search: Tensors = (start, torch.zeros_like(start), torch.full_like(start, upper), moving)
        while iterations < MAX_ITERATIONS and search[-1].amax() > 0:
            search = run(step, (*search, *constants), left, right)
            iterations += 1
        value = search[0]
        # A value that has overflowed is reported by whoever checks the result.
        if iterations == MAX_ITERATIONS and (unsettled := int(search[-1][value.isfinite()].sum())):
            warnings.warn(
                f"The fixed-point solve did not converge for {unsettled} of {value.numel()} values in "
                f"{MAX_ITERATIONS} iterations. Move the hyperparameters away from the edge of the solvable range, "
                "use float64, or choose a finite depth.",
                NumericalWarning,
                stacklevel=2,
            )

    @torch.no_grad()
    def linearize() -> tuple[Tensor, Tensor]:
        image, slope = run(_Linearized(update), (value, *constants), left, right)
        return image, slope * moving

    if not torch.is_grad_enabled():
        return Solution(update, value, iterations, linearize)
    _, slope = linearize()
    gain = torch.where(slope < 1, moving / (1 - slope), 0.0)
    (image,) = run(update, (value, *constants), left, right)
    return Solution(update, torch.addcmul(value, gain, image - image.detach()), iterations, linearize)
