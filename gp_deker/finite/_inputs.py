"""Reading from a kernel what its finite counterpart needs."""

import math
from typing import TypeVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._network.preprocessing import Preprocessing
from .._numerics.sphere import lift_to_sphere
from .._saved import saved_as
from .._support.checks import check_count, check_depth, check_finite
from .._support.lazy_kernels import unscaled

Base = TypeVar("Base")


def unwrap(kernel: Kernel, expected: type[Base], expected_name: str) -> tuple[Base, float]:
    """The kernel inside any ``ScaleKernel``, and the square root of their scale."""
    if isinstance(kernel, Kernel) and kernel.batch_shape:
        raise ValueError(f"kernel has batch_shape={tuple(kernel.batch_shape)}. Pass one member, such as kernel[0].")
    base, scales = unscaled(kernel)
    if not isinstance(base, expected):
        raise TypeError(f"kernel must be {expected_name}, bare or in a ScaleKernel; got a {type(base).__name__}.")
    return base, math.sqrt(math.prod(scale.outputscale.item() for scale in scales))


def finite_depth(kernel_depth: int | float, name: str, override: int | None, unit: str) -> int:
    """The argument called ``name`` if it was given, or else the kernel's depth."""
    if override is None and kernel_depth == math.inf:
        raise ValueError(f"The kernel has depth=math.inf. Pass {name}=... to say how many {unit} stand in for it.")
    return check_depth(name, kernel_depth if override is None else override)


def check_rows(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dim() != 2:
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(f"{name} must be an n x D tensor; got {got}.")
    check_finite(name, x)


@saved_as("input scaling")
class InputScaling(torch.nn.Module):
    """Selects a kernel's active columns and shifts and scales them by copies of its origin and lengthscale."""

    lengthscale: Tensor
    active_dims: Tensor | None
    #: Of the sphere that the rows are lifted to, if they are.
    radius: float | None = None
    preprocessing: Preprocessing | None = None

    def __init__(self, kernel: Kernel, base: Kernel, in_features: int) -> None:
        super().__init__()
        self.register_buffer("lengthscale", base._feature_lengthscale.detach().clone())
        self.register_buffer("active_dims", None if kernel.active_dims is None else kernel.active_dims.clone())
        self.in_features = in_features = check_count("in_features", in_features)
        self.out_features = in_features if kernel.active_dims is None else kernel.active_dims.numel()
        if base.ard_num_dims not in (None, self.out_features):
            raise ValueError(f"The kernel has ard_num_dims={base.ard_num_dims}, not {self.out_features} features.")
        if hasattr(base, "raw_origin"):
            self.register_buffer("origin", base.origin.detach().clone())
        self.preprocessing = base._preprocessing
        if base.constant_variance:
            self.out_features += 1
            self.radius = base._sphere.radius(self.out_features)

    def forward(self, x: Tensor) -> Tensor:
        if x.size(-1) != self.in_features:
            raise ValueError(f"x has {x.size(-1)} features, but the network was built for {self.in_features}.")
        x = x if self.active_dims is None else x.index_select(-1, self.active_dims)
        x, origin = x.to(self.lengthscale.dtype), getattr(self, "origin", 0.0)
        if self.preprocessing is not None:
            return self.preprocessing(x, origin, self.lengthscale)
        x = (x - origin) / self.lengthscale
        return x if self.radius is None else lift_to_sphere(x, self.radius)
