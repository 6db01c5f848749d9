"""The sizes of module that are refused at once."""

import itertools
import math
from collections.abc import Sequence

from torch import nn

from ..axis import SMALLER_STATE
from ..description import Description
from ..pointwise import Activate
from ..spatial import Pool
from .refusals import NoLimitError

# The time to read a module and to build its loops grows with its layers. The deepest ResNets have 1,202.
_MAX_LAYERS = 2000
# At one activation. That is a global pooling of 128 x 128 positions, which takes seconds for each pair of inputs.
_MAX_PAIRS = 128**4


def check_layer_count(module: nn.Module) -> None:
    count = sum(not nn.parameter.is_lazy(each) and each.dim() > 1 for each in module.parameters())
    if count > _MAX_LAYERS:
        raise ValueError(
            f"The module has {count:,} layers of weights, and from_module takes at most {_MAX_LAYERS:,}. For a stack "
            "of equal Linear layers, use NNGPKernel(depth=...) or NTKernel(depth=...)."
        )


def check_pool(before: Sequence[int], after: Sequence[int]) -> None:
    """Even finding the windows of a longer pool would take seconds."""
    for size, pools in zip(before, after, strict=True):
        if size * size / pools > _MAX_PAIRS:
            raise NoLimitError(
                f"pools {size:,} positions to {pools:,}, which costs {size * size / pools:.1e} pairs of positions. The "
                f"limit is {_MAX_PAIRS:.1e}. {SMALLER_STATE}"
            )


def check_positions(description: Description) -> None:
    """Before a pooling, each position has to be paired with all those that end up in the same pool."""
    nodes = description.nodes
    # For each node and axis, about how many positions that is.
    reach = [[1.0, 1.0] for _ in nodes]
    for place, node in reversed(list(enumerate(nodes))):
        for source, axis in itertools.product(node.sources, (0, 1)):
            if reach[place][axis] > 1 or (isinstance(node.operation, Pool) and node.operation.maps[axis].pools):
                wider = reach[place][axis] * nodes[source].grid[axis] / node.grid[axis]
                reach[source][axis] = max(reach[source][axis], wider)
        pairs = math.prod(node.grid) * math.prod(reach[place])
        if isinstance(node.operation, Activate) and pairs > _MAX_PAIRS:
            raise ValueError(
                f"Submodule {node.name!r} has {node.grid[0]} x {node.grid[1]} positions that are pooled later, so each "
                f"pair of inputs costs {pairs:.1e} pairs of positions there. The limit is {_MAX_PAIRS:.1e}, as for "
                f"128 x 128 positions pooled to one. {SMALLER_STATE}"
            )
