"""The steps from standardised rows to a regressor's ensemble."""

from typing import NamedTuple

import numpy as np
from gpytorch.kernels import ScaleKernel
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ._ensemble import Ensemble
from ._fitter import Fitter
from ._member import Member
from ._repeats import Groups, MergedRows
from ._routes import Route
from ._table import Array

# A first fit on this many rows saves most of the costly iterations on more.
_FIRST_ROWS = 2000


class Trained(NamedTuple):
    ensemble: Ensemble
    iterations: int


def train(
    kernels: list[ScaleKernel],
    rows: MergedRows,
    subset: NDArray[np.intp],
    varies: NDArray[np.bool_],
    fitter: Fitter,
    route: Route,
    inducing: int,
) -> Trained:
    """:param subset: The rows that hyperparameters are fitted on, in random order."""
    members, iterations = [Member(kernel, fitter.device) for kernel in kernels], []

    def fitted(chosen: NDArray[np.intp], given: MergedRows, route: Route, loudness: Array | float) -> Ensemble:
        """Fitted on the ``chosen`` rows, and conditioned on the ``given`` ones."""
        for member in tqdm(members, desc=f"{route} route, kernels", disable=not fitter.progress):
            iterations.append(member.fit(rows.louder(loudness).select(np.sort(chosen)), fitter))
        groups = Groups.of(given, float(np.mean([member.noise_correlation for member in members])))
        for member in members:
            member.condition(given.louder(loudness), groups, route, inducing)
        return Ensemble(members, given, groups.is_first, varies, loudness)

    is_final = len(rows.x) <= min(len(subset), _FIRST_ROWS)
    ensemble = fitted(subset[:_FIRST_ROWS], rows.select(np.sort(subset)), route if is_final else "exact", 1.0)
    # Unless the user gave the noise, the first fit's residuals show which rows have more. They then count for less.
    loudness = None if rows.known.any() else ensemble.loudness(rows.x, np.sort(subset))
    if loudness is not None or not is_final:
        ensemble = fitted(subset, rows, route, 1.0 if loudness is None else loudness)
    return Trained(ensemble, max(iterations))
