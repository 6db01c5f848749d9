"""Conditioning one GP on several sets of noises and targets, from its kernel matrix or from explicit features."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .lazy_covariance import chunks
from .left_out import leave_out_by_factor, leave_out_by_features
from .posterior import JITTER_TRIES

# Rows are scaled to a prior variance of 1, except those below this share of the mean variance, such as a blank image.
_LEAST_VARIANCE = 1e-6
# Products of features are taken in this many strips of columns, which skips most of the upper triangle.
_STRIPS = 4


class Conditioned(NamedTuple):
    """Each has a column for each output."""

    #: The mean is the kernel, or the features, times these.
    coefficients: Tensor
    #: The means at the training rows.
    fitted: Tensor
    #: Gives them without each row's group, from a number for each row.
    left_out: Callable[[Tensor], Tensor]


class FunctionSpace:
    """The kernel's correlations, in units of how much they vary: what all rows share says nothing of a label."""

    def __init__(self, gram: Tensor) -> None:
        self.least_variance = _LEAST_VARIANCE * (gram.diagonal().mean().item() or 1.0)
        stds = gram.diagonal().double().clamp_min(self.least_variance).sqrt()
        gram = gram / stds / stds.unsqueeze(-1)
        unit = max(float(gram.diagonal().mean() - gram.mean()), _LEAST_VARIANCE)
        #: What a new row's covariances are divided by, beside its own deviation.
        self.scales, self._gram = unit * stds, gram.div_(unit)

    def condition(self, noises: Tensor, targets: Tensor) -> Conditioned:
        noisy = self._gram.diagonal_scatter(self._gram.diagonal() + noises)
        factor = psd_safe_cholesky(noisy, max_tries=JITTER_TRIES)
        solved = torch.cholesky_solve(targets, factor)
        return Conditioned(
            solved, self._gram @ solved, lambda groups: targets - leave_out_by_factor(groups, solved, factor).error
        )


class _FewRows(FunctionSpace):
    """Takes and gives what a :class:`WeightSpace` does, sooner if there are fewer rows than features."""

    def __init__(self, features: Tensor) -> None:
        super().__init__((features := features.double()) @ features.T)
        self._basis, self.scales = features.T / self.scales, features.new_ones(())

    def condition(self, noises: Tensor, targets: Tensor) -> Conditioned:
        own = super().condition(noises, targets)
        return own._replace(coefficients=self._basis @ own.coefficients)


def space_of(features: Tensor) -> "FunctionSpace | WeightSpace":
    """For the inner products of ``rows x features``, which may be in float32."""
    return _FewRows(features) if len(features) < features.size(1) else WeightSpace(features)


class WeightSpace:
    """A :class:`FunctionSpace` of the features' inner products, in time linear in the rows."""

    def __init__(self, features: Tensor) -> None:
        self._features, self._chunks = features, chunks(*features.shape)
        variances = torch.linalg.vector_norm(features, dim=1).double().square()
        self.least_variance = _LEAST_VARIANCE * (variances.mean().item() or 1.0)
        self._stds = variances.clamp_min(self.least_variance).sqrt()
        mean = torch.stack([self._rows(each).sum(0) for each in self._chunks]).sum(0) / len(features)
        self.scales = ((variances / self._stds**2).mean() - mean @ mean).clamp_min(_LEAST_VARIANCE).sqrt()
        self._stds = self._stds * self.scales
        self._latest: tuple[Tensor, Tensor] | None = None

    def condition(self, noises: Tensor, targets: Tensor) -> Conditioned:
        precision = self._products(noises / noises[0]) / noises[0]
        precision.diagonal().add_(1)
        factor, weighted = psd_safe_cholesky(precision, max_tries=JITTER_TRIES), targets / noises.unsqueeze(-1)
        projected = torch.stack([self._rows(each).T @ weighted[each] for each in self._chunks]).sum(0)
        coefficients = torch.cholesky_solve(projected, factor)
        fitted = torch.cat([self._rows(each) @ coefficients for each in self._chunks])

        def left_out(groups: Tensor) -> Tensor:
            def features(rows: Tensor) -> Tensor:
                return self._rows(rows) / deviation[rows].unsqueeze(-1)

            deviation, solved = noises.sqrt(), (targets - fitted) / noises.unsqueeze(-1)
            return targets - leave_out_by_features(groups, solved, deviation, features, factor).error

        return Conditioned(coefficients, fitted, left_out)

    def _rows(self, places: Tensor | slice) -> Tensor:
        return self._features[places] / self._stds[places].unsqueeze(-1)

    def _products(self, noises: Tensor) -> Tensor:
        """At least their lower triangle. They take long, and serve all multiples of these noises."""
        if self._latest is None or not torch.allclose(self._latest[0], noises, rtol=1e-12, atol=0):
            size = self._features.size(1)
            total, width = noises.new_zeros(size, size), math.ceil(size / _STRIPS)
            for each in self._chunks:
                rows = self._rows(each) / noises[each].sqrt().unsqueeze(-1)
                for first in range(0, size, width):
                    total[first:, first : first + width].addmm_(rows[:, first:].T, rows[:, first : first + width])
            self._latest = noises, total
        return self._latest[1]
