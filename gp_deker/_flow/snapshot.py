"""What gradient flow needs from a model, read at one moment and promoted to float64."""

from itertools import chain
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import InducingPointKernel, Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from linear_operator import LinearOperator, to_dense, to_linear_operator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._checks import Train, check_finite
from .._models import check_model, check_targets
from .._solvers.conjugate_gradients import exceeds_cholesky_size
from ..kernels._base import own_kernels, unscaled
from ..kernels._network import NetworkKernel


class _SelectedKernel(torch.nn.Module):
    """A kernel on inputs whose active columns are already selected."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor | LinearOperator:
        return self.kernel.forward(x1, x2, **params)


class Snapshot:
    """A model's data, noise and kernels. Later changes to the model do not reach it, but gradients flow back."""

    def __init__(self, model: ExactGP, train: Train, noise: Tensor | None) -> None:
        check_model(model)
        if len(model.train_inputs) != 1:
            raise TypeError(f"model takes {len(model.train_inputs)} input tensors. GradientFlow needs one: join them.")
        # As BoTorch's `posterior` does: in training mode an input transform would refit itself to the test inputs.
        self._model = model.eval() if hasattr(model, "input_transform") and model.training else model
        (inputs,) = model.train_inputs
        prior, covariance = self._read_prior(inputs)
        check_targets("model.train_targets", model.train_targets, prior.mean.shape, event_rank=1)
        self.dtype = torch.promote_types(prior.mean.dtype, covariance.dtype)
        self.features = covariance.x1.to(torch.float64, copy=True)
        self.residual = model.train_targets.double() - prior.mean.double()
        self.noise = _per_point(self.observation_noise(inputs) if noise is None else noise, self.features)

        self._kernel = _SelectedKernel(covariance.kernel)
        self._state = {
            name: tensor.to(torch.float64, copy=True)
            for name, tensor in chain(self._kernel.named_parameters(), self._kernel.named_buffers())
            if tensor.is_floating_point()
        }
        self._settings = [
            (type(module), name, value)
            for module in self._kernel.modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float) and name != "training"
        ] + [repr(self._kernel)]

        network = unscaled(covariance.kernel)
        self._prior_params: dict[str, str] = {}
        self._tangent_params: dict[str, str] = {}
        if isinstance(network, NetworkKernel):
            tangent = "ntk" if train == "all" else "readout" if network.residual else "nngp"
            self._prior_params, self._tangent_params = {"_network_output": "nngp"}, {"_network_output": tangent}
        elif train == "all":
            raise TypeError(
                f"train='all' needs an NNGPKernel or an NTKernel, bare or in a ScaleKernel; the model has a "
                f"{type(network).__name__}. Use train='readout', which takes any kernel."
            )

    @property
    def tangent_is_prior(self) -> bool:
        return self._tangent_params == self._prior_params

    @property
    def matrix_free(self) -> bool:
        unstored = any(kernel._is_matrix_free(self.features, self.features) for kernel in own_kernels(self._kernel))
        return unstored and exceeds_cholesky_size(self.features.size(-2))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that the training covariances depend on."""
        return self.features, self.noise, *self._state.values()

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def prior(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        """The covariance at initialisation."""
        return to_dense(self._evaluate(x1, x2, diag=diag, **self._prior_params))

    def tangent(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The kernel that drives training."""
        return to_dense(self._evaluate(x1, x2, **self._tangent_params))

    def training_operator(self, *, tangent: bool) -> LinearOperator:
        """G̃ or K̃."""
        params = self._tangent_params if tangent else self._prior_params
        return to_linear_operator(self._evaluate(self.features, self.features, **params)) + DiagLinearOperator(
            self.noise
        )

    def fingerprint(self) -> list[Any]:
        """Everything that the training covariances depend on, as values to compare."""
        return [*(tensor.detach() for tensor in self.tensors), self._settings, self._tangent_params]

    def read_test(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prior mean at test inputs, and those inputs as the kernel sees them."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor; got {type(x).__name__}. Convert it with torch.as_tensor.")
        (inputs,) = self._model.train_inputs
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        if x.dim() == 0 or x.size(-1) != inputs.size(-1):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but the model was trained on {inputs.size(-1)} features. Pass an "
                f"m x {inputs.size(-1)} tensor."
            )
        check_finite("x", x)
        if hasattr(self._model, "input_transform"):
            x = self._model.transform_inputs(x)
        prior, covariance = self._read_prior(x.to(torch.promote_types(x.dtype, inputs.dtype)))
        return prior.mean.to(torch.float64, copy=True), covariance.x1.to(torch.float64, copy=True)

    def observation_noise(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(x.shape[:-1], dtype=self.dtype)
        noisy = self._model.likelihood(MultivariateNormal(zeros, DiagLinearOperator(zeros)), x)
        return noisy.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).double()

    def _evaluate(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor | LinearOperator:
        return torch.func.functional_call(self._kernel, self._state, (x1, x2), params)

    def _read_prior(self, x: Tensor) -> tuple[MultivariateNormal, LazyEvaluatedKernelTensor]:
        with settings.lazily_evaluate_kernels(True):
            prior = self._model.forward(x)
        if isinstance(prior, MultitaskMultivariateNormal):
            raise TypeError(
                "GradientFlow does not take multitask models. For outputs that share a kernel, use a plain ExactGP "
                "with targets of shape (outputs, n)."
            )
        covariance = prior.lazy_covariance_matrix
        if not isinstance(covariance, LazyEvaluatedKernelTensor):
            raise TypeError(
                f"model.forward must use one kernel call as its covariance; got a {type(covariance).__name__}. "
                "Combine kernels as modules (k1 + k2), and call the result once."
            )
        if any(isinstance(module, InducingPointKernel) for module in covariance.kernel.modules()):
            raise TypeError("GradientFlow does not take an InducingPointKernel. Use a model with its base kernel.")
        return prior, covariance


def _per_point(noise: Tensor, features: Tensor) -> Tensor:
    points = features.size(-2)
    if noise.dim() and noise.size(-1) not in (1, points):
        raise ValueError(f"noise has shape {tuple(noise.shape)}. Pass a number, or one for each of {points} points.")
    return noise.to(features, copy=True).expand(*noise.shape[:-1], points)
