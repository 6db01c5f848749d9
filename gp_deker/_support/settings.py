"""GPyTorch's solver settings: their defaults are moved once, and after that they are only read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpytorch import settings

from .private_names import set_default_state, set_value

#: Up to this many rows, a matrix-free kernel's matrix takes less memory than its solver does.
ALWAYS_STORED_ROWS = 800


class _Unchosen(int):
    """Our default for a size. Its type tells it from the same number set by the user."""


class _Defaults(NamedTuple):
    gpytorch: float
    ours: float


_DEFAULTS = {
    settings.max_cholesky_size: _Defaults(800, _Unchosen(4096)),
    # With a lower rank, the Lanczos estimate of a log determinant is biased by several percent.
    settings.max_preconditioner_size: _Defaults(15, _Unchosen(400)),
    settings.cg_tolerance: _Defaults(1, 1e-4),
    # linear_operator's iteration stalls a little below this, and would then run to its limit and warn.
    settings.eval_cg_tolerance: _Defaults(0.01, 1e-5),
}


def move_defaults() -> None:
    """GPyTorch's own leave these kernels' variances many times too high, and a kernel in a sum has no say in them."""
    for setting, defaults in _DEFAULTS.items():
        if setting.value() == defaults.gpytorch:
            set_value(setting, defaults.ours)
    # Its roots for samples, fantasies and products of kernels would have rank 100, however large the error.
    set_default_state(settings.fast_computations.covar_root_decomposition, on=False)


@dataclass(frozen=True)
class SolverOptions:
    """How to solve with a training covariance."""

    #: A matrix-free kernel is stored and factorised after all, up to this many rows.
    cholesky_size: int
    #: Of conjugate gradients.
    max_iterations: int
    #: ``None`` goes by the size of the matrix.
    preconditioner_rank: int | None
    #: The user has asked for GPyTorch's own iterative solver on stored matrices with more rows than this.
    gpytorch_solver_above: int | None

    @classmethod
    def from_settings(cls) -> "SolverOptions":
        size, rank = settings.max_cholesky_size, settings.max_preconditioner_size
        fast_solves = settings.fast_computations.solves
        is_asked_for = fast_solves.on() and (_is_chosen(size) or not fast_solves.is_default())
        return cls(
            cholesky_size=min(size.value(), ALWAYS_STORED_ROWS),
            max_iterations=settings.max_cg_iterations.value(),
            preconditioner_rank=rank.value() if _is_chosen(rank) else None,
            gpytorch_solver_above=size.value() if is_asked_for else None,
        )


def _is_chosen(setting: Any) -> bool:
    """GPyTorch's default counts as unset: a ``with`` block around the import puts it back when it ends."""
    return not isinstance(setting.value(), _Unchosen) and setting.value() != _DEFAULTS[setting].gpytorch
