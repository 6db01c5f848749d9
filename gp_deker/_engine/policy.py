"""When to compile, and when not to store a matrix."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from torch import Tensor

from .._dependencies.private_names import compiler_cause
from .._dependencies.settings import CHOLESKY_SIZE
from .._memory import total_bytes
from .._numerics.stages import EAGER, Runner
from .._recursions.recursion import Recursion
from .compiled import CompiledRunner
from .ranks import Ranks

Evaluation = Literal["auto", "eager", "compiled"]
#: Picks the runner for a recursion, a number of entries, and a tensor of their dtype and device.
RunnerChoice = Callable[[Recursion, int, Tensor], Runner]

# Work is counted in entries times cost. This much of it takes about as long eagerly as compiling does. So a job that
# compiles at this point takes at most twice as long as with the best choice. An accelerator does more in that time.
_WORK_THAT_REPAYS_COMPILING = {"cpu": 7e8, "cuda": 2e10}
# Below this, the fixed cost of a compiled call outweighs its speed.
_SMALLEST_COMPILED_CALL = 100_000
# A dense fit or prediction holds about five matrices at once.
_LARGEST_STORED_FRACTION = 1 / 8


@dataclass
class _EagerWork:
    """The eager work done so far on one recursion, in one dtype on one device."""

    key: tuple[object, ...]
    total: float = 0.0
    failed: bool = False

    def carry_on_eagerly(self, error: Exception) -> None:
        if not any(done.failed for done in _EAGER_WORK):
            warnings.warn(
                f"gp_deker could not compile a kernel and carries on eagerly, with the same results. {_explain(error)} "
                "evaluation='eager' silences this.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.failed = True


_EAGER_WORK: list[_EagerWork] = []


def is_too_large_to_store(batch: int, rows: int, columns: int, like: Tensor) -> bool:
    """What ``matrix_free=None`` means. Only a matrix that is not stored can be divided among ranks."""
    if Ranks.current is not None and rows * columns > CHOLESKY_SIZE**2:
        return True
    return batch * rows * columns * like.element_size() > _LARGEST_STORED_FRACTION * total_bytes(like.device)


def choose_runner(evaluation: Evaluation, recursion: Recursion, entries: int, like: Tensor) -> Runner:
    """The runner for a matrix with this many distinct entries, of the dtype and device of ``like``."""
    work = entries * recursion.cost
    if evaluation == "eager" or recursion.compile_effort == math.inf:
        return EAGER
    on_failure: Callable[[Exception], None] = _refuse
    if evaluation == "auto":
        if work < _SMALLEST_COMPILED_CALL:
            return EAGER
        key = (recursion, like.dtype, like.device)
        done = next((done for done in _EAGER_WORK if done.key == key), None)
        if done is None:
            _EAGER_WORK.append(done := _EagerWork(key))
        done.total += work / recursion.compile_effort
        if done.failed or done.total < _WORK_THAT_REPAYS_COMPILING.get(like.device.type, math.inf):
            return EAGER
        on_failure = done.carry_on_eagerly
    return CompiledRunner(on_failure)


def _refuse(error: Exception) -> NoReturn:
    raise RuntimeError(
        f"evaluation='compiled' failed. {_explain(error)} Or use evaluation='auto' or 'eager'."
    ) from error


def _explain(error: Exception) -> str:
    error = compiler_cause(error)
    cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return (
        f"torch.compile raised {type(error).__name__}: {cause}. It needs a C++ compiler on a CPU or Triton on a GPU, "
        "and moments that do not branch on tensor values."
    )
