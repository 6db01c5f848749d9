"""The finite-width networks and SGD runs whose limits the kernels are."""

from .._saved import publish as _publish
from ._empirical import empirical_nngp, empirical_ntk
from ._linearized import LinearizedNetwork
from ._network import Network
from ._sgd import centered_kernel_alignment, sgd_features, sgd_gram
from ._training import gradient_descent, train_ensemble

__all__ = [
    "LinearizedNetwork",
    "Network",
    "centered_kernel_alignment",
    "empirical_nngp",
    "empirical_ntk",
    "gradient_descent",
    "sgd_features",
    "sgd_gram",
    "train_ensemble",
]
_publish(globals())
