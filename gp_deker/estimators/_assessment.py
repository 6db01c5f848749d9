"""From some GPs' left-out predictions to their weights, a factor on their variance, and the trust in each target."""

from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from ._ensemble import Mixed, stacking_weights
from ._hyperparameters import KernelFit
from ._member import Member
from ._noise import VarianceFactor, fit_variance_factor
from ._rows import Measurements, Noise
from ._table import Array, Mask, Places

# An error is wild if Gaussian noise with the others' 90% quantile would exceed it this rarely.
_RARITY = 1e-6
# An error counts for at most this many times that limit.
_LARGEST_ERROR = 4
# No wild error adds more than this share to the variance, so a stray one adds little, and those that recur add up.
_MOST_ADDED = 0.05
# Where few rows lie, a large error is more likely the kernel's, so the function's variance counts this much more.
_KERNEL_DOUBT = 3
# Hyperparameters are taken to use up at most this share of the groups.
_MOST_USED = 0.25


class Judged(NamedTuple):
    #: Bounded.
    errors: Array
    #: 1 for most, and falling quickly for those that are wild.
    trust: Array

    @property
    def is_wild(self) -> Mask:
        return self.trust < 0.5

    @property
    def tamed(self) -> Array:
        """The wilder an error is, the smaller it is here."""
        return self.errors * np.sqrt(self.trust)

    @property
    def wild_variance(self) -> float:
        """What taming took off the errors' mean square. One that reached its bound is a mistake, and not noise."""
        squares, is_noise = self.tamed**2, ~np.isclose(self.trust, _trust_in(_LARGEST_ERROR))
        return float(np.mean(is_noise * (self.errors**2 - squares).clip(max=_MOST_ADDED * squares.sum())))


class Assessment(NamedTuple):
    weights: Array
    relevances: Array
    factor: VarianceFactor
    #: The measurements that were left out. The following arrays are for those.
    places: Places
    mean: Array
    variance: Array
    #: The variance of the errors there, beside its mean.
    loudness: Array
    judged: Judged


def assess(
    models: list[KernelFit], members: list[Member], measured: Measurements, is_atom: Mask, earlier: Judged | None
) -> Assessment:
    """:param is_atom: Whether each target is one that many share. The others are not wild for differing from those.
    :param earlier: Without it, wild targets have spoilt their neighbours' errors, so the noise is taken to be even.
    """
    scored, errors, variances = (np.array(each) for each in zip(*(member.left_out for member in members), strict=True))
    weights, scored = stacking_weights(errors, variances), scored[0]
    *_, mean, signal = Mixed.of(weights, [member.left_out_moments() for member in members])
    assert signal is not None
    own, shared = Noise.mixed(weights, [model.noise for model in models])
    relevant = weights @ np.array([model.relevances for model in models])
    rows, places = measured.merged(measured.y).select(scored), np.flatnonzero(np.isin(measured.rows, scored))
    at = np.searchsorted(scored, measured.rows[places])

    def squares_of(errors: Array) -> Array:
        """Each row has one error of its mean, and any scatter around that."""
        merged = measured.merged(np.bincount(places, errors, len(measured.y)).astype(float)).select(scored)
        variance = signal + (own + shared * rows.counts) / rows.weights + rows.known
        return (merged.y[:, 0] ** 2 / variance + merged.scatter / own) / rows.counts

    def judged(usual: Array | float, allowed: Array | float) -> Judged:
        """:param usual: The factor on each variance. ``allowed`` has its floor."""
        limit = _limit_of_trust((errors / np.sqrt(usual * variance))[~is_atom[places]])
        limits = limit * np.sqrt(allowed * variance + _KERNEL_DOUBT * signal[at])
        bounded = errors.clip(-_LARGEST_ERROR * limits, _LARGEST_ERROR * limits)
        return Judged(bounded, _trust_in(np.abs(bounded) / limits))

    errors = measured.y[places] - mean[at]
    variance = signal[at] + ((own + shared) * measured.counts / measured.weights + measured.known)[places]
    before = judged(1.0, 1.0) if earlier is None else Judged(earlier.errors[places], earlier.trust[places])
    tamed = np.where(before.trust < 1, before.tamed, errors)
    function, loudness = fit_variance_factor(rows, mean, relevant, squares_of(tamed))
    factors = loudness.clip(np.exp(function.low))
    now = before if earlier is None else judged(loudness[at], factors[at])

    # One more error, of the size that the GP expects, keeps a perfect fit from claiming no uncertainty.
    squares = rows.counts @ (squares_of(now.tamed) / factors) + 1 / factors.mean()
    level = squares / (rows.counts @ (loudness / factors) + 1)
    # Each group helped to choose the hyperparameters, so a new error is larger, as in Akaike's final prediction error.
    used = min(
        max(model.freedom for model in models) / np.sqrt(len(measured.x) * (measured.groups.max() + 1)), _MOST_USED
    )
    function = function._replace(scale=level * (1 + 2 * used / (1 - used) * len(scored) / rows.counts.sum()))
    calibrated = mean[at], level * factors[at] * variance, loudness[at] / loudness[at].mean()
    return Assessment(weights, relevant, function, places, *calibrated, now)


def _trust_in(sizes: Array | float) -> Array:
    """Of errors, in units of their limit."""
    return np.maximum(sizes, 1.0) ** -4


def _limit_of_trust(errors: Array) -> float:
    """The size of a standardised error from which on it is wild. Fewer errors leave the limit less sure, and higher."""
    if len(errors) < 5:
        return np.inf
    usual = max(np.quantile(np.abs(errors), 0.9, method="lower"), 0.1)
    return usual * student.isf(_RARITY, len(errors)) / student.isf(0.05, len(errors))
