"""A starting point for the optimiser that suits the scale of the data."""

import math
from collections.abc import Iterator

import torch
from gpytorch import Module
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ExactGP
from torch import Tensor

from .._support.lazy_kernels import diagonal
from ..kernels import DEKERKernel
from ..kernels._base import RecursiveKernel, own_kernels
from ..kernels._hyperparameter import learnable_value
from .likelihood import training_prior

_NOISE_FRACTION = 0.03


def target_variance(targets: Tensor) -> Tensor:
    """The variance along the last dimension, without missing values. For constant targets, their square or 1."""
    variance = (targets - targets.nanmean(-1, keepdim=True)).square().nanmean(-1)
    square = targets.square().nanmean(-1)
    constant = variance <= torch.finfo(variance.dtype).eps ** 1.5 * square
    return torch.where(constant, torch.where(square > 0, square, 1.0), variance)


@torch.no_grad()
def scale_to_data(model: ExactGP, proportions: Tensor | None = None) -> None:
    """Set lengthscales, amplitude, mean and noise from the data's spread. Frozen parameters are left alone.

    :param proportions: Those of the columns' lengthscales. By default they follow the columns' own spreads.
    """
    prior = training_prior(model)
    targets = model.train_targets.flatten(-len(prior.event_shape)).to(prior.mean)
    for module in model.modules():
        if isinstance(module, ConstantMean):
            _set(module, "constant", targets.nanmean(-1))
    for module in model.likelihood.modules():
        for name in ("noise", "task_noises"):
            _set(module, name, _NOISE_FRACTION * target_variance(targets).unsqueeze(-1))

    covariance = prior.lazy_covariance_matrix
    if not isinstance(covariance, LazyEvaluatedKernelTensor):
        return
    for kernel, x in with_inputs(covariance.kernel, covariance.x1):
        if kernel.has_lengthscale:
            _set(kernel, "lengthscale", _lengthscale(kernel, x, proportions))

    prior = training_prior(model)
    excess = (targets - prior.mean.flatten(-len(prior.event_shape))).square().nanmean(-1)
    variance = diagonal(prior.lazy_covariance_matrix).mean(-1)
    _amplify(covariance.kernel, torch.maximum(excess, target_variance(targets)) / variance)


def _children(module: torch.nn.Module) -> Iterator[Kernel]:
    for child in module.children():
        yield from [child] if isinstance(child, Kernel) else _children(child)


def with_inputs(kernel: Kernel, x: Tensor) -> Iterator[tuple[Kernel, Tensor]]:
    """The kernel and all inside it, each with the columns that it sees."""
    yield kernel, x
    for child in _children(kernel):
        # A ScaleKernel has already applied the active_dims of its base kernel.
        selects = child.active_dims is not None and not isinstance(kernel, ScaleKernel)
        yield from with_inputs(child, x.index_select(-1, child.active_dims) if selects else x)


def _lengthscale(kernel: Kernel, x: Tensor, proportions: Tensor | None) -> Tensor:
    spread = target_variance(x.mT.to(kernel.dtype)).unsqueeze(-2)
    if kernel.lengthscale.size(-1) != spread.size(-1):
        spread = spread.mean(-1, keepdim=True)
    elif proportions is not None and len(proportions) == x.size(-1) and (x != x[:1]).any():
        spread = proportions**2 * (x / proportions).var(0).mean()
    # These kernels divide by the number of features themselves.
    divides = isinstance(kernel, RecursiveKernel) and (kernel._SPHERE.is_averaged or kernel.constant_variance)
    return spread.sqrt() * (1.0 if divides else math.sqrt(x.size(-1)))


@torch.no_grad()
def natural_units(model: ExactGP, target_scale: float) -> dict[Tensor, Tensor | float]:
    """For the parameters that are measured in the data's units, a step that is neither tiny nor huge."""
    means = (module for module in model.modules() if isinstance(module, Mean))
    units: dict[Tensor, Tensor | float] = {each: target_scale for mean in means for each in mean.parameters()}
    if any("origin" in kernel._learnable for kernel in own_kernels(model)):
        covariance = training_prior(model).lazy_covariance_matrix
        is_lazy = isinstance(covariance, LazyEvaluatedKernelTensor)
        for kernel, x in with_inputs(covariance.kernel, covariance.x1) if is_lazy else ():
            if (origin := getattr(kernel, "raw_origin", None)) is not None:
                spread = target_variance(x.flatten(0, -2).mT.double()).sqrt()
                units[origin] = spread if len(spread) == origin.size(-1) else spread.mean()
    return units


def _amplify(kernel: Kernel, factor: Tensor) -> None:
    """Multiply the kernel by about ``factor``, through whichever of its parameters can."""
    if isinstance(kernel, ScaleKernel):
        _set(kernel, "outputscale", kernel.outputscale * factor)
        return
    for child in _children(kernel):
        _amplify(child, factor)

    powers: dict[str, float] = {}
    if isinstance(kernel, RecursiveKernel) and kernel._is_homogeneous:
        powers = {"bias_variance": 1, "lengthscale": -0.5}
    elif isinstance(kernel, DEKERKernel):
        powers = {"data_variance": 1, "data_mean": 0.5}
    for name, power in powers.items():
        _set(kernel, name, learnable_value(kernel, name) * factor[..., None, None] ** power)


def _set(module: Module, name: str, value: Tensor) -> None:
    """Set a learnable parameter as near to ``value`` as its shape and constraint allow."""
    raw = getattr(module, f"raw_{name}", None)
    if not isinstance(raw, torch.nn.Parameter) or not raw.requires_grad:
        return
    value = value.expand(torch.broadcast_shapes(value.shape, raw.shape))
    value = value.sum_to_size(raw.shape) * (raw.numel() / value.numel())
    constraint = getattr(module, f"raw_{name}_constraint", None)
    if constraint is not None:
        lower, upper = constraint
        margin = torch.minimum((upper - lower) / 100, lower.abs().nan_to_num(posinf=1.0))
        value = constraint.inverse_transform(value.clamp(lower + margin, upper - margin))
    raw.copy_(torch.where(value.isfinite(), value, raw))
