"""The steps from standardised rows to a regressor's ensemble."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gpytorch.kernels import ScaleKernel
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ._ensemble import Ensemble
from ._member import Member, Search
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
    search: Search,
    route: Route,
    inducing: int,
) -> Trained:
    """:param subset: The rows that hyperparameters are fitted on, in random order."""
    members, iterations = [Member(kernel, search.device) for kernel in kernels], []

    def fitted(chosen: NDArray[np.intp], loudness: Array | float) -> Ensemble:
        loud = replace(rows, loudness=rows.loudness * loudness)
        for member in tqdm(members, desc=f"{route} route, kernels", disable=not search.progress):
            iterations.append(member.fit(loud.select(np.sort(chosen)), search))
        groups = Groups.of(rows, float(np.mean([member.noise_correlation for member in members])))
        for member in members:
            member.condition(loud, groups, route, inducing)
        return Ensemble(members, rows, groups.is_first, varies, loudness)

    ensemble = fitted(subset[:_FIRST_ROWS], 1.0)
    # The first residuals show where the noise is loud, unless the user has said so. Those rows then count for less.
    loudness = None if rows.known.any() else ensemble.loudness()
    if loudness is not None or len(subset) > _FIRST_ROWS:
        ensemble = fitted(subset, 1.0 if loudness is None else loudness)
    return Trained(ensemble, max(iterations))
