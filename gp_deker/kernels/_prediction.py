"""GPyTorch's prediction on our posterior, which is exact at any size."""

import math
from typing import Any, NamedTuple

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DenseLinearOperator, ZeroLinearOperator
from torch import Tensor

from .._engine.matrix_free import is_matrix_free
from .._saved import saved_as
from .._solvers.conjugate_gradients import is_iterative
from .._solvers.lazy_covariance import LazyCovariance, LazyMoments, chunks
from .._solvers.posterior import CholeskyPosterior, IterativePosterior, Posterior, Spread
from .._support.checks import rounding_remedy
from .._support.lazy_kernels import diagonal, evaluate
from .._support.model_checks import missing_targets
from .._support.private_names import calling_model
from .._support.reporting import warn_numerical
from .._support.settings import SolverOptions

# Up to this many test rows, their whole covariance costs little more than their variances.
_MAX_EAGER_ROWS = 512


class _Conditioned(NamedTuple):
    #: ``None`` if the user has asked for GPyTorch's own iterative solver.
    posterior: Posterior | None
    #: Which training targets are left out, if any.
    missing: Tensor | None
    #: The settings that this is right for.
    settings: tuple[Any, ...]


@saved_as("prediction strategy")
class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Predicts by Cholesky, or by tight conjugate gradients if the kernel is matrix-free.

    GPyTorch's own solver is used only if the user's settings ask for it.
    """

    _kept: _Conditioned | None = None
    _CACHES = ("_kept",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warn_if_rounding_matters(self.train_prior_dist.lazy_covariance_matrix, self.lik_train_train_covar)

    def exact_prediction(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        options = SolverOptions.from_settings()
        posterior, missing, _ = self._condition(options)
        if posterior is None:
            return super().exact_prediction(*args, **kwargs)

        test_mean, prior, cross = self._test_prior(*args, **kwargs)
        is_large = is_matrix_free(cross) or cross.size(-2) > _MAX_EAGER_ROWS
        if missing is not None:
            cross = DenseLinearOperator(cross.to_dense() * ~missing.unsqueeze(-2))
        elif len(chunks(cross.size(-2), cross.batch_shape.numel() * cross.size(-1))) == 1:
            # The means and the variances then share one evaluation.
            cross = DenseLinearOperator(cross.to_dense())

        def predict(spread: Spread) -> Any:
            return posterior.predict(cross, prior, spread, options)

        if settings.skip_posterior_variances.on():
            return test_mean + predict(None).mean, ZeroLinearOperator(*prior.shape)
        if settings.trace_mode.on() or not (is_large or isinstance(posterior, IterativePosterior)):
            mean, covariance = predict("covariance")
            return test_mean + mean, DenseLinearOperator(covariance)
        mean = test_mean + predict(None).mean
        return mean, LazyCovariance(
            mean, LazyMoments(lambda: predict("variance").spread, lambda: predict("covariance").spread)
        )

    @property
    def mean_cache(self) -> Tensor:
        options = SolverOptions.from_settings()
        posterior = self._condition(options).posterior
        return super().mean_cache if posterior is None else posterior.weights(options)

    def get_fantasy_strategy(
        self, inputs: Any, targets: Tensor, full_inputs: Any, full_targets: Tensor, full_output: Any, **kwargs: Any
    ) -> "ExactPredictionStrategy":
        if self._condition(SolverOptions.from_settings()).posterior is None:
            return super().get_fantasy_strategy(inputs, targets, full_inputs, full_targets, full_output, **kwargs)
        # GPyTorch's update works on caches that this strategy does not keep, so the new model conditions afresh.
        return type(self)(full_inputs, full_output, full_targets, self.likelihood.get_fantasy_likelihood(**kwargs))

    def _test_prior(
        self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any = None
    ) -> tuple[Tensor, LinearOperator, LinearOperator]:
        if test_train_covar is None:
            # Before 1.15.2 GPyTorch passes the joint mean and covariance of the training and the test rows.
            joint, n = test_test_covar, self.num_train
            return test_mean[..., n:], joint[..., n:, n:].evaluate_kernel(), joint[..., n:, :n].evaluate_kernel()
        return test_mean, to_linear_operator(test_test_covar), to_linear_operator(test_train_covar)

    def _condition(self, options: SolverOptions) -> _Conditioned:
        """Kept between calls, unless gradients are to reach the training covariance."""
        # Inference tensors cannot take part in a later backward pass.
        current = (options, settings.observation_nan_policy.value(), torch.is_inference_mode_enabled())
        if settings.detach_test_caches.off() and torch.is_grad_enabled():
            return self._condition_afresh(options, current)
        if (kept := self._kept) is None or kept.settings != current:
            with torch.no_grad():
                kept = self._kept = self._condition_afresh(options, current)
        return kept

    def _condition_afresh(self, options: SolverOptions, current: tuple[Any, ...]) -> _Conditioned:
        marginal: MultivariateNormal = self.likelihood(self.train_prior_dist, self.train_inputs)
        covariance, residual = evaluate(marginal.lazy_covariance_matrix), self.train_labels - marginal.loc
        missing = missing_targets(self.train_labels)
        posterior: Posterior | None
        if missing is not None:
            # A missing target becomes an independent variable that is observed to be 0, and so changes nothing.
            observed = ~missing.unsqueeze(-1) & ~missing.unsqueeze(-2)
            masked = covariance.to_dense() * observed + missing.to(residual.dtype).diag_embed()
            posterior = CholeskyPosterior(DenseLinearOperator(masked), residual.masked_fill(missing, 0.0))
        elif is_iterative(covariance, options):
            posterior = IterativePosterior(covariance, residual)
        elif options.gpytorch_solver_above is not None and self.num_train > options.gpytorch_solver_above:
            posterior = None
        else:
            posterior = CholeskyPosterior(covariance, residual)
        return _Conditioned(posterior, missing, current)


def check_missing_targets_are_left_out() -> None:
    """GPyTorch's own prediction leaves a NaN target out of the means, but takes it as observed in the variances."""
    if settings.observation_nan_policy.value() == "ignore" or settings.skip_posterior_variances.on():
        return
    model = calling_model()
    if model is None or model.training or settings.prior_mode.on():
        return
    if not isinstance(model.prediction_strategy, ExactPredictionStrategy | None) and model.train_targets.isnan().any():
        raise ValueError(
            "model.train_targets holds NaN, and the model's covariance is not just one of gp_deker's kernels, bare or "
            "scaled. GPyTorch would then count those rows as observed, and give variances that are too small. Drop the "
            "rows; for several outputs, list the observed ones and multiply by an IndexKernel. The means alone are "
            "right: get them under gpytorch.settings.skip_posterior_variances()."
        )


def warn_if_rounding_matters(prior: LinearOperator, noisy: LinearOperator) -> None:
    """Warn if the rounding error of the training covariance is a tenth of its noise or more."""
    with torch.no_grad():
        # With Monte Carlo samples in its parameters, a kernel has more batch dimensions than its lazy matrix says.
        variance = diagonal(prior if prior.shape == noisy.shape else prior.expand(noisy.shape))
        if variance.numel() == 0:
            return
        noise = (diagonal(noisy) - variance).amin(-1)
        rounding = torch.finfo(variance.dtype).eps * math.sqrt(variance.size(-1)) * variance.amax(-1)
    if (rounding > 0.1 * noise).any():
        warn_numerical(
            f"In {variance.dtype}, rounding in a kernel with variances up to {variance.max().item():.3g} is "
            "comparable to the observation noise, so predictive variances may be far off. "
            f"{rounding_remedy(variance.dtype)}."
        )
