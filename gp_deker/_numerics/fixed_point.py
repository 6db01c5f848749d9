"""Elementwise fixed points by a bracketed Newton method, with implicit gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support.autograd import value_and_slope
from .._support.reporting import warn_numerical
from .plain import PlainRunner, with_value
from .records import detached
from .stages import EAGER, Runner, Stage

MAX_ITERATIONS = 100
# Derivatives of a fixed point up to this order are right, under a plain runner.
_HIGHEST_ORDER = 3


class Point(NamedTuple):
    """The state of an update: the unknown, and a record of whatever else the update reads."""

    value: Tensor
    constants: Any = None


class ImageAndSlope(NamedTuple):
    """An update at some value, and its derivative there."""

    image: Tensor
    slope: Tensor


class Solution(NamedTuple):
    """``value = update(value)``, after ``iterations`` Newton steps."""

    value: Tensor
    iterations: int
    #: Linearises the update at ``value``. The slope is zero for entries that were held at their start.
    linearize: Callable[[], ImageAndSlope]


def solve(
    update: Stage,
    start: Point,
    left: Any,
    right: Any,
    run: Runner,
    *,
    moving: Tensor,
    upper: float = math.inf,
    noise_power: float = 1.0,
) -> Solution:
    """The fixed point between 0 and ``upper`` of a stage from a :class:`Point` to a new value.

    Gradients reach the constants and the row terms.

    :param moving: 1 for the entries to solve for, and 0 for those to hold at their start.
    :param noise_power: The update's rounding error is about ``eps * value ** noise_power``.
    """
    if isinstance(run, PlainRunner):
        with torch.no_grad():
            fixed = detached((start, left, right))
            found = solve(update, *fixed, EAGER, moving=moving, upper=upper, noise_power=noise_power)
        return found._replace(
            value=_with_higher_derivatives(update, start._replace(value=found.value), left, right, run)
        )
    step = _NewtonStep(update, noise_power, unbounded=upper == math.inf)
    with torch.no_grad():
        below, above = run.inline(_Bracket(upper), start.value)
        search, iterations = run.repeat(step, _NewtonState(start, below, above, moving), left, right, MAX_ITERATIONS)
        root = start._replace(value=search.point.value)
        # A value that has overflowed is reported by whoever checks the result.
        if iterations == MAX_ITERATIONS and (unsettled := int(search.moving[root.value.isfinite()].sum())):
            warn_numerical(
                f"The fixed-point solve did not converge for {unsettled} of {root.value.numel()} values in "
                f"{MAX_ITERATIONS} iterations. Move the hyperparameters away from the edge of the solvable range, "
                "use float64, or choose a finite depth."
            )

    @torch.no_grad()
    def linearize() -> ImageAndSlope:
        image, slope = run(_Linearize(update), root, left, right)
        return ImageAndSlope(image, slope * moving)

    if not torch.is_grad_enabled():
        return Solution(root.value, iterations, linearize)
    with torch.no_grad():
        slope = run(_Linearize(update), root, left, right).slope
    value = run.inline(_with_implicit_gradient, root.value, run(update, root, left, right), slope, moving)
    return Solution(value, iterations, linearize)


def _with_implicit_gradient(root: Tensor, image: Tensor, slope: Tensor, moving: Tensor) -> Tensor:
    """By the implicit function theorem, a change of the update moves the fixed point by that over 1 - slope."""
    gain = torch.where((slope < 1) & (moving > 0), 1 / (1 - slope), 0.0)
    return torch.addcmul(root, gain, image - image.detach())


def _with_higher_derivatives(update: Stage, root: Point, left: Any, right: Any, run: PlainRunner) -> Tensor:
    """Each Newton step from the root leaves it where it is, and makes one more order of its derivatives right."""
    with torch.no_grad():
        slope = _Linearize(update)(*detached((root, left, right))).slope
    # Tied rows are held on a root that may be unstable. The kernel then jumps beside them.
    run.has_cusp |= bool((slope >= 1).any())
    gain, value = torch.where(slope < 1, 1 / (1 - slope), 0.0), root.value
    for _ in range(_HIGHEST_ORDER):
        value = with_value(value + gain * (update(root._replace(value=value), left, right) - value), root.value)
    return value


@dataclass(frozen=True)
class _Bracket:
    upper: float

    def __call__(self, start: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(start), torch.full_like(start, self.upper)


class _NewtonState(NamedTuple):
    point: Point
    lower: Tensor
    upper: Tensor
    #: Drops to 0 when an entry has settled. It is then left alone, so that it does not depend on its neighbours.
    moving: Tensor


@dataclass(frozen=True)
class _Linearize:
    update: Stage

    def __call__(self, point: Point, left: Any, right: Any) -> ImageAndSlope:
        def update(value: Tensor) -> Tensor:
            return self.update(point._replace(value=value), left, right)

        return ImageAndSlope(*value_and_slope(update, point.value))


@dataclass(frozen=True)
class _NewtonStep:
    update: Stage
    noise_power: float
    unbounded: bool

    def __call__(self, search: _NewtonState, left: Any, right: Any) -> _NewtonState:
        value = search.point.value
        image, slope = _Linearize(self.update)(search.point, left, right)
        residual = image - value
        lower = torch.where(residual > 0, value, search.lower)
        upper = torch.where(residual < 0, value, search.upper)

        newton = (image - slope * value) / (1 - slope)
        eps = torch.finfo(value.dtype).eps
        contracts, clamped = slope < 1, newton.clamp(lower, upper)
        trusted = contracts & (newton == clamped)
        # A root on the bracket's edge, as for equal or opposite rows, is overshot by rounding alone.
        on_edge = contracts & ((newton - clamped).abs() <= 8 * eps * value)
        bisection = (lower + upper) / 2
        if self.unbounded:
            # The square root lifts a variance that starts near underflow in a few steps.
            bisection = torch.where(upper == math.inf, torch.maximum(4 * image, image.sqrt()), bisection)
        at_noise = residual.abs() <= 16 * eps * value**self.noise_power
        proposal = torch.where(trusted | on_edge, clamped, torch.where(at_noise, value, bisection))
        # Newton's error squares, so the step that follows a change this small would be lost in rounding.
        tolerance = torch.where(trusted, 0.1 * math.sqrt(eps), eps)
        settled = at_noise | ((proposal - value).abs() <= tolerance * value)
        point = search.point._replace(value=torch.where(search.moving > 0, proposal, value))
        return _NewtonState(point, lower, upper, torch.where(settled, 0.0, search.moving))
