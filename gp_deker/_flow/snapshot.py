"""What gradient flow needs from a model, copied at one moment and promoted to float64."""

import copy
from typing import Any, Protocol, runtime_checkable

import torch
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._support.autograd import refuse_forward_mode
from .._support.checks import Train
from .._support.lazy_kernels import diagonal, evaluate, unscaled
from .._support.model_checks import check_targets, missing_targets
from .._support.settings import SolverOptions
from .._support.threads import GLOBAL_STATE_LOCK
from ..kernels._base import own_kernels
from .model_reader import Inputs, observation_noise, training_prior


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


class Snapshot:
    """A model's data, noise and kernels. Later changes to the model do not reach it, but gradients flow back."""

    def __init__(self, model: ExactGP, train: Train, noise: Tensor | None) -> None:
        prior = training_prior(model)
        covariance = prior.lazy_covariance_matrix
        check_targets("model.train_targets", model.train_targets, prior.mean.shape, event_rank=1)
        self.dtype = torch.promote_types(prior.mean.dtype, covariance.dtype)

        features, prior_mean = Inputs.of(prior)
        noise = observation_noise(model, model.train_inputs[0], self.dtype) if noise is None else noise
        noise = _per_point(noise, features)
        missing = missing_targets(model.train_targets)
        observed = slice(None) if missing is None else ~missing
        if missing is not None and missing.all():
            raise ValueError("Every training point of model has a missing target. GradientFlow needs one without.")
        self.features, self.noise = features[..., observed, :], noise[..., observed]
        self.prior_mean, self.targets = prior_mean[..., observed], model.train_targets[..., observed].clone()

        with GLOBAL_STATE_LOCK:
            self._kernel_tensors = _float64_copies(covariance.kernel)
            self._prior, self._tangent = self._copy_kernels(covariance.kernel, train)
        self._params, self._train = covariance.params, train
        refuse_forward_mode(*self.tensors)

    @property
    def residual(self) -> Tensor:
        return self.targets.double() - self.prior_mean

    @property
    def tangent_is_prior(self) -> bool:
        return self._tangent is self._prior

    @property
    def matrix_free(self) -> bool:
        batch, rows = self.features.shape[:-2].numel(), self.features.size(-2)
        unstored = any(kernel._is_matrix_free(batch, rows, rows, self.features) for kernel in own_kernels(self._prior))
        return unstored and rows > SolverOptions.from_settings().cholesky_size

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that the training covariances depend on."""
        return self.features, self.noise, *self._kernel_tensors.values()

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def prior(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The covariance at initialisation."""
        return evaluate(self._lazy(self._prior, x1, x2)).to_dense()

    def prior_variance(self, x: Tensor) -> Tensor:
        return diagonal(self._lazy(self._prior, x, x))

    def tangent(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The kernel that drives training."""
        return evaluate(self._lazy(self._tangent, x1, x2)).to_dense()

    def training_operator(self, *, tangent: bool) -> LinearOperator:
        """G̃ or K̃."""
        lazy = self._lazy(self._tangent if tangent else self._prior, self.features, self.features)
        return evaluate(lazy) + DiagLinearOperator(self.noise)

    def fingerprint(self) -> list[Any]:
        """Everything that the training covariances depend on, as values to compare."""
        numbers = [
            (type(module), name, value)
            for module in self._prior.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float)
        ]
        tensors = (tensor.detach() for tensor in self.tensors)
        return [*tensors, *self._params.values(), numbers, repr(self._prior), self._train]

    def _lazy(self, kernel: Kernel, x1: Tensor, x2: Tensor) -> LazyEvaluatedKernelTensor:
        # The model has selected the active columns already, so the kernel must not be called on these again.
        return LazyEvaluatedKernelTensor(x1, x2, kernel=kernel, **self._params)

    def _copy_kernels(self, kernel: Kernel, train: Train) -> tuple[Kernel, Kernel]:
        """The prior and the tangent kernel, under any ``ScaleKernel`` that the model's has."""

        def copy_of(original: Kernel, replacements: dict[int, Kernel]) -> Kernel:
            return copy.deepcopy(original, {**self._kernel_tensors, **replacements}).eval()

        base = unscaled(kernel).base
        if isinstance(base, TrainableKernel):
            network = copy_of(base, {})
            prior, tangent = copy_of(kernel, {id(base): network._prior_kernel()}), network._tangent_kernel(train)
            return prior, prior if tangent is None else copy_of(kernel, {id(base): tangent})
        if train == "all":
            raise TypeError(
                f"train='all' needs an NNGPKernel, an NTKernel or a MonteCarloKernel, bare or in a ScaleKernel; the "
                f"model has a {type(base).__name__}. Use train='readout', which takes any kernel."
            )
        prior = copy_of(kernel, {})
        return prior, prior


def _float64_copies(kernel: Kernel) -> dict[int, Tensor]:
    """Of each tensor in the kernel, by the original's identity, which is how ``deepcopy`` looks them up."""
    attributes = (value for module in kernel.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return {
        id(tensor): tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for tensor in (*kernel.parameters(), *kernel.buffers(), *attributes)
    }


def _per_point(noise: Tensor, features: Tensor) -> Tensor:
    points = features.size(-2)
    if noise.dim() and noise.size(-1) not in (1, points):
        raise ValueError(f"noise has shape {tuple(noise.shape)}. Pass a number, or one for each of {points} points.")
    return noise.to(features, copy=True).expand(*noise.shape[:-1], points)
