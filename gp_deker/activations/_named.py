"""From a constructor's ``activation`` argument to an activation."""

from collections.abc import Callable

from torch import Tensor

from .._component import resolve
from . import GELU, Abs, Activation, Elementwise, Erf, Identity, LeakyReLU, ReLU, Sigmoid, Sin, Tanh

ActivationLike = str | Activation | Callable[[Tensor], Tensor]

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


def as_activation(activation: ActivationLike) -> Activation:
    if callable(activation) and not isinstance(activation, Activation | type):
        return Elementwise(activation)
    return resolve("activation", activation, Activation, NAMED)
