"""Which modules are refused at once, for a layer or for their size, and what to use instead."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..axis import SMALLER_STATE
from ..description import Description
from ..pointwise import Activate
from ..spatial import Pool

# Patterns for the names of torch's classes and functions, in lower case and without underscores.
_SUBSTITUTES = {
    r"max\w*pool|lppool|^a?(max|min)$": "Use average pooling, or a convolution with a stride.",
    r"(instance|response)norm": "Use a GroupNorm or a LayerNorm.",
    r"attention|transformer": "Mix the positions with a convolution or with average pooling.",
    r"^(rnn|lstm|gru)": "It uses its weights more than once. Use Conv1d layers.",
    r"softm(ax|in)": "Leave it out: the kernel describes the logits.",
    r"^[pr]relu": "Use a LeakyReLU with a fixed slope.",
    r"(script|traced)module": "Pass the module as it was before torch.jit.",
    r"embeddingbag": "Use an Embedding and a mean.",
    r"^bilinear$": "Multiply the outputs of two Linear layers.",
    r"^stack$": "Concatenate the branches along their channels, or add them.",
}
NOT_GAUSSIAN = "has an input that is not Gaussian. Put a Linear or a convolution directly before it."
CHANGES_A_PART = "changes a part of a tensor in place. Use a form that returns a new tensor, such as torch.cat."
# The time to read a module and to build its loops grows with its layers. The deepest ResNets have 1,202.
_MAX_LAYERS = 2000
# At one activation. That is a global pooling of 128 x 128 positions, which takes seconds for each pair of inputs.
_MAX_PAIRS = 128**4


class NoLimitError(Exception):
    """Its text goes on from the name of a layer, and says what to do."""


class RefusalError(ValueError):
    """``from_module`` has no kernel for a module that works."""


class Scope(NamedTuple):
    """The submodule whose ``forward`` is running."""

    name: str
    kind: type

    def __str__(self) -> str:
        return f"submodule {self.name!r} ({self.kind.__name__})" if self.name else f"the module ({self.kind.__name__})"

    def refusal(self, reason: object) -> ValueError:
        # Sampling would not help a module that does not fit its inputs.
        kind = ValueError if str(reason).endswith("Check input_shape.") else RefusalError
        return kind(f"from_module cannot take the limit of {self}: it {reason}")


def sampling_remedy(input_shape: tuple[int, ...], *, tangent: bool) -> str:
    call = f"MonteCarloKernel(make_module, {input_shape}{', tangent=True' * tangent})"
    return f" Or sample the kernel with {call}, where make_module() builds a fresh module."


def refuse_known(name: str) -> None:
    """Raise if this is the name of a layer that is known to have no limit."""
    for pattern, substitute in _SUBSTITUTES.items():
        if re.search(pattern, name.lower().replace("_", "")):
            raise NoLimitError(f"uses {name}, which has no infinite-width rule here. {substitute}")


def check_layer(layer: nn.Module) -> None:
    # One without parameters may be a part of the preprocessing. If not, its function is refused.
    if type(layer).__module__.startswith("torch.") and (
        isinstance(layer, torch.jit.ScriptModule) or any(True for _ in layer.parameters(recurse=True))
    ):
        refuse_known(type(layer).__name__)
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        raise NoLimitError("has no weights yet. Call the module once on a batch of inputs.")


def check_layer_count(module: nn.Module) -> None:
    count = sum(not nn.parameter.is_lazy(each) and each.dim() > 1 for each in module.parameters())
    if count > _MAX_LAYERS:
        raise RefusalError(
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
            raise RefusalError(
                f"Submodule {node.name!r} has {node.grid[0]} x {node.grid[1]} positions that are pooled later, so each "
                f"pair of inputs costs {pairs:.1e} pairs of positions there. The limit is {_MAX_PAIRS:.1e}, as for "
                f"128 x 128 positions pooled to one. {SMALLER_STATE}"
            )
