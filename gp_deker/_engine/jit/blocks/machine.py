"""What the routines work on, and the driver that calls them.

A *task* is one vector of pairs of rows, its *lanes*. Its right rows are a *strip*, whose terms are stored as vectors.
Its left rows are another strip if the pairs are *listed*, and otherwise a single row that meets all the lanes.

An instruction is a routine's address, its own length, and integer operands.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..code import INTEGER, MAX_REGISTERS, POINTER, Array, Code, Operand, Value, vector_size
from ..strips.routines import each_instruction


class Job(NamedTuple):
    """What the driver is given. Strides count numbers."""

    first_task: int
    last_task: int
    workers: int
    #: The address of a list with each task's left and right item: a row or a strip.
    tasks: int
    instructions: int
    #: The address of a vector for each task: its results, or their cotangents.
    entries: int
    scratch: int
    scratch_stride: int
    left: int
    left_stride: int
    left_gradient: int
    #: From one worker's copy of the gradient to the next one's.
    left_copy_stride: int
    right: int
    right_stride: int
    right_gradient: int
    right_copy_stride: int


class Block:
    """A routine's view of an array of vectors in its scratch memory. It takes three operands."""

    def __init__(self, code: "BlockRoutine") -> None:
        self._code, self._first, self._stride = code, code.operand(), code.operand()
        #: Whether the array already holds a part of what is being added up.
        self.is_begun = code.operand() > 0

    def at(self, i: Operand, j: Operand) -> Array:
        return self._code.vector_at(self._code.scratch, self._first + self._stride * i + j)

    def add(self, i: Operand, j: Operand, part: Value) -> None:
        place = self.at(i, j)
        place[0] = self.is_begun.where(place[0], 0) + part


class Side(NamedTuple):
    """The row terms of a task's left or right item."""

    code: "BlockRoutine"
    terms: Value
    gradient: Value
    is_strip: bool

    def term(self, k: Operand) -> Value:
        if self.is_strip:
            return self.code.vector_at(self.terms, k)[0]
        return Array(self.terms, self.code.real)[k].spread()

    def add_gradient(self, k: Operand, part: Value) -> None:
        if self.is_strip:
            self.code.vector_at(self.gradient, k)[0] += part
        else:
            Array(self.gradient, self.code.real)[k] += part.sum()


class BlockRoutine(Code):
    """A routine while it is being written. With fewer registers, it has to go through :meth:`each_part`."""

    def __init__(self, dtype: torch.dtype, listed: bool, registers: int = MAX_REGISTERS) -> None:
        super().__init__(dtype, [POINTER] * 7, registers)
        operands, self.scratch, self.entries, left, left_gradient, right, right_gradient = self.arguments
        self._operands = map(Array(operands, INTEGER).__getitem__, itertools.count())
        self.sides = Side(self, left, left_gradient, listed), Side(self, right, right_gradient, True)
        self._lanes, self._first_lane = vector_size(dtype), self.integer(0)

    def operand(self) -> Value:
        """The next one."""
        return next(self._operands)

    def vector_at(self, pointer: Value, index: Operand) -> Array:
        return Array(pointer, self.real, self.vector_type).starting_at(self._first_lane + index * self._lanes)

    def each_part(self) -> Iterator[None]:
        """Of the lanes."""
        for lane in self.range(self._lanes, step=self.size):
            self._first_lane = lane
            yield


@functools.cache
def driver_address(dtype: torch.dtype) -> int:
    """A function of a range of workers and a :class:`Job`, as torch's thread pool calls it."""
    code = Code(dtype, [INTEGER, INTEGER, POINTER])
    first_worker, last_worker, fields = code.arguments
    job = {name: Array(fields, INTEGER)[index] for index, name in enumerate(Job._fields)}

    def pointer(name: str, offset: Value) -> Value:
        return Array.at(job[name], code.real).starting_at(offset).pointer

    count = job["last_task"] - job["first_task"]
    for worker in code.range(last_worker, start=first_worker):
        start, stop = (job["first_task"] + count * each // job["workers"] for each in (worker, worker + 1))
        for task in code.range(stop, start=start):
            place = [pointer("scratch", worker * job["scratch_stride"]), pointer("entries", task * vector_size(dtype))]
            for column, side in enumerate(("left", "right")):
                item = Array.at(job["tasks"], INTEGER)[2 * task + column] * job[f"{side}_stride"]
                place += [pointer(side, item), pointer(f"{side}_gradient", item + worker * job[f"{side}_copy_stride"])]
            for routine, operands in each_instruction(code, job["instructions"]):
                code.call_address(routine, [operands, *place])
    return code.compile()
