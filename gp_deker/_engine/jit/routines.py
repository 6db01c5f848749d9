"""The machine that runs a program: a driver, and the routines that move numbers and multiply rows.

The driver takes a *strip* of columns at a time, and passes each row over it. The work happens in *slots*, few enough to
stay in the cache. A slot holds a number for each column of the strip or, for a row's own terms, a single number.

An instruction is a routine's address, its own length, and its integer operands: slots, or the numbers of arrays.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from .code import INTEGER, MAX_REGISTERS, POINTER, Array, Code, Operand, Value, vector_size

_STRIP_BYTES = 512
# How many float64 numbers a line of the cache holds.
_NUMBERS_IN_A_LINE = 8


class Slots(NamedTuple):
    """What the slots of a program hold."""

    dtype: torch.dtype
    #: Whether a strip is a single vector. A network with positions has so many slots that wider ones would not fit.
    is_narrow: bool = False

    @property
    def strip(self) -> int:
        """The most columns in a strip. It is a multiple of any vector size."""
        return vector_size(self.dtype) if self.is_narrow else _STRIP_BYTES // self.dtype.itemsize


class Job(NamedTuple):
    """What the driver is given. A task is some rows of one strip of one matrix in the batch."""

    first_task: int
    last_task: int
    workers: int
    rows: int
    columns: int
    rows_in_a_task: int
    #: 1 to leave out the entries above the diagonal.
    lower_triangle: int
    #: The addresses of the instructions for the start of a strip, for each row, and for its end.
    before: int
    each_row: int
    after: int
    #: How many numbers lie between one worker's slots and the next one's, and how many slots there are.
    scratch_stride: int
    slots: int
    #: The addresses of a list with each array's address and its five strides, and of the first worker's slots.
    arrays: int = 0
    scratch: int = 0


class Routine(Code):
    """A routine while it is being written. It works on the first ``count`` columns of one row of a strip.

    All routines go on to ``padded``, the end of the widest vector. The columns there are harmless copies of the last.
    """

    def __init__(self, slots: Slots, registers: int = MAX_REGISTERS) -> None:
        super().__init__(dtype := slots.dtype, [POINTER] * 3 + [INTEGER] * 5 + [POINTER], registers)
        operands, self._slots, self._arrays, self.worker, self.batch, self.row, self.column, self.count, scalars = (
            self.arguments
        )
        self.operands, self.scalars = Array(operands, INTEGER), Array(scalars, self.real)
        self.padded = (self.count + (vector_size(dtype) - 1)) // vector_size(dtype) * vector_size(dtype)
        self.strip, self._operands_read = slots.strip, itertools.count()

    def operand(self) -> Value:
        """The next one."""
        return self.operands[next(self._operands_read)]

    def numbers(self, slot: Value) -> Array:
        return Array(self._slots, self.real).starting_at(slot * self.strip)

    def vectors(self, slot: Value) -> Array:
        return Array(self.numbers(slot).pointer, self.real, self.vector_type)

    def each_vector(self) -> Iterator[Value]:
        return self.range(self.padded, step=self.size)

    def array(
        self, number: Value, element: ir.Type | None = None, rows_ahead: int = 0
    ) -> Callable[[Operand, Operand], Array]:
        """For a ``workers x batch x rows x columns x k`` array, the item at a column of the strip and a k."""
        described = Array(self._arrays, INTEGER).starting_at(6 * number)
        address, per_worker, per_batch, per_row, per_column, per_k = (described[field] for field in range(6))
        offset = (
            per_worker * self.worker
            + per_batch * self.batch
            + per_row * (self.row + rows_ahead)
            + per_column * self.column
        )
        start = Array.at(address, element or self.real).starting_at(offset)
        return lambda column, k: start.starting_at(per_k * k).starting_at(per_column * column)


@functools.cache
def address_of(write: Callable[..., None], slots: Slots, *settings: object) -> int:
    """Build a routine. The parameters of ``write`` are the code, any settings, and then the first operands."""
    code, count = Routine(slots), len(inspect.signature(write).parameters) - 1 - len(settings)
    write(code, *settings, *(code.operand() for _ in range(count)))
    return code.compile()


def load_columns(code: Routine, array: Value, first_k: Value, first: Value, width: Value) -> None:
    item = code.array(array)
    for k in code.range(width):
        numbers = code.numbers(first + k)
        for j in code.range(code.count):
            numbers[j] = item(j, first_k + k)[0]
        for j in code.range(code.padded, start=code.count):
            numbers[j] = item(code.count - 1, first_k + k)[0]


def load_row(code: Routine, array: Value, first_k: Value, first: Value, width: Value) -> None:
    item = code.array(array)
    for k in code.range(width):
        code.scalars[first + k] = item(0, first_k + k)[0]


def store(code: Routine, array: Value, k: Value, slot: Value) -> None:
    item, numbers = code.array(array), code.numbers(slot)
    _fetch_ahead(code, array, k)
    for j in code.range(code.count):
        item(j, k)[0] = numbers[j]


def add_to_slot(code: Routine, array: Value, k: Value, slot: Value, below_diagonal: Value) -> None:
    item, numbers = code.array(array), code.numbers(slot)
    _fetch_ahead(code, array, k)
    for j in code.range((below_diagonal > 0).where(code.count.at_most(code.row - code.column), code.count)):
        numbers[j] += item(j, k)[0]


def move_to_columns(code: Routine, array: Value, first_k: Value, first: Value, width: Value) -> None:
    """Add slots to the array, and clear them."""
    item = code.array(array)
    for k in code.range(width):
        for j in code.range(code.count):
            item(j, first_k + k)[0] += code.numbers(first + k)[j]
    clear(code, first, width)


def move_to_row(code: Routine, array: Value, first_k: Value, first: Value, width: Value) -> None:
    """Add the slots' single numbers to the array, and clear them."""
    item = code.array(array)
    for k in code.range(width):
        item(0, first_k + k)[0] += code.scalars[first + k]
        code.scalars[first + k] = 0.0


