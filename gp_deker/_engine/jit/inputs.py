"""A whole call as one autograd function, by generated loops that start from the inputs.

Eagerly the rows take hundreds of small operations, and each autograd function takes as long as a small matrix does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._numerics.records import flatten
from ..._numerics.stages import EAGER
from ..._recursions.higher_order import plain_entries
from ..._support.autograd import has_memory, pull_back, sum_of
from ..._support.memory import allocate_on_cpu
from ..derivatives import Calculation, batch_shape_of, compute
from .loops import InputProgram, InputWidths, LoopRunner, Loops
from .program import Program
from .tiling import GeneratedTiling, loop_budget

# These loops are written out for each feature. With more, they would be slow to build.
_MAX_FEATURES = 64


def from_inputs(
    run: LoopRunner,
    x1: Tensor,
    x2: Tensor,
    hyperparameters: dict[str, Tensor],
    eagerly: Callable[..., Tensor],
    diag: bool,
) -> Tensor | None:
    """The matrix or its paired entries. ``None`` if the rows have no loop, as with many features or a quadrature.

    :param eagerly: Gives the same, from ``(x1, x2, hyperparameters, diag=diag)``.
    """
    loops, values = run.loops, torch.cat(list(hyperparameters.values()), dim=-1)
    # Entries that have their rows to themselves take one loop, in which the rows' terms stay in the cache. Under
    # BoTorch's acquisition functions, each candidate has its own copy of the training rows.
    is_paired = diag or (x1.size(-2) == 1 and x2.dim() > 2)
    sides = [x1] if x1 is x2 and not is_paired else [x1, x2]
    in_row = int(is_paired and x1.size(-2) < x2.size(-2))
    widths = InputWidths.of(hyperparameters, x1.size(-1), in_row, 2 - in_row if is_paired else 1)
    built = loops.from_inputs(widths, pullback=False) if widths.features <= _MAX_FEATURES else None
    if not isinstance(built, InputProgram):
        return None
    shape = (*batch_shape_of(values, *sides), *([] if diag else [x1.size(-2)]), x2.size(-2))
    # As one long member of a batch, rows fill the loop's vectors, and the other side's are computed only once.
    if is_paired and values.dim() == 2 and x1.shape == x2.shape:
        sides = [x.flatten(0, -2) for x in sides]
    elif not is_paired and x1.dim() > x2.dim() == values.dim() == 2:
        sides[0] = x1.flatten(0, -2)

    def by(entries: Callable[..., Tensor], values: Tensor, *sides: Tensor) -> Tensor:
        return entries(sides[0], sides[-1], widths.split(values), diag=is_paired and not in_row)

    def eager_rows(values: Tensor, x: Tensor) -> Tensor:
        return torch.cat(flatten(loops.rows(x, widths.split(values), EAGER)), dim=-1)

    first_loop = _InputLoop(loops, widths, built.program, partial(by, eagerly) if is_paired else eager_rows)
    batch_shape, plain = batch_shape_of(values, *sides), partial(by, partial(plain_entries, loops.recursion))
    batch, rows, columns = batch_shape.numel(), sides[0].size(-2), sides[-1].size(-2)
    if is_paired:
        return compute(Calculation(first_loop, batch_shape, (batch, columns, 1), shape, plain=plain), [values, *sides])
    tiling = GeneratedTiling(
        loops.recursion, run, built.packing, (batch, rows, columns), len(sides) == 1, loop_budget()
    )
    matrix, has_solve = _RowsAndEntries(first_loop, tiling), loops.recursion.equilibrium is not None
    return compute(Calculation(matrix, batch_shape, tiling.shape, shape, has_solve, plain), [values, *sides])


class _InputLoop(NamedTuple):
    """Its terms are the hyperparameters side by side, and the inputs. If the loop defers anything, all is eager."""

    loops: Loops
    widths: InputWidths
    program: Program
    eagerly: Callable[..., Tensor]

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        batch, rows, _ = terms[-1].shape
        # Each term lies in one piece, which is how the loops store and load it.
        result = allocate_on_cpu((batch, rows, self.program.results), terms[0].dtype, by_columns=True)
        outcome = self.program.run(terms, result.unsqueeze(1))
        if outcome is None or outcome.deferred is not None:
            result.copy_(self.eagerly(*terms).reshape_as(result))
        return result

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        built = self.loops.from_inputs(self.widths, pullback=True)
        if has_memory(gradient) and isinstance(built, InputProgram):
            outcome = built.program.run(terms, gradient.unsqueeze(1))
            if outcome is not None and outcome.deferred is None:
                return outcome.gradients
        return pull_back(lambda leaves: self.eagerly(*leaves).reshape(gradient.shape), terms, wanted, gradient)


@dataclass
class _RowsAndEntries:
    """Its terms are the hyperparameters and one or two sets of inputs. It keeps their rows for the backward pass."""

    rows: _InputLoop
    tiling: GeneratedTiling
    _packed: Sequence[Tensor] = ()

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        self._packed = [self.rows.result([terms[0], x]) for x in terms[1:]]
        return self.tiling.result(self._packed)

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        needed = [wanted[0] or each for each in wanted[1:]]
        results: list[Tensor | None] = [None] * len(terms)
        for i, part in enumerate(self.tiling.gradients(self._packed, needed, gradient, known), start=1):
            if part is not None and needed[i - 1]:
                own, results[i] = self.rows.gradients([terms[0], terms[i]], [wanted[0], wanted[i]], part, None)
                results[0] = sum_of(results[0], own)
        return results
