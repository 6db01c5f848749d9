"""When to compile, and when not to store a matrix."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from torch import Tensor

from .._memory import total_bytes
from .._recursions.interface import EAGER, Recursion, Runner
from .ranks import Ranks

Evaluation = Literal["auto", "eager", "compiled"]
#: Picks the runner for a recursion, a number of entries, and a tensor of their dtype and device.
RunnerChoice = Callable[[Recursion, int, Tensor], Runner]
#: GPyTorch's default for the largest matrix that it factorises.
CHOLESKY_SIZE = 800

# Work is counted in entries times cost. This much takes about as long eagerly as compiling does, so waiting for it
# is never more than twice as slow as knowing the future. An accelerator does more in that time.
_WORK_THAT_REPAYS_COMPILING = {"cpu": 7e8, "cuda": 2e10}
# Below this, the fixed cost of a compiled call outweighs its speed.
_SMALLEST_COMPILED_CALL = 100_000
# A dense fit or prediction holds about five matrices at once.
_LARGEST_STORED_SHARE = 1 / 8


@dataclass
class _Account:
    """The eager work done so far on one recursion, in one dtype on one device."""

    key: tuple[object, ...]
    work: float = 0.0
    failed: bool = False

    def carry_on_eagerly(self, error: Exception) -> None:
        if not any(account.failed for account in _ACCOUNTS):
            warnings.warn(
                f"gp_deker could not compile a kernel and carries on eagerly, with the same results. {_explain(error)} "
                "evaluation='eager' silences this.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.failed = True


_ACCOUNTS: list[_Account] = []


def is_too_large_to_store(batch: int, rows: int, columns: int, like: Tensor) -> bool:
    """What ``matrix_free=None`` means. Only a matrix that is not stored can be shared among ranks."""
    if Ranks.current is not None and rows * columns > CHOLESKY_SIZE**2:
        return True
    return batch * rows * columns * like.element_size() > _LARGEST_STORED_SHARE * total_bytes(like.device)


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
        account = next((account for account in _ACCOUNTS if account.key == key), None)
        if account is None:
            _ACCOUNTS.append(account := _Account(key))
        account.work += work / recursion.compile_effort
        if account.failed or account.work < _WORK_THAT_REPAYS_COMPILING.get(like.device.type, math.inf):
            return EAGER
        on_failure = account.carry_on_eagerly

    # Importing the compiler takes seconds, which a script that never compiles should not pay.
    from .compiled import CompiledRunner

    return CompiledRunner(on_failure)


def _refuse(error: Exception) -> NoReturn:
    raise RuntimeError(
        f"evaluation='compiled' failed. {_explain(error)} Or use evaluation='auto' or 'eager'."
    ) from error


def _explain(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return (
        f"torch.compile raised {type(error).__name__}: {cause}. It needs a C++ compiler on a CPU or Triton on a GPU, "
        "and moments that do not branch on tensor values."
    )
