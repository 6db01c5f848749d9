"""From a constructor's ``activation`` argument to an activation."""

from collections.abc import Callable

from torch import Tensor

from .._support.component import resolve
from ._base import Activation
from ._closed_forms import NAMED, closed_form_of
from ._elementwise import Elementwise

ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def as_activation(activation: ActivationLike) -> Activation:
    if not callable(activation) or isinstance(activation, Activation | type):
        return resolve("activation", activation, Activation, NAMED)
    series = Elementwise(activation)
    if (closed_form := closed_form_of(series)) is None:
        return series
    # A state_dict of format 1 may describe the function as a series, and has to load all the same.
    object.__setattr__(closed_form.activation, "_in_place_of", repr(series))
    return closed_form.activation
