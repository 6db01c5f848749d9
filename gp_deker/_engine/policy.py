"""When to compile."""

import math
import warnings
from dataclasses import dataclass
from typing import Literal, NoReturn

from torch import Tensor

from .._recursions.interface import EAGER, Recursion, Runner

Evaluation = Literal["auto", "eager", "compiled"]

# Work is counted in entries times cost. This much takes about as long eagerly as compiling does, so waiting for it
# is never more than twice as slow as knowing the future. An accelerator does more in that time.
_WORK_THAT_REPAYS_COMPILING = {"cpu": 7e8, "cuda": 2e10}
# Below this, the fixed cost of a compiled call outweighs its speed.
_SMALLEST_COMPILED_CALL = 100_000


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


def choose_runner(evaluation: Evaluation, recursion: Recursion, entries: int, like: Tensor) -> Runner:
    """The runner for a matrix with this many distinct entries, of the dtype and device of ``like``."""
    work = entries * recursion.cost
    if evaluation == "eager" or recursion.compile_effort == math.inf:
        return EAGER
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

    # Importing the compiler takes seconds, which a script that never compiles should not pay.
    from .compiled import CompiledRunner

    return CompiledRunner(account.carry_on_eagerly if evaluation == "auto" and account else _refuse)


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
