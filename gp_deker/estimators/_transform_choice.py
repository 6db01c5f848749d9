"""Which transform of the target a GP explains best."""

from dataclasses import replace
from typing import Literal

import numpy as np

from .._support.checks import check_choice
from ._features import SoftValue
from ._hyperparameters import KernelFit
from ._rows import Measurements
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
# Enough rows to tell one power from the next.
_SAMPLE_SIZE = 400


def choose_transform(
    name: TransformName | None, measured: Measurements, model: KernelFit, random: np.random.RandomState
) -> PowerTransform | None:
    """:param model: It is fitted to compare the powers, if the name leaves a choice."""
    if name is None:
        return None
    _check(name, measured.y[measured.of_table])
    y = measured.y
    # If most targets are the least one, as with rare counts, any transform seems to gain by squeezing the others.
    if not varies(y) or (name == "auto" and np.average(y == y.min(), weights=measured.counts) >= 0.5):
        return None
    # A range that reached a target which is far even in its number of digits would leave the others no precision.
    digits = np.arcsinh(y / (0.1 * np.median(np.abs(y[y != 0]))))
    usual = y[~(SoftValue.of(y).is_far(y) & SoftValue.of(digits).is_far(digits))]
    plain = _plain(usual if name == "auto" and varies(usual) else y)
    if name in _NAMED_POWERS:
        shift = {"log1p": 1.0, "log": 0.0}.get(name, plain.shift)
        floor: Floor = "zero" if name == "log1p" else plain.floor
        low = 0.0 if name == "log1p" else plain.low
        return replace(plain, power=_NAMED_POWERS[name], shift=shift, low=low, high=_REACH * plain.high, floor=floor)

    shifts = (
        [plain.shift] if plain.floor != "none" else [each * (plain.high - plain.low) - plain.low for each in _ORIGINS]
    )
    candidates = [plain, *(replace(plain, power=float(power), shift=shift) for shift in shifts for power in _POWERS)]
    # Wild targets are no reason to transform the others. So the extremes have no say, nor any that no power tames.
    is_wild = np.logical_and.reduce([SoftValue.of(z).is_far(z) for z in (plain(y), candidates[1](y))])
    for is_extreme in (y == y.min(), y == y.max()):
        is_wild |= is_extreme & (name == "auto" and len(y) > 3 and is_extreme.sum() == 1)
    sample, best = measured.apart(np.sort(random.permutation(np.flatnonzero(~is_wild))[:_SAMPLE_SIZE])), plain
    # A kernel that was fitted under one transform favours it, so it is fitted again under the winner.
    for _ in range(2):
        evidence, previous = _evidence_after_fit(model, best, candidates, sample), best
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
    model: KernelFit, transform: PowerTransform, candidates: list[PowerTransform], sample: Measurements
) -> Array:
    """The log density of the untransformed targets, up to a constant, at the best mean and scale for each candidate."""
    scaling = Standardizer.of(z := transform(sample.y))
    rows = sample._replace(known=sample.known * (transform.slope(sample.y) / scaling.scale) ** 2).merged(scaling(z))
    model.fit(rows, np.arange(len(z)))
    whitened = model.whiten(rows, np.column_stack([np.ones(len(z)), *(each(sample.y) for each in candidates)]))
    constant, targets = whitened[:, 0], whitened[:, 1:]
    residuals = targets - np.outer(constant, constant @ targets) / (constant @ constant)
    log_slopes = np.array([np.log(each.slope(sample.y)).sum() for each in candidates])
    return log_slopes - len(z) / 2 * np.log((residuals**2).sum(0) + 1e-300)
