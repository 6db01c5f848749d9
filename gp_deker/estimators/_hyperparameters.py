"""How both estimators learn a kernel, the relevance of each column, and the noise."""

import math
import warnings
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError, NotPSDError
from scipy.optimize import Bounds
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from tqdm.auto import tqdm

from .._fitting.coordinates import Coordinates, Vector
from .._fitting.likelihood import NUMERICAL_FAILURES, exact_log_density, log_priors
from .._fitting.optimize import searching
from .._fitting.search import Patience, Search
from .._fitting.start import scale_to_data
from .._solvers.neighbors import NeighborSearch
from .._solvers.posterior import JITTER_TRIES
from .._support.lazy_kernels import active_part, gram_matrices, unscaled
from ._kernels import active_features, relevances, with_lengthscales
from ._model import TabularGP
from ._routes import BLOCKS, NEIGHBORS, set_matrix_free
from ._rows import DistinctRows, Noise
from ._table import Array, Places

# The likelihood is that of separate blocks of rows, once there are more than this.
_BLOCK_SIZE = 480
# The log lengthscales have a Student-t prior around a common centre. Its tails let a few columns stand out of hundreds.
_PRIOR_SCALE, _PRIOR_FREEDOM = 0.5, 4.0
# Beside the typical one. Below it, rows that differ only there would be parallel to within rounding, which is slow.
_LEAST_RELEVANCE = 0.01
_START_NOISE = 0.2


class Settings(NamedTuple):
    max_iter: int
    progress: bool
    device: torch.device
    #: A number for each feature. Those with the same number share a lengthscale.
    parts: Places
    #: The least variance, beside the targets' 1.
    noise_floor: float = 1e-6


