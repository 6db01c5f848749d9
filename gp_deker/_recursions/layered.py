"""What the network and DEKER recursions share: the way from input rows, through layers, to kernel values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .fixed_point import Solution, solve_versine
from .geometry import Separation, rough_versine, separate
from .interface import EAGER, RowTerms, Runner, Stage, Tensors, regroup

# Up to this cost all layers are compiled as one stage. Beyond it compile time would grow, so each layer is a stage.
_MAX_FUSED_COST = 5


class LayeredRecursion(ABC):
    """A recursion whose row terms are ``(embedding, other embedding, (final std, [is silent]), *layer terms)``.

    The other embedding may be empty. A silent row is a zero row that has no bias to lift it and stays at zero.
    """

    depth: int | float
    biased: bool

    @property
    @abstractmethod
    def cost(self) -> int: ...

    @property
    @abstractmethod
    def compile_effort(self) -> float: ...

    @property
    @abstractmethod
    def homogeneous(self) -> bool:
        """Whether, without a bias, positive multiples of a row stay perfectly correlated."""

    @property
    def entries_are_covariances(self) -> bool:
        """Whether the entries are the recursion's own state, so that its versines can be read off them."""
        return True

    @property
    def amplifies_rounding(self) -> bool:
        """Whether a rounding error in a correlation near ±1 can grow, so that close rows need special care."""
        return True

    @abstractmethod
    def solve_rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> tuple[RowTerms, Solution | None]:
        """The row terms and, at infinite depth, the solve for the variances."""

    @abstractmethod
    def equation(self, separation: Separation, left: RowTerms, right: RowTerms, run: Runner) -> tuple[Stage, Tensor]:
        """The stage whose fixed point is the versine, and its constant second input."""

    @abstractmethod
    def _last_stage(
        self, separation: Separation, others: Tensors, left: RowTerms, right: RowTerms, run: Runner
    ) -> "LastStage":
        """Run all stages but the last on the layer terms, and describe that one. The depth is at least 1."""

    def rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> RowTerms:
        return self.solve_rows(x, hyperparameters)[0]

    def entries(self, left: RowTerms, right: RowTerms, run: Runner, known: Tensor | None = None) -> Tensor:
        separation = self.separate(left[0], right[0])
        others = (self.separate(left[1], right[1]).versine,) if left[1] else ()
        left, right = left[2:], as_columns(right[2:])
        if self.depth == math.inf:
            if known is not None and self.entries_are_covariances:
                separation = separation._replace(guess=1 - known / (left[0][0] * right[0][0]).detach())
        elif run.compiles and self.cost <= _MAX_FUSED_COST and separation.coversine is None:
            stage = _AllLayers(self, tuple(map(len, left)))
            return run.last(stage, (separation.versine, *others), tuple(chain(*left)), tuple(chain(*right)))
        return self._values(separation, others, left, right, run)

    def separate(self, left: Tensors, right: Tensors) -> Separation:
        if not self.amplifies_rounding:
            return Separation(rough_versine(left, right))
        return separate(left, right, biased=self.biased, homogeneous=self.homogeneous)

    def solve_entries(self, separation: Separation, left: RowTerms, right: RowTerms, run: Runner) -> Solution:
        update, constant = self.equation(separation, left, right, run)
        return solve_versine(update, separation, constant, left[-1], right[-1], run, cusp=self.homogeneous)

    def _values(self, separation: Separation, others: Tensors, left: RowTerms, right: RowTerms, run: Runner) -> Tensor:
        if self.depth == 0:
            stage, state, is_versine, run = LastStage(None, (separation.versine,), True, run)
        else:
            stage, state, is_versine, run = self._last_stage(separation, others, left[1:], right[1:], run)
        (std1, *silent1), (std2, *silent2) = left[0], right[0]
        terms1, terms2 = ((), ()) if stage is None else (left[-1], right[-1])
        values = run.last(_Scaled(stage, is_versine), state, (std1, *terms1), (std2, *terms2))
        if self.biased:
            return values
        # This takes out what the zero rows' stand-in direction leaves in the values, and keeps the derivatives.
        return values - values.detach() * torch.maximum(*silent1, *silent2).detach()


def as_columns(terms: RowTerms) -> RowTerms:
    return tuple(tuple(term.mT for term in group) for group in terms)


def first_layer_runner(separation: Separation, run: Runner) -> Runner:
    """Opposite rows, which alone need the coversine, are too rare to deserve compiled stages of their own."""
    return run if separation.coversine is None else EAGER


def run_layers(
    stage: Stage,
    separation: Separation,
    left: RowTerms,
    right: RowTerms,
    run: Runner,
    *,
    constants: Tensors,
    carried: Sequence[Tensor] = (),
) -> tuple[Tensors, Runner]:
    """Apply the stage once for each group of terms, and give the next layer's state and runner.

    The stage maps ``(versine, *constants, *carried, [coversine])`` to ``(versine, *carried)``.
    """
    state = (separation.versine, *constants, *carried, *separation.state[1:])
    runner = first_layer_runner(separation, run)
    for terms1, terms2 in zip(left, right, strict=True):
        versine, *carried = runner(stage, state, terms1, terms2)
        state, runner = (separation.pin(versine), *constants, *carried), run
    return state, runner


class LastStage(NamedTuple):
    """A stage, or none, whose last result on this state and the last layer terms gives the normalised entries."""

    stage: Stage | None
    state: Tensors
    #: Whether that result is one minus the normalised entries.
    is_versine: bool
    run: Runner


@dataclass(frozen=True)
class _Scaled:
    """The last stage and the scaling by the rows' final standard deviations, in one pass over the entries."""

    stage: Stage | None
    is_versine: bool

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        result = (state if self.stage is None else self.stage(state, left[1:], right[1:]))[-1]
        return (left[0] * (1 - result if self.is_versine else result) * right[0],)


@dataclass(frozen=True)
class _AllLayers:
    """The stage from the inputs' versines to the kernel values."""

    recursion: LayeredRecursion
    group_sizes: tuple[int, ...]

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        one, two = regroup(left, self.group_sizes), regroup(right, self.group_sizes)
        separation = Separation(state[0], has_ties=self.recursion.amplifies_rounding)
        return (self.recursion._values(separation, state[1:], one, two, EAGER),)
