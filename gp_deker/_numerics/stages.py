"""Elementwise work on a tile of pairs, in a form that the engine can run eagerly, compile or turn into loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

#: A pure function ``(state, left, right) -> result`` of records, with no branch on tensor values. The tensors of the
#: state and the result are ``... x n x m``, those of the left rows ``... x n x k`` and of the right ``... x k x m``.
#: Equal stages share their compiled code, so a stage is usually a frozen dataclass.
Stage: TypeAlias = Callable[[Any, Any, Any], Any]

# Steps up to this total cost are compiled as one piece. Beyond it, compiling would take ever longer.
_MAX_FUSED_COST = 5


class Step(NamedTuple):
    """A stage with its row terms, waiting for a state."""

    stage: Stage
    left: Any
    right: Any
    #: Work per entry, in ReLU layers.
    cost: int

    def __call__(self, state: Any) -> Any:
        return self.stage(state, self.left, self.right)


def fuse(steps: Sequence[Step]) -> list[Step]:
    """The same steps, with all joined into one if they are few. The last only scales, and always joins another."""
    first = 0 if sum(step.cost for step in steps) <= _MAX_FUSED_COST else -2
    stages, left, right, costs = zip(*steps[first:], strict=True)
    return [*steps[:first], Step(_Fused(stages), left, right, sum(costs))]


@dataclass(frozen=True)
class _Fused:
    """Stages one after another. Its row terms are a tuple with those of each."""

    stages: tuple[Stage, ...]

    def __call__(self, state: Any, left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
        for stage, left_terms, right_terms in zip(self.stages, left, right, strict=True):
            state = stage(state, left_terms, right_terms)
        return state


class Repeated(NamedTuple):
    state: Any
    times: int


class Runner:
    """Applies stages. This one does so eagerly.

    Code that leaves all its arithmetic to a runner can be turned into loops, by a runner that only takes notes.
    """

    def __call__(self, stage: Stage, state: Any, left: Any, right: Any) -> Any:
        return stage(state, left, right)

    def inline(self, function: Callable[..., Any], *records: Any) -> Any:
        """Apply an elementwise function that is too cheap to be compiled by itself."""
        return function(*records)

    def repeat(self, stage: Stage, state: Any, left: Any, right: Any, limit: int) -> Repeated:
        """Apply the stage until the state's tensor ``moving`` is zero, at most ``limit`` times."""
        times = 0
        while times < limit and state.moving.amax() > 0:
            state, times = self(stage, state, left, right), times + 1
        return Repeated(state, times)

    def finish(self, steps: Sequence[Step], state: Any) -> Tensor:
        """Pass the state through the steps, the last of which gives the kernel values."""
        for step in steps:
            state = self(step.stage, state, step.left, step.right)
        return state

    def for_backward(self, gradient: Tensor) -> "Runner":
        """The runner for a pass that pulls this gradient back, and so needs the graph but not the kernel values."""
        return self


EAGER = Runner()
