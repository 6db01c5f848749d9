"""A report on a fixed-point solve."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._network.layer import PairState, as_columns
from .._numerics.records import map_tensors
from .._numerics.stages import EAGER
from .._saved import saved_as
from .recursion import Recursion


@saved_as("fixed-point report")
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
    recursion: Recursion, x1: Tensor, x2: Tensor, hyperparameters: Mapping[str, Tensor]
) -> FixedPointReport:
    (left, variances1), (right, variances2) = (recursion.solve_rows(x, hyperparameters, EAGER) for x in (x1, x2))
    assert recursion.equilibrium is not None
    assert variances1 is not None
    assert variances2 is not None
    start = recursion.start(recursion.angles(left.embedding, right.embedding), recursion.source_angles(left, right))
    _, entries = recursion.solve_entries(start, left.terms, as_columns(right.terms), EAGER)

    iterations, residual, rate = 0, 0.0, 0.0
    for solution, scale in ((variances1, variances1.value), (variances2, variances2.value), (entries, 1.0)):
        image, slope = solution.linearize()
        iterations = max(iterations, solution.iterations)
        residual = max(residual, float(((image - solution.value) / scale).abs().max()))
        rate = max(rate, float(slope.abs().max()))

    # A row that is paired with itself, but not marked as tied, finds the limit from beside the diagonal.
    jump = 0.0
    for terms in (left.terms, right.terms):
        terms = map_tensors(lambda term: term.unsqueeze(-2), terms)
        zeros, own = torch.zeros_like(terms.std), terms.equilibrium
        beside = PairState(zeros, source_versine=zeros)
        limit = recursion.equilibrium.solve_versines(beside, own, as_columns(own), EAGER, cusp=False)
        jumps = limit.value if terms.stays_zero is None else limit.value * (1 - terms.stays_zero)
        jump = max(jump, float(jumps.max()))
    return FixedPointReport(iterations, residual, rate, jump if jump > torch.finfo(x1.dtype).eps ** 0.5 else 0.0)
