"""Predictions that stay exact at any size, and say when the precision does not suffice."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from gpytorch import settings
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._checks import rounding_remedy
from .._engine.operator import is_matrix_free
from .._engine.policy import CHOLESKY_SIZE
from .._first_order import first_order
from .._solvers.conjugate_gradients import ConjugateGradients, is_iterative
from .._solvers.lazy_covariance import LazyCovariance, Moments, chunk_size


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """GPyTorch's prediction, by Cholesky unless the user has chosen a solver or the kernel is matrix-free.

    Above 800 points GPyTorch's default is conjugate gradients at a tolerance that leaves the variances of these
    kernels tens of percents off.
    """

    _weights: Tensor | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warn_if_rounding_matters(self.train_prior_dist.lazy_covariance_matrix, self.lik_train_train_covar)

    def exact_prediction(self, *args: Any, **kwargs: Any) -> Any:
        with _cholesky_by_default():
            return super().exact_prediction(*args, **kwargs)

    @property
    def mean_cache(self) -> Tensor:
        return super().mean_cache if self._solver is None else self._iterative_weights()

    def exact_predictive_covar(self, test_test_covar: Any, test_train_covar: Any) -> LinearOperator:
        if settings.skip_posterior_variances.on() or (self._solver is None and not is_matrix_free(test_train_covar)):
            return super().exact_predictive_covar(test_test_covar, test_train_covar)

        solve = self._column_solver()
        test_shape = (*torch.broadcast_shapes(test_train_covar.shape[:-2], self.train_prior_dist.batch_shape), -1)
        prior_variance = test_test_covar.diagonal(dim1=-2, dim2=-1).expand(test_shape)
        size = chunk_size(prior_variance.shape[:-1].numel() * self.num_train)
        chunks = [test_train_covar[..., i : i + size, :] for i in range(0, max(1, prior_variance.size(-1)), size)]

        def variance() -> Tensor:
            columns = (to_dense(chunk).mT for chunk in chunks)
            explained = torch.cat([(each * solve(each)).sum(-2) for each in columns], dim=-1)
            return first_order(prior_variance - explained)

        def covariance() -> Tensor:
            explained = torch.cat([test_train_covar @ solve(to_dense(chunk).mT) for chunk in chunks], dim=-1)
            return first_order(to_dense(test_test_covar) - (explained + explained.mT) / 2)

        return LazyCovariance(prior_variance, Moments(variance, covariance))

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> Any:
        with _cholesky_by_default():
            return super().get_fantasy_strategy(*args, **kwargs)

    @functools.cached_property
    def _solver(self) -> ConjugateGradients | None:
        iterative = not self.train_labels.isnan().any() and is_iterative(self.lik_train_train_covar)
        return ConjugateGradients(self.lik_train_train_covar) if iterative else None

    def _iterative_weights(self) -> Tensor:
        assert self._solver is not None
        follow = settings.detach_test_caches.off()
        if self._weights is None or follow:
            residual = (self.train_labels - self.train_prior_dist.loc).unsqueeze(-1)
            weights = self._solver.solve_targets(residual, follow_covariance=follow).squeeze(-1)
            self._weights = weights.detach()
        return weights if follow else self._weights

    def _column_solver(self) -> Callable[[Tensor], Tensor]:
        follow = settings.detach_test_caches.off()
        if self._solver is not None:
            return functools.partial(self._solver.solve_kernel_columns, follow_covariance=follow)
        covariance = self.lik_train_train_covar if follow else self.lik_train_train_covar.evaluate_kernel().detach()
        return functools.partial(torch.cholesky_solve, input2=covariance.cholesky().to_dense())


def _cholesky_by_default() -> contextlib.AbstractContextManager[Any]:
    chosen = settings.max_cholesky_size.value() != CHOLESKY_SIZE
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
        remedy = rounding_remedy(variance.dtype)
        warnings.warn(
            f"In {variance.dtype}, rounding in a kernel with variances up to {variance.max().item():.3g} is "
            f"comparable to the observation noise, so predictive variances may be far off. {remedy}.",
            NumericalWarning,
            stacklevel=2,
        )
