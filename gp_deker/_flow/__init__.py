"""The predictive distribution at any time of training."""

import math

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from .._saved import Saved
from .._solvers.lazy_covariance import LazyCovariance, LazyMoments
from .._support.autograd import first_order
from .._support.checks import Train, check_choice, check_finite, check_momentum, check_number
from .._support.model_checks import check_targets
from .dynamics import Dynamics, Forecast, Projection
from .eigenbasis import Decomposition, EigenDynamics
from .krylov import KrylovDynamics
from .model_reader import Inputs, observation_noise, read_inputs
from .schedule import Amount, Descent, Schedule, best_amount
from .snapshot import Snapshot


class GradientFlow(Saved):
    """What an ensemble of infinitely wide networks predicts while it trains on the loss ``Σ(f - y)²/(2n)``.

    This is the distribution of Lee et al. The mean, kernel, data and noise are read from the model, as in eval mode, at
    every call. One eigendecomposition serves all times, and is kept until one of those changes. A matrix-free kernel is
    not decomposed: each call runs Lanczos, and one run serves all the call's times. The work is done in float64,
    whatever the model's dtype.

    :param model: An ``ExactGP``. Targets of shape ``(outputs, n)`` share the kernel and its decomposition.
    :param train: ``"all"`` trains every layer, and needs an :class:`NNGPKernel`, an :class:`NTKernel` or a
        :class:`MonteCarloKernel`, bare or scaled. ``"readout"`` trains the last layer, takes any kernel, and without
        skip connections ends at the GP posterior.
    :param learning_rate: η. Continuous time enters only as ``η·t``.
    :param noise: The variance added to the training covariances, in place of the likelihood's: one number, or one
        for each training point. 0 gives noise-free training.
    :param momentum: As in ``torch.optim.SGD``. With it, training is counted in ``steps`` only.

    Example::

        flow = GradientFlow(model)
        predictive = model.likelihood(flow(x_test, t=100.0))
        best_time = flow.stopping_time(x_test, y_test)
    """

    _decomposition: Decomposition | None = None
    _krylov: KrylovDynamics | None = None
    _CACHES = "_decomposition", "_krylov"
    # The default also serves flows that were pickled without it.
    _momentum = 0.0

    def __init__(
        self,
        model: ExactGP,
        train: Train = "all",
        learning_rate: float = 1.0,
        noise: float | Tensor | None = None,
        *,
        momentum: float = 0.0,
    ) -> None:
        self._model, self._train, self._noise = model, check_choice("train", train, Train), _check_noise(noise)
        self.learning_rate, self.momentum = learning_rate, momentum
        # An unsupported model is refused here, and not at the first call.
        Snapshot(model, train, self._noise)

    @property
    def learning_rate(self) -> float:
        """η. Changing it keeps the decomposition."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learning_rate = check_number("learning_rate", value, allow_zero=False)

    @property
    def momentum(self) -> float:
        """μ. Changing it keeps the decomposition."""
        return self._momentum

    @momentum.setter
    def momentum(self, value: float) -> None:
        self._momentum = check_momentum(value)

    @property
    def max_learning_rate(self) -> float:
        """``2(1 + μ)n/λmax``: gradient descent is stable below this learning rate. Continuous time has no limit."""
        with torch.no_grad():
            dynamics = self._dynamics()
            return self._descent(dynamics).stability_limit(dynamics.eigenvalue_range[1])

    @property
    def error_estimate(self) -> float:
        """Lanczos's relative error in what has been read of the latest call, or 0 if the kernel is dense.

        It is the last change of the weights in the kernel's norm, and usually far above the error that is left.
        """
        return 0.0 if self._krylov is None else self._krylov.error_estimate

    def __call__(self, x: Tensor, t: Amount | None = None, *, steps: Amount | None = None) -> MultivariateNormal:
        """The latent distribution at ``x``. Reading only its mean or variance builds no test x test matrix.

        :param x: The test inputs, as the model takes them.
        :param t: A time of gradient flow from 0 to ``math.inf``, or a 1-D tensor of them, which becomes the leading
            batch dimension.
        :param steps: In place of ``t``, a number of full-batch gradient descent steps, or a 1-D tensor of them.
        """
        dynamics = self._dynamics()
        return self._predict(dynamics, read_inputs(self._model, x), t, steps)

    def test_loss(self, x: Tensor, y: Tensor, t: Amount | None = None, *, steps: Amount | None = None) -> Tensor:
        """The expectation of ``Σ(f(x) - y)²/(2m)`` over the ensemble, for each amount of training and each output.

        :param x: m held-out inputs.
        :param y: Their targets.
        :param t: As in a call, and so is ``steps``.
        """
        dynamics = self._dynamics()
        return _expected_loss(self._predict(dynamics, self._read_held_out(x, y), t, steps), y)

    def train_loss(self, t: Amount | None = None, *, steps: Amount | None = None) -> Tensor:
        """:meth:`test_loss` on the training data, at ``t`` or after ``steps``."""
        dynamics = self._dynamics()
        snapshot = dynamics.snapshot
        latent = self._predict(dynamics, Inputs(snapshot.features, snapshot.prior_mean), t, steps)
        return _expected_loss(latent, snapshot.targets)

    @torch.no_grad()
    def stopping_time(
        self, x: Tensor, y: Tensor, *, noise: float | Tensor | None = None, discrete: bool = False
    ) -> float:
        """The time that maximises the predictive log-likelihood of held-out data, summed over points and outputs.

        It is ``math.inf`` if training to the end is as good as any earlier time.

        :param x: The held-out inputs.
        :param y: Their targets.
        :param noise: The held-out points' noise variance. By default the likelihood's.
        :param discrete: Whether to count steps of gradient descent. Momentum needs that.
        """
        if self.momentum and not discrete:
            raise ValueError("Training with momentum has no continuous time. Pass discrete=True to count steps.")
        dynamics = self._dynamics()
        features, prior_mean = self._read_held_out(x, y)
        held_out_noise = _check_noise(noise)
        if held_out_noise is None:
            if isinstance(self._model.likelihood, FixedNoiseGaussianLikelihood):
                raise ValueError("The likelihood knows the noise of its training points only. Pass noise=... for x.")
            held_out_noise = observation_noise(self._model, x[:, None] if x.dim() == 1 else x, dynamics.snapshot.dtype)
        projection = Projection(dynamics, features, features.size(-2))

        def losses(amounts: Tensor) -> Tensor:
            schedule = self._schedule(dynamics, *((None, amounts.round()) if discrete else (amounts, None)))
            error = (y - prior_mean).unsqueeze(-2) - projection.mean_change(dynamics.weights(schedule))
            variance = projection.variance(schedule) + torch.atleast_1d(held_out_noise).to(error).unsqueeze(-2)
            variance = variance.clamp_min(torch.finfo(variance.dtype).tiny)
            return (error.square() / variance + variance.log()).movedim(-2, 0).flatten(1).sum(-1)

        amount = best_amount(losses, self._descent(dynamics), dynamics.eigenvalue_range, tolerance=1e-9 * y.numel())
        return round(amount) if discrete and amount < math.inf else amount

    def _dynamics(self) -> Dynamics:
        snapshot = Snapshot(self._model, self._train, self._noise)
        if snapshot.matrix_free:
            krylov = KrylovDynamics(snapshot)
            self._decomposition, self._krylov = None, krylov
            return krylov
        dynamics = EigenDynamics(snapshot, self._decomposition)
        self._decomposition, self._krylov = dynamics.decomposition, None
        return dynamics

    def _schedule(self, dynamics: Dynamics, t: Amount | None, steps: Amount | None) -> Schedule:
        device = dynamics.snapshot.features.device
        return Schedule.parse(t, steps, self._descent(dynamics), device, lambda: dynamics.eigenvalue_range[1])

    def _descent(self, dynamics: Dynamics) -> Descent:
        return Descent(self.learning_rate, self.momentum, dynamics.points)

    def _predict(self, dynamics: Dynamics, test: Inputs, t: Amount | None, steps: Amount | None) -> MultivariateNormal:
        schedule = self._schedule(dynamics, t, steps)
        forecast = Forecast(dynamics, test.features, schedule)
        mean = test.prior_mean.unsqueeze(-2) + first_order(forecast.mean_change())
        batch_rank = mean.dim() - 2

        def amounts_first(result: Tensor, event_rank: int) -> Tensor:
            result = result[(None,) * (batch_rank + 1 + event_rank - result.dim())].movedim(batch_rank, 0)
            return result[0] if schedule.scalar else result

        moments = LazyMoments(
            lambda: amounts_first(forecast.variance(), 1), lambda: amounts_first(forecast.covariance(), 2)
        )
        mean = amounts_first(mean, 1).to(dynamics.snapshot.dtype).contiguous()
        return MultivariateNormal(mean, LazyCovariance(mean, moments))

    def _read_held_out(self, x: Tensor, y: Tensor) -> Inputs:
        if not isinstance(y, Tensor):
            raise TypeError(f"y must be a tensor; got {type(y).__name__}. Convert it with torch.as_tensor.")
        check_finite("y", y)
        inputs = read_inputs(self._model, x)
        check_targets("y", y, inputs.prior_mean.shape, event_rank=1)
        return inputs


def _expected_loss(latent: MultivariateNormal, targets: Tensor) -> Tensor:
    variance = latent.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
    return ((latent.mean - targets).square() + variance).mean(-1) / 2


def _check_noise(noise: float | Tensor | None) -> Tensor | None:
    if noise is None:
        return None
    if not isinstance(noise, Tensor):
        return torch.tensor(check_number("noise", noise, allow_zero=True), dtype=torch.float64)
    if not ((noise >= 0) & noise.isfinite()).all():
        raise ValueError(f"noise must hold finite variances ≥ 0; got values from {noise.min()} to {noise.max()}.")
    return noise
