r"""Activation functions φ, described by their moments under a centred Gaussian pair (u, v).

The pair has deviations :math:`s_1, s_2`, variances :math:`q_1, q_2` and covariance :math:`k = s_1 s_2 \cos\theta`. A
string such as ``"relu"`` stands for the class of that name. By Price's theorem, :math:`E[\phi'(u)\phi'(v)]` is the
derivative of :math:`E[\phi(u)\phi(v)]` in k.
"""

from .._numerics.pair import GaussianPair
from .._saved import publish as _publish
from ._base import Activation
from ._elementwise import Elementwise
from ._piecewise_linear import Abs, Identity, LeakyReLU, ReLU
from ._smooth import GELU, Erf, Sigmoid, Sin, Tanh

__all__ = [
    "GELU",
    "Abs",
    "Activation",
    "Elementwise",
    "Erf",
    "GaussianPair",
    "Identity",
    "LeakyReLU",
    "ReLU",
    "Sigmoid",
    "Sin",
    "Tanh",
]
_publish(globals())
