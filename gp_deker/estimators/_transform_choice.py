"""Which transform of the target a GP explains best."""

import copy
from dataclasses import replace
from typing import Literal

import numpy as np
from gpytorch.kernels import ScaleKernel

from .._support.checks import check_choice
from ._fitter import Fitter
from ._member import Member
from ._repeats import Measurements, MergedRows
from ._standardizer import Standardizer, varies
from ._table import Array
from ._transform import Floor, PowerTransform

TransformName = Literal["auto", "box-cox", "log", "log1p", "sqrt"]

_NAMED_POWERS = {"log": 0.0, "log1p": 0.0, "sqrt": 0.5}
_POWERS = np.arange(21) / 10
# For a target of either sign: how far below its least value, in ranges, the power's origin may lie.
_ORIGINS = (0.01, 0.1, 1.0)
# A named transform is exact up to this many times the largest target.
_REACH = 100
# What "auto" asks a transform to gain, in nats: more than a free parameter would by chance.
_LEAST_GAIN = 3.0


def choose_transform(
    name: TransformName | None, y: Array, sample: Measurements, kernel: ScaleKernel, fitter: Fitter
) -> PowerTransform | None:
    """:param y: All the targets.
    :param sample: The measurements that transforms are compared on.
    """
    if name is None:
        return None
    _check(name, y)
    # If most targets are the least one, as with rare counts, any transform seems to gain by squeezing the others.
    if not varies(y) or (name == "auto" and np.median(y) == y.min()):
        return None
    plain = _plain(y)
    if name in _NAMED_POWERS:
        shift = {"log1p": 1.0, "log": 0.0}.get(name, plain.shift)
        floor: Floor = "zero" if name == "log1p" else plain.floor
        low = 0.0 if name == "log1p" else plain.low
        return replace(plain, power=_NAMED_POWERS[name], shift=shift, low=low, high=_REACH * plain.high, floor=floor)

    if name == "auto" and len(sample.y) > 3:
        # One wild target is no reason to transform the others, so the least and the greatest have no say.
        sample = sample.select(np.sort(sample.y.argsort()[1:-1]))
    shifts = [plain.shift] if plain.floor != "none" else [each * np.ptp(y) - plain.low for each in _ORIGINS]
    candidates = [plain, *(replace(plain, power=float(power), shift=shift) for shift in shifts for power in _POWERS)]
    best, member = plain, Member(copy.deepcopy(kernel), fitter.device)
    # A kernel that was fitted under one transform favours it, so it is fitted again under the winner.
    for _ in range(2):
        evidence, previous = _evidence_after_fit(member, best, candidates, sample, fitter), best
        best = plain if name == "auto" and evidence.max() < evidence[0] + _LEAST_GAIN else candidates[evidence.argmax()]
        if best == previous:
            break
    return None if best.power == 1 else best


def _check(name: str, y: Array) -> None:
    check_choice("target_transform", name, TransformName, ", or None")
    if name != "auto" and (y.min() < 0 or (name == "log" and y.min() == 0)):
        raise ValueError(
            f"target_transform={name!r} cannot take the target {y.min():g} in row {y.argmin()}. Use 'auto', which "
            "takes any target, or 'log1p' for one with zeros."
        )


def _plain(y: Array) -> PowerTransform:
    """A straight line over the targets' range, from which the powers take their other settings."""
    low, high = float(y.min()), float(y.max())
    if low > 0:
        return PowerTransform(1.0, 0.0, float(np.median(y)), low, high, "positive")
    if low < 0:
        return PowerTransform(1.0, high - 2 * low, high - low, low, high, "none")
    # Zeros need a shift before the power. With a tiny one, the steep slope at 0 would win the comparison by itself.
    return PowerTransform(1.0, float(np.quantile(y[y > 0], 0.1)), float(np.median(y[y > 0])), low, high, "zero")


def _evidence_after_fit(
    member: Member, transform: PowerTransform, candidates: list[PowerTransform], sample: Measurements, fitter: Fitter
) -> Array:
    """The log density of the untransformed targets, up to a constant, at the best mean and scale for each candidate."""
    z, ones = transform(sample.y), np.ones(len(sample.y))
    scaling, weights = Standardizer.of(z), sample.weights / np.median(sample.weights)
    known = sample.known * (transform.slope(sample.y) / scaling.scale) ** 2
    rows = MergedRows(sample.x, scaling(z), weights, known, ones, 0 * z, ones)
    member.fit(rows, fitter)
    whitened = member.whiten(rows, np.column_stack([ones, *(each(sample.y) for each in candidates)]))
    constant, targets = whitened[:, 0], whitened[:, 1:]
    residuals = targets - np.outer(constant, constant @ targets) / (constant @ constant)
    log_slopes = np.array([np.log(each.slope(sample.y)).sum() for each in candidates])
    return log_slopes - len(z) / 2 * np.log((residuals**2).sum(0) + 1e-300)
