"""What a module does to its inputs before any weights. No limit is involved, so it is run as it is."""

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._saved import saved_as
from .._support.checks import is_finite
from .from_torch.expression import call, name_of


@saved_as("recorded")
@dataclass(frozen=True, eq=False)
class Recorded:
    """A tensor as the module holds it for two rows. Block 0 is the inputs, and block i is the result of step i.

    :param numbers: For each element, its place among the block's numbers for both rows, or -1 for a zero.
    """

    block: int
    numbers: Tensor

    def of(self, block: Tensor) -> Tensor:
        """For each of these rows, the tensor for two copies of that row."""
        places = self.numbers.to(block.device)
        return block[:, places % block.size(1)] * (places >= 0)


@saved_as("transform")
class Transform(NamedTuple):
    """One call of the module's. Its arguments are :class:`Recorded` and constants."""

    function: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Whether the function is a name in ``torch.nn.functional``. Not all of those can be pickled as they are.
    is_functional: bool = False
    #: Which of its results is meant, if it has several.
    item: int | None = None
    #: The places in the flattened result that belong to the first row.
    picks: Tensor | None = None
    #: If it takes ids: their number, or ``math.inf`` for any whole numbers.
    id_count: float | None = None

    @property
    def name(self) -> str:
        return str(self.args[0]) if self.function == "finite" else name_of(self.function).strip("_")

    @property
    def operands(self) -> list[Recorded]:
        return [each for each in self.arguments if isinstance(each, Recorded)]

    @property
    def arguments(self) -> list[Any]:
        found: list[Any] = []
        map_arguments(found.append, (self.args, self.kwargs))
        return found

    def run(self, like: Tensor, *operands: Tensor) -> Any:
        """With these in place of its operands, and its constants in the precision of ``like``."""
        remaining = iter(operands)

        def filled(each: Any) -> Any:
            if isinstance(each, Recorded):
                return next(remaining)
            return _in_precision(each, like) if isinstance(each, Tensor) else each

        function = getattr(torch.nn.functional, str(self.function)) if self.is_functional else self.function
        result = call(function, *map_arguments(filled, (self.args, self.kwargs)))
        return result if self.item is None else result[self.item]

    def on_each_row(self, blocks: Sequence[Tensor]) -> Tensor:
        """Row by row, since the call's arguments may hold the size of the batch."""
        operands = [each.of(blocks[each.block]) for each in self.operands]
        result = torch.vmap(lambda *each: self.run(blocks[0], *each))(*operands)
        return _in_precision(result, blocks[0]).flatten(1)[:, self.picks]


@saved_as("preprocessing")
@dataclass(frozen=True, eq=False)
class Preprocessing:
    """From rows of inputs to the features that the network's :class:`Input` nodes read."""

    #: ``None`` stands for one that nothing reads.
    steps: tuple[Transform | None, ...]
    #: The blocks that make up the features, with the number of columns in each.
    outputs: dict[int, int]
    #: For each column of the inputs, whether it holds ids. Those have no lengthscale and no origin.
    are_ids: Tensor

    def __call__(self, x: Tensor, origin: Tensor | float, lengthscale: Tensor) -> Tensor:
        x = torch.where(self.are_ids.to(x.device), x, (x - origin) / lengthscale)
        if not x.numel():
            return x.new_empty(*x.shape[:-1], sum(self.outputs.values()))
        blocks: list[Any] = [x.reshape(-1, x.size(-1))]
        for step in self.steps:
            if step is not None and step.id_count is not None:
                _check_ids(step.operands[0].of(blocks[step.operands[0].block]), step.id_count)
            blocks.append(step and step.on_each_row(blocks))
        # The zeros give inputs that are only ids a gradient of 0, where autograd would otherwise raise.
        features = torch.cat([blocks[each] + 0 * blocks[0][:, :1] for each in self.outputs], dim=-1)
        if not is_finite(features):
            raise ValueError(
                f"The module's preprocessing ({self}) gives NaN or infinity for some rows. Pass inputs that the module "
                "itself can take. Any origin and lengthscale are applied before it."
            )
        return features.view(*x.shape[:-1], -1)

    def __str__(self) -> str:
        names = (step.name for step in self.steps if step and step.function != "clone")
        return ", ".join(name for name, _ in itertools.groupby(names))

    @cached_property
    def checksum(self) -> str:
        """Of its constants, in float32. Another draw of random frequencies gives another kernel."""
        arguments = [each for step in self.steps if step for each in step.arguments]
        tensors = [each.numbers if isinstance(each, Recorded) else each for each in arguments]
        numbers = [
            torch.as_tensor(each, dtype=torch.float64).float()
            for each in tensors
            if isinstance(each, Tensor | int | float)
        ]
        return f"{zlib.crc32(b''.join(each.numpy().tobytes() for each in numbers)):08x}"


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """Into plain tuples, lists and dicts."""
    if isinstance(value, dict):
        return {name: map_arguments(change, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_arguments(change, each) for each in value)
    return change(value)


def _in_precision(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)


def _check_ids(ids: Tensor, count: float) -> None:
    is_wrong = ids != ids.long() if count == math.inf else (ids != ids.long()) | (ids < 0) | (ids >= count)
    if is_wrong.any():
        allowed = "whole numbers" if count == math.inf else f"whole numbers from 0 to {count - 1}"
        raise ValueError(
            f"The module takes token ids, which must be {allowed}; got {ids[is_wrong][0].item():g}. Pass the ids as "
            "they are, without scaling or centring them."
        )
