"""A vectorised ``atan2`` for compiled CPU code, where the library's own would take most of a layer's time."""

import math

import torch
from torch import Tensor

# Chebyshev fits of (atan(t)/t - 1)/t² as a polynomial in t², for |t| ≤ tan(π/8). Relative errors: 3e-9 and 6e-18.
_COEFFICIENTS = {
    torch.float32: (
        -0.33333331760434554,
        0.1999954031495797,
        -0.14263949753605723,
        0.10743668324830098,
        -0.06451718869358958,
    ),
    torch.float64: (
        -0.3333333333333333,
        0.19999999999995516,
        -0.14285714284665682,
        0.11111111015187018,
        -0.0909090457530649,
        0.07692183125376892,
        -0.06664510525508936,
        0.05858140904866328,
        -0.050854078345894844,
        0.03923044778479309,
        -0.019175404711104935,
    ),
}


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """``torch.atan2`` for finite arguments, to two units in the last place. Signed zeros count as positive."""
    # Each comparison is made where it is used: the compiler would store a shared one, and reloading masks is slow.
    small, large = torch.minimum(y.abs(), x.abs()), torch.maximum(y.abs(), x.abs())
    # Past π/8 the angle is measured from the diagonal.
    diagonal = torch.where(small > math.tan(math.pi / 8) * large, torch.ones_like(small), 0.0)
    ratio = (small - diagonal * large) / (large + diagonal * small).clamp_min(torch.finfo(y.dtype).tiny)

    square = ratio * ratio
    *lower, highest = _COEFFICIENTS[ratio.dtype]
    series = highest * square
    for coefficient in reversed(lower):
        series = (series + coefficient) * square
    angle = ratio + ratio * series + diagonal * (math.pi / 4)
    angle = torch.where(y.abs() > x.abs(), math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)
