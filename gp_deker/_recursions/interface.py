"""The one interface between a recursion (what is computed) and the engine (how)."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

from torch import Tensor

Tensors: TypeAlias = tuple[Tensor, ...]

#: Groups of per-row tensors, each ``... x n x k``.
RowTerms: TypeAlias = tuple[Tensors, ...]

#: A pure function ``(state, left, right) -> new state`` with no branch on tensor values. State tensors are
#: ``... x n x m``, left terms ``... x n x 1`` and right terms ``... x 1 x m``.
Stage: TypeAlias = Callable[[Tensors, Tensors, Tensors], Tensors]

#: Applies a stage, eagerly or compiled. Right terms arrive as rows, ``... x m x 1``.
Runner: TypeAlias = Callable[[Stage, Tensors, Tensors, Tensors], Tensors]


class Recursion(Protocol):
    """A frozen, picklable description of a kernel. All its tensors come in through ``rows``."""

    @property
    def cost(self) -> int:
        """Work and autograd memory per entry, in units of one ReLU layer."""

    def rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> RowTerms:
        """Everything that depends on one row alone. Removed terms are missing from ``hyperparameters``."""

    def entries(self, left: RowTerms, right: RowTerms, run: Runner) -> Tensor:
        """The ``... x n x m`` kernel values between two sets of rows."""


def run_eagerly(stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
    return stage(state, left, tuple(term.mT for term in right))
