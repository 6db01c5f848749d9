"""How a module is refused by name, and what to use in place of a refused layer."""

import re
from typing import NamedTuple

from torch import nn

# Patterns for the names of torch's classes and functions, in lower case and without underscores.
_SUBSTITUTES = {
    r"max\w*pool|lppool|^a?(max|min)$": "Use average pooling, or a convolution with a stride.",
    r"(batch|instance|group|response|rms)norm": "Leave it out, or use a LayerNorm over the channels.",
    r"attention|transformer": "Mix the positions with a convolution or with average pooling.",
    r"^(rnn|lstm|gru)": "It uses its weights more than once. Use Conv1d layers.",
    r"softm(ax|in)": "Leave it out: the kernel describes the logits.",
    r"^[pr]relu": "Use a LeakyReLU with a fixed slope.",
    r"(script|traced)module": "Pass the module as it was before torch.jit.",
    r"embedding": "Pass one-hot rows to a Linear.",
    r"convtranspose|(conv|pool)3d|upsample|interpolate": "Use Conv1d, Conv2d and their average poolings.",
    r"^(matmul|b?mm|einsum|bilinear)$": "Apply weights with a Linear, and add branches in place of multiplying them.",
    r"^(cat|concat|concatenate|stack)$": "Pass each branch through a Linear or a convolution, and add the results.",
}
CHANGES_A_PART = "changes a part of a tensor in place. Use the form that returns a new tensor."


class NoLimitError(Exception):
    """Its text goes on from the name of a layer, and says what to do."""


class Scope(NamedTuple):
    """The submodule whose ``forward`` is running."""

    name: str
    kind: type

    def __str__(self) -> str:
        return f"submodule {self.name!r} ({self.kind.__name__})" if self.name else f"the module ({self.kind.__name__})"

    def refusal(self, reason: object) -> ValueError:
        return ValueError(f"from_module cannot take the limit of {self}: it {reason}")


def refuse_known(name: str) -> None:
    """Raise if this is the name of a layer that is known to have no limit."""
    for pattern, substitute in _SUBSTITUTES.items():
        if re.search(pattern, name.lower().replace("_", "")):
            raise NoLimitError(f"uses {name}, which has no infinite-width rule here. {substitute}")


def check_layer(layer: nn.Module) -> None:
    if type(layer).__module__.startswith("torch."):
        refuse_known(type(layer).__name__)
    if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
        raise NoLimitError("has no weights yet. Call the module once on a batch of inputs.")
