"""A table made ready for the regressor and, if it is long, trials of which features, kernel and route suit it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._solvers.left_out import LeftOut
from ._encoding import TableEncoding
from ._features import SoftValue
from ._hyperparameters import KernelFit, Settings
from ._kernels import KernelChoice, kernels_for
from ._member import Member
from ._routes import NEIGHBORS, RoutePlan, Workload
from ._rows import Measurements
from ._standardizer import Standardizer
from ._table import Places

# What costs more must take this share off the left-out errors of this many rows.
_LEAST_GAIN, _TRIED = 0.02, 1000
# This many inducing rows cost little. They are tried on a sample of at most this many rows.
_FEW_INDUCING, _SAMPLE_SIZE = 1000, 10_000


class Prepared(NamedTuple):
    encoding: TableEncoding
    measured: Measurements
    subset: Places
    models: list[KernelFit]
    #: The model that is fitted first. It judges the targets.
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
        left_out = {model: self._by_neighbors(model, NEIGHBORS) for model in tried}
        guide = min(tried, key=lambda model: _mean_size(left_out[model].error))
        self.prepared, self._scored = prepared._replace(guide=guide), left_out[guide].rows.numpy()
        self.error = _mean_size(left_out[guide].error)

    def best_plan(self, by_size: RoutePlan, workload: Workload, inducing: int) -> RoutePlan:
        """Neighbours suit a rough target, and few inducing rows a noisy one, unless more of either would pay.

        :param by_size: The most exact plan that the rows allow.
        :param inducing: The most inducing rows.
        """
        inducing = workload.affordable_inducing(inducing)
        few = min(inducing, _FEW_INDUCING)
        wide = _mean_size(self._by_neighbors(self.prepared.guide, 4 * NEIGHBORS).error)
        if (coarse := self._error_by_inducing(math.ceil(few / 2))) >= self.error:
            return by_size if _pays(wide, self.error) else workload.plan("neighbors", inducing)
        if not _pays(min(wide, self._error_by_inducing(few)), coarse):
            return workload.plan("sparse", few)
        return by_size if by_size.route == "exact" else workload.plan("sparse", inducing)

    def _by_neighbors(self, model: KernelFit, count: int) -> LeftOut:
        return Member(model, self._rows, self._x, RoutePlan("neighbors", count, _TRIED)).left_out

    def _error_by_inducing(self, count: int) -> float:
        """At the rows that the neighbours were scored on."""
        sample = np.union1d(self._scored, np.random.default_rng(0).permutation(len(self._x))[:_SAMPLE_SIZE])
        member = Member(self.prepared.guide, self._rows.select(sample), self._x[sample], RoutePlan("sparse", count))
        return _mean_size(member.left_out.error[np.searchsorted(sample, self._scored)])


def _mean_size(errors: Tensor) -> float:
    return float(errors.abs().mean())


def _pays(error: float, cheaper_error: float) -> bool:
    return error < (1 - _LEAST_GAIN) * cheaper_error


def best_trial(prepared: Prepared, choice: KernelChoice) -> Trial:
    """Steps can take most of the time, and many rows often do as well without them."""
    plain = Trial(prepared.without_steps(choice))
    if prepared.encoding.even_features.all() or plain.error**2 < prepared.guide.settings.noise_floor:
        return plain
    stepped = Trial(prepared)
    return stepped if _pays(stepped.error, plain.error) else plain
