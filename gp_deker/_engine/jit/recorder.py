"""A runner that computes nothing, and notes the instructions that would."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ..._numerics.records import Layout, flatten
from ..._numerics.stages import Repeated, Runner, Stage, Step, fuse
from ..._support.caches import EqualityCache
from . import routines
from .formula import Argument, Formula
from .routines import Slots

#: A routine's address, and its operands.
Instruction = list[int]

_FORMULAS = EqualityCache[Formula](size=256)


class Recorder(Runner):
    """In place of each tensor it takes and gives an integer tensor, with the slots of one entry's numbers.

    Under grad mode it also notes how to pull gradients back.
    """

    def __init__(self, kind: Slots, registers: int) -> None:
        self.kind, self.slots, self._registers = kind, 0, registers
        #: How many further slots some instructions use, after all the others and their gradients.
        self.workspace = 0
        self.instructions: list[Instruction] = []
        #: In the order of the instructions. Each lacks its last operand, the distance from a slot to its gradient.
        self.pullbacks: list[Instruction] = []
        #: Slots that are positive for the entries whose result is not to be used.
        self.deferred: list[Tensor] = []
        #: The slots that any instruction reads, and those to whose gradient any pullback adds.
        self.read: set[int] = set()
        self.reached: set[int] = set()
        self._of_row: set[int] = set()
        self._differentiable: set[int] = set()

    def allocate(self, shape: tuple[int, ...], *, of_row: bool = False, differentiable: bool = False) -> Tensor:
        numbers = range(self.slots, self.slots + torch.Size(shape).numel())
        self.slots = numbers.stop
        self._of_row.update(numbers if of_row else ())
        self._differentiable.update(numbers if differentiable else ())
        return torch.tensor(numbers).view(shape)

    def is_of_row(self, slots: Tensor) -> bool:
        return first_slot(slots) in self._of_row

    def routine(self, write: Callable[..., None], *operands: int) -> Instruction:
        return [routines.address_of(write, self.kind), *operands]

    def dot(self, row: Tensor, columns: Tensor) -> Tensor:
        """The inner product of two ``1 x k`` terms."""
        if not self.is_of_row(row):
            return self.inline(_dot, row, columns)
        wanted = self.use([row, columns])
        result = self.allocate((1, 1), differentiable=any(wanted))
        operands = first_slot(row), first_slot(columns), row.numel(), first_slot(result)
        self.instructions.append(self.routine(routines.dot, *operands))
        if any(wanted):
            self.pullbacks.append(self.routine(routines.dot_pullback, *operands))
        return result

    def equal(self, row: Tensor, columns: Tensor) -> Tensor:
        """1 where two ``1 x k`` terms are equal throughout, and otherwise 0."""
        with torch.no_grad():
            if not self.is_of_row(row):
                return self.inline(_equal, row, columns)
            self.use([row, columns])
        result = self.allocate((1, 1))
        operands = first_slot(row), first_slot(columns), row.numel(), first_slot(result)
        self.instructions.append(self.routine(routines.equal, *operands))
        return result

    def __call__(self, stage: Stage, state: Any, left: Any, right: Any) -> Any:
        return self._apply(stage, (state, left, right), self._registers)

    def inline(self, function: Callable[..., Any], *records: Any) -> Any:
        return self._apply(function, records, registers=1)

    def _apply(self, function: Callable[..., Any], records: tuple[Any, ...], registers: int) -> Any:
        inputs = flatten(records)
        arguments = tuple(Argument(each.shape, self.is_of_row(each)) for each in inputs)
        formula = _formula(function, Layout.of(records), arguments, self.kind, registers)
        wanted = self.use(inputs)
        address, layout, kinds = formula.forward
        results = [inputs[k] if isinstance(k, int) else self.allocate(k, differentiable=any(wanted)) for k in kinds]
        computed = [each for each, kind in zip(results, kinds, strict=True) if not isinstance(kind, int)]
        operands = list(map(first_slot, inputs + computed))
        if computed:
            self.instructions.append([address, *operands])
        if computed and any(wanted):
            self.pullbacks.append([formula.pullback(wanted), *operands])
        return layout.fill(results)

    def finish(self, steps: Sequence[Step], state: Any) -> Tensor:
        values = super().finish(fuse(steps), state)
        if torch.is_grad_enabled():
            # A pullback repeats its own forward pass, and nothing reads the final values, so the last step can go.
            self.instructions.pop()
        return values

    def repeat(self, stage: Stage, state: Any, left: Any, right: Any, limit: int) -> Repeated:
        """An entry that is still moving at the limit is deferred, so the number of times is not needed."""
        # The first step copies the state into new slots. The second is changed to write those again, and is the loop.
        state = self(stage, state, left, right)
        again = self(stage, state, left, right)
        overwritten = {first_slot(new): first_slot(old) for new, old in zip(*map(flatten, (again, state)), strict=True)}
        address, *operands = self.instructions.pop()
        operands = [overwritten.get(slot, slot) for slot in operands]
        self.instructions.append(self.routine(routines.repeat, first_slot(state.moving), limit - 1, address, *operands))
        self.deferred.append(state.moving)
        return Repeated(state, times=0)

    def use(self, inputs: list[Tensor]) -> tuple[bool, ...]:
        """Note that an instruction reads these, and say for each whether it is to get a gradient."""
        wanted = tuple(torch.is_grad_enabled() and first_slot(each) in self._differentiable for each in inputs)
        for each, is_wanted in zip(inputs, wanted, strict=True):
            self.read.update(slots := each.flatten().tolist())
            self.reached.update(slots if is_wanted else ())
        return wanted


def first_slot(slots: Tensor) -> int:
    return int(slots.min())


def _formula(function: Callable[..., Any], *signature: Any) -> Formula:
    """``Formula(function, *signature)``, made once for all equal functions."""
    # Python takes the methods of two equal layers to differ, since it compares their owners by identity.
    key = (function.__func__, function.__self__) if isinstance(function, MethodType) else function
    return _FORMULAS.fetch((type(function), *signature), key, lambda: Formula(function, *signature))


def _dot(one: Tensor, two: Tensor) -> Tensor:
    return (one * two).sum(-1, keepdim=True)


def _equal(one: Tensor, two: Tensor) -> Tensor:
    return ((one != two).to(one.dtype).sum(-1, keepdim=True) == 0).to(one.dtype)
