"""The steps from standardised measurements to a regressor's calibrated mixture."""

from typing import NamedTuple

import numpy as np
import torch

from ._assessment import Assessment, assess
from ._ensemble import Mixture, Repeat
from ._features import SoftValue
from ._hyperparameters import KernelFit
from ._member import Member
from ._routes import Route
from ._rows import DistinctRows, Measurements, keys_of, snapped
from ._table import Array, Mask, Places

# The first kernel is fitted again while the wild rows or the weights change, up to this many times.
_PASSES = 3
# Where the route is not exact, those passes take at most this many inducing rows.
_PILOT_INDUCING = 500
# No row counts for more than if it had this share of the mean noise.
_QUIETEST = 0.05
# A new row counts as far from the data if a GP's variance there exceeds this quantile of its left-out variances.
_FAMILIAR = 0.98


class Trained(NamedTuple):
    mixture: Mixture
    assessment: Assessment
    #: For each measurement.
    is_distrusted: Mask


def train(
    models: list[KernelFit], measured: Measurements, is_atom: Mask, subset: Places, route: Route, inducing: int
) -> Trained:
    """The first kernel finds the loud and the wild rows. All are then fitted with those counting for less."""
    first, x = models[0], torch.tensor(measured.x, device=models[0].raw_noise.device)
    pilot: tuple[Route, int] = (route, inducing) if route == "exact" else ("sparse", min(inducing, _PILOT_INDUCING))
    # The first pass has soft tails. Far targets that agree with each other stay trusted, and get their values back.
    y, factors = SoftValue.of(measured.y).softened(measured.y), np.ones(len(measured.y))
    shown, judged, is_distrusted = measured._replace(y=y), None, np.zeros(len(y), dtype=bool)
    for _ in range(_PASSES):
        first.fit(rows := measured.merged(y, factors), subset)
        found = assess([first], [Member(first, rows, x, *pilot)], shown, is_atom, judged)
        if judged is None and (found.judged.trust < 0.5).any():
            first.forget_start()
        judged, earlier, factors = found.judged, factors, _weight_factors(found, measured, *first.noise)
        is_settled = (is_distrusted == (judged.trust < 0.5)).all() and (shown.y == measured.y).all()
        is_settled &= np.log(factors / earlier).std() < 1
        y = np.where(judged.trust < 1, found.mean + judged.errors, measured.y)
        shown, is_distrusted = measured, judged.trust < 0.5
        if is_settled:
            break

    rows = measured.merged(y, factors)
    for model in models:
        model.fit(rows, subset, first)
    members = [Member(model, rows, x, route, inducing) for model in models]
    repeated, found = measured.merged(y, found.judged.trust), assess(models, members, measured, is_atom, judged)
    own, shared = found.weights @ np.array([model.noise for model in models])
    familiar = [
        np.quantile(np.asarray(member.left_out_moments().spread), _FAMILIAR) + 0.1 * sum(model.noise)
        for model, member in zip(models, members, strict=True)
    ]
    noise, repeats = own + shared + float(np.median(rows.known)), _repeats(repeated, own, shared)
    return Trained(
        Mixture(members, found.weights, noise, repeats, found.factor, np.array(familiar)), found, is_distrusted
    )


def _weight_factors(found: Assessment, measured: Measurements, own: float, shared: float) -> Array:
    """Loud rows count for less, unless the user gave the noise. A wild one gets a noise beyond its error."""
    loudness, (errors, trust) = np.ones(len(measured.x)), found.judged
    if not measured.known.any():
        loudness[measured.rows] = found.loudness.clip(_QUIETEST)
        noises = measured.merged(errors, trust).own_noises(own * loudness)
        loudness = ((noises + shared * loudness) / (own + shared)).clip(_QUIETEST)
    further = (1 / trust - 1) * errors**2 * measured.weights / measured.counts / (own + shared)
    return 1 / (loudness[measured.rows] + further)


def _repeats(rows: DistinctRows, own: float, shared: float) -> dict[bytes, Repeat]:
    rows = rows.select(np.flatnonzero(rows.counts > 1))
    noises = rows.own_noises(own)
    pulls = shared / (shared + noises / rows.counts)
    return dict(
        zip(keys_of(snapped(rows.x)), map(Repeat, rows.y[:, 0], pulls, noises / rows.weights, noises), strict=True)
    )
