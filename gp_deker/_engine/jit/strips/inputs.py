"""Generated loops that start from the inputs: for the rows, and for entries that have their rows to themselves.

Eagerly the rows take hundreds of small operations, which would set the time of a small call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._numerics.records import flatten
from ...._numerics.stages import EAGER
from ...._support.autograd import has_memory
from ...._support.memory import allocate
from ...._support.precision import full_precision
from ...packing import PackedRows
from ...recomputed import batch_shape_of, compute
from .loops import InputProgram, Inputs, Loops

# These loops are written out for each feature. With more, they would be slow to build.
_MAX_FEATURES = 64

#: From the hyperparameters and the inputs to a ``batch x n x k`` result.
Eagerly = Callable[..., Tensor]


def packed_rows(loops: Loops, x: Tensor, hyperparameters: dict[str, Tensor]) -> PackedRows:
    """The counterpart of :meth:`Recursion.rows`."""

    def eagerly(values: dict[str, Tensor], x: Tensor) -> Tensor:
        return torch.cat(flatten(loops.rows(x, values, EAGER)), dim=-1)

    if (computation := _FromInputs.of(loops, Inputs.of(hyperparameters, [], [x]), eagerly)) is None:
        # A quadrature has no loop either. It is done once for each row, so too little is lost to call for a warning.
        return PackedRows.of(loops.recursion.rows(x, hyperparameters))
    return PackedRows([computation.apply(hyperparameters, x)], computation.built.packing)


def paired_entries(
    loops: Loops, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], eagerly: Eagerly
) -> Tensor | None:
    """The ``... x n`` entries between the rows of x2 and those of x1, which has as many or one, if there is a loop.

    The rows' terms stay in the cache. Storing them for a single use would take longer than computing them does.
    """
    inputs = Inputs.of(hyperparameters, *(([x1], [x2]) if x1.size(-2) < x2.size(-2) else ([], [x1, x2])))
    computation = _FromInputs.of(loops, inputs, eagerly)
    return None if computation is None else computation.apply(hyperparameters, x1, x2).squeeze(-1)


@dataclass(frozen=True)
class _FromInputs:
    """Its terms are the hyperparameters side by side, and the inputs. If the loop defers anything, all is eager."""

    loops: Loops
    inputs: Inputs
    built: InputProgram
    eagerly: Eagerly

    @classmethod
    def of(cls, loops: Loops, inputs: Inputs, eagerly: Eagerly) -> "_FromInputs | None":
        built = loops.from_inputs(inputs, pullback=False) if inputs.features <= _MAX_FEATURES else None
        return cls(loops, inputs, built, eagerly) if isinstance(built, InputProgram) else None

    def apply(self, hyperparameters: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        values, shape = torch.cat(list(hyperparameters.values()), dim=-1), inputs[0].shape
        if values.dim() == 2 and len(shape) > 2 and all(x.shape == shape for x in inputs):
            # As one long member of a batch, the rows fill the loop's vectors.
            return compute(self, torch.Size(), [values, *(x.flatten(0, -2) for x in inputs)]).unflatten(0, shape[:-1])
        return compute(self, batch_shape_of(values, *inputs), [values, *inputs])

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        (batch, rows, _), program = terms[-1].shape, self.built.program
        # Each term lies in one piece, which is how the loops store and load it.
        result = allocate((batch, program.results, rows), terms[0]).mT.detach()
        outcome = program.run(terms, result.unsqueeze(1))
        return result.copy_(self._eager_result(terms)) if outcome is None or outcome.deferred is not None else result

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        built = self.loops.from_inputs(self.inputs, pullback=True)
        if has_memory(gradient) and isinstance(built, InputProgram):
            outcome = built.program.run(terms, gradient.unsqueeze(1))
            if outcome is not None and outcome.deferred is None:
                return outcome.gradients
        leaves = [term.detach().requires_grad_() for term in terms]
        with torch.enable_grad(), full_precision(gradient.device):
            return list(torch.autograd.grad(self._eager_result(leaves), leaves, gradient, allow_unused=True))

    def _eager_result(self, terms: Sequence[Tensor]) -> Tensor:
        return self.eagerly(self.inputs.split(terms[0]), *terms[1:])
