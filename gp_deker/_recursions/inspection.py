"""A report on a fixed-point solve."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .fixed_point import solve_versine
from .geometry import Separation
from .interface import EAGER
from .layered import LayeredRecursion, as_columns


@dataclass(frozen=True)
class FixedPointReport:
    """The worst case over all pairs of rows."""

    #: Newton steps of the slowest variance or entry.
    iterations: int
    #: The largest ``|update(k) - k|`` over the product of the two rows' standard deviations.
    residual: float
    #: The factor by which one more layer shrinks an error in a variance or an entry. Above 1, finite depths
    #: do not converge to this fixed point.
    contraction_rate: float
    #: The largest ``k(x, x) - k(x, x′)`` as x′ tends to x, over ``k(x, x)``. It is 0 for a continuous kernel.
    jump: float


def inspect_fixed_point(
    recursion: LayeredRecursion, x1: Tensor, x2: Tensor, hyperparameters: Mapping[str, Tensor]
) -> FixedPointReport:
    (left, variances1), (right, variances2) = (recursion.solve_rows(x, hyperparameters) for x in (x1, x2))
    assert variances1 is not None
    assert variances2 is not None
    entries = recursion.solve_entries(recursion.separate(left[0], right[0]), left[3:], as_columns(right[3:]), EAGER)

    iterations, residual, rate = 0, 0.0, 0.0
    for solution, scale in ((variances1, variances1.value), (variances2, variances2.value), (entries, 1.0)):
        image, slope = solution.linearize()
        iterations = max(iterations, solution.iterations)
        residual = max(residual, float(((image - solution.value) / scale).abs().max()))
        rate = max(rate, float(slope.abs().max()))

    # The limit from beside the diagonal is the root that a row finds with itself when it is not held at 0.
    jump = 0.0
    for terms in (left, right):
        rows = tuple(term.unsqueeze(-2) for term in terms[-1])
        zeros = torch.zeros_like(rows[0])
        limit = solve_versine(entries.update, Separation(zeros), zeros, rows, rows, EAGER, cusp=False).value
        for is_silent in terms[2][1:]:
            limit = limit * (1 - is_silent.unsqueeze(-1))
        jump = max(jump, float(limit.max()))
    return FixedPointReport(iterations, residual, rate, jump if jump > torch.finfo(x1.dtype).eps ** 0.5 else 0.0)
