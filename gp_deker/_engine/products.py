"""A tiled matrix times vectors, and the gradient of that, on one process or on several that take tiles in turn."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._support.precision import full_precision
from .tiles import Tile, Tiling, tile_budget


def multiply(tiling: Tiling, terms: Sequence[Tensor], vectors: Tensor) -> Tensor:
    """The matrix times ``batch x columns x t`` vectors."""
    terms, vectors = [term.detach() for term in terms], vectors.contiguous()
    result = _own_tiles(tiling, vectors.device).product(terms, vectors)
    return result if Ranks.current is None else Ranks.current.add_up(Task.PRODUCT, result, terms, [vectors])


def bilinear_gradients(tiling: Tiling, terms: Sequence[Tensor], left: Tensor, right: Tensor) -> list[Tensor]:
    """The terms' gradients of ``Σₜ leftₜᵀ·matrix·rightₜ``."""

    def cotangent(tile: Tile) -> Tensor:
        part = left[tile.batch, tile.rows] @ right[tile.batch, tile.columns].mT
        if tile.mirrored:
            part[..., -tile.mirrored :].add_(right[tile.batch, tile.rows] @ left[tile.batch, tile.mirror.rows].mT)
        return part

    with full_precision(left.device):
        parts = _own_tiles(tiling, left.device).pull_back_tiles(terms, [True] * len(terms), cotangent, known=None)
    gradients = [torch.zeros_like(term) if part is None else part for part, term in zip(parts, terms, strict=True)]
    if Ranks.current is None:
        return gradients
    flat = Ranks.current.add_up(Task.GRADIENT, torch.cat([each.flatten() for each in gradients]), terms, [left, right])
    return [each.view(term.shape) for each, term in zip(flat.split([t.numel() for t in terms]), terms, strict=True)]


def _own_tiles(tiling: Tiling, device: torch.device) -> Tiling:
    if Ranks.current is None:
        return tiling
    # All ranks must cut the same tiles, also if only some of them compile.
    budget = tile_budget(tiling.recursion.cost, device, compiled=True)
    return replace(tiling, budget=budget, rank=Ranks.current.rank, ranks=Ranks.current.count)


class Task(IntEnum):
    PRODUCT = 0
    GRADIENT = 1
    LEAVING = 2
    FEATURES = 3


@dataclass
class Ranks:
    """The processes that take tiles in turn. All traffic goes through gloo, whose timeouts raise on every device."""

    group: "dist.ProcessGroup | None"
    rank: int
    count: int
    # Closing a group in torch 2.5 deadlocks if gloo's thread is left to free the last tensors, so they are kept here.
    _exchanged: deque[object] = field(default_factory=lambda: deque(maxlen=4))

    #: Not a context variable: on a GPU, autograd runs the backward pass in another thread.
    current: ClassVar["Ranks | None"] = None

    def add_up(self, task: Task, part: Tensor, terms: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tensor:
        """The sum of all ranks' parts, if they were all computed from the same row terms and vectors."""
        tolerance = torch.finfo(part.dtype).eps ** 0.6
        self.agree(task, [part.numel(), part.element_size(), _checksum(terms), _checksum(vectors)], tolerance)
        self._exchanged.append(total := part.cpu())
        with self.naming_lost_ranks():
            dist.all_reduce(total, group=self.group)
        return total.to(part.device)

    def agree(self, task: Task, fingerprint: Sequence[float] = (0, 0, 0, 0), tolerance: float = 0.0) -> None:
        """Raise on every rank unless all have come to the same task with the same fingerprint."""
        own = torch.tensor([task, *fingerprint], dtype=torch.float64, device="cpu")
        everyone = [torch.empty_like(own) for _ in range(self.count)]
        self._exchanged.append([own, *everyone])
        with self.naming_lost_ranks():
            dist.all_gather(everyone, own, group=self.group)
        for rank, theirs in enumerate(everyone):
            differs = (~torch.isclose(theirs, everyone[0], rtol=0, atol=tolerance, equal_nan=True)).tolist()
            if differs[0]:
                tasks = " and ".join(Task(int(each[0])).name.lower() for each in (everyone[0], theirs))
                raise RuntimeError(
                    f"Ranks 0 and {rank} are at different steps ({tasks}). Inside shared_tiles every rank must make "
                    "the same calls, and read the same variances."
                )
            if any(differs):
                causes = ("data sizes", "dtypes", "inputs or hyperparameters", "targets or random vectors")
                raise RuntimeError(
                    f"Ranks 0 and {rank} have mismatched {causes[differs.index(True) - 1]}. Give every rank all the "
                    "data, in the same order, and the same model, on the same kind of processor and thread count."
                )

    @contextlib.contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} of {self.count} has lost another rank, which failed or did not answer in time. See "
                "that rank's output. If it is only slow, pass a longer timeout to shared_tiles."
            ) from error


def _checksum(tensors: Sequence[Tensor]) -> float:
    """A number that moves by about the relative change of any of the tensors, also when rows are swapped."""
    total = 0.0
    for tensor in tensors:
        flat = tensor.detach().double().flatten()
        weights = torch.arange(1, len(flat) + 1, dtype=flat.dtype, device=flat.device).sin()
        norm = flat.norm().clamp_min(torch.finfo(flat.dtype).tiny)
        total += float(flat @ weights / norm + norm.log())
    return total
