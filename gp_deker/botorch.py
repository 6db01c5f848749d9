"""A covariance for Bayesian optimisation. Importing this module also gives BoTorch the kernels' random features."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from ._support.checks import check_count
from .finite._features import RandomFeatures
from .kernels import NNGPKernel
from .kernels._base import RecursiveKernel
from .kernels._input_checks import active_columns

try:
    from botorch.sampling.pathwise.features.generators import GenKernelFeatures
    from botorch.sampling.pathwise.features.maps import FeatureMap
    from botorch.sampling.pathwise.utils import FeatureSelector
except ImportError as error:
    raise ImportError("gp_deker.botorch needs BoTorch. Install it with `pip install botorch`.") from error

__all__ = ["make_covar_module"]

# These weights put the cube on a small cap of the sphere, which the lift hardly distorts.
_SINE_NETWORK = partial(NNGPKernel, depth=1, activation="sin", weight_variance=8.0, bias_variance=0.0)
# BoTorch's prior and lower bound for an RBF kernel's lengthscales, from Hvarfner et al. (2024).
_LOG_MEDIAN, _LOG_DEVIATION, _LEAST = math.sqrt(2), math.sqrt(3), 0.025


def make_covar_module(
    d: int | None = None,
    kernel: Callable[..., Kernel] | None = None,
    *,
    ard_num_dims: int | None = None,
    batch_shape: torch.Size | None = None,
    active_dims: Sequence[int] | None = None,
) -> ScaleKernel:
    """A kernel for inputs in the unit cube and standardised outcomes, to be fitted by ``fit_gpytorch_mll``.

    Its variance is 1 everywhere, and its origin is the cube's centre. Only its lengthscales are learned, under a prior
    that grows with the root of the dimension.

    :param d: The number of columns of the inputs.
    :param kernel: ``NNGPKernel``, ``NTKernel``, ``DEKERKernel``, or a ``functools.partial`` of one. By default the
        NNGP of a network with one layer of sines.
    :param ard_num_dims: In place of ``d``, as BoTorch calls it when this function is a ``cont_kernel_factory``.
    :param batch_shape: That of the model. For m outputs it ends in m.
    :param active_dims: The columns to use.

    Example::

        from botorch.models import SingleTaskGP

        points = torch.rand(60, 3, dtype=torch.float64)
        surrogate = SingleTaskGP(points, y_train.unsqueeze(-1), covar_module=make_covar_module(3))
    """
    width = check_count("d", ard_num_dims if d is None else d)
    if active_dims is not None:
        width = check_count("The number of active_dims", len(active_dims))
    build: Callable[..., Kernel] = kernel or _SINE_NETWORK
    is_builder = callable(build) and not isinstance(build, Kernel)
    if not is_builder or not isinstance(build(), RecursiveKernel):
        raise TypeError(
            "kernel must be the class NNGPKernel, NTKernel or DEKERKernel, or a functools.partial of one; got "
            f"{kernel!r}."
        )
    variance, reach = _variance_and_reach(build(constant_variance=True, lengthscale=1.0))
    # The kernel divides by the root of the dimension itself.
    prior = LogNormalPrior(_LOG_MEDIAN - math.log(reach), _LOG_DEVIATION)
    base = build(
        origin=0.5,
        constant_variance=True,
        ard_num_dims=width,
        lengthscale_prior=prior,
        lengthscale_constraint=GreaterThan(
            _LEAST / (reach * math.sqrt(width)), transform=None, initial_value=prior.mode
        ),
        batch_shape=batch_shape,
        active_dims=active_dims,
    )
    scaled = ScaleKernel(base, batch_shape=base.batch_shape)
    scaled.outputscale = 1 / variance
    scaled.requires_grad_(False)
    base.raw_lengthscale.requires_grad_()
    return scaled


@torch.no_grad()
def _variance_and_reach(kernel: Kernel) -> tuple[float, float]:
    """The reach is the distance from the origin, up to 1, at which it correlates as an RBF does at one lengthscale."""
    distances = torch.cat([torch.zeros(1), torch.logspace(-2, 0, 200)])
    covariances = kernel(distances[:1], distances).to_dense()[0]
    is_beyond = covariances < math.exp(-0.5) * covariances[0]
    return covariances[0].item(), torch.where(is_beyond, distances, 1.0).min().item()


class _KernelFeatures(FeatureMap):
    def __init__(self, kernel: RecursiveKernel, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        self.features = RandomFeatures(kernel, num_inputs, num_outputs)
        self.num_outputs, self.batch_shape = num_outputs, kernel.batch_shape
        # A ScaleKernel chains its own transforms to these, and cannot take None.
        self.input_transform, self.output_transform = torch.nn.Identity(), torch.nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        assert isinstance(self.input_transform, torch.nn.Module)
        # A ScaleKernel picks the columns itself once a move to another device has given it a copy of active_dims.
        is_picked = any(isinstance(each, FeatureSelector) for each in self.input_transform.modules())
        return self.features(x if is_picked else active_columns("x", x, self.features.kernel.active_dims))


GenKernelFeatures.add((RecursiveKernel,), _KernelFeatures)
