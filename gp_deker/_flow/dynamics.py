"""The mean and covariance of an ensemble of infinitely wide networks during training.

With G the kernel that drives training, K the prior, and a tilde for a training matrix with noise on its diagonal:

    M = G(x, X)·G̃⁻¹·(I - exp(-η·t·G̃/n))
    mean = prior mean + M·y
    covariance = K(x, x) - M·K(X, x) - K(x, X)·Mᵀ + M·K̃·Mᵀ
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._first_order import first_order
from .schedule import Schedule
from .snapshot import Snapshot


class Dynamics(ABC):
    """The formulas, given a way to apply the response ``G̃⁻¹·(I - exp(-η·t·G̃/n))`` in some orthonormal basis.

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

    def mean(self, features: Tensor, schedule: Schedule) -> Tensor:
        """The change of the mean from the prior's."""
        weights = self.weights(schedule)
        parts = [weights @ self.snapshot.tangent(self.snapshot.features, chunk) for chunk in self._chunks(features)]
        return first_order(torch.cat(parts, dim=-1))

    def variance(self, features: Tensor, schedule: Schedule) -> Tensor:
        parts = [Projection(self, chunk, features.size(-2)).variance(schedule) for chunk in self._chunks(features)]
        return torch.cat(parts, dim=-1)

    def covariance(self, features: Tensor, schedule: Schedule) -> Tensor:
        return Projection(self, features, features.size(-2)).covariance(schedule)

    def _chunks(self, features: Tensor) -> tuple[Tensor, ...]:
        return features.split(self.chunk_size(features), dim=-2)


class Projection:
    """The kernels between a set of test points and the training points, in the dynamics' basis.

    :param test_size: The number of test points that this set is a chunk of.
    """

    def __init__(self, dynamics: Dynamics, features: Tensor, test_size: int) -> None:
        self._dynamics, self._features, self._test_size = dynamics, features, test_size
        snapshot, train = dynamics.snapshot, dynamics.snapshot.features
        self._tangent = dynamics.to_basis(snapshot.tangent(features, train))
        self._prior = None if snapshot.tangent_is_prior else dynamics.to_basis(snapshot.prior(features, train))

    def variance(self, schedule: Schedule) -> Tensor:
        prior = self._dynamics.snapshot.prior(self._features, self._features, diag=True).unsqueeze(-2)
        explained = self._explained(schedule, torch.linalg.vecdot, dim=-2)
        return first_order((prior - explained).clamp_min(0))

    def covariance(self, schedule: Schedule) -> Tensor:
        prior = self._dynamics.snapshot.prior(self._features, self._features).unsqueeze(-3)
        result = prior - self._explained(schedule, lambda one, two: one @ two.mT, dim=-3)
        result = (result + result.mT) / 2
        return first_order(result - result.diagonal(dim1=-2, dim2=-1).clamp_max(0).diag_embed())

    def _explained(self, schedule: Schedule, product: Callable[[Tensor, Tensor], Tensor], dim: int) -> Tensor:
        """A matrix whose symmetric part is the prior covariance less the current one."""
        dynamics = self._dynamics
        if self._prior is None:
            # With G = K the three terms collapse into one, at twice the amount of training.
            parts = [product(gain, self._tangent) for gain in dynamics.responses(self._tangent, schedule.doubled())]
        else:
            total_rows = self._test_size * len(schedule.amounts)
            gains = dynamics.responses(self._tangent, schedule)
            parts = [product(gain, 2 * self._prior - dynamics.times_prior(gain, total_rows)) for gain in gains]
        return torch.stack(parts, dim=dim)
