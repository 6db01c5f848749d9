"""Some of torch's fused layers in separate steps, so that a Jacobian has the right gradient in the inputs."""

from collections.abc import Sequence
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._support.private_names import unfused_attention


class UnfusedLayers(TorchFunctionMode):
    """Fused attention has no second derivative, and torch's own switch for it would reach every thread.

    Under ``vmap``, the derivative in a norm's gain takes the norm's statistics for constants.
    """

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            return unfused_attention(*args, **kwargs)
        if function is functional.multi_head_attention_forward and not kwargs["need_weights"]:
            # It needs the weights themselves in order to return them.
            return function(*args, **kwargs | {"need_weights": True})[0], None
        if function in (functional.layer_norm, functional.instance_norm) and kwargs["weight"] is not None:
            result = function(*args, **kwargs | {"weight": None, "bias": None})
            shape = kwargs["weight"].shape if function is functional.layer_norm else (-1, *[1] * (result.dim() - 2))
            result = result * kwargs["weight"].view(shape)
            return result if kwargs["bias"] is None else result + kwargs["bias"].view(shape)
        return function(*args, **kwargs)
