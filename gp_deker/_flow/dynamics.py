"""The mean and covariance of an ensemble of infinitely wide networks during training.

With G the kernel that drives training, K the prior, and a tilde for a training matrix with noise on its diagonal:

    M = G(x, X)·G̃⁻¹·(I - exp(-η·t·G̃/n))
    mean = prior mean + M·y
    covariance = K(x, x) - M·K(X, x) - K(x, X)·Mᵀ + M·K̃·Mᵀ

Everything is done in the eigenbasis of G̃.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._first_order import first_order
from .schedule import Schedule
from .snapshot import Snapshot
from .spectrum import Spectrum

# Test points are taken in chunks of at most this many entries of a test x train matrix.
_CHUNK_ENTRIES = 2**22


@dataclass
class Decomposition:
    """The costly part, which is kept between calls for as long as the model's fingerprint stays the same."""

    fingerprint: list[Any]
    values: Tensor
    vectors: Tensor
    matrices: dict[str, Tensor] = field(default_factory=dict)

    def matches(self, fingerprint: list[Any]) -> bool:
        def same(old: Any, new: Any) -> bool:
            if not isinstance(old, Tensor):
                return not isinstance(new, Tensor) and old == new
            return isinstance(new, Tensor) and old.device == new.device and torch.equal(old, new)

        return len(fingerprint) == len(self.fingerprint) and all(map(same, self.fingerprint, fingerprint))


class Dynamics:
    """The training side of the formulas. Results are ``batch x amounts x ...``, in float64."""

    def __init__(self, snapshot: Snapshot, previous: Decomposition | None) -> None:
        self.snapshot = snapshot
        self._needs_gradient = snapshot.needs_gradient
        self._with_graph: dict[str, Tensor] = {}
        # Inference tensors cannot take part in a later backward pass.
        fingerprint = [*snapshot.fingerprint(), torch.is_inference_mode_enabled()]
        reusable = previous is not None and previous.matches(fingerprint)
        gram = None
        if self._needs_gradient or not reusable:
            gram = snapshot.tangent(snapshot.features, snapshot.features)
        if previous is None or not reusable:
            assert gram is not None
            previous = Decomposition(fingerprint, *_decompose(gram.detach(), snapshot.noise.detach()))
        self.decomposition = previous
        matrix = gram + snapshot.noise.diag_embed() if gram is not None and self._needs_gradient else None
        self.spectrum = Spectrum(previous.values, previous.vectors, matrix)

    @property
    def points(self) -> int:
        return self.snapshot.features.size(-2)

    def mean(self, features: Tensor, schedule: Schedule) -> Tensor:
        """The change of the mean from the prior's."""
        vectors = self.spectrum.vectors
        weights = self.spectrum.respond(self.snapshot.residual.unsqueeze(-2) @ vectors, schedule) @ vectors.mT
        parts = [weights @ self.snapshot.tangent(self.snapshot.features, chunk) for chunk in self._chunks(features)]
        return first_order(torch.cat(parts, dim=-1))

    def variance(self, features: Tensor, schedule: Schedule) -> Tensor:
        parts = [Projection(self, chunk, features.size(-2)).variance(schedule) for chunk in self._chunks(features)]
        return torch.cat(parts, dim=-1)

    def covariance(self, features: Tensor, schedule: Schedule) -> Tensor:
        return Projection(self, features, features.size(-2)).covariance(schedule)

    def times_prior(self, rows: Tensor, total_rows: int) -> Tensor:
        """``rows`` times K̃, all in the eigenbasis, when ``total_rows`` are to be multiplied in all."""
        vectors = self.spectrum.vectors
        # Rotating K̃ costs as much as rotating n rows there and back.
        if total_rows < self.points:
            return rows @ vectors.mT @ self._kept("prior", self._noisy_prior) @ vectors
        return rows @ self._kept("rotated prior", lambda: vectors.mT @ self._noisy_prior() @ vectors)

    def _noisy_prior(self) -> Tensor:
        features = self.snapshot.features
        return self.snapshot.prior(features, features) + self.snapshot.noise.diag_embed()

    def _kept(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A matrix that is computed once for the decomposition or, if it carries a graph, once for this call."""
        store = self._with_graph if self._needs_gradient else self.decomposition.matrices
        if name not in store:
            store[name] = compute()
        return store[name]

    def _chunks(self, features: Tensor) -> Iterator[Tensor]:
        batch = torch.broadcast_shapes(features.shape[:-2], self.spectrum.values.shape[:-2]).numel()
        yield from features.split(max(1, _CHUNK_ENTRIES // (batch * self.points)), dim=-2)


class Projection:
    """A set of test points in the eigenbasis, from which any amount of training is a product away.

    :param test_size: The number of test points that this set is a chunk of.
    """

    def __init__(self, dynamics: Dynamics, features: Tensor, test_size: int) -> None:
        self._dynamics, self._features, self._test_size = dynamics, features, test_size
        snapshot, vectors = dynamics.snapshot, dynamics.spectrum.vectors
        self._tangent = snapshot.tangent(features, snapshot.features) @ vectors
        self._prior = None if snapshot.tangent_is_prior else snapshot.prior(features, snapshot.features) @ vectors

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
        spectrum = self._dynamics.spectrum
        parts = []
        for amount in schedule.each():
            if self._prior is None:
                # With G = K the three terms collapse into one, at twice the amount of training.
                parts.append(product(spectrum.respond(self._tangent, amount.doubled()), self._tangent))
            else:
                gain = spectrum.respond(self._tangent, amount)
                spread = self._dynamics.times_prior(gain, self._test_size * len(schedule.amounts))
                parts.append(product(gain, 2 * self._prior - spread))
        return torch.stack(parts, dim=dim)


def _decompose(gram: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    # Noise that is the same at all points only shifts the eigenvalues, so outputs can differ in it for free.
    uniform = bool((noise == noise[..., :1]).all())
    values, vectors = torch.linalg.eigh(gram if uniform else gram + noise.diag_embed())
    return (values + noise if uniform else values).unsqueeze(-2), vectors
