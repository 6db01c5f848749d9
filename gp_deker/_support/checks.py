"""Checks of user input that several parts of the package share."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.stats import norm
from torch import Tensor

from .component import list_choices

Train = Literal["all", "readout"]
#: Even a small matrix takes a minute at this depth.
MAX_DEPTH = 100_000


def is_finite(tensor: Tensor) -> bool:
    """Like ``tensor.isfinite().all()``, with no temporary. A finite sum settles it, but a sum may overflow."""
    values = tensor.detach()
    return math.isfinite(abs(values.sum().item())) or all(map(math.isfinite, torch.aminmax(values)))


def check_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        bad = (~tensor.isfinite()).nonzero()
        first = tuple(bad[0].tolist())
        raise ValueError(
            f"{name} must be finite, but holds {len(bad)} NaN or infinite value(s), the first being "
            f"{tensor[first].item()} at index {first}. Drop or impute those rows."
        )


def rounding_remedy(dtype: torch.dtype) -> str:
    """What to do when rounding in this dtype is too large beside the noise."""
    return "Raise the noise" if dtype == torch.float64 else "Call model.double() for float64, or raise the noise"


def check_float64(what: str, like: Tensor) -> None:
    """Refuse a device that has no float64, such as Apple's MPS."""
    try:
        like.new_zeros(1).double()
    except TypeError as error:
        raise TypeError(
            f"{what} needs float64, which device {like.device} does not have. Move the model and its data to the CPU, "
            "with model.cpu()."
        ) from error


def check_number(name: str, value: object, *, allow_zero: bool) -> float:
    """``value`` as a float, if it is a finite number above zero, or zero where that is allowed."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (allow_zero and number == 0)):
        raise ValueError(f"{name} must be a finite number {'≥' if allow_zero else '>'} 0; got {name}={value!r}.")
    return number


def check_count(name: str, value: object, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {name}={value!r}.")
    return int(value)


def check_shape(name: str, value: object) -> tuple[int, ...]:
    """One number stands for a vector's."""
    return tuple(check_count(name, size) for size in (value if isinstance(value, Sequence) and value else [value]))


def check_module(module: object) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"The module must be an instance of torch.nn.Module; got {module!r}.")
    return module


def check_momentum(value: object) -> float:
    if (momentum := check_number("momentum", value, allow_zero=True)) >= 1:
        raise ValueError(f"momentum must be below 1, or training never settles; got momentum={value}.")
    return momentum


def check_depth(name: str, value: object) -> int:
    """A number of layers or updates."""
    if (depth := check_count(name, value, minimum=0)) > MAX_DEPTH:
        raise ValueError(
            f"{name} can be at most {MAX_DEPTH:,}; got {name}={value}. Lower it or, for the limit of many layers, use "
            "a kernel with depth=math.inf."
        )
    return depth


def check_kernel_depth(depth: Any) -> int | float:
    if isinstance(depth, Real) and not isinstance(depth, bool) and not depth < 0:
        if depth == math.inf:
            return math.inf
        if depth % 1 == 0:
            return check_depth("depth", math.floor(depth))
    raise ValueError(f"depth must be a non-negative integer (0, 1, 2, ...) or math.inf; got depth={depth!r}.")


def check_quantiles(quantiles: ArrayLike) -> Any:
    levels = np.asarray(quantiles, dtype=np.float64)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must be a list of numbers between 0 and 1; got {quantiles!r}. For 5%, pass 0.05.")
    return levels


def deviations_of_interval(level: ArrayLike) -> Any:
    """How many standard deviations a Gaussian's central interval reaches on each side."""
    levels = np.asarray(level, dtype=np.float64)
    if not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"level must lie between 0 and 1; got level={level!r}. For 95%, pass 0.95.")
    return norm.ppf((1 + levels) / 2)


def check_choice(name: str, value: Any, choices: Any, further: str = "") -> Any:
    """:param choices: A ``Literal`` type, or the names themselves.
    :param further: What else the argument takes, for the message.
    """
    if value not in (names := get_args(choices) or list(choices)):
        raise ValueError(f"Unknown {name}={value!r}. {list_choices(value, names)}{further}.")
    return value
