"""A whole program's instructions: a function's own, with those that load its inputs and deliver its results."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import routines
from .code import Address
from .recorder import Instruction, Recorder, first_slot
from .routines import Slots

#: From a recorder, and the slots of the row's and of the column's ``1 x width`` inputs, to the slots of the results.
Function = Callable[[Recorder, list[Tensor], list[Tensor]], Sequence[Tensor]]

# The arrays that every program has. The rows' and the columns' inputs follow, and then their gradients.
_DEFERRED, _ENTRIES, _MIRROR, _INPUTS = range(4)


class Signature(NamedTuple):
    """What a program is built for."""

    slots: Slots
    #: The widths of the inputs.
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    #: Whether rows and columns are the same, and so are entries ``[i, j]`` and ``[j, i]``.
    symmetric: bool
    #: Whether it gives the inputs' gradients in place of the results.
    pullback: bool
    #: How many registers a stage's vectors span: 1, 2 or 4. More are faster, and take longer to build.
    registers: int


class Assembly(NamedTuple):
    #: For the start of a strip, for each row, and for the strip's end.
    instructions: Sequence["array[int]"]
    slots: int
    results: int
    defers: bool
    #: For each input, whether a gradient reaches it.
    reached: list[bool]
    #: The machine code and the tables that the instructions use last as long as these do.
    code: set[Address]


def assemble(function: Function, signature: Signature) -> Assembly:
    run = Recorder(signature.slots, signature.registers)
    rows = [run.allocate((1, width), of_row=True, differentiable=True) for width in signature.rows]
    columns = [run.allocate((1, width), differentiable=True) for width in signature.columns]
    first_computed = run.slots
    with torch.set_grad_enabled(signature.pullback):
        results = _record(function, run, rows, columns)
    loaded, with_gradient = run.read | set(results), run.reached | set(results)

    before, each_row, after = list[Instruction](), list[Instruction](), list[Instruction]()
    for number, slots in enumerate(rows + columns, start=_INPUTS):
        load, section = (routines.load_row, each_row) if run.is_of_row(slots) else (routines.load_columns, before)
        section += [run.routine(load, number, *span) for span in _spans(slots, loaded)]
    each_row += run.instructions

    matrices, to_gradient = [_ENTRIES, _MIRROR] if signature.symmetric else [_ENTRIES], run.slots
    targets = [(matrix, k, slot) for matrix in matrices for k, slot in enumerate(results)]
    reached = [False] * len(rows + columns)
    if signature.pullback:
        for _, slot, width in _spans(torch.arange(first_computed, run.slots), with_gradient):
            each_row.append(run.routine(routines.clear, slot + to_gradient, width))
        for matrix, k, slot in targets:
            each_row.append(run.routine(routines.add_to_slot, matrix, k, slot + to_gradient, matrix == _MIRROR))
        each_row += [[*pullback, to_gradient] for pullback in reversed(run.pullbacks)]
        for position, slots in enumerate(rows + columns):
            move, section = (
                (routines.move_to_row, each_row) if run.is_of_row(slots) else (routines.move_to_columns, after)
            )
            for k, slot, width in _spans(slots, with_gradient):
                section.append(run.routine(move, _INPUTS + len(reached) + position, k, slot + to_gradient, width))
                reached[position] = True
    else:
        each_row += [run.routine(routines.store, *target) for target in targets]
    if signature.symmetric:
        reached = [one or two for one, two in zip(reached[: len(rows)], reached[len(rows) :], strict=True)]
    tables = [_instruction_table(section) for section in (before, each_row, after)]
    code = {each for step in (*before, *each_row, *after) for each in step if isinstance(each, Address)}
    count = run.slots * (2 if signature.pullback or run.workspace else 1) + run.workspace
    return Assembly(tables, count, len(results), bool(run.deferred), reached, code)


def _record(function: Function, run: Recorder, rows: list[Tensor], columns: list[Tensor]) -> list[int]:
    """The slot of each number of the results."""
    results = tuple(each for each in function(run, rows, columns) if each.numel())
    if run.deferred:
        deferred = run.inline(_any_of, tuple(run.deferred))
        run.instructions.append(run.routine(routines.list_entries, first_slot(deferred), _DEFERRED))
        if torch.is_grad_enabled():
            results = tuple(run.inline(_unless, deferred, each) for each in results)
    # A result needs a number for each column. One that is just the row's input has a single one, so it is copied.
    results = tuple(run.inline(torch.clone, each) if run.is_of_row(each) else each for each in results)
    return [slot for each in results for slot in each.flatten().tolist()]


def _any_of(flags: tuple[Tensor, ...]) -> Tensor:
    return sum(flags[1:], start=flags[0])


def _unless(deferred: Tensor, result: Tensor) -> Tensor:
    """No gradient passes back from a deferred entry."""
    return torch.where(deferred > 0, 0.0, result)


def _spans(slots: Tensor, chosen: set[int]) -> Iterator[tuple[int, int, int]]:
    """Each stretch of these slots that are all chosen: its first k, its first slot and its width."""
    k = 0
    for is_chosen, stretch in itertools.groupby(slots.flatten().tolist(), chosen.__contains__):
        first, *others = stretch
        if is_chosen:
            yield k, first, 1 + len(others)
        k += 1 + len(others)


def _instruction_table(instructions: Sequence[Instruction]) -> "array[int]":
    rows = ([address, 2 + len(operands), *operands] for address, *operands in instructions)
    return array("q", [*itertools.chain.from_iterable(rows), 0])
