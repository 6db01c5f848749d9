"""Training dynamics from one eigendecomposition of a dense kernel matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._solvers.lazy_covariance import chunk_size
from .._support.memory import require_memory
from .dynamics import Dynamics
from .schedule import Schedule
from .snapshot import Snapshot
from .spectrum import Spectrum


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


class EigenDynamics(Dynamics):
    """Works in the eigenbasis of G̃, where any amount of training is a scaling."""

    def __init__(self, snapshot: Snapshot, previous: Decomposition | None) -> None:
        super().__init__(snapshot)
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
    def eigenvalue_range(self) -> tuple[float, float]:
        resolved = self.spectrum.values[self.spectrum.resolved]
        return (float(resolved.min()), float(resolved.max())) if resolved.numel() else (0.0, 0.0)

    def weights(self, schedule: Schedule) -> Tensor:
        residual = self.to_basis(self.snapshot.residual.unsqueeze(-2))
        return self.spectrum.respond(residual, schedule) @ self.spectrum.vectors.mT

    def to_basis(self, rows: Tensor) -> Tensor:
        return rows @ self.spectrum.vectors

    def responses(self, rows: Tensor, schedule: Schedule) -> Iterator[Tensor]:
        return (self.spectrum.respond(rows, amount) for amount in schedule.each())

    def times_prior(self, rows: Tensor, total_rows: int) -> Tensor:
        vectors = self.spectrum.vectors
        # Rotating K̃ costs as much as rotating n rows there and back.
        if total_rows < self.points:
            return rows @ vectors.mT @ self._kept("prior", self._noisy_prior) @ vectors
        return rows @ self._kept("rotated prior", lambda: vectors.mT @ self._noisy_prior() @ vectors)

    def chunk_size(self, features: Tensor) -> int:
        batch = torch.broadcast_shapes(features.shape[:-2], self.spectrum.values.shape[:-2]).numel()
        return chunk_size(batch * self.points, smallest=1)

    def _noisy_prior(self) -> Tensor:
        return self.snapshot.training_operator(tangent=False).to_dense()

    def _kept(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A matrix that is computed once for the decomposition or, if it carries a graph, once for this call."""
        store = self._with_graph if self._needs_gradient else self.decomposition.matrices
        if name not in store:
            store[name] = compute()
        return store[name]


def _decompose(gram: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    remedy = "Use one of gp_deker's kernels with matrix_free=True, or fewer points."
    require_memory(3 * gram.nbytes, gram.device, f"The eigendecomposition for {gram.size(-1)} points", remedy)
    # Noise that is the same at all points only shifts the eigenvalues, so outputs can differ in it for free.
    uniform = bool((noise == noise[..., :1]).all())
    values, vectors = torch.linalg.eigh(gram if uniform else gram + noise.diag_embed())
    return (values + noise if uniform else values).unsqueeze(-2), vectors
