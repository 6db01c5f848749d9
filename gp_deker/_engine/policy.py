"""When to compile, and when not to store a matrix."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from .._numerics.stages import EAGER, Runner
from .._recursions.positions.recursion import AnyRecursion, SpatialRecursion
from .._support.caches import EqualityCache
from .._support.memory import total_bytes
from .._support.precision import rounds_products
from .._support.private_names import compiler_cause
from .._support.settings import ALWAYS_STORED_ROWS
from .._support.threads import Switch
from .compiled import CompiledRunner
from .jit.code import NoLoopsHereError
from .jit.loops import LoopRunner, Loops, Programs
from .products import Ranks
from .spatial_tiles import BlockLoops

Evaluation = Literal["auto", "eager", "compiled"]

# Work is counted in entries times cost, and this much takes about as long eagerly as compiling does. Compiling only
# once that much has been done makes a job at most twice as slow as if its length had been known.
_WORK_THAT_REPAYS_COMPILING = {"cpu": 1e7, "cuda": 2e10}
# An eager call's many small operations take as long as this much work.
_WORK_OF_A_CALL = 30_000
# A call with gradients in the hyperparameters is a step of training, which will have about this many.
_TRAINING_STEPS = 100
# Smaller calls stay eager outside a search, so that a toy example gives the same bits whatever came before it.
_FEWEST_ENTRIES = 100
# With more features than this for each unit of cost, the time goes to multiplying rows, which torch does faster.
_WIDEST_ROWS = 200
# Below this work, launching the pieces that torch.compile has made takes longer than they save.
_SMALLEST_LAUNCH = 100_000
# A dense fit or prediction holds about five matrices at once.
_LARGEST_STORED_FRACTION = 1 / 8

#: On a CPU, has ``"auto"`` go by size alone. Searches and iterative solves magnify rounding, so they would not repeat
#: if the choice depended on earlier calls.
BY_SIZE_ALONE = Switch()


@dataclass
class _History:
    """The work done so far on one recursion, in one dtype on one device."""

    recursion: AnyRecursion
    dtype: torch.dtype
    device: torch.device
    work: float = 0.0
    failed: bool = False

    @cached_property
    def loops(self) -> Programs[Any]:
        recursion = self.recursion
        return (
            BlockLoops(recursion, self.dtype)
            if isinstance(recursion, SpatialRecursion)
            else Loops(recursion, self.dtype)
        )

    def carry_on_eagerly(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            warnings.warn(
                f"gp_deker could not compile a kernel and carries on eagerly, with the same results. "
                f"{self._explain(error)} evaluation='eager' silences this.",
                RuntimeWarning,
                stacklevel=2,
            )

    def refuse(self, error: Exception) -> NoReturn:
        message = f"evaluation='compiled' failed. {self._explain(error)} Or use evaluation='auto' or 'eager'."
        raise RuntimeError(message) from error

    def _explain(self, error: Exception) -> str:
        if isinstance(error, NoLoopsHereError):
            return str(error)
        error = compiler_cause(error)
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        remedy = "Write the moments in common elementwise torch operations, with no branch on values."
        return f"{type(error).__name__}: {cause}. {remedy}{'' if self.device.type == 'cpu' else ' A GPU needs Triton.'}"


_HISTORIES = EqualityCache[_History](size=32)


def is_too_large_to_store(batch: int, rows: int, columns: int, like: Tensor) -> bool:
    """What ``matrix_free=None`` means. Only a matrix that is not stored can be divided among ranks."""
    if Ranks.current is not None and rows * columns > ALWAYS_STORED_ROWS**2:
        return True
    return batch * rows * columns * like.element_size() > _LARGEST_STORED_FRACTION * total_bytes(like.device)


def choose_runner(
    evaluation: Evaluation, recursion: AnyRecursion, entries: int, features: int, like: Tensor, is_search: bool = False
) -> Runner:
    """The runner for this many distinct entries. ``like`` requires a gradient if the hyperparameters do.

    :param is_search: Whether the inputs require a gradient, as in the many tiny calls that optimise an acquisition.
    """
    on_cpu = like.device.type == "cpu"
    if recursion.stays_eager:
        return EAGER
    # Anomaly detection is to name the operation that gave a NaN, and a loop has none.
    if evaluation == "eager" or torch.is_anomaly_enabled() or (not on_cpu and recursion.compile_effort == math.inf):
        return EAGER
    # torch.compile cannot see through the mode that keeps matrix products from rounding.
    if not on_cpu and evaluation == "auto" and rounds_products(like.device):
        return EAGER
    history = _HISTORIES.fetch(
        (like.dtype, like.device), recursion, lambda: _History(recursion, like.dtype, like.device)
    )
    if evaluation == "compiled":
        history.work = math.inf
    elif history.failed or not (
        _repays_loops(history, max(entries, _FEWEST_ENTRIES * is_search), features, like)
        if on_cpu
        else _repays_compiler(history, entries)
    ):
        return EAGER
    on_failure = history.refuse if evaluation == "compiled" else history.carry_on_eagerly
    return LoopRunner(history.loops, on_failure) if on_cpu else CompiledRunner(on_failure)


def _repays_loops(history: _History, entries: int, features: int, like: Tensor) -> bool:
    work = entries * history.recursion.cost
    if entries * history.recursion.block_entries < _FEWEST_ENTRIES or features > _WIDEST_ROWS * history.recursion.cost:
        return False
    if not BY_SIZE_ALONE:
        steps = _TRAINING_STEPS if like.requires_grad and torch.is_grad_enabled() else 1
        history.work += work * steps + _WORK_OF_A_CALL
    # Users seldom fit only once, so the loops are built if two fits of this size would repay that.
    elif 2 * _TRAINING_STEPS * (work + _WORK_OF_A_CALL) >= _WORK_THAT_REPAYS_COMPILING["cpu"]:
        history.work = math.inf
    else:
        return False
    return history.work >= _WORK_THAT_REPAYS_COMPILING["cpu"]


def _repays_compiler(history: _History, entries: int) -> bool:
    if (work := entries * history.recursion.cost) < _SMALLEST_LAUNCH:
        return False
    history.work += work / history.recursion.compile_effort
    return history.work >= _WORK_THAT_REPAYS_COMPILING.get(history.device.type, math.inf)
