"""A torch function of records, as a routine over slots and a routine for its pullback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._numerics.records import Layout, flatten
from .code import Value
from .routines import Routine, Slots
from .tracer import Tracer


class Argument(NamedTuple):
    """A tensor for one entry. Its numbers lie in consecutive slots."""

    shape: torch.Size
    #: Whether it belongs to the row, and so is the same for all columns.
    of_row: bool


class Forward(NamedTuple):
    """Its operands are the first slot of each argument, and then that of each computed result."""

    address: int
    layout: Layout
    #: For each tensor of the result: the position of the argument that it is, or its shape if it is computed.
    results: list[int | torch.Size]


@dataclass(eq=False)
class Formula:
    """``function(*layout.fill(arguments))``."""

    function: Callable[..., Any]
    layout: Layout
    arguments: tuple[Argument, ...]
    slots: Slots
    registers: int
    _pullbacks: dict[tuple[bool, ...], int] = field(default_factory=dict)

    @cached_property
    def forward(self) -> Forward:
        code = Routine(self.slots, self.registers)
        tracer = Tracer(code)
        for j in code.each_vector():
            inputs = [_read(code, tracer, code.operands[i], each, j) for i, each in enumerate(self.arguments)]
            result = tracer.result_of(self._apply, inputs)
            positions = {id(tensor): position for position, tensor in enumerate(inputs)}
            computed = [tensor for tensor in flatten(result) if id(tensor) not in positions]
            for position, tensor in enumerate(computed, start=len(inputs)):
                for offset, value in enumerate(tracer.values_of(tensor)):
                    code.vectors(code.operands[position] + offset)[j] = value
        results = [positions.get(id(tensor), tensor.shape) for tensor in flatten(result)]
        return Forward(code.compile(), Layout.of(result), results)

    def pullback(self, wanted: tuple[bool, ...]) -> int:
        """The address of a routine that adds to these arguments' gradients.

        Its operands are those of :attr:`forward`, and then the distance from a slot to the slot of its gradient.
        """
        if wanted not in self._pullbacks:
            self._pullbacks[wanted] = self._write_pullback(wanted)
        return self._pullbacks[wanted]

    def _write_pullback(self, wanted: tuple[bool, ...]) -> int:
        code = Routine(self.slots, self.registers)
        tracer, shapes = Tracer(code), [each for each in self.forward.results if not isinstance(each, int)]
        operands = len(self.arguments) + len(shapes)
        of_gradient = [code.operands[position] + code.operands[operands] for position in range(operands)]
        # A row's gradient is a sum over the columns, which stays a vector until the loop has ended.
        totals = {
            (position, offset): code.variable(code.vector(0))
            for position, argument in enumerate(self.arguments)
            for offset in range(argument.shape.numel() if argument.of_row and wanted[position] else 0)
        }
        for j in code.each_vector():
            inputs = [_read(code, tracer, code.operands[i], each, j) for i, each in enumerate(self.arguments)]
            cotangents = [
                _read(code, tracer, first, Argument(shape, of_row=False), j)
                for first, shape in zip(of_gradient[len(inputs) :], shapes, strict=True)
            ]
            for position, gradient in tracer.gradients_of(self._computed, inputs, wanted, cotangents).items():
                for offset, value in enumerate(gradient):
                    if (position, offset) in totals:
                        totals[position, offset][0] += value
                    else:
                        code.vectors(of_gradient[position] + offset)[j] += value
        for (position, offset), total in totals.items():
            code.scalars[of_gradient[position] + offset] += total[0].sum()
        return code.compile()

    def _apply(self, inputs: list[Tensor]) -> Any:
        return self.function(*self.layout.fill(inputs))

    def _computed(self, inputs: list[Tensor]) -> list[Tensor]:
        results = zip(flatten(self._apply(inputs)), self.forward.results, strict=True)
        return [tensor for tensor, kind in results if not isinstance(kind, int)]


def _read(code: Routine, tracer: Tracer, first: Value, argument: Argument, j: Value) -> Tensor:
    slots = [first + offset for offset in range(argument.shape.numel())]
    values = [code.scalars[slot].spread() if argument.of_row else code.vectors(slot)[j] for slot in slots]
    return tracer.input(values, argument.shape)