class KernelFit(gpytorch.Module):
    """A kernel, and two variances of noise: each measurement's own, and that which the rows of a group share."""

    def __init__(self, kernel: ScaleKernel, settings: Settings) -> None:
        super().__init__()
        self.kernel, self.settings, self.iterations, self._is_started = kernel, settings, 0, False
        #: Minus the last fit's log posterior, for each row.
        self.loss = math.inf
        self.raw_centre, self.raw_noise = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(2))
        self.register_constraint("raw_noise", GreaterThan(settings.noise_floor))
        self.to(settings.device, torch.float64)
        self._active, self._has_groups = active_features(kernel, len(settings.parts)), False
        self._scaled, parts = with_lengthscales(kernel, len(self._active)), settings.parts[self._active.cpu().numpy()]
        _, self._first_features, self._parts = np.unique(parts, return_index=True, return_inverse=True)
        self._initial = [each.detach().clone() for each in self.parameters()]

    @property
    def noise(self) -> Noise:
        return Noise(*self._noise().tolist())

    @property
    def relevances(self) -> Array:
        return relevances(self.kernel, len(self.settings.parts))

    @property
    def freedom(self) -> float:
        """About how many numbers the data have fixed. A lengthscale counts as far as it has left the prior's centre."""
        squares = self._offsets().detach().square()
        others = sum(each.numel() for each in self.kernel.parameters() if each.requires_grad and each.numel() < 2)
        return others + 1 + float((squares / (squares + 1)).sum())

    def fit(
        self, rows: DistinctRows, subset: Places, guide: "KernelFit | None" = None, *, is_local: bool = False
    ) -> None:
        """Maximise the posterior. A second fit starts where the first ended.

        :param subset: The rows to use.
        :param guide: Another kernel's fit to the same rows, to start from.
        :param is_local: Whether to use twice as many rows instead, in the neighbourhoods of some of those.
        """
        if is_local:
            search = NeighborSearch(rows.x, (guide or self).relevances)
            places = search.nearest(rows.x[subset[:: NEIGHBORS // 2]], NEIGHBORS)
        else:
            places = _blocks(rows, subset)
        blocks, distinct = rows.select(places), rows.select(np.unique(places))
        self._has_groups = distinct.counts.sum() > len(np.unique(distinct.groups))
        set_matrix_free(self.kernel, False)
        # A fit that ended near the limits of rounding may lie beyond them on other rows.
        if not (self._is_started and self._search(blocks)):
            self._start(distinct, None if guide is self else guide)
            if not self._search(blocks):
                raise NotPSDError("The kernel gives no valid covariance for these rows. Check it, or use the default.")

    def forget_start(self) -> None:
        """The next fit starts afresh."""
        self._is_started = False

    @torch.no_grad()
    def whiten(self, rows: DistinctRows, columns: Array) -> Array:
        """Values at these rows, made independent under the GP with its noise."""
        root = psd_safe_cholesky(self._covariance(rows).to_dense(), max_tries=JITTER_TRIES)
        return torch.linalg.solve_triangular(root, self._tensor(columns), upper=False).cpu().numpy()

    def log_likelihood(self, rows: DistinctRows) -> Tensor:
        """Up to a constant: that of the rows' means, and of the measurements' scatter around them."""
        own, freedom = self._noise()[0], rows.y.shape[-1] * (rows.counts - 1).sum()
        of_means = exact_log_density(self._covariance(rows), self._tensor(rows.y).movedim(-1, 0))
        return of_means - (rows.scatter.sum() / own + freedom * own.log()) / 2

    def _noise(self) -> Tensor:
        return self.raw_noise_constraint.transform(self.raw_noise) * self._tensor([1.0, self._has_groups])

    def _offsets(self) -> Tensor:
        logs = [part.lengthscale.flatten()[self._first_features].log() for part in self._scaled]
        return torch.cat(logs) - self.raw_centre if logs else self._tensor([])

    def _lift(self) -> Tensor:
        """The factors on the active features, which keep each relevance above its floor."""
        if len(self._scaled) != 1:
            return self._tensor(1.0)
        squares = self._scaled[0].lengthscale.flatten() ** -2
        return (1 + _LEAST_RELEVANCE**2 * squares[self._first_features].mean() / squares).sqrt()

    def _covariance(self, rows: DistinctRows) -> LinearOperator:
        if not (lift := self._lift()).isfinite().all():
            raise NanError("A lengthscale is out of range.")
        matrix = gram_matrices(self.kernel, active_part(self.kernel, self._tensor(rows.x)) * lift)
        own, shared = self._noise()
        noises = (own + shared * self._tensor(rows.counts)) / self._tensor(rows.weights) + self._tensor(rows.known)
        if self._has_groups:
            are_peers = (rows.groups[..., None] == rows.groups[..., None, :]) & ~np.eye(matrix.size(-1), dtype=bool)
            pairs = *batch, first, second = np.nonzero(are_peers)
            sizes = np.sqrt(rows.counts / rows.weights)
            entries = shared * self._tensor(sizes[(*batch, first)] * sizes[(*batch, second)])
            matrix = matrix.index_put(tuple(map(torch.tensor, pairs)), entries, accumulate=True)
        return to_linear_operator(matrix).add_diagonal(noises)

    def _log_posterior(self, blocks: DistinctRows) -> Tensor:
        (own, shared), outputs, total = self._noise(), blocks.y.shape[-1], self.log_likelihood(blocks)
        squares = (self._offsets() / _PRIOR_SCALE).square()
        prior = -(_PRIOR_FREEDOM + 1) / 2 * (squares / _PRIOR_FREEDOM).log1p().sum()
        # As much as three rows would, this speaks for independent noise. The offset lets copies overrule it.
        prior = prior + 1.5 * (own / (own + shared) + 0.01).log()
        # With few rows, useless columns could stand in for all of the noise. Noiseless targets soon overrule this.
        prior = prior - (1 / (own + shared)).log1p()
        # A label is one observation, however many classes it is spread over.
        return total / outputs + prior + sum(each.sum() for each in log_priors(self.kernel))

    @torch.no_grad()
    def _start(self, rows: DistinctRows, guide: "KernelFit | None") -> None:
        for parameter, initial in zip(self.parameters(), self._initial, strict=True):
            parameter.copy_(initial)
        x, spread = self._tensor(rows.x), self._tensor(np.resize([-1.0, 1.0], len(rows.x)))
        known = np.ones(x.size(1)) if guide is None else guide.relevances.clip(_LEAST_RELEVANCE**2)
        model = TabularGP(self.kernel, x, spread, GaussianLikelihood()).train()
        scale_to_data(model, proportions=self._tensor(1 / known)[self._active])
        self.raw_centre.add_(self._offsets().median().nan_to_num())
        noise = self._tensor([_START_NOISE, _START_NOISE / 3] if guide is None else guide.noise)
        noise = noise.clamp_min(1e-3 + self.settings.noise_floor)
        self.raw_noise.copy_(self.raw_noise_constraint.inverse_transform(noise))
        self._is_started = True

    def _search(self, blocks: DistinctRows) -> bool:
        """Returns whether the start was valid."""
        max_iter, points = self.settings.max_iter, blocks.counts.size
        ties = {part.raw_lengthscale: torch.tensor(self._parts).to(self._active) for part in self._scaled}
        coordinates = Coordinates(self.train(), {}, ties)

        def objective(position: Vector) -> tuple[float, Vector] | None:
            coordinates.write(position)
            try:
                loss = -self._log_posterior(blocks) / points
                gradient = coordinates.gradient(loss, position)
            except NUMERICAL_FAILURES:
                return None
            return (loss.item(), gradient) if np.isfinite([loss.item(), *gradient]).all() else None

        # The last nats of the likelihood would take half the time, and do not improve predictions.
        patience = Patience(window=3, gain=np.clip(points / 400, 0.25, 2.5))
        search = Search(objective, coordinates.read(), Bounds(coordinates.lower, coordinates.upper), points, patience)
        name = type(unscaled(self.kernel).base).__name__
        with tqdm(desc=name, disable=not self.settings.progress) as bar, searching(self):
            search.run(max_iter, None, lambda _: bar.update())
        coordinates.write(search.position)
        for part in self._scaled:
            part.lengthscale = (part.lengthscale / self._lift()).detach()
        self.iterations, self.loss = max(self.iterations, len(search.history)), search.loss
        if len(search.history) >= max_iter:
            message = f"The {name} was still improving after {max_iter} iterations. Raise max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return search.loss < math.inf

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64, device=self.settings.device)


def draw_subset(groups: Places, size: int, random: np.random.RandomState) -> Places:
    """Random rows, with each group in one piece."""
    return np.lexsort([random.permutation(len(groups)), random.permutation(len(groups))[groups]])[:size]


def _blocks(rows: DistinctRows, subset: Places) -> Places:
    """``blocks x rows``: slices along the first principal axis, so that near rows mostly stay together."""
    if (count := min(BLOCKS, math.ceil(len(subset) / _BLOCK_SIZE))) > 1:
        x, groups = rows.x[subset], rows.groups[subset]
        along = randomized_svd(x - x.mean(0), 1, random_state=0)[0][:, 0]
        subset = subset[np.lexsort([groups, np.bincount(groups, along)[groups] / np.bincount(groups)[groups]])]
    # Blocks of one size may share a row.
    size = math.ceil(len(subset) / count)
    return np.sort([subset[start : start + size] for start in np.linspace(0, len(subset) - size, count, dtype=int)])
