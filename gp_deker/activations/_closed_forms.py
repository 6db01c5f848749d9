"""The activations with closed-form moments by name, and recognising a torch function as one of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._base import Activation
from ._piecewise_linear import Abs, Identity, LeakyReLU, ReLU
from ._smooth import GELU, Erf, Sigmoid, Sin, Tanh

NAMED: dict[str, Callable[[], Activation]] = {
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "abs": Abs,
    "identity": Identity,
    "erf": Erf,
    "gelu": GELU,
    "sin": Sin,
    "tanh": Tanh,
    "sigmoid": Sigmoid,
}


class ClosedForm(NamedTuple):
    activation: Activation
    #: How a user would write it as a kernel's argument.
    spelling: str


def closed_form_of(function: Callable[[Tensor], Tensor]) -> ClosedForm | None:
    """Go by the function's values, so that a module, a method and a lambda are all recognised."""
    # The range is wide enough to tell ReLU from ReLU6, or from a softplus with a sharp bend.
    sizes = torch.logspace(-12, 12, 481, dtype=torch.float64, device="cpu")
    z = torch.cat([-sizes, sizes])
    try:
        values, slope = function(z).double(), -function(z.new_tensor([-1.0])).item()
    except (RuntimeError, ValueError):
        return None
    candidates = [ClosedForm(build(), repr(name)) for name, build in NAMED.items()]
    candidates.append(ClosedForm(LeakyReLU(slope), f"activations.LeakyReLU({slope})"))
    rounding = 1e-14 * z.abs().clamp_max(1)
    matches = (
        each for each in candidates if ((values - each.activation(z)).abs() <= rounding + 1e-14 * values.abs()).all()
    )
    return next(matches, None)
