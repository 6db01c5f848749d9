"""The nonlinearity of convolutional kernel networks."""

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair, safe_sqrt
from .._saved import saved_as
from .._support.component import built_in
from ._base import Activation

# The kernel falls by a factor of e over a versine of one over this.
_SHARPNESS = 2.0


@saved_as("normalized exp")
@built_in
class NormalizedExp(Activation):
    """``r·exp(√c·z/r - c)``, where r is the root mean square over the last dimension, which holds the channels.

    Its kernel is ``s₁s₂·exp(c·(cos θ - 1))``. That tells patches apart more sharply than ReLU's does, and has no cusp,
    so few landmarks approximate it well.
    """

    _homogeneous = True

    def __call__(self, z: Tensor) -> Tensor:
        rms = safe_sqrt(z.square().mean(-1, keepdim=True))
        return rms * torch.exp(_SHARPNESS**0.5 * z / rms - _SHARPNESS)

    def product(self, pair: GaussianPair) -> Tensor:
        return pair.std1 * torch.exp(-_SHARPNESS * pair.versine) * pair.std2

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        return _SHARPNESS * torch.exp(-_SHARPNESS * pair.versine)
