"""Running the instructions for a list of tasks, on torch's threads."""

from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from ...._recursions.positions.recursion import SpatialRecursion
from ...._support.memory import require_memory
from ..code import vector_size
from ..running import WORK_IN_A_CALL, built_apart, run_workers
from .assembly import Assembly, Signature
from .machine import Job, driver_address


class BlockProgram:
    def __init__(self, recursion: SpatialRecursion, signature: Signature) -> None:
        self._signature, self._cost = signature, recursion.cost
        self._assembly, self._driver = built_apart(
            lambda: (Assembly(recursion, signature), driver_address(signature.dtype))
        )

    def run(
        self, left: Tensor, right: Tensor, tasks: Tensor, entries: Tensor, report: Callable[[int], object]
    ) -> list[Tensor]:
        """A pullback returns the gradients of both sides' terms.

        :param left: ``rows x width`` terms, or strips like the right ones if the pairs are listed.
        :param right: ``strips x width x lanes``.
        :param tasks: ``tasks x 2``: the left and the right item of each. Listed pairs have their items to themselves.
        :param entries: ``tasks x lanes``. It receives the results or, for a pullback, holds their cotangents.
        :param report: Is told how many more tasks are done.
        """
        self._check(left, right, tasks, entries)
        lanes, workers = entries.size(-1), min(torch.get_num_threads(), len(tasks))
        copies = (1 if self._signature.listed else workers) * self._signature.pullback
        numbers = workers * self._assembly.scratch_size * lanes + copies * (left.numel() + right.numel())
        remedy = "Use fewer threads, or evaluation='eager'."
        require_memory(numbers * entries.element_size(), entries.device, "Evaluating the kernel", remedy)
        scratch = entries.new_empty(workers, self._assembly.scratch_size * lanes)
        gradients = [terms.new_zeros(copies, *terms.shape) for terms in (left, right)]

        fields = [tasks.data_ptr(), self._assembly.instructions.buffer_info()[0], entries.data_ptr()]
        fields += [scratch.data_ptr(), scratch.size(1)]
        for terms, gradient in zip((left, right), gradients, strict=True):
            fields += [terms.data_ptr(), terms[0].numel(), gradient.data_ptr(), terms.numel() * (copies > 1)]
        step = workers * max(1, WORK_IN_A_CALL // (lanes * self._cost))
        for first in range(0, len(tasks), step):
            last = min(len(tasks), first + step)
            run_workers(self._driver, workers, array("q", Job(first, last, workers, *fields)))
            report(last - first)
        return [each.sum(0) for each in gradients] if copies else []

    def _check(self, left: Tensor, right: Tensor, tasks: Tensor, entries: Tensor) -> None:
        """Generated code checks no index, so a wrong shape, dtype or device would corrupt memory."""
        signature, tensors = self._signature, (left, right, entries)
        strip = sum(signature.widths), vector_size(signature.dtype)
        expected = [strip if signature.listed else strip[:1], strip, strip[1:]]
        is_plain = all(each.is_cpu and each.is_contiguous() and not each.is_neg() for each in (*tensors, tasks))
        if not (
            is_plain
            and [(each.dtype, each.shape[1:]) for each in tensors] == [(signature.dtype, each) for each in expected]
            and (tasks.dtype, tasks.shape) == (torch.int64, (len(entries), 2))
            and ((tasks >= 0) & (tasks < tasks.new_tensor([len(left), len(right)]))).all()
        ):
            given = [(tuple(each.shape), each.dtype, each.device) for each in tensors]
            raise ValueError(f"The loops need plain {signature.dtype} CPU tensors with items {expected}; got {given}.")
