"""L-BFGS-B from one start, around points where the objective cannot be computed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize

from .coordinates import Vector

# A stall is convergence if no coordinate's slope, in nats per data point, is above this.
_FLAT = 1e-2
# A later start is dropped if, after this many iterations, it is behind the earlier one at the same age.
_GRACE = 15

#: Gives the loss in nats per data point and its gradient, or ``None`` where they cannot be computed.
Objective = Callable[[Vector], tuple[float, Vector] | None]


class Patience(NamedTuple):
    """A search has stalled when ``window`` iterations gain less than ``gain`` nats in total."""

    window: int
    gain: float
    line_search_steps: int = 20


THOROUGH = Patience(10, 1e-3)
#: Near its optimum an estimated likelihood disagrees with its estimated gradient by some tenths of a nat.
NOISY = Patience(3, 0.3, line_search_steps=4)


class Search:
    """A minimisation whose best point so far can be read at any time, also after an exception."""

    def __init__(self, objective: Objective, start: Vector, bounds: Bounds, points: int, patience: Patience) -> None:
        self._objective, self._bounds, self._patience = objective, bounds, patience
        self._stall = patience.gain / points
        self.position, self.loss, self._gradient = start, math.inf, np.zeros_like(start)
        self.history: list[float] = []
        self.converged = False

    def run(self, max_iter: int, rival: "Search | None", on_iteration: Callable[["Search"], None]) -> None:
        def callback(intermediate_result: OptimizeResult) -> None:
            self.history.append(self.loss)
            on_iteration(self)
            window = self._patience.window
            stalled = len(self.history) > first + window and self.history[-window - 1] - self.loss < self._stall
            if stalled or self._trails(rival):
                raise StopIteration

        self._evaluate(self.position)
        self.converged = self.position.size == 0
        # A backed-off step can spoil the curvature estimate and stop L-BFGS-B early, so it restarts while that pays.
        while self.loss < math.inf and not self.converged and len(self.history) < max_iter and not self._trails(rival):
            before, first = self.loss, len(self.history)
            options = {"maxiter": max_iter - first, "maxcor": 30, "ftol": 1e-11, "gtol": 1e-7}
            minimize(
                self._evaluate,
                self.position,
                jac=True,
                method="L-BFGS-B",
                bounds=self._bounds,
                callback=callback,
                options={**options, "maxls": self._patience.line_search_steps},
            )
            ended = len(self.history) < max_iter and not self._trails(rival)
            self.converged = ended and self._is_flat(self._gradient)
            if before - self.loss < self._stall:
                self.converged = self.converged or (ended and self._patience == THOROUGH and self._is_flat_nearby())
                break

    def _evaluate(self, position: Vector) -> tuple[float, Vector]:
        if self.loss < math.inf and np.array_equal(position, self.position):
            return self.loss, self._gradient.copy()
        result = self._objective(position)
        if result is None:
            # A line search cannot interpolate an infinity. This finite step up makes it fall back towards the best.
            rise = 1 + abs(float(self._gradient @ (position - self.position)))
            return self.loss + rise, np.zeros_like(position)
        if result[0] < self.loss:
            self.position, self.loss, self._gradient = position.copy(), result[0], result[1].copy()
        return result

    def _downhill(self, gradient: Vector) -> Vector:
        return (self.position - gradient).clip(self._bounds.lb, self._bounds.ub) - self.position

    def _is_flat(self, gradient: Vector) -> bool:
        return bool(np.abs(self._downhill(gradient)).max() < _FLAT)

    def _is_flat_nearby(self) -> bool:
        """In a narrow valley the slope is steep even a hair from the floor. This looks for the floor within a stall."""
        downhill = self._downhill(self._gradient)
        here = float(self._gradient @ downhill)
        beyond = self._objective(self.position + min(1, self._stall / -here) * downhill)
        if beyond is None or (there := beyond[1] @ downhill) < 0:
            return False
        return self._is_flat(self._gradient + here / (here - there) * (beyond[1] - self._gradient))

    def _trails(self, rival: "Search | None") -> bool:
        age = len(self.history)
        if rival is None or not rival.history or age < _GRACE:
            return False
        return self.loss > rival.history[min(age, len(rival.history)) - 1]
