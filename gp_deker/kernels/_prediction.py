"""Predictions that stay exact at any size, and say when the precision does not suffice."""

import contextlib
import math
import warnings
from typing import Any

import torch
from gpytorch import settings
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.utils.warnings import NumericalWarning

_DEFAULT_MAX_CHOLESKY_SIZE = 800


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """GPyTorch's prediction, by Cholesky unless the user has chosen a solver.

    Above 800 points GPyTorch's default is conjugate gradients at a tolerance that leaves the variances of these
    kernels tens of percents off.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warn_if_rounding_matters(self.train_prior_dist.lazy_covariance_matrix, self.lik_train_train_covar)

    def exact_prediction(self, *args: Any, **kwargs: Any) -> Any:
        with _cholesky_by_default():
            return super().exact_prediction(*args, **kwargs)

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> Any:
        with _cholesky_by_default():
            return super().get_fantasy_strategy(*args, **kwargs)


def _cholesky_by_default() -> contextlib.AbstractContextManager[Any]:
    chosen = settings.max_cholesky_size.value() != _DEFAULT_MAX_CHOLESKY_SIZE
    if chosen or not settings.fast_computations.solves.is_default():
        return contextlib.nullcontext()
    return settings.max_cholesky_size(math.inf)


def warn_if_rounding_matters(prior: LinearOperator, noisy: LinearOperator) -> None:
    """Warn if the rounding error of the training covariance is a tenth of its noise or more."""
    with torch.no_grad():
        variance = prior.diagonal(dim1=-2, dim2=-1)
        if variance.numel() == 0:
            return
        noise = (noisy.diagonal(dim1=-2, dim2=-1) - variance).amin(-1)
        rounding = torch.finfo(variance.dtype).eps * math.sqrt(variance.size(-1)) * variance.amax(-1)
    if (rounding > 0.1 * noise).any():
        remedy = "Raise the noise" if variance.dtype == torch.float64 else "Call model.double(), or raise the noise"
        warnings.warn(
            f"In {variance.dtype}, rounding in a kernel with variances up to {variance.max().item():.3g} is "
            f"comparable to the observation noise, so predictive variances may be far off. {remedy}.",
            NumericalWarning,
            stacklevel=2,
        )
