"""Which way to predict for a number of rows, and whether it fits in memory."""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from gpytorch.kernels import Kernel

from .._engine.matrix_free import is_matrix_free
from .._solvers.conjugate_gradients import preconditioner_rank
from .._support.checks import check_choice
from .._support.lazy_kernels import evaluate, lazy_matrix
from .._support.memory import require_memory, total_bytes
from .._support.settings import SolverOptions
from ..kernels._base import own_kernels
from ._kernels import build_kernels
from ._table import Column, least_distinct_rows

Route = Literal["auto", "exact", "matrix_free", "sparse", "neighbors"]

# Beyond this a Cholesky factorisation and its inverse take minutes on a CPU, however much memory it has.
_MAX_EXACT_ROWS_ON_A_CPU = 20_000
#: Hyperparameters are fitted on up to this many blocks of rows.
BLOCKS = 3
#: Beyond this many rows, trials cost little beside the fit.
FEW_ROWS = 5000
NEIGHBORS = 64
# What finds the loud and the wild rows need not be as precise.
_PILOT_INDUCING, _PILOT_NEIGHBORS = 500, 20
# Enough left-out rows for the calibration, where each has a cost of its own.
_SCORED = 5000
_REMEDIES = {
    "exact": "Use route='sparse' or 'neighbors', which approximate, or 'matrix_free', which is exact and far slower.",
    "sparse": "Lower num_inducing, or use route='neighbors'.",
    "matrix_free": "Use route='sparse' or 'neighbors'.",
    "neighbors": "Fit on a sample of them.",
}


class RoutePlan(NamedTuple):
    """How a GP is conditioned."""

    route: Route
    #: The inducing rows, or each row's neighbours.
    size: int
    #: With neighbours, the most rows that are left out.
    scored: int | None = None

    @property
    def pilot(self) -> "RoutePlan":
        """A quicker one, which leaves out every row."""
        if self.route == "neighbors":
            return RoutePlan("neighbors", _PILOT_NEIGHBORS)
        return RoutePlan("exact" if self.route == "exact" else "sparse", min(self.size, _PILOT_INDUCING))


class Workload(NamedTuple):
    """The GPs that are to be conditioned, and where."""

    kernels: Sequence[Kernel]
    rows: int
    device: torch.device

    def plan(self, route: Route, inducing: int) -> RoutePlan:
        """Resolve ``"auto"`` by size, and refuse a route that cannot work before any time is spent on it."""
        check_choice("route", route, Route)
        if route == "auto":
            affordable = self._bytes("exact", inducing) <= total_bytes(self.device) / 3
            quick = self.device.type != "cpu" or self.rows <= _MAX_EXACT_ROWS_ON_A_CPU
            route = "sparse" if self.affordable_inducing(inducing) == inducing else "neighbors"
            route = "exact" if (affordable and quick) or self.rows <= inducing else route
            if all(any(part.matrix_free for part in own_kernels(kernel)) for kernel in self.kernels):
                route = "matrix_free"
        what = f"route={route!r} with {self.rows} rows and {len(self.kernels)} kernel(s)"
        require_memory(self._bytes(route, inducing), self.device, what, _REMEDIES[route])
        return RoutePlan(route, NEIGHBORS if route == "neighbors" else inducing, _SCORED)

    def affordable_inducing(self, wanted: int) -> int:
        """As many of these inducing rows as half of the memory allows."""
        return bisect(range(1, wanted + 1), total_bytes(self.device) / 2, key=partial(self._bytes, "sparse"))

    def _bytes(self, route: Route, inducing: int) -> float:
        count, rows, inducing = len(self.kernels), self.rows, min(inducing, self.rows)
        rank = preconditioner_rank(rows, 1, self.device, SolverOptions.from_settings())
        numbers = {
            "exact": (count + 2) * rows**2,
            "sparse": 1.5 * rows * inducing + (2 * count + 2) * inducing**2,
            "matrix_free": rows * ((count + 2) * rank + 1000),
            "neighbors": 1000 * rows,
        }
        return 8 * numbers[route]


def check_large_table(route: Route, kernel: Any, columns: list[Column], inducing: int, device: torch.device) -> None:
    """Encoding a million rows and merging the equal ones takes many seconds, which a refusal need not wait for."""
    if (rows := least_distinct_rows(columns)) > _MAX_EXACT_ROWS_ON_A_CPU:
        Workload(build_kernels(kernel, len(columns)), rows, device).plan(route, inducing)


def check_subset(kernels: Sequence[Kernel], rows: int, device: torch.device) -> None:
    # Other kernels keep their intermediate matrices for the backward pass.
    matrices = 5 if all(map(own_kernels, kernels)) else 20
    require_memory(8 * matrices * rows**2 / BLOCKS, device, f"Fitting on {rows} rows", "Lower subset_size.")


def check_matrix_free(kernel: Kernel, x: torch.Tensor) -> None:
    set_matrix_free(kernel.to(x), True)
    if not is_matrix_free(evaluate(lazy_matrix(kernel, x[:2], x[:2]))):
        raise ValueError(
            f"route='matrix_free' needs an NNGPKernel, NTKernel or DEKERKernel, or a sum with one; got a "
            f"{type(kernel.base_kernel).__name__}. Use route='sparse'."
        )


def set_matrix_free(kernel: Kernel, value: bool | None) -> None:
    for part in own_kernels(kernel):
        part.matrix_free = value
