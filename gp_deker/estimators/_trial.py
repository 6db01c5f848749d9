"""A table made ready for the regressor and, if it is long, trials of which features, kernel and route suit it."""

from dataclasses import replace
from typing import NamedTuple

import torch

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
    models: list[KernelFit]
    #: The model that is fitted first. It judges the targets, and the others start from it.
    guide: KernelFit

    @classmethod
    def of(
        cls, encoding: TableEncoding, measured: Measurements, subset: Places, choice: KernelChoice, settings: Settings
    ) -> "Prepared":
        """:param choice: The user's kernels."""
        models = [KernelFit(kernel, settings) for kernel in kernels_for(choice, encoding)]
        return cls(encoding, measured, subset, models, models[0])

    def without_steps(self, choice: KernelChoice) -> "Prepared":
        encoding = replace(self.encoding, parts=[part for part in self.encoding.parts if not part.has_steps])
        measured = self.measured._replace(x=self.measured.x[:, self.encoding.even_features])
        settings = self.guide.settings._replace(parts=encoding.part_of_each_feature)
        return Prepared.of(encoding, measured, self.subset, choice, settings)


class Trial:
    """Every second kernel, fitted to neighbourhoods. Of the default ones, those are a smooth and a rough one.

    Their later fits start where these end.
    """

    def __init__(self, prepared: Prepared) -> None:
        y = SoftValue.of(prepared.measured.y).softened(prepared.measured.y)
        self._rows = prepared.measured._replace(known=0 * y).merged(Standardizer.of(y)(y))
        self._x = torch.from_numpy(self._rows.x).to(prepared.guide.settings.device)
        tried = prepared.models[::2]
        # After its first fit, the first kernel's relevances give the neighbours.
        for model in [tried[0], *tried]:
            model.fit(self._rows, prepared.subset, tried[0], is_local=True)
        errors = {model: self._error_of(model, NEIGHBORS) for model in tried}
        self.error, self.prepared = min(errors.values()), prepared._replace(guide=min(errors, key=errors.__getitem__))

    def needs_far_rows(self) -> bool:
        """A smooth target gains from all rows. For a rough one the nearest say nearly everything."""
        return self._error_of(self.prepared.guide, 4 * NEIGHBORS) < (1 - _LEAST_GAIN) * self.error

    def _error_of(self, model: KernelFit, neighbors: int) -> float:
        member = Member(model, self._rows, self._x, RoutePlan("neighbors", neighbors, _TRIED))
        return float(member.left_out.error.abs().mean())


def best_trial(prepared: Prepared, choice: KernelChoice) -> Trial:
    """Steps can take most of the time, and many rows often do as well without them."""
    plain = Trial(prepared.without_steps(choice))
    if prepared.encoding.even_features.all() or plain.error**2 < prepared.guide.settings.noise_floor:
        return plain
    stepped = Trial(prepared)
    return stepped if stepped.error < (1 - _LEAST_GAIN) * plain.error else plain
