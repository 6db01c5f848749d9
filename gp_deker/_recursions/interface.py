"""The one interface between a recursion (what is computed) and the engine (how)."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Protocol, TypeAlias

from torch import Tensor

Tensors: TypeAlias = tuple[Tensor, ...]

#: Groups of per-row tensors, each ``... x n x k``.
RowTerms: TypeAlias = tuple[Tensors, ...]

#: A pure function ``(state, left, right) -> new state`` with no branch on tensor values. State tensors are
#: ``... x n x m``, left terms ``... x n x 1`` and right terms ``... x 1 x m``.
Stage: TypeAlias = Callable[[Tensors, Tensors, Tensors], Tensors]


class Runner:
    """Applies stages. This one does so eagerly."""

    compiles = False

    def __call__(self, stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        return stage(state, left, right)

    def last(self, stage: Stage, state: Tensors, left: Tensors, right: Tensors) -> Tensor:
        """Apply a stage whose one result is the kernel values."""
        return self(stage, state, left, right)[0]

    def for_gradients(self) -> "Runner":
        """A runner for a pass that needs only the graph of :meth:`last`, and not its values."""
        return self


EAGER = Runner()


class Recursion(Protocol):
    """A frozen, picklable description of a kernel. All its tensors come in through ``rows``."""

    @property
    def depth(self) -> int | float:
        """Infinite if the entries are solved for."""

    @property
    def cost(self) -> int:
        """Work and autograd memory per entry, in units of one ReLU layer."""

    @property
    def compile_effort(self) -> float:
        """How many times more work than usual it takes to repay compiling. Infinite if it must run eagerly."""

    def rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> RowTerms:
        """Everything that depends on one row alone. Removed terms are missing from ``hyperparameters``."""

    def entries(self, left: RowTerms, right: RowTerms, run: Runner, known: Tensor | None = None) -> Tensor:
        """The ``... x n x m`` kernel values between two sets of rows.

        :param known: The same values from an earlier pass, as a start for any solve.
        """


def regroup(terms: Iterable[Tensor], group_sizes: Iterable[int]) -> RowTerms:
    """Take row terms from a flat sequence."""
    stream = iter(terms)
    return tuple(tuple(islice(stream, size)) for size in group_sizes)