def clear(code: Routine, first: Value, width: Value) -> None:
    for k in code.range(width):
        for j in code.each_vector():
            code.vectors(first + k)[j] = code.vector(0)


def dot(code: Routine, row: Value, columns: Value, width: Value, result: Value) -> None:
    for j in code.each_vector():
        total = code.variable(code.vector(0))
        for k in code.range(width):
            total[0] += code.scalars[row + k].spread() * code.vectors(columns + k)[j]
        code.vectors(result)[j] = total[0]


def dot_pullback(code: Routine, row: Value, columns: Value, width: Value, result: Value, to_gradient: Value) -> None:
    for k in code.range(width):
        total, factor = code.variable(code.vector(0)), code.scalars[row + k].spread()
        for j in code.each_vector():
            cotangent = code.vectors(result + to_gradient)[j]
            total[0] += cotangent * code.vectors(columns + k)[j]
            code.vectors(columns + k + to_gradient)[j] += cotangent * factor
        code.scalars[row + k + to_gradient] += total[0].sum()


def equal(code: Routine, row: Value, columns: Value, width: Value, result: Value) -> None:
    for j in code.each_vector():
        same = code.variable(code.vector(1))
        for k in code.range(width):
            same[0] = code.vectors(columns + k)[j].compare("==", code.scalars[row + k].spread()).where(same[0], 0)
            code.break_unless((same[0] > 0).any())
        code.vectors(result)[j] = same[0]


def repeat(code: Routine, moving: Value, limit: Value, routine: Value) -> None:
    """Call the routine, whose operands follow, while anything is moving."""
    for _ in code.range(limit):
        code.break_unless(_any(code, moving))
        code.call_address(routine, [code.operands.starting_at(3).pointer, *code.arguments[1:]])


