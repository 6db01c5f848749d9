"""Calibrated regression on a table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gpytorch.models import ExactGP
from numpy.typing import ArrayLike
from scipy.stats import norm
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, check_random_state
from typing_extensions import Self

from .._engine.policy import BY_SIZE_ALONE
from .._saved import Saved
from .._solvers.posterior import Spread
from .._support.checks import check_count, check_number, check_quantiles, deviations_of_interval
from .._support.memory import require_memory
from .._support.precision import full_precision
from .._support.reporting import NO_BARS
from ._base import check_device, fitting, named_relevances
from ._encoding import TableEncoding
from ._ensemble import Gaussian
from ._features import SoftValue, features_of
from ._hyperparameters import Settings, draw_subset
from ._kernels import KernelLike, detail_for
from ._outcomes import Outcomes, Residuals, shared_value
from ._routes import (
    FEW_ROWS,
    NEIGHBORS,
    Route,
    RoutePlan,
    Workload,
    check_large_table,
    check_matrix_free,
    check_subset,
)
from ._rows import Measurements, Observed
from ._standardizer import Standardizer, varies
from ._table import (
    Array,
    Column,
    Mask,
    read_amounts,
    read_groups,
    read_numbers,
    read_table,
    read_weights,
    split_targets,
)
from ._training import train
from ._transform_choice import TransformName, choose_transform
from ._trial import Prepared, best_trial


class InfiniteWidthRegressor(RegressorMixin, Saved, BaseEstimator):
    """Gaussian process regression with infinite-width kernels, calibrated by leave-one-out residuals.

    It encodes a table, fits each kernel by marginal likelihood in float64, and predicts from their weighted mixture.

    :param kernel: A GPyTorch kernel, a class or function that makes one from ``ard_num_dims``, or a list of those.
        They see standardised columns, and are copied. By default an NNGP, an NTK, a DEKER and a stationary NNGP.
    :param target_transform: ``"auto"`` takes any target, transforms it if that pays, and keeps to the target's
        bounds. The others are ``"log"``, ``"log1p"``, ``"sqrt"``, ``"box-cox"`` with a fitted power, and ``None``
        for Gaussian predictions. Predictions stay in the target's units.
    :param calibrate: Whether left-out errors scale each variance, and give the quantiles their shape.
    :param route: ``"exact"`` (Cholesky), ``"matrix_free"``, ``"sparse"`` or ``"neighbors"``. ``"auto"`` goes by size,
        and by whether near rows, or few inducing rows, predict as well as many do.
    :param subset_size: Hyperparameters are fitted on at most this many rows, or twice that with neighbours.
    :param num_inducing: The number of inducing rows on the sparse route. ``"auto"`` may take fewer.
    :param max_iter: The most iterations for each kernel.
    :param device: Where torch computes. Inputs and results are NumPy arrays regardless.
    :param progress: Whether to show progress bars.
    :param random_state: Draws the subset.

    :ivar route_: The route taken.
    :ivar weights_: Each kernel's weight.
    :ivar relevances_: Each column's fraction of the inverse lengthscales, by name.
    :ivar distrusted_rows_: The places of the training rows whose targets were too wild to count for much.
    :ivar target_power_: The power of the target that the GPs model: 1 if it is as given, and 0 for its logarithm.
    :ivar y_mean_: What is subtracted from the target, after any transform.
    :ivar y_scale_: What it is then divided by.
    :ivar n_iter_: The most iterations that a kernel took.
    :ivar estimators_: With several targets, a regressor for each. They have the other attributes.

    Example::

        regressor = InfiniteWidthRegressor().fit(x_train.numpy(), y_train.numpy())
        mean, std = regressor.predict(x_test.numpy(), return_std=True)
    """

    def __init__(
        self,
        kernel: KernelLike | Sequence[KernelLike] | None = None,
        *,
        target_transform: TransformName | None = "auto",
        calibrate: bool = True,
        route: Route = "auto",
        subset_size: int = 3000,
        num_inducing: int = 4000,
        max_iter: int = 200,
        device: str | torch.device = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kernel = kernel
        self.target_transform = target_transform
        self.calibrate = calibrate
        self.route = route
        self.subset_size = subset_size
        self.num_inducing = num_inducing
        self.max_iter = max_iter
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        noise_variance: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to an array or a DataFrame, and to one column of targets or several. A failure keeps an earlier fit.

        :param X: Rows x columns, which may hold text, dates and missing values.
        :param y: A target for each row, or rows x targets.
        :param sample_weight: A row of weight w has 1/w of the noise variance, and counts as w copies of it would.
        :param noise_variance: Each target's known noise, in its squared units. Further noise is still learned.
        :param groups: For each row, a name such as its patient's. Predictions are then for new groups.
        """
        with fitting(self):
            columns, targets = read_table(self, X, reset=True), split_targets(y)
            if len(targets) > 1:
                pairs = zip(targets, _one_for_each(noise_variance, len(targets)), strict=True)
                self.estimators_ = [clone(self).fit(X, each, sample_weight, noise, groups) for each, noise in pairs]
                self.n_iter_ = max(each.n_iter_ for each in self.estimators_)
                return self
            rows = len(columns[0].cells)
            target = read_numbers("The target y", y, rows)
            weights = read_weights(sample_weight, rows)
            known = read_amounts("noise_variance", 0.0 if noise_variance is None else noise_variance, rows)
            kept = np.flatnonzero(weights)
            observed = Observed(target[kept], weights[kept], known[kept], read_groups(groups, weights > 0))
            with full_precision(check_device(self.device)):
                is_distrusted = self._fit([each.select(kept) for each in columns], observed)
            self.distrusted_rows_ = kept[is_distrusted]
        return self

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
        t: float | None = None,
    ) -> Array | tuple[Array, Array]:
        """The means, and on request the standard deviations or the covariance matrix. Several targets come last.

        :param X: Rows with the columns that :meth:`fit` saw.
        :param return_std: Whether to return ``(mean, std)``.
        :param return_cov: Whether to return ``(mean, covariance)``.
        :param include_noise: Whether the spread is that of new observations, or of the function behind them.
        :param t: A time of gradient flow at learning rate 1, from 0 to ``math.inf``. Its spread is not calibrated.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or for return_cov. The first is the root of the second's diagonal.")
        if hasattr(self, "estimators_"):
            parts = [
                each.predict(X, return_std, return_cov, include_noise=include_noise, t=t) for each in self.estimators_
            ]
            return _stack(parts)
        spread: Spread = "variance" if return_std else "covariance" if return_cov else None
        check_is_fitted(self)
        if (outcomes := self._outcomes).transform is None:
            prediction = self._gaussian(X, spread, t)
            mean = outcomes.inverse(prediction.mean)
        else:
            prediction = self._gaussian(X, spread or "variance", t)
            mean = outcomes.mean(prediction.mean, prediction.spread(include_noise=True))
        if spread is None:
            return mean
        # Wild errors widen the spread, but have no say in the mean of a transformed target.
        noise = prediction.noise + np.square(outcomes.wild_std if t is None else 0.0)
        result = outcomes.spread(prediction.mean, prediction._replace(noise=noise).spread(include_noise))
        return mean, np.sqrt(result) if return_std else result

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike, *, include_noise: bool = True, t: float | None = None
    ) -> Array:
        """``rows x quantiles``, or ``rows x targets x quantiles``.

        ``X``, ``include_noise`` and ``t`` are as in :meth:`predict`.

        :param quantiles: Probabilities between 0 and 1.
        """
        return self._at_deviations(X, norm.ppf(np.atleast_1d(check_quantiles(quantiles))), include_noise, t)

    def predict_interval(
        self, X: ArrayLike, level: ArrayLike = 0.95, *, include_noise: bool = True, t: float | None = None
    ) -> tuple[Array, Array]:
        """The lower and the upper ends of central intervals.

        ``X``, ``include_noise`` and ``t`` are as in :meth:`predict`.

        :param level: The probability that an interval holds. A list of levels adds a last axis.
        """
        if (reach := deviations_of_interval(level)).ndim > 1:
            raise ValueError(f"level must be a number or a flat list of them; got {level!r}.")
        ends = self._at_deviations(X, np.concatenate([-reach, reach], axis=None), include_noise, t)
        lower, upper = np.split(ends, 2, axis=-1)
        return (lower, upper) if reach.ndim else (lower[..., 0], upper[..., 0])

    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        *,
        include_noise: bool = True,
        t: float | None = None,
    ) -> Array:
        """Joint draws at the rows of ``X``, as ``rows x n_samples``, or ``rows x targets x n_samples``.

        ``X``, ``include_noise`` and ``t`` are as in :meth:`predict`.

        :param n_samples: The number of draws.
        :param random_state: Their seed or generator.
        """
        n_samples, random = check_count("n_samples", n_samples), check_random_state(random_state)
        if hasattr(self, "estimators_"):
            parts = [each.sample_y(X, n_samples, random, include_noise=include_noise, t=t) for each in self.estimators_]
            return np.stack(parts, axis=1)
        prediction = self._gaussian(X, "covariance", t)
        mean, what = prediction.mean, f"Drawing {n_samples} samples at {len(prediction.mean)} rows"
        require_memory(6 * mean.nbytes * n_samples, torch.device("cpu"), what, "Lower n_samples.")
        values, vectors = np.linalg.eigh(covariance := prediction.spread(include_noise))
        std = np.sqrt(covariance.diagonal().clip(np.finfo(float).tiny))
        scores = vectors * np.sqrt(values.clip(0)) @ random.standard_normal((len(mean), n_samples)) / std[:, None]
        return self._outcomes.at_scores(mean, std, scores, is_shaped=include_noise and t is None)

    def standardize(self, X: ArrayLike) -> torch.Tensor:
        """The rows as :attr:`models_` take them.

        If ``target_power_`` is 1, their outputs times ``y_scale_``, plus ``y_mean_``, are targets.
        """
        device = self.model_.train_targets.device
        return torch.tensor(self._encoding(read_table(self, X, reset=False)), device=device)

    @property
    def models_(self) -> list[ExactGP]:
        """Each kernel's ``ExactGP``, on standardised data."""
        check_is_fitted(self)
        if hasattr(self, "estimators_"):
            raise AttributeError("With several targets, each regressor in estimators_ has its own models.")
        return [member.model for member in self._ensemble.members]

    @property
    def model_(self) -> ExactGP:
        """The model with the largest weight."""
        return self.models_[int(self.weights_.argmax())]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def _fit(self, columns: list[Column], observed: Observed) -> Mask:
        """Returns whether each row is distrusted."""
        random = check_random_state(self.random_state)
        prepared, plan = self._prepare(columns, observed, random)
        self._encoding, measured, self.route_ = prepared.encoding, prepared.measured, plan.route
        transform = choose_transform(self.target_transform, measured, prepared.guide, random)
        y, known = measured.y, measured.known
        z, known = (y, known) if transform is None else (transform(y), known * transform.slope(y) ** 2)
        self._target = target = Standardizer.of(SoftValue.of(z).softened(z))
        measured = measured._replace(y=target(z), known=known / target.scale / target.scale)
        atom = shared_value(y, measured.counts)
        ensemble, found, is_distrusted = train(prepared._replace(measured=measured), y == atom, plan)
        if observed.groups is not None:
            ensemble = replace(ensemble, repeats={})
        self._ensemble = ensemble if self.calibrate else replace(ensemble, factor=None)

        has_range = self.target_transform is not None and varies(y)
        self._outcomes = Outcomes.of(transform, y[~is_distrusted]) if has_range else Outcomes(None, None)
        if has_range and self.calibrate:
            mean, std = target.center + target.scale * found.mean, np.sqrt(found.variance)
            errors, counts = found.judged.errors / std, measured.counts[found.places]
            residuals = Residuals(y[found.places], mean, target.scale * std, errors, counts)
            self._outcomes = self._outcomes.calibrated(residuals, atom)
        if self.calibrate:
            self._outcomes = replace(self._outcomes, wild_std=float(target.scale * found.judged.wild_variance**0.5))

        self.relevances_, self.weights_ = named_relevances(self, self._encoding, found.relevances), ensemble.weights
        self.target_power_ = 1.0 if transform is None else transform.power
        self.y_mean_, self.y_scale_ = float(target.center), float(target.scale)
        self.n_iter_ = max(model.iterations for model in prepared.models)
        return is_distrusted[measured.of_table]

    def _prepare(
        self, columns: list[Column], observed: Observed, random: np.random.RandomState
    ) -> tuple[Prepared, RoutePlan]:
        subset_size, max_iter = check_count("subset_size", self.subset_size), check_count("max_iter", self.max_iter)
        inducing, device = check_count("num_inducing", self.num_inducing), check_device(self.device)
        check_large_table(self.route, self.kernel, columns, inducing, device)
        encoding = TableEncoding.of(columns, detail_for(self.kernel, len(columns)))
        measured = Measurements.of(encoding(columns), observed, encoding.even_features)
        settings = Settings(max_iter, self.progress, device, encoding.part_of_each_feature)
        rows, subset = len(measured.x), draw_subset(measured.groups, subset_size, random)
        chosen = Prepared.of(encoding, measured, subset, self.kernel, settings)
        check_subset(kernels := [model.kernel for model in chosen.models], len(subset), device)
        plan = (workload := Workload(kernels, rows, device)).plan(self.route, inducing)
        if plan.route == "matrix_free":
            for kernel in kernels:
                check_matrix_free(kernel, torch.tensor(measured.x[:2], device=device))
        elif rows > FEW_ROWS:
            chosen = (trial := best_trial(chosen, self.kernel)).prepared
            if self.route == "auto" and (plan.route != "exact" or device.type == "cpu"):
                plan = trial.best_plan(plan, workload, inducing)
        return chosen, plan

    def _gaussian(self, X: ArrayLike, spread: Spread, t: float | None) -> Gaussian:
        """Of the transformed target."""
        check_is_fitted(self)
        cells = self._encoding.cells(read_table(self, X, reset=False))
        if t is not None:
            t = t if np.ndim(t) == 0 and t == np.inf else check_number("t", t, allow_zero=True)
        if spread == "covariance":
            rows, centers = len(cells), len(self._ensemble.members[0].centers)
            centers = min(centers, NEIGHBORS * rows) if self.route_ == "neighbors" else centers
            needed = 8 * rows * ((2 * len(self.weights_) + 4) * rows + 4 * centers)
            require_memory(needed, torch.device("cpu"), f"The covariance of {rows} rows", "Use return_std=True.")
        x, trends = features_of(self._encoding.parts, cells), self._encoding.trends(cells) if spread else None
        with BY_SIZE_ALONE.on(), NO_BARS.on(not self.progress):
            mean, signal, noise = self._ensemble.predict(x, spread, t, trends)
        center, scale = self._target.center, self._target.scale
        return Gaussian(center + scale * mean, None if signal is None else signal * scale**2, noise * scale**2)

    def _at_deviations(self, X: ArrayLike, deviations: Array, include_noise: bool, t: float | None) -> Array:
        """The quantiles that have these normal scores."""
        if hasattr(self, "estimators_"):
            return np.stack([each._at_deviations(X, deviations, include_noise, t) for each in self.estimators_], axis=1)
        prediction = self._gaussian(X, "variance", t)
        std = np.sqrt(prediction.spread(include_noise))
        return self._outcomes.at_scores(prediction.mean, std, deviations, is_shaped=include_noise and t is None)


def _one_for_each(noise_variance: Any, targets: int) -> list[Any]:
    noises = split_targets(noise_variance) if np.ndim(noise_variance) > 1 else [noise_variance] * targets
    if len(noises) != targets:
        raise ValueError(f"noise_variance has {len(noises)} columns. Pass one, or one for each target.")
    return noises


def _stack(parts: list[Any]) -> Any:
    """Arrays, or pairs of them, along a new last axis."""
    if isinstance(parts[0], tuple):
        return tuple(np.stack(side, -1) for side in zip(*parts, strict=True))
    return np.stack(parts, -1)
