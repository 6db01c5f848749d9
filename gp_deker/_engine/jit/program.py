"""A function of every row and column of a batch of matrices, or its pullback, run as generated loops."""

import functools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.memory import allocate_on_cpu, require_memory
from .assembly import Function, Signature, assemble
from .routines import Job, driver_address
from .running import WORK_IN_A_CALL, built_apart, run_workers

# Work is counted in entries times cost. Less than this does not repay waking a thread.
_LEAST_WORK_FOR_A_THREAD = 2**14
# A deferred entry costs its caller as much as about this many entries of a block do.
_DEFERRED_COST = 16
# Of a worker's list of deferred entries, which must not grow with the square of the rows.
_LEAST_CAPACITY, _MOST_CAPACITY = 2**10, 2**18


class Outcome(NamedTuple):
    #: The ``count x 3`` positions of the entries that are left to the caller, if there are any.
    deferred: Tensor | None
    #: From a pullback, for each input of the rows and then of the columns. ``None`` stands for zeros.
    gradients: list[Tensor | None]


class _Launch(NamedTuple):
    """All about a run that follows from its tensors' shapes and strides, and from the number of threads."""

    workers: int
    jobs: list[Job]
    #: The strides of each array, after a place for its address.
    arrays: "array[int]"
    #: A worker's list of deferred entries, before it has any: its length, its capacity, and room for that many.
    empty_list: "array[int]"
    #: These make zeros: for the workers' slots, and for the gradient of each input that gets one.
    scratch: Callable[[], Tensor]
    sums: list[Callable[[], Tensor] | None]


