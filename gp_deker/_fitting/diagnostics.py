"""Signs that a finished fit is not to be trusted. The model is in training mode."""

import math

import torch
from gpytorch.kernels import InducingPointKernel
from gpytorch.models import ExactGP
from torch import Tensor

from .._support.checks import rounding_remedy
from .._support.lazy_kernels import diagonal
from .._support.reporting import warn_numerical
from .._support.threads import GLOBAL_STATE_LOCK
from .likelihood import training_prior
from .start import target_variance


def calls_everything_noise(model: ExactGP, log_likelihood: float) -> bool:
    prior = training_prior(model)
    residual = (model.train_targets - prior.mean).flatten(-len(prior.event_shape))
    if residual.size(-1) < 3:
        return False
    variance = target_variance(residual)
    # A kernel can also imitate noise, and then scores what independent points score.
    independent = -(residual.size(-1) * (2 * math.pi * math.e * variance).log() / 2).sum()
    # Where noise is uneven, as in Dirichlet classification, the quiet points carry the signal.
    too_noisy = _signal_and_noise(model)[1].amin(-1) > 0.9 * variance
    return bool(too_noisy.any() or abs(log_likelihood - independent) < 0.01)


def warn_if_inducing_points_round(model: ExactGP) -> None:
    """GPyTorch predicts from inducing points by a Woodbury formula that cancels, and gives their kernel no say."""
    if not any(isinstance(module, InducingPointKernel) for module in model.modules()):
        return
    signal, noise = _signal_and_noise(model)
    rounding = torch.finfo(signal.dtype).eps * (signal / noise).sum(-1) * signal.amax(-1)
    # A posterior variance is a small fraction of the noise, so an error far below the noise spoils it.
    if (rounding > 0.1 * noise.amin(-1)).any():
        warn_numerical(
            f"In {signal.dtype}, GPyTorch's predictions from inducing points round by up to {rounding.max():.1g} for "
            f"this model, whose noise is {noise.min():.1g}. Variances may be far off, or negative. "
            f"{rounding_remedy(signal.dtype)}."
        )


def _signal_and_noise(model: ExactGP) -> tuple[Tensor, Tensor]:
    """The variances of both at each training target."""
    prior = training_prior(model)
    with GLOBAL_STATE_LOCK:
        marginal = model.likelihood(prior, *model.train_inputs)
    signal = diagonal(prior.lazy_covariance_matrix)
    return signal, diagonal(marginal.lazy_covariance_matrix) - signal
