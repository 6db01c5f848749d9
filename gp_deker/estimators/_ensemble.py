"""Several GPs as one calibrated Gaussian prediction, on standardised data."""

import numpy as np
from numpy.typing import NDArray

from ._calibration import VarianceScale, mix, stacking_weights
from ._kernels import relevances
from ._member import Latent, Member, Spread
from ._repeats import MergedRows
from ._table import Array


class Ensemble:
    """Weighs fitted members and scales their variance, both by their leave-one-out predictions."""

    def __init__(self, members: list[Member], rows: MergedRows, varies: NDArray[np.bool_], calibrate: bool) -> None:
        self.members, self._rows = members, rows
        (scored, *_), errors, variances = map(np.array, zip(*(member.left_out for member in members), strict=True))
        self.weights = stacking_weights(errors, variances)
        self.relevances = self.weights @ np.array([relevances(member.kernel, varies) for member in members])
        self._scale = None
        if calibrate:
            error = self.weights @ errors
            learned = max(sum(each.numel() for each in member.kernel.parameters()) for member in members)
            self._scale = VarianceScale.of(
                self._places(rows.x[scored], rows.y[scored] - error),
                error**2 / mix(self.weights, errors, variances),
                (learned + 2) / len(rows.x),  # with the mean and the noise
            )

    def predict(self, x: Array, spread: Spread, include_noise: bool, t: float | None) -> Latent:
        """At a time t nothing is calibrated or shared with twins: both describe the end of training."""
        twins = self._rows.twins(x) if t is None else np.full(len(x), -1)
        parts = [self._with_noise(member, x, twins, spread, include_noise, t) for member in self.members]
        means = np.array([part.mean for part in parts])
        mean = self.weights @ means
        if spread is None:
            return Latent(mean, None)
        result = mix(self.weights, means, np.array([part.spread for part in parts]))
        if self._scale is not None and t is None:
            factors = self._scale(self._places(x, mean))
            result *= _outer(np.sqrt(factors), result)
            # Residuals of merged rows say nothing about the scatter that has averaged out of them.
            unseen = self.weights @ [member.noise[1] for member in self.members] * np.mean(1 - 1 / self._rows.counts)
            result[np.diag_indices(len(x), result.ndim)] += (1 - factors) * unseen * include_noise
        return Latent(mean, result)

    def _with_noise(
        self, member: Member, x: Array, twins: NDArray[np.intp], spread: Spread, include_noise: bool, t: float | None
    ) -> Latent:
        """A member's f, with u where a twin has revealed it, and the rest of the noise if that is wanted."""
        (mean, result), (shared, scatter) = member.predict(x, spread, t), member.noise
        twin_scatter = scatter / self._rows.counts[twins]
        pull = np.where(twins < 0, 0.0, shared / (shared + twin_scatter))
        if result is not None:
            result = result * _outer(1 - pull, result)
            noise = np.where(twins < 0, shared * include_noise, pull * twin_scatter) + scatter * include_noise
            result[np.diag_indices(len(x), result.ndim)] += noise
        return Latent(mean + pull * (self._rows.y[twins] - mean), result)

    def _places(self, x: Array, mean: Array) -> Array:
        """Rows are near each other if they agree in the relevant columns and in their prediction."""
        return np.column_stack([x * self.relevances / (np.linalg.norm(self.relevances) or 1.0), mean / 2])


def _outer(factors: Array, like: Array) -> Array:
    return factors**2 if like.ndim == 1 else np.outer(factors, factors)
