"""How gradient flow learns from a kernel what it describes."""

from typing import Protocol, runtime_checkable

from gpytorch.kernels import Kernel

from .._support.checks import Train


@runtime_checkable
class TrainableKernel(Protocol):
    """A kernel that stands for a network, and so knows the two kernels that govern the network's training.

    Both share this kernel's parameters. Any other kernel stands for fixed features under a linear readout, where the
    prior and the tangent kernel are the kernel itself.
    """

    def _prior_kernel(self) -> Kernel:
        """The covariance of the network's output at initialisation."""

    def _tangent_kernel(self, train: Train) -> Kernel | None:
        """The tangent kernel of the layers that train, or ``None`` if that is the prior."""
