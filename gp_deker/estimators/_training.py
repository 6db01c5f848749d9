"""The steps from standardised measurements to a regressor's calibrated mixture."""

from typing import NamedTuple

import numpy as np
import torch

from ._assessment import Assessment, Judged, assess
from ._ensemble import Mixture, Repeat
from ._features import SoftValue
from ._hyperparameters import KernelFit
from ._member import Member
from ._routes import RoutePlan
from ._rows import DistinctRows, Measurements, Noise, keys_of, snapped
from ._table import Array, Mask
from ._trial import Prepared

# The guide is fitted again while the wild rows or the weights change, up to this many times.
_PASSES = 3
# No row counts for more than if it had this share of the mean noise.
_QUIETEST = 0.05
# A new row counts as far from the data if a GP's variance there exceeds this quantile of its left-out variances.
_FAMILIAR = 0.98


class Trained(NamedTuple):
    mixture: Mixture
    assessment: Assessment
    #: For each measurement.
    is_distrusted: Mask


class _Settled(NamedTuple):
    #: For each measurement: its target, bounded if it is wild, and a factor on its weight.
    y: Array
    factors: Array
    judged: Judged


def train(prepared: Prepared, is_atom: Mask, plan: RoutePlan) -> Trained:
    """The guide finds the loud and the wild rows. They count for less in the fits of all the models."""
    models, guide, measured = prepared.models, prepared.guide, prepared.measured
    x = torch.tensor(measured.x, device=guide.raw_noise.device)
    y, factors, judged = _settle(prepared, x, is_atom, plan.pilot)
    rows = measured.merged(y, factors)
    for model in sorted(models, key=lambda each: each is not guide):
        model.fit(rows, prepared.subset, guide, is_local=plan.route == "neighbors")
        # The next kernel starts from the relevances and the noise of the best so far.
        guide = min(guide, model, key=lambda each: each.loss)
    members = [Member(model, rows, x, plan) for model in models]
    found = assess(models, members, measured, is_atom, judged)
    noise = Noise.mixed(found.weights, [model.noise for model in models])
    familiar = [
        np.quantile(np.asarray(member.left_out_moments().spread), _FAMILIAR) + 0.1 * model.noise.total
        for model, member in zip(models, members, strict=True)
    ]
    typical, repeats = noise.total + float(np.median(rows.known)), _repeats(measured.merged(y, judged.trust), noise)
    mixture = Mixture(members, found.weights, typical, repeats, found.factor, np.array(familiar))
    return Trained(mixture, found, judged.is_wild)


def _settle(prepared: Prepared, x: torch.Tensor, is_atom: Mask, plan: RoutePlan) -> _Settled:
    model, measured, is_local = prepared.guide, prepared.measured, plan.route == "neighbors"
    # Neighbours are about equally loud, so weighing them would only misjudge how much of that is noise.
    is_even = is_local or bool(measured.known.any())
    # The first pass has soft tails. Far targets that agree with each other stay trusted, and get their values back.
    y, factors = SoftValue.of(measured.y).softened(measured.y), np.ones(len(measured.y))
    shown, earlier, was_wild = measured._replace(y=y), None, np.zeros(len(y), dtype=bool)
    for _ in range(_PASSES):
        model.fit(rows := measured.merged(y, factors), prepared.subset, is_local=is_local)
        found = assess([model], [Member(model, rows, x, plan)], shown, is_atom, earlier)
        judged, before, factors = found.judged, factors, _weight_factors(found, measured, model, is_even)
        if earlier is None and judged.is_wild.any():
            model.forget_start()
        y, is_softened = np.where(judged.trust < 1, found.mean + judged.errors, measured.y), shown.y != measured.y
        if (was_wild == judged.is_wild).all() and not is_softened.any() and np.log(factors / before).std() < 1:
            break
        # A target that gets its value back has yet to be judged at it.
        shown, earlier, was_wild = measured, None if (is_softened & ~judged.is_wild).any() else judged, judged.is_wild
    return _Settled(y, factors, judged)


def _weight_factors(found: Assessment, measured: Measurements, model: KernelFit, is_even: bool) -> Array:
    """Loud rows count for less, unless the noise is even. A wild one gets a noise beyond its error."""
    loudness, (errors, trust) = np.ones(len(measured.x)), found.judged
    own, shared = model.noise
    if not is_even:
        loudness[measured.rows] = found.loudness.clip(_QUIETEST)
        noises = measured.merged(errors, trust).own_noises(own * loudness)
        loudness = ((noises + shared * loudness) / (own + shared)).clip(_QUIETEST)
    further = (1 / trust - 1) * errors**2 * measured.weights / measured.counts / (own + shared)
    return 1 / (loudness[measured.rows] + further)


def _repeats(rows: DistinctRows, noise: Noise) -> dict[bytes, Repeat]:
    rows = rows.select(np.flatnonzero(rows.counts > 1))
    noises = rows.own_noises(noise.own)
    pulls = noise.shared / (noise.shared + noises / rows.counts)
    return dict(
        zip(keys_of(snapped(rows.x)), map(Repeat, rows.y[:, 0], pulls, noises / rows.weights, noises), strict=True)
    )
