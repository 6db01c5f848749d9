"""A table made ready for the regressor and, if it is long, trials of which features, kernel and route suit it."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.kernels import ScaleKernel

from ._encoding import TableEncoding
from ._features import SoftValue
from ._hyperparameters import KernelFit, Settings
from ._kernels import KernelChoice, kernels_for
from ._member import Member
from ._routes import NEIGHBORS, RoutePlan
from ._rows import Measurements
from ._standardizer import Standardizer
from ._table import Places

# What costs more must take this share off the left-out errors of this many rows.
_LEAST_GAIN, _TRIED = 0.02, 1000


class Prepared(NamedTuple):
    encoding: TableEncoding
    measured: Measurements
    subset: Places
    kernels: list[ScaleKernel]
    settings: Settings
    #: The place of the kernel that is fitted first. It judges the targets, and the others start from it.
    guide: int = 0

    def without_steps(self, choice: KernelChoice) -> "Prepared":
        """:param choice: The user's kernels."""
        encoding = replace(self.encoding, parts=[part for part in self.encoding.parts if not part.has_steps])
        measured = self.measured._replace(x=self.measured.x[:, self.encoding.even_features])
        settings = self.settings._replace(parts=encoding.part_of_each_feature)
        return Prepared(encoding, measured, self.subset, kernels_for(choice, encoding), settings)


class Trial:
    """Every second kernel, fitted to neighbourhoods. Of the default ones, those are a smooth and a rough one."""

    def __init__(self, prepared: Prepared) -> None:
        y = SoftValue.of(prepared.measured.y).softened(prepared.measured.y)
        self._rows = prepared.measured._replace(known=0 * y).merged(Standardizer.of(y)(y))
        self._x = torch.from_numpy(self._rows.x).to(prepared.settings.device)
        tried = list(enumerate(prepared.kernels))[::2]
        models = {place: KernelFit(deepcopy(kernel), prepared.settings) for place, kernel in tried}
        # After its first fit, the first kernel's relevances give the neighbours.
        for model in [models[0], *models.values()]:
            model.fit(self._rows, prepared.subset, models[0], is_local=True)
        self.error, guide = min((self._error_of(model, NEIGHBORS), place) for place, model in models.items())
        self.prepared, self._best = prepared._replace(guide=guide), models[guide]

    def needs_far_rows(self) -> bool:
        """A smooth target gains from all rows. For a rough one the nearest say nearly everything."""
        return self._error_of(self._best, 4 * NEIGHBORS) < (1 - _LEAST_GAIN) * self.error

    def _error_of(self, model: KernelFit, neighbors: int) -> float:
        member = Member(model, self._rows, self._x, RoutePlan("neighbors", neighbors, _TRIED))
        return float(member.left_out.error.abs().mean())


def best_trial(prepared: Prepared, choice: KernelChoice) -> Trial:
    """Steps can take most of the time, and many rows often do as well without them."""
    plain = Trial(prepared.without_steps(choice))
    if prepared.encoding.even_features.all() or plain.error**2 < prepared.settings.noise_floor:
        return plain
    stepped = Trial(prepared)
    return stepped if stepped.error < (1 - _LEAST_GAIN) * plain.error else plain
