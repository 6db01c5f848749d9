"""Following a schedule in torch."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._network.axis import Indices
from ..._network.layer import as_columns
from ..._numerics.plain import PlainRunner
from ..._numerics.records import map_tensors
from ..._support.autograd import recomputed, sum_of
from .nodes import Chain, Covariances, SpatialNode, through_layers
from .schedule import BlockSchedule, Group, Move, Route


class Sides(NamedTuple):
    """Each node's row terms, with the positions first. Both sides have equally many batch dimensions."""

    left: Sequence[Any]
    right: Sequence[Any]
    #: ``... x n x m``: whether two rows are equal, if ties are to be held.
    equal: Tensor | None
    #: Set only while derivatives beyond the first are wanted.
    plain: PlainRunner | None = None


class _Block(NamedTuple):
    vertical: Group
    horizontal: Group


def evaluate(nodes: Sequence[SpatialNode], schedule: BlockSchedule, sides: Sides) -> Covariances:
    """The last node at equal positions, as ``height x width x ... x n x m``."""
    stored: dict[int, Covariances] = {}
    for steps, *axes in schedule.passes:
        run = partial(_run_block, nodes, steps, sides, dict(stored))
        blocks = list(itertools.starmap(_Block, itertools.product(*axes)))
        for block in blocks:
            # Only one block's layers are alive at a time, also in the backward pass.
            parts = recomputed(run, block) if len(blocks) > 1 and torch.is_grad_enabled() else run(block)
            for move, part in parts.items():
                places = _index([group.routes[move].targets for group in block], part.covariance)
                add = partial(_add_at, schedule.shapes[move.target], places)
                stored[move.target] = Covariances._make(map(add, stored.get(move.target, (None, None)), part))
    return stored[schedule.stored[-1]]


def _run_block(
    nodes: Sequence[SpatialNode], steps: list[Move | int], sides: Sides, stored: dict[int, Covariances], block: _Block
) -> dict[Move, Covariances]:
    """What the block adds to stored arrays."""
    states: dict[int, Covariances] = {}
    parts = {}
    for position, step in enumerate(steps):
        if not isinstance(step, Move):
            states[step] = _apply(nodes[step], step, states, sides, block)
        elif step.loads:
            whole = stored[step.source]
            places = _index([group.routes[step].sources for group in block], whole.covariance)
            states[step.target] = _take(whole, places)
        else:
            moved = map_tensors(partial(_move, [group.routes[step] for group in block]), states[step.source])
            if step.stores:
                parts[step] = moved
            else:
                states[step.target] = Covariances._make(map(sum_of, states.get(step.target, (None, None)), moved))
        later = steps[position + 1 :]
        read = {source for each in later for source in (each[:2] if isinstance(each, Move) else nodes[each].sources)}
        states = {number: state for number, state in states.items() if number in read}
    return parts


def _apply(node: SpatialNode, number: int, states: dict[int, Covariances], sides: Sides, block: _Block) -> Covariances:
    down, across = (group.pairs[number] for group in block)
    like = states[node.sources[0]].covariance if node.sources else sides.left[number]
    one, two = _index([down.left, across.left], like), _index([down.right, across.right], like)
    left, right = _take(sides.left[number], one), as_columns(_take(sides.right[number], two))
    if not isinstance(node, Chain):
        return Covariances(left @ right)
    untied = None
    if sides.equal is not None:
        same_position = (one[0] == two[0]) & (one[1] == two[1])
        untied = (~(sides.equal & same_position.view(*same_position.shape, *[1] * sides.equal.dim()))).to(like.dtype)
    return through_layers(node.layers, [states[each] for each in node.sources], untied, left, right, sides.plain)


def _move(routes: list[Route], values: Tensor) -> Tensor:
    for dim, route in enumerate(routes):
        target, source, weight = (_on_device(each, values.device) for each in route.links)
        weight = weight.to(values.dtype).view(-1, *[1] * (values.dim() - dim - 1))
        taken = values.index_select(dim, source) * weight
        zeros = values.new_zeros(*values.shape[:dim], len(route.targets), *values.shape[dim + 1 :])
        values = zeros.index_add_(dim, target, taken)
    return values


def _index(lines: list[Indices], like: Tensor) -> tuple[Tensor, Tensor]:
    """Picks these rows and columns of an array."""
    down, across = (_on_device(each, like.device) for each in lines)
    return down.unsqueeze(-1), across


def _on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Every tile has the same few small arrays, and sending one to a GPU makes that wait."""
    return _sent(array.tobytes(), array.dtype, device) if device.type == "cuda" else torch.from_numpy(array).to(device)


@lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _sent(numbers: bytes, dtype: np.dtype[Any], device: torch.device) -> Tensor:
    return torch.tensor(np.frombuffer(numbers, dtype), device=device)


def _take(record: Any, places: tuple[Tensor, Tensor]) -> Any:
    return map_tensors(lambda each: each[places], record)


def _add_at(
    shape: tuple[int, int], places: tuple[Tensor, Tensor], total: Tensor | None, part: Tensor | None
) -> Tensor | None:
    if part is None:
        return total
    total = part.new_zeros(*shape, *part.shape[2:]) if total is None else total
    return total.index_put_(places, part, accumulate=True)