def list_entries(code: Routine, chosen: Value, array: Value) -> None:
    """Append the positions of the chosen entries to the worker's list, which starts with its length and capacity."""
    with code.only_if(_any(code, chosen)):
        item = code.array(array, INTEGER)
        length, capacity = item(0, 0), item(0, 1)[0]
        for j in code.range(code.count):
            with code.only_if(code.numbers(chosen)[j] > 0):
                # Entries beyond the capacity are only counted.
                with code.only_if(length[0] < capacity):
                    for field, position in enumerate([code.batch, code.row, code.column + j]):
                        item(0, 2 + 3 * length[0] + field)[0] = position
                length[0] += 1


def _fetch_ahead(code: Routine, array: Value, k: Value) -> None:
    """A strip's rows lie far apart, so the processor would not foresee them. It works for a transposed array too."""
    item = code.array(array, rows_ahead=_NUMBERS_IN_A_LINE)
    for j in code.range(code.count, start=code.row % _NUMBERS_IN_A_LINE, step=_NUMBERS_IN_A_LINE):
        item(j, k).prefetch()


def _any(code: Routine, slot: Value) -> Value:
    total = code.variable(code.vector(0))
    for j in code.each_vector():
        total[0] += code.vectors(slot)[j]
    return (total[0] > 0).any()


@functools.cache
def driver_address(slots: Slots) -> int:
    """A function of a range of workers and a :class:`Job`, as torch's thread pool calls it."""
    code, strip = Code(slots.dtype, [INTEGER, INTEGER, POINTER]), slots.strip
    first_worker, last_worker, fields = code.arguments
    job = {name: Array(fields, INTEGER)[index] for index, name in enumerate(Job._fields)}
    arrays, height, is_triangle = Array.at(job["arrays"], INTEGER), job["rows_in_a_task"], job["lower_triangle"] > 0
    strips, bands = (job["columns"] + (strip - 1)) // strip, (job["rows"] + height - 1) // height

    def run(instructions: str, row: Value, count: Value) -> None:
        """A zero ends a table of instructions."""
        table, position = Array.at(job[instructions], INTEGER), code.variable(code.integer(0))
        for _ in code.range(2**62):
            instruction = table.starting_at(position[0])
            code.break_unless(instruction[0].compare("!=", 0))
            place = [scratch.pointer, arrays.pointer, worker, batch, row, column, count, scalars.pointer]
            code.call_address(instruction[0], [instruction.starting_at(2).pointer, *place])
            position[0] += instruction[1]

    for worker in code.range(last_worker, start=first_worker):
        scratch = Array.at(job["scratch"], code.real).starting_at(worker * job["scratch_stride"])
        # The slots' single numbers follow their strips.
        scalars = scratch.starting_at(job["slots"] * strip)
        for task in _tasks_of(code, job, worker):
            batch, column, top = task // bands // strips, task // bands % strips * strip, task % bands * height
            first_row, last_row = is_triangle.where(top.at_least(column), top), (top + height).at_most(job["rows"])
            count = (job["columns"] - column).at_most(strip)
            with code.only_if(first_row < last_row):
                run("before", code.integer(0), count)
                for row in code.range(last_row, start=first_row):
                    run("each_row", row, is_triangle.where(count.at_most(row - column + 1), count))
                run("after", code.integer(0), count)
    return code.compile()


def _tasks_of(code: Code, job: dict[str, Value], worker: Value) -> Iterator[Value]:
    """A worker takes neighbouring tasks. In a triangle they get ever shorter, so there they are dealt to and fro."""
    workers = job["workers"]
    turns = (job["last_task"] - job["first_task"] + workers - 1) // workers
    for turn in code.range(turns):
        dealt = turn * workers + (turn % 2 > 0).where(workers - 1 - worker, worker)
        task = job["first_task"] + (job["lower_triangle"] > 0).where(dealt, worker * turns + turn)
        code.break_unless(task < job["last_task"])
        yield task
