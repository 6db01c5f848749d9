"""Second and forward-mode derivatives of a network with no positions, in which several layers read the inputs."""

from collections.abc import Mapping

from torch import Tensor

from .._numerics.angles import embed, exact_angles
from .._numerics.plain import PlainRunner
from .._numerics.records import detached, map_tensors
from .._precision import full_precision
from .._recursions.higher_order import check_memory, refuse_where_undefined
from .nodes import Pixels
from .recursion import SpatialRecursion


def plain_entries(
    recursion: SpatialRecursion, x1: Tensor, x2: Tensor, hyperparameters: Mapping[str, Tensor], *, diag: bool
) -> Tensor:
    """The matrix or its paired entries, all at once. A derivative in forward mode raises if it crosses a cusp."""
    run, lengthscale = PlainRunner(), hyperparameters["lengthscale"]
    with full_precision(x1.device):
        rows = tuple(recursion.plain_rows(x, hyperparameters) for x in (x1, x2))
        inputs = x1 / lengthscale, x2 / lengthscale
        if diag:
            rows, inputs = map_tensors(lambda term: term.unsqueeze(-2), (rows, inputs))
        check_memory(recursion.cost, *inputs)
        values = recursion.entries(rows[0], rows[1], run)

        # A branch that reads only some of the features has its cusps where those are equal.
        one = x1.new_ones(())
        for features in {node.features for node in recursion.nodes if isinstance(node, Pixels)}:
            left, right = (embed(x[..., features], one, one if recursion.biased else None) for x in inputs)
            angles = exact_angles(*detached((left, right)), biased=recursion.biased, homogeneous=True)
            refuse_where_undefined(run, left, right, angles, biased=recursion.biased)
    return values[..., 0, 0] if diag else values
