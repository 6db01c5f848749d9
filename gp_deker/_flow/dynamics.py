"""The mean and covariance of an ensemble of infinitely wide networks during training.

With G the kernel that drives training, K the prior, and a tilde for a training matrix with noise on its diagonal:

    M = G(x, X)·G̃⁻¹·(I - exp(-η·t·G̃/n))
    mean = prior mean + M·y
    covariance = K(x, x) - M·K(X, x) - K(x, X)·Mᵀ + M·K̃·Mᵀ
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from .schedule import Schedule
from .snapshot import Snapshot


class Dynamics(ABC):
    """A way to apply the response ``G̃⁻¹·(I - exp(-η·t·G̃/n))`` in some orthonormal basis.

    Results are ``batch x amounts x ...``, in float64.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        #: The largest relative error of any response so far, beyond rounding.
        self.error_estimate = 0.0

    @property
    def points(self) -> int:
        return self.snapshot.features.size(-2)

    @property
    @abstractmethod
    def eigenvalue_range(self) -> tuple[float, float]:
        """A lower bound on the eigenvalues of G̃ that are above rounding level, and the largest."""

    @abstractmethod
    def chunk_size(self, features: Tensor) -> int:
        """How many of these test points to take at a time."""

    @abstractmethod
    def weights(self, schedule: Schedule) -> Tensor:
        """The response to the targets, in the standard basis."""

    @abstractmethod
    def to_basis(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def responses(self, rows: Tensor, schedule: Schedule) -> Iterator[Tensor]:
        """``rows`` times the response to each amount in turn."""

    @abstractmethod
    def times_prior(self, rows: Tensor, total_rows: int) -> Tensor:
        """``rows`` times K̃, when ``total_rows`` are to be multiplied in all."""


class Forecast:
    """The moments at a set of test points. Means and variances take the points in chunks."""

    def __init__(self, dynamics: Dynamics, features: Tensor, schedule: Schedule) -> None:
        self._dynamics, self._features, self._schedule = dynamics, features, schedule
        self._chunks = features.split(dynamics.chunk_size(features), dim=-2)
        # A single chunk's kernel values serve all moments, unless each needs a graph of its own back to the inputs.
        shared = len(self._chunks) == 1 and not features.requires_grad
        self._kept = self._project(features) if shared else None

    def mean_change(self) -> Tensor:
        weights = self._dynamics.weights(self._schedule)
        return torch.cat([each.mean_change(weights) for each in self._projections()], dim=-1)

    def variance(self) -> Tensor:
        return torch.cat([each.variance(self._schedule) for each in self._projections()], dim=-1)

    def covariance(self) -> Tensor:
        return (self._kept or self._project(self._features)).covariance(self._schedule)

    def _projections(self) -> Iterator["Projection"]:
        return (self._kept or self._project(chunk) for chunk in self._chunks)

    def _project(self, features: Tensor) -> "Projection":
        return Projection(self._dynamics, features, self._features.size(-2))


class Projection:
    """The kernels between some test points and the training points. Each is computed when it is first needed.

    :param test_size: The number of test points that these are a chunk of.
    """

    def __init__(self, dynamics: Dynamics, features: Tensor, test_size: int) -> None:
        self._dynamics, self._snapshot = dynamics, dynamics.snapshot
        self._features, self._test_size = features, test_size

    def mean_change(self, weights: Tensor) -> Tensor:
        """How far the mean has moved from the prior's, given :meth:`Dynamics.weights`."""
        return weights @ self._tangent.mT

    def variance(self, schedule: Schedule) -> Tensor:
        prior = self._snapshot.prior_variance(self._features).unsqueeze(-2)
        return (prior - self._explained(schedule, torch.linalg.vecdot, dim=-2)).clamp_min(0)

    def covariance(self, schedule: Schedule) -> Tensor:
        prior = self._snapshot.prior(self._features, self._features).unsqueeze(-3)
        result = prior - self._explained(schedule, lambda one, two: one @ two.mT, dim=-3)
        result = (result + result.mT) / 2
        return result - result.diagonal(dim1=-2, dim2=-1).clamp_max(0).diag_embed()

    @cached_property
    def _tangent(self) -> Tensor:
        return self._snapshot.tangent(self._features, self._snapshot.features)

    @cached_property
    def _tangent_in_basis(self) -> Tensor:
        return self._dynamics.to_basis(self._tangent)

    @cached_property
    def _prior_in_basis(self) -> Tensor:
        return self._dynamics.to_basis(self._snapshot.prior(self._features, self._snapshot.features))

    def _explained(self, schedule: Schedule, product: Callable[[Tensor, Tensor], Tensor], dim: int) -> Tensor:
        """A matrix whose symmetric part is the prior covariance less the current one."""
        dynamics, tangent = self._dynamics, self._tangent_in_basis
        if self._snapshot.tangent_is_prior:
            # With G = K the three terms collapse into one, in which the decay is squared.
            parts = [product(gain, tangent) for gain in dynamics.responses(tangent, schedule.doubled())]
        else:
            total_rows, prior = self._test_size * len(schedule.amounts), self._prior_in_basis
            gains = dynamics.responses(tangent, schedule)
            parts = [product(gain, 2 * prior - dynamics.times_prior(gain, total_rows)) for gain in gains]
        return torch.stack(parts, dim=dim)
