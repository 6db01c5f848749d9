"""Reading a user's model in eval mode, without changing it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import InducingPointKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._support.checks import check_finite
from .._support.model_checks import check_model
from .._support.threads import GLOBAL_STATE_LOCK


class Inputs(NamedTuple):
    """Some inputs as the model's kernel sees them, and the prior mean there. Both are copies, in float64."""

    features: Tensor
    prior_mean: Tensor

    @classmethod
    def of(cls, prior: MultivariateNormal) -> "Inputs":
        features = prior.lazy_covariance_matrix.x1
        return cls(features.to(torch.float64, copy=True), prior.mean.to(torch.float64, copy=True))


def training_prior(model: ExactGP) -> MultivariateNormal:
    """The prior at the training inputs. Its covariance is one kernel call that has not been evaluated."""
    check_model(model, "GradientFlow")
    if len(model.train_inputs) != 1:
        raise TypeError(f"model takes {len(model.train_inputs)} input tensors. GradientFlow needs one: join them.")
    if hasattr(model, "input_transform") and model.training:
        # As in BoTorch's `posterior`: this is what moves the training inputs through the transform.
        model.eval()
    with _as_in_prediction(model):
        return _prior(model, *model.train_inputs)


def read_inputs(model: ExactGP, x: Tensor) -> Inputs:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {type(x).__name__}. Convert it with torch.as_tensor.")
    (inputs,) = model.train_inputs
    x = x.unsqueeze(-1) if x.dim() == 1 else x
    if x.dim() == 0 or x.size(-1) != inputs.size(-1):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but the model was trained on {inputs.size(-1)} features. Pass an "
            f"m x {inputs.size(-1)} tensor."
        )
    check_finite("x", x)
    with _as_in_prediction(model):
        x = model.transform_inputs(x) if hasattr(model, "input_transform") else x
        return Inputs.of(_prior(model, x.to(torch.promote_types(x.dtype, inputs.dtype))))


def observation_noise(model: ExactGP, x: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = x.new_zeros(x.shape[:-1], dtype=dtype)
    with _as_in_prediction(model):
        noisy = model.likelihood(MultivariateNormal(zeros, DiagLinearOperator(zeros)), x)
        return noisy.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).double()


@contextlib.contextmanager
def _as_in_prediction(model: ExactGP) -> Iterator[None]:
    """In training mode, batch normalisation and its like would refit themselves to whatever inputs they are given."""
    with GLOBAL_STATE_LOCK, contextlib.ExitStack() as restore:
        # The flags are set directly, since `eval` and `train` would also clear the model's caches.
        for module in model.modules():
            if module.training:
                restore.callback(setattr, module, "training", True)
                module.training = False
        # An evaluated covariance would not tell its kernel, and no argument asks GPyTorch for a lazy one.
        if settings.lazily_evaluate_kernels.off():
            restore.enter_context(settings.lazily_evaluate_kernels(True))
        yield


def _prior(model: ExactGP, x: Tensor) -> MultivariateNormal:
    prior = model.forward(x)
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
    return prior