class Program:
    """Entry ``[b, i, j]`` is ``function`` of the inputs ``rows[...][b, i]`` and ``columns[...][b, j]``.

    :param cost: The work for an entry, in ReLU layers.
    """

    def __init__(self, function: Function, signature: Signature, cost: int) -> None:
        self._signature, self._cost = signature, cost
        self._launch_for = functools.lru_cache(maxsize=16)(self._plan_launch)
        self._assembly, self._driver = built_apart(
            lambda: (assemble(function, signature), driver_address(signature.slots))
        )

    @property
    def results(self) -> int:
        """How many numbers an entry has."""
        return self._assembly.results

    def run(
        self, inputs: Sequence[Tensor], entries: Tensor, report: Callable[[float], None] | None = None
    ) -> Outcome | None:
        """Returns ``None`` if so many entries are deferred that the caller had better compute them all.

        :param inputs: ``batch x n x width`` for the rows and then, unless the matrices are symmetric, the columns.
        :param entries: ``batch x n x m x k``. It receives the results or, for a pullback, holds their cotangents.
        :param report: Is told what share of the work each further part was.
        """
        # torch may store a tensor's negative, with a flag that the loops would not see.
        tensors = [each.resolve_neg() if each.is_neg() else each for each in (entries, *inputs)]
        forms = tuple([(each.shape, each.stride(), each.dtype, each.is_cpu) for each in tensors])
        launch, sides = self._launch_for(forms, torch.get_num_threads()), 1 + self._signature.symmetric
        lists, scratch, sums = (
            launch.empty_list * launch.workers,
            launch.scratch(),
            [make and make() for make in launch.sums],
        )
        arrays, starts = launch.arrays[:], range(0, len(lists), len(launch.empty_list))
        addresses = [0 if t is None else t.data_ptr() for t in tensors[:1] * 2 + tensors[1:] * sides + sums * sides]
        arrays[::6] = array("q", [lists.buffer_info()[0], *addresses])
        # The slots start where a line of the cache does.
        places = arrays.buffer_info()[0], -(-scratch.data_ptr() // 64) * 64
        for job in launch.jobs:
            run_workers(self._driver, launch.workers, array("q", [*job[:-2], *places]))
            if any(lists[i] > lists[i + 1] for i in starts):
                return None
            if report is not None:
                report((job.last_task - job.first_task) / launch.jobs[-1].last_task)

        listed = [lists[i + 2 : i + 2 + 3 * lists[i]] for i in starts if lists[i]]
        deferred = torch.from_numpy(np.concatenate(listed)).view(-1, 3) if listed else None
        return Outcome(deferred, [each if each is None or each.dim() == 3 else each.sum(0) for each in sums])

    def _plan_launch(self, forms: tuple[Any, ...], threads: int) -> _Launch:
        self._check(forms)
        signature, assembly, dtype, strip = (
            self._signature,
            self._assembly,
            self._signature.slots.dtype,
            self._signature.slots.strip,
        )
        (batch, n, m, _), (per_batch, per_row, per_column, per_k), *_ = forms[0]
        strips, rows_in_a_call = batch * math.ceil(m / strip), max(1, WORK_IN_A_CALL // (strip * self._cost))
        workers = max(1, min(threads, batch * n * m * self._cost // _LEAST_WORK_FOR_A_THREAD))
        # A task takes all the rows, unless that would be too long or leave a worker idle.
        height = max(1, min(n, rows_in_a_call, math.ceil(n * strips / workers)))
        tasks = strips * math.ceil(n / height)
        workers = max(1, min(workers, tasks))
        capacity = batch * n * m // (_DEFERRED_COST * workers * (1 + signature.symmetric))
        capacity = min(max(capacity, _LEAST_CAPACITY), _MOST_CAPACITY) if assembly.defers else 0

        sums: list[Callable[[], Tensor] | None] = []
        numbers = workers * (scratch := (assembly.slots + math.ceil(assembly.slots / strip)) * strip)
        for place, ((shape, strides, *_), is_reached) in enumerate(zip(forms[1:], assembly.reached, strict=True)):
            # Workers that meet the same rows or columns each have sums of their own for them.
            shape = (workers, *shape) if workers > 1 and (place < len(signature.rows) or height < n) else shape
            sums.append(partial(allocate_on_cpu, shape, dtype, np.zeros, strides[-1] > 1) if is_reached else None)
            numbers += math.prod(shape) * is_reached
        remedy = "Lower the depth or the number of threads, or use evaluation='eager'."
        require_memory(numbers * dtype.itemsize, torch.device("cpu"), "Evaluating the kernel", remedy)

        # Strides are by worker, batch, row, column and k. The entries come twice, the second time transposed.
        arrays = [0, 2 + 3 * capacity, 0, 0, 0, 1, 0, 0, per_batch, per_row, per_column, per_k]
        arrays += [0, 0, per_batch, per_column, per_row, per_k, *self._sides([form[1] for form in forms[1:]])]
        arrays += self._sides([make().stride() if make else (0, 0, 0) for make in sums])
        fields = [
            workers,
            n,
            m,
            height,
            signature.symmetric,
            *(each.buffer_info()[0] for each in assembly.instructions),
        ]
        step = workers * max(1, rows_in_a_call // height)
        jobs = [Job(i, min(tasks, i + step), *[*fields, scratch, assembly.slots]) for i in range(0, tasks, step)]
        empty_list = array("q", [0, capacity]) + array("q", [0]) * (3 * capacity)
        make_scratch = partial(allocate_on_cpu, (workers * scratch + 16,), dtype, np.zeros)
        return _Launch(workers, jobs, array("q", arrays), empty_list, make_scratch, sums)

    def _sides(self, strides: list[tuple[int, ...]]) -> Iterator[int]:
        """For the rows' arrays and then the columns'. In a symmetric matrix they are the same."""
        for place, (*per_worker, per_batch, per_item, per_k) in enumerate(strides * (1 + self._signature.symmetric)):
            is_row = place < len(self._signature.rows)
            yield from (0, sum(per_worker), per_batch, per_item * is_row, per_item * (not is_row), per_k)

    def _check(self, forms: tuple[Any, ...]) -> None:
        """Generated code checks no index, so a wrong shape, dtype or device would corrupt memory."""
        (batch, n, m, _), signature = forms[0][0], self._signature
        expected: list[tuple[int, ...]] = [(batch, n, n if signature.symmetric else m, self.results)]
        expected += [(batch, n, width) for width in signature.rows]
        expected += [] if signature.symmetric else [(batch, m, width) for width in signature.columns]
        if [
            shape if dtype == signature.slots.dtype and is_cpu else None for shape, _, dtype, is_cpu in forms
        ] != expected:
            raise ValueError(f"The loops need {signature.slots.dtype} CPU tensors of shapes {expected}; got {forms}.")
