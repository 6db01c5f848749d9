"""Several GPs as one calibrated Gaussian prediction, on standardised data."""

import numpy as np
from numpy.typing import NDArray

from .._posterior import Spread
from ._kernels import relevances
from ._member import Latent, Member
from ._mixture import mix, stacking_weights
from ._repeats import MergedRows
from ._table import Array
from ._variance_scale import VarianceScale


class Ensemble:
    """Weighs fitted members and scales their variance, both by their leave-one-out predictions."""

    def __init__(self, members: list[Member], rows: MergedRows, varies: NDArray[np.bool_], calibrate: bool) -> None:
        self.members, self._rows = members, rows
        left_out = [member.left_out() for member in members]
        scored = left_out[0].rows.numpy()
        errors = np.array([each.error.numpy() for each in left_out])
        variances = np.array([each.variance.numpy() for each in left_out])
        self.weights = stacking_weights(errors, variances)
        self.relevances = self.weights @ np.array([relevances(member.kernel, varies) for member in members])
        self._scale = None
        if calibrate:
            error = self.weights @ errors
            learned = max(sum(each.numel() for each in member.kernel.parameters()) for member in members)
            self._scale = VarianceScale.of(
                self._coordinates(rows.x[scored], rows.y[scored] - error),
                error**2 / mix(self.weights, errors, variances),
                (learned + 2) / len(rows.x),  # with the mean and the noise
            )

    def predict(self, x: Array, spread: Spread, include_noise: bool, t: float | None) -> Latent:
        """At a time t there is no calibration and no use of repeated rows, since both describe the end of training."""
        matches = self._rows.matches(x) if t is None else np.full(len(x), -1)
        parts = [self._with_noise(member, x, matches, spread, include_noise, t) for member in self.members]
        means = np.array([part.mean for part in parts])
        mean = self.weights @ means
        if spread is None:
            return Latent(mean, None)
        result = mix(self.weights, means, np.array([part.spread for part in parts]))
        if self._scale is not None and t is None:
            factors = self._scale(self._coordinates(x, mean))
            result *= _outer(np.sqrt(factors), result)
            # Merging repeats averaged away part of their scatter. The residuals say nothing about that part, so it is
            # put back at its fitted size.
            unseen = (
                self.weights @ [member.noise.scatter for member in self.members] * np.mean(1 - 1 / self._rows.counts)
            )
            result[np.diag_indices(len(x), result.ndim)] += (1 - factors) * unseen * include_noise
        return Latent(mean, result)

    def _with_noise(
        self, member: Member, x: Array, matches: NDArray[np.intp], spread: Spread, include_noise: bool, t: float | None
    ) -> Latent:
        """A member's prediction with its noise, as described in :mod:`._repeats`.

        A new row that equals a training row has that row's shared noise, so it is pulled towards that row's target.

        :param matches: For each new row, the training row that it equals, or -1.
        """
        (mean, result), (shared, scatter) = member.predict(x, spread, t), member.noise
        match_scatter = scatter / self._rows.counts[matches]
        pull = np.where(matches < 0, 0.0, shared / (shared + match_scatter))
        if result is not None:
            result = result * _outer(1 - pull, result)
            noise = np.where(matches < 0, shared * include_noise, pull * match_scatter) + scatter * include_noise
            result[np.diag_indices(len(x), result.ndim)] += noise
        return Latent(mean + pull * (self._rows.y[matches] - mean), result)

    def _coordinates(self, x: Array, mean: Array) -> Array:
        """Rows are near each other if they agree in the relevant columns and in their prediction."""
        return np.column_stack([x * self.relevances / (np.linalg.norm(self.relevances) or 1.0), mean / 2])


def _outer(factors: Array, like: Array) -> Array:
    return factors**2 if like.ndim == 1 else np.outer(factors, factors)
