"""Recording what a module does to its inputs before any weights."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..preprocessing import Preprocessing, Recorded, Transform, map_arguments
from .expression import name_of
from .places import PADDING, ROWS
from .refusals import NoLimitError


class Tape:
    """Each call is checked on the rows that the module is read with."""

    def __init__(self, rows: Tensor) -> None:
        self.blocks = [rows.flatten(1)]
        self._steps: list[Transform] = []

    def add(self, function: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Any:
        """The call's result as :class:`Recorded`, or a tuple of those if it has several."""
        is_functional = getattr(torch.nn.functional, name_of(function), None) is function
        args, kwargs = map_arguments(_as_constant, (args, kwargs))
        step = Transform(name_of(function) if is_functional else function, args, kwargs, is_functional)
        result = step.run(self.blocks[0], *map(self._values, step.operands))
        if isinstance(result, tuple | list):
            return tuple(self._add(step._replace(item=item), each) for item, each in enumerate(result))
        return self._add(step, result)

    def add_ids(self, ids: Recorded, count: float = math.inf) -> Recorded:
        """The same numbers as integers. Later rows are checked for being whole, and below any count."""
        return self._add(Transform("long", (ids,), {}, id_count=count), self._values(ids).long())

    def finish(self, outputs: Collection[int]) -> Preprocessing | None:
        """What it takes to compute these blocks."""
        if set(outputs) <= {0}:
            return None
        live, as_they_are = set(outputs), set[int]()
        are_ids = torch.zeros_like(self.blocks[0][0], dtype=torch.bool)
        for block, step in reversed([*enumerate(self._steps, start=1)]):
            for operand in step.operands if block in live else ():
                live.add(operand.block)
                # Ids may come from arithmetic on the inputs, as when each column has its own range of a table.
                if (step.id_count or block in as_they_are) and self.blocks[operand.block].is_floating_point():
                    as_they_are.add(operand.block)
                    if operand.block == 0:
                        are_ids[operand.numbers[operand.numbers != PADDING] % len(are_ids)] = True
        steps = tuple(step if block in live else None for block, step in enumerate(self._steps, start=1))
        return Preprocessing(steps, {block: self.blocks[block].size(1) for block in sorted(outputs)}, are_ids)

    def _values(self, recorded: Recorded) -> Tensor:
        return self.blocks[recorded.block].flatten()[recorded.numbers] * (recorded.numbers != PADDING)

    def _add(self, step: Transform, result: Any) -> Recorded:
        name = step.name
        if not isinstance(result, Tensor):
            raise NoLimitError(f"takes a number out of its inputs with {name}. Keep to tensors.")
        for rows in self._possible_rows(step, result):
            places = rows.flatten().argsort(stable=True)
            if 2 * int(rows.sum()) != len(places):
                continue
            step = step._replace(picks=places.view(ROWS, -1)[0])
            try:
                block = step.on_each_row(self.blocks)
            except RuntimeError as error:
                raise NoLimitError(
                    f"uses {name} on its inputs, which cannot be repeated for other rows ({error}). Apply it to the "
                    "data beforehand."
                ) from error
            if torch.allclose(block.flatten(), result.flatten()[places].to(block.dtype), equal_nan=True):
                self._steps.append(step)
                self.blocks.append(block)
                return Recorded(len(self._steps), places.argsort().view(result.shape))
        raise NoLimitError(f"mixes the rows of a batch with {name}. Keep them apart, and take statistics beforehand.")

    def _possible_rows(self, step: Transform, result: Tensor) -> Iterator[Tensor]:
        """For each element of the result, the row that it may belong to: as in an operand, or by one dimension."""
        for each in step.operands:
            if each.numbers.shape == result.shape and (each.numbers != PADDING).all():
                yield each.numbers // self.blocks[each.block].size(1)
        for dim, size in enumerate(result.shape):
            halves = torch.arange(size, device="cpu") * ROWS // size
            yield halves.view(-1, *[1] * (result.dim() - dim - 1)).expand(result.shape)


def _as_constant(argument: Any) -> Any:
    return argument.detach().to_dense().clone() if isinstance(argument, Tensor) else argument
