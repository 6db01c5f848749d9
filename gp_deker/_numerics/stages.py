"""Elementwise work on a tile of pairs, in a form that the engine can run eagerly or compile."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

#: A pure function ``(state, left, right) -> result`` of records, with no branch on tensor values. The tensors of the
#: state and the result are ``... x n x m``, those of the left rows ``... x n x 1`` and of the right ``... x 1 x m``.
#: Equal stages share their compiled code, so a stage is usually a frozen dataclass.
Stage: TypeAlias = Callable[[Any, Any, Any], Any]


class Step(NamedTuple):
    """A stage with its row terms, waiting for a state."""

    stage: Stage
    left: Any
    right: Any
    #: Work per entry, in ReLU layers.
    cost: int

    def __call__(self, state: Any) -> Any:
        return self.stage(state, self.left, self.right)


class Runner:
    """Applies stages. This one does so eagerly."""

    def __call__(self, stage: Stage, state: Any, left: Any, right: Any) -> Any:
        return stage(state, left, right)

    def finish(self, steps: Sequence[Step], state: Any) -> Tensor:
        """Pass the state through the steps, the last of which gives the kernel values."""
        for step in steps:
            state = step(state)
        return state

    def for_backward(self, gradient: Tensor) -> "Runner":
        """The runner for a pass that pulls this gradient back, and so needs the graph but not the kernel values."""
        return self


EAGER = Runner()
