"""Calibrated regression on a table."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from gpytorch.models import ExactGP
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted, check_random_state
from tqdm.auto import tqdm

from .._checks import check_count, check_number
from .._engine.policy import choosing_by_size
from .._memory import require_memory
from .._posterior import Spread
from .._progress import allowing_bars
from ..metrics import _half_width
from ._base import SavedEstimator, check_device, keeping_earlier_fit
from ._ensemble import Ensemble
from ._kernels import KernelLike, build_kernels
from ._member import Member
from ._repeats import MergedRows
from ._routes import Route, check_matrix_free, check_subset, choose_route
from ._table import Array, Standardizer, is_wide, read_features, read_targets


class InfiniteWidthRegressor(RegressorMixin, SavedEstimator):
    """Gaussian process regression with infinite-width kernels, calibrated by leave-one-out residuals.

    It standardises the data, fits each kernel by marginal likelihood in float64, and predicts with the mean and
    covariance of their weighted mixture.

    :param kernel: A GPyTorch kernel, a class or function that makes one from ``ard_num_dims``, or a list of those.
        They see standardised columns, and are copied. By default an NNGP, an NTK and a DEKER.
    :param calibrate: Whether to scale each variance by the leave-one-out residuals of nearby rows.
    :param route: ``"exact"`` (Cholesky), ``"matrix_free"``, ``"sparse"``, or ``"auto"`` to go by size.
    :param subset_size: Hyperparameters are fitted on at most this many rows. Predictions use all.
    :param num_inducing: The number of inducing rows on the sparse route.
    :param max_iter: The most iterations for each kernel.
    :param device: Where torch computes. Inputs and results are NumPy arrays regardless.
    :param progress: Whether to show progress bars.
    :param random_state: Draws the subset.

    :ivar route_: The route taken.
    :ivar weights_: Each kernel's weight.
    :ivar models_: Each kernel's ``ExactGP``, on standardised data.
    :ivar relevances_: Each column's fraction of the inverse lengthscales, by name.
    :ivar n_iter_: The most iterations that a kernel took.

    Example::

        regressor = InfiniteWidthRegressor().fit(X, y)
        mean, std = regressor.predict(X_new, return_std=True)
    """

    _FORMAT, _NOUN = 2, "regressor"

    def __init__(
        self,
        kernel: KernelLike | Sequence[KernelLike] | None = None,
        *,
        calibrate: bool = True,
        route: Route = "auto",
        subset_size: int = 2000,
        num_inducing: int = 4000,
        max_iter: int = 200,
        device: str | torch.device = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kernel = kernel
        self.calibrate = calibrate
        self.route = route
        self.subset_size = subset_size
        self.num_inducing = num_inducing
        self.max_iter = max_iter
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to an array or a DataFrame of numbers and booleans. If that fails, an earlier fit is kept."""
        with keeping_earlier_fit(self), torch.inference_mode(False), choosing_by_size(), allowing_bars(self.progress):
            x = read_features(self, X, reset=True)
            self._fit(x, read_targets(y, x))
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
        """The means, and on request the standard deviations or the covariance matrix.

        :param include_noise: Whether the spread is that of new observations, or of the function behind them.
        :param t: A time of gradient flow at learning rate 1, from 0 to ``math.inf``. Its spread is not calibrated.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or for return_cov. The first is the root of the second's diagonal.")
        check_is_fitted(self)
        x = self._features(read_features(self, X, reset=False))
        if t is not None:
            t = t if np.ndim(t) == 0 and t == np.inf else check_number("t", t, allow_zero=True)
            if self.route_ == "sparse":
                raise ValueError("The sparse route has no training time. Fit with route='exact' or 'matrix_free'.")
        if return_cov:
            needed = 8 * len(x) * ((2 * len(self.weights_) + 4) * len(x) + 4 * len(self._ensemble.members[0].centers))
            require_memory(needed, torch.device("cpu"), f"The covariance of {len(x)} rows", "Use return_std=True.")

        spread: Spread = "variance" if return_std else "covariance" if return_cov else None
        with choosing_by_size(), allowing_bars(self.progress):
            mean, result = self._ensemble.predict(x, spread, include_noise, t)
        mean, scale = self._target.center + self._target.scale * mean, self._target.scale
        if result is None:
            return mean
        return mean, np.sqrt(result) * scale if return_std else result * scale**2

    def predict_interval(
        self, X: ArrayLike, level: float = 0.95, *, include_noise: bool = True, t: float | None = None
    ) -> tuple[Array, Array]:
        """The lower and upper ends of central intervals that hold this fraction of the probability."""
        reach = _half_width(level)
        mean, std = self.predict(X, return_std=True, include_noise=include_noise, t=t)
        return mean - reach * std, mean + reach * std

    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        *,
        include_noise: bool = True,
        t: float | None = None,
    ) -> Array:
        """Joint draws at the rows of ``X``, as ``rows x n_samples``."""
        n_samples = check_count("n_samples", n_samples)
        mean, covariance = self.predict(X, return_cov=True, include_noise=include_noise, t=t)
        what = f"{n_samples} samples at {len(mean)} rows"
        require_memory(3 * mean.nbytes * n_samples, torch.device("cpu"), f"Drawing {what}", "Lower n_samples.")
        values, vectors = np.linalg.eigh(covariance)
        draws = check_random_state(random_state).standard_normal((len(mean), n_samples))
        return mean[:, None] + vectors * np.sqrt(values.clip(0)) @ draws

    def standardize(self, X: ArrayLike) -> torch.Tensor:
        """The rows as :attr:`models_` take them. Their outputs times ``y_scale_``, plus ``y_mean_``, are targets."""
        check_is_fitted(self)
        x = self._features(read_features(self, X, reset=False))
        return torch.tensor(x, device=self.model_.train_targets.device)

    @property
    def models_(self) -> list[ExactGP]:
        check_is_fitted(self)
        return [member.model for member in self._ensemble.members]

    @property
    def model_(self) -> ExactGP:
        """The model with the largest weight."""
        return self.models_[int(self.weights_.argmax())]

    def _fit(self, x: Array, y: Array) -> None:
        subset_size, max_iter = check_count("subset_size", self.subset_size), check_count("max_iter", self.max_iter)
        inducing, device = check_count("num_inducing", self.num_inducing), check_device(self.device)
        # Around their mean the rows sum to zero. In a wide table each target would then follow exactly from the others.
        wide = is_wide(len(np.unique(x, axis=0)), x.shape[1])
        self._features, self._target = Standardizer.of(x, by_median=wide), Standardizer.of(y)
        rows = MergedRows.of(self._features(x), self._target(y))
        subset = np.sort(check_random_state(self.random_state).permutation(len(rows.x))[:subset_size])

        kernels = build_kernels(self.kernel, len(subset), x.shape[1])
        self.route_ = choose_route(self.route, kernels, len(rows.x), inducing, device)
        check_subset(kernels, len(subset), device)
        members = [Member(kernel, rows, device) for kernel in kernels]
        if self.route_ == "matrix_free":
            for member in members:
                check_matrix_free(member.kernel, member.model.train_inputs[0])

        # A user's kernel may start from values that they chose.
        chosen = self.kernel is not None
        self.n_iter_ = 0
        for member in tqdm(members, desc=f"{self.route_} route, kernels", disable=not self.progress):
            self.n_iter_ = max(self.n_iter_, member.fit(subset, max_iter, self.progress, try_own_start=chosen))
            member.condition(self.route_, inducing)

        self._ensemble = Ensemble(members, rows, self._features.varies, self.calibrate)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(x.shape[1])])
        self.relevances_ = dict(zip(names, self._ensemble.relevances.tolist(), strict=True))
        self.weights_ = self._ensemble.weights
        self.y_mean_, self.y_scale_ = float(self._target.center), float(self._target.scale)
