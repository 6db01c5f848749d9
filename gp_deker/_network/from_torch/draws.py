"""What a module's own parameters say about the distribution that they are drawn from."""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from scipy.special import stdtr
from torch import Tensor

from ..description import Description
from ..pointwise import Activate
from ..spatial import Tokens
from ..uniform import MOST_INPUTS, MOST_POSITIONS
from .refusals import RefusalError
from .rules import Parameters

# Weights with a mean of zero stray this many standard errors from it twice in a billion layers.
_STANDARD_ERRORS = 6
_UNITS_TO_LOOK_AT = 16
# How often a bias with a mean of zero is taken to have another.
_FALSE_ALARMS = 1e-6
# A variance that is learned has to be positive. This is that of constants, relative to their square or to 1.
_NEGLIGIBLE = 1e-14


class Estimate(NamedTuple):
    mean: float
    variance: float


def check_own_memory(description: Description, layers: list[Parameters]) -> None:
    names = description.names_of_weights
    named = [(name, t) for name, each in zip(names, layers, strict=True) for t in each if t is not None]
    named.sort(key=lambda each: each[1].data_ptr())
    for (first, one), (second, two) in pairwise(named):
        last = sum((size - 1) * stride for size, stride in zip(one.shape, one.stride(), strict=True))
        if two.data_ptr() <= one.data_ptr() + last * one.element_size():
            raise RefusalError(
                f"from_module cannot take the limit of submodule {second!r}: it shares the memory of its parameters "
                f"with {first!r}. Give each layer its own."
            )


def weight_variances(description: Description, layers: list[Parameters]) -> list[float]:
    """Each layer's fan-in times the variance of its weights."""
    variances = []
    for (place, operation), (weight, _) in zip(description.weights.items(), layers, strict=True):
        name, is_table = description.nodes[place].name, _is_table(description, place)
        # A table may have a row of zeros for padding, and one of positions often starts with nothing else.
        values = weight[weight != 0] if is_table else weight
        variances.append(operation.fan_in * _mean_square(values) if values.numel() else _NEGLIGIBLE)
        if not 0 < variances[-1] < math.inf:
            raise _no_estimate(name, "weight", f"has the variance {variances[-1]}")
        if values.count_nonzero() > 1 and (fault := fault_in(values)):
            raise _no_estimate(name, "weight", fault)
    _check_no_copies(description, layers, "weight")
    return variances


def bias_estimates(description: Description, layers: list[Parameters]) -> list[Estimate]:
    # A last bias only adds its square to the kernel, whether it is random or not.
    hidden = len(layers) - description.ends_in_readout
    _check_no_copies(description, layers[:hidden], "bias")
    return [_estimate(bias, may_have_mean=number < hidden) for number, (_, bias) in enumerate(layers)]


def uniform_layers(
    description: Description, layers: list[Parameters], biases: list[Estimate] | None
) -> dict[int, dict[str, Any]]:
    """By place, the fields of those first layers in which an activation meets units that are not Gaussian."""
    activations = (place for place, node in enumerate(description.nodes) if isinstance(node.operation, Activate))
    firsts, fields = set(map(description.first_weights_before, activations)), {}
    for number, ((place, operation), (weight, bias)) in enumerate(
        zip(description.weights.items(), layers, strict=True)
    ):
        node = description.nodes[place]
        if place not in firsts or operation.fan_in > MOST_INPUTS:
            continue
        if _is_table(description, place):
            if weight.count_nonzero() > _UNITS_TO_LOOK_AT**2 and _is_uniform(weight[weight != 0]):
                raise _no_estimate(node.name, "weight", "is uniform and goes straight into an activation")
        elif math.prod(node.grid) <= MOST_POSITIONS:
            estimate = Estimate(0.0, 0.0) if biases is None else biases[number]
            of_weight = _is_uniform(weight)
            of_bias = bias is not None and estimate.variance > 0 and _is_uniform(bias - estimate.mean)
            # Beside Gaussian weights, a small uniform bias makes no difference.
            if of_weight or (of_bias and estimate.variance > operation.fan_in * _mean_square(weight)):
                fields[place] = {"has_uniform_weight": of_weight, "has_uniform_bias": of_bias}
    return fields


def fault_in(weights: Tensor) -> str | None:
    """Why these are not independent draws around zero, with a row for each unit."""
    # Zeros are allowed for, as in an identity matrix.
    some = weights[:_UNITS_TO_LOOK_AT]
    if len(distinct := some[some != 0].unique()) == 1 and some.count_nonzero() > 1:
        return f"is the constant {distinct.item():.3g}"
    # What counts is the mean beside the spread between units.
    mean, size = weights.mean().item(), torch.linalg.vector_norm(weights).item() / weights.numel() ** 0.5
    return f"has the mean {mean:.3g}" if abs(mean) * len(weights) ** 0.5 > _STANDARD_ERRORS * size else None


def _estimate(bias: Tensor | None, *, may_have_mean: bool) -> Estimate:
    if bias is None:
        return Estimate(0.0, 0.0)
    values = bias.cpu().double()
    if may_have_mean and len(values) > 1 and values.any():
        mean, variance = values.mean().item(), max(values.var().item(), _NEGLIGIBLE * _mean_square(values))
        # Student's test tells a true mean from the noise of a few draws.
        if (
            values.min() == values.max()
            or 2 * stdtr(len(values) - 1, -abs(mean) * math.sqrt(len(values) / variance)) < _FALSE_ALARMS
        ):
            return Estimate(mean, variance)
    return Estimate(0.0, _mean_square(values))


def _is_uniform(values: Tensor) -> bool:
    """Whether these are likelier under a centred uniform than under a Gaussian, with every scale equally likely."""
    count, largest = values.numel(), values.abs().max().item()
    if count < 2 or not largest:
        return False
    uniform = -count * math.log(2 * largest) - math.log(count)
    return uniform > math.lgamma(count / 2) - math.log(2) - count / 2 * math.log(math.pi * count * _mean_square(values))


def _check_no_copies(description: Description, layers: list[Parameters], kind: Literal["weight", "bias"]) -> None:
    seen: dict[tuple[object, ...], tuple[str, Tensor]] = {}
    for name, layer in zip(description.names_of_weights, layers, strict=False):
        if (values := getattr(layer, kind)) is None or values.min() == values.max():
            continue
        key = values.shape, *values.flatten()[:4].tolist()
        if key in seen and torch.equal(values, seen[key][1]):
            raise _no_estimate(name, kind, f"is a copy of that of {seen[key][0]!r}")
        seen[key] = name, values


def _no_estimate(name: str, kind: str, fault: str) -> RefusalError:
    return RefusalError(
        f"from_module cannot estimate a variance for submodule {name!r}: its {kind} {fault}, but the limit is that of "
        f"independent Gaussian draws. Draw it so, or pass {kind}_variance=... to take that limit."
    )


def _is_table(description: Description, place: int) -> bool:
    return isinstance(description.nodes[description.nodes[place].sources[0]].operation, Tokens)


def _mean_square(values: Tensor) -> float:
    return values.cpu().double().square().mean().item()
