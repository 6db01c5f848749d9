"""A function of every row and column of a batch of matrices, or its pullback, run as generated loops."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._support.memory import allocate, require_memory
from ..running import WORK_IN_A_CALL, built_apart, run_workers
from .assembly import Function, Signature, assemble
from .routines import Job, driver_address, strip_size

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


class Program:
    """Entry ``[b, i, j]`` is ``function`` of the inputs ``rows[...][b, i]`` and ``columns[...][b, j]``.

    :param cost: The work for an entry, in ReLU layers.
    """

    def __init__(self, function: Function, signature: Signature, cost: int) -> None:
        self._signature, self._cost = signature, cost
        self._assembly, self._driver = built_apart(
            lambda: (assemble(function, signature), driver_address(signature.dtype))
        )

    @property
    def results(self) -> int:
        """How many numbers an entry has."""
        return self._assembly.results

    def run(self, inputs: Sequence[Tensor], entries: Tensor) -> Outcome | None:
        """Returns ``None`` if so many entries are deferred that the caller had better compute them all.

        :param inputs: ``batch x n x width`` for the rows and then, unless the matrices are symmetric, the columns.
        :param entries: ``batch x n x m x k``. It receives the results or, for a pullback, holds their cotangents.
        """
        self._check(inputs, entries)
        # torch may store a tensor's negative, with a flag that the loops would not see.
        inputs, entries = [each.resolve_neg() for each in inputs], entries.resolve_neg()
        (batch, n, m, _), strip = entries.shape, strip_size(entries.dtype)
        tasks, size, symmetric = batch * math.ceil(m / strip), batch * n * m, self._signature.symmetric
        workers = max(1, min(torch.get_num_threads(), tasks, size * self._cost // _LEAST_WORK_FOR_A_THREAD))
        scratch, sums = self._working_memory(inputs, entries, workers)
        capacity = size // (_DEFERRED_COST * workers * (1 + symmetric))
        capacity = min(max(capacity, _LEAST_CAPACITY), _MOST_CAPACITY) if self._assembly.defers else 0
        lists = np.empty((workers, 2 + 3 * capacity), np.int64)
        lists[:, :2] = 0, capacity

        arrays = array("q", [lists.ctypes.data, lists.shape[1], 0, 0, 0, 1])
        arrays.extend(_describe(entries, "bijk") + _describe(entries, "bjik"))
        arrays.extend(self._describe_sides(inputs, "bik") + self._describe_sides(sums, "wbik"))
        addresses = [each.buffer_info()[0] for each in (*self._assembly.instructions, arrays)]
        fields = [workers, n, m, symmetric, *addresses, scratch.data_ptr(), scratch.stride(0), self._assembly.slots]
        step = workers * max(1, WORK_IN_A_CALL // max(1, n * min(m, strip) * self._cost))
        for first in range(0, tasks, step):
            run_workers(self._driver, workers, array("q", Job(first, min(tasks, first + step), *fields)))
            if max(lists[:, 0].tolist()) > capacity:
                return None

        listed = [each[2 : 2 + 3 * each[0]] for each in lists if each[0]]
        deferred = torch.from_numpy(np.concatenate(listed)).view(-1, 3) if listed else None
        return Outcome(deferred, [None if each is None else each.sum(0) if len(each) > 1 else each[0] for each in sums])

    def _working_memory(
        self, inputs: Sequence[Tensor], like: Tensor, workers: int
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each worker's slots, and the sums that become the inputs' gradients."""
        slots, strip = self._assembly.slots, strip_size(like.dtype)
        # A strip belongs to one worker, but a row passes through all, so each has its own sums for the rows.
        copies = [
            is_reached * (workers if position < len(self._signature.rows) else 1)
            for position, is_reached in enumerate(self._assembly.reached)
        ]
        counted = list(zip(inputs, copies, strict=True))
        numbers = workers * slots * (strip + 1) + sum(count * each.numel() for each, count in counted)
        remedy = "Lower the depth, or the number of threads."
        require_memory(numbers * like.element_size(), like.device, "Evaluating the kernel", remedy)
        scratch = like.new_zeros(workers, (slots + math.ceil(slots / strip)) * strip)
        return scratch, [_zeros(each, count) if count else None for each, count in counted]

    def _describe_sides(self, tensors: Sequence[Tensor | None], axes: str) -> list[int]:
        rows = tensors[: len(self._signature.rows)]
        columns = tensors if self._signature.symmetric else tensors[len(rows) :]
        described = [_describe(each, axes) for each in rows] + [_describe(e, axes.replace("i", "j")) for e in columns]
        return [number for each in described for number in each]

    def _check(self, inputs: Sequence[Tensor], entries: Tensor) -> None:
        """Generated code checks no index, so a wrong shape, dtype or device would corrupt memory."""
        (batch, n, m, _), signature, tensors = entries.shape, self._signature, [entries, *inputs]
        expected: list[tuple[int, ...]] = [(batch, n, n if signature.symmetric else m, self.results)]
        expected += [(batch, n, width) for width in signature.rows]
        expected += [(batch, m, width) for width in signature.columns if not signature.symmetric]
        is_plain = all(each.dtype == signature.dtype and each.is_cpu for each in tensors)
        if not is_plain or [each.shape for each in tensors] != expected:
            given = [(tuple(each.shape), each.dtype, each.device) for each in tensors]
            raise ValueError(f"The loops need {signature.dtype} CPU tensors of shapes {expected}; got {given}.")


def _zeros(like: Tensor, copies: int) -> Tensor:
    """Stored by rows or by columns, as the input is."""
    if like.stride(-1) > 1:
        return allocate((copies, *like.mT.shape), like).zero_().mT
    return allocate((copies, *like.shape), like).zero_()


def _describe(tensor: Tensor | None, axes: str) -> list[int]:
    """Its address, and its strides by worker, batch, row, column and k. ``axes`` names those that it has."""
    described = [0] * 6
    if tensor is not None:
        described[0] = tensor.data_ptr()
        for axis, length, stride in zip(axes, tensor.shape, tensor.stride(), strict=True):
            described[" wbijk".index(axis)] = stride if length > 1 else 0
    return described
