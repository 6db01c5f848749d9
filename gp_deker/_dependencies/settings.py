"""GPyTorch's solver settings, read in one place and passed on as arguments. This package never changes them.

GPyTorch cannot tell a size that was set to its default from one that was left alone, so a default counts as unset.
"""

from dataclasses import dataclass

from gpytorch import settings

#: GPyTorch's default for the largest matrix that it factorises.
CHOLESKY_SIZE = 800
_PRECONDITIONER_SIZE = 15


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
        size, rank = settings.max_cholesky_size.value(), settings.max_preconditioner_size.value()
        fast_solves = settings.fast_computations.solves
        chosen = size != CHOLESKY_SIZE or not fast_solves.is_default()
        return cls(
            # Importing BoTorch raises the size, which should not make a matrix-free kernel store its matrix.
            cholesky_size=min(size, CHOLESKY_SIZE),
            max_iterations=settings.max_cg_iterations.value(),
            preconditioner_rank=None if rank == _PRECONDITIONER_SIZE else rank,
            gpytorch_solver_above=size if chosen and fast_solves.on() else None,
        )
