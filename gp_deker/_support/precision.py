"""Keeping covariances at their full precision, where torch has been told that it may round.

A covariance with 16-bit or TF32 rounding is not positive semi-definite.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .private_names import intercepting

_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_")}
# Later versions have one for each backend, and may refuse to give the common one.
_HAS_ONE_SETTING = torch.__version__ < "2.9"


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """For this thread. The setting for matrix products is the whole process's, so those are taken in float64."""
    with contextlib.ExitStack() as stack:
        if _is_autocast(device):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if rounds_products(device):
            stack.enter_context(intercepting(_with_wide_products))
        yield


def may_round(device: torch.device) -> bool:
    return _is_autocast(device) or rounds_products(device)


def rounds_products(device: torch.device) -> bool:
    """As after ``torch.set_float32_matmul_precision("high")`` on a GPU, or ``"medium"`` on a CPU too."""
    if _HAS_ONE_SETTING:
        lowered = {"cuda": ("high", "medium"), "cpu": ("medium",)}.get(device.type, ())
        return torch.get_float32_matmul_precision() in lowered
    if device.type == "cuda":
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return device.type == "cpu" and torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]


def _is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _with_wide_products(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator.overloadpacket not in _PRODUCTS or args[0].dtype != torch.float32 or "out" in kwargs:
        return operator(*args, **kwargs)
    result = operator(*(each.double() if isinstance(each, Tensor) else each for each in args), **kwargs)
    return args[0].copy_(result) if operator.overloadpacket.__name__.endswith("_") else result.float()
