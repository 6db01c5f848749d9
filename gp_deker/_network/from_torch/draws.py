"""Whether a module's own parameters are what the limit takes them for: independent draws with a mean of zero."""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from ..description import Description
from .rules import Parameters

# Parameters with a mean of zero stray this many standard errors from it twice in a billion layers.
_STANDARD_ERRORS = 6
_UNITS_TO_LOOK_AT = 16


def check_own_memory(description: Description, layers: list[Parameters]) -> None:
    names = description.names_of_weights
    named = [(name, t) for name, each in zip(names, layers, strict=True) for t in each if t is not None]
    named.sort(key=lambda each: each[1].data_ptr())
    for (first, one), (second, two) in pairwise(named):
        last = sum((size - 1) * stride for size, stride in zip(one.shape, one.stride(), strict=True))
        if two.data_ptr() <= one.data_ptr() + last * one.element_size():
            raise ValueError(
                f"from_module cannot take the limit of submodule {second!r}: it shares the memory of its parameters "
                f"with {first!r}. Give each layer its own."
            )


def check_are_draws(description: Description, layers: list[Parameters], kind: Literal["weight", "bias"]) -> None:
    """For parameters whose variance is to be estimated from their values."""
    names = description.names_of_weights
    seen: dict[tuple[object, ...], tuple[str, Tensor]] = {}
    # A last bias only adds its square to the kernel, whether it is random or not.
    count = len(layers) - (kind == "bias" and description.ends_in_readout)
    for name, layer in zip(names[:count], layers, strict=False):
        if (values := getattr(layer, kind)) is None or values.count_nonzero() < 2:
            continue
        fault, key = _fault_in(values), (values.shape, *values.flatten()[:4].tolist())
        if key in seen and torch.equal(values, seen[key][1]):
            fault = f"is a copy of that of {seen[key][0]!r}"
        if fault:
            raise ValueError(
                f"from_module cannot estimate a variance for submodule {name!r}: its {kind} {fault}, but the limit is "
                f"that of independent draws around zero. Draw it so, or pass {kind}_variance=... to take that limit."
            )
        seen[key] = name, values


def _fault_in(values: Tensor) -> str | None:
    # Zeros are allowed for, as in an identity matrix.
    some = values[:_UNITS_TO_LOOK_AT]
    if len(distinct := some[some != 0].unique()) == 1 and some.count_nonzero() > 1:
        return f"is the constant {distinct.item():.3g}"
    # What counts is the mean beside the spread between units, of which there is one for each row.
    mean, size = values.mean().item(), torch.linalg.vector_norm(values).item() / values.numel() ** 0.5
    return f"has the mean {mean:.3g}" if abs(mean) * len(values) ** 0.5 > _STANDARD_ERRORS * size else None
