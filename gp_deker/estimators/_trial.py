"""A table made ready for the regressor and, if it is long, quick trials of which features and which route suit it."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import ScaleKernel

from ._encoding import TableEncoding
from ._features import SoftValue, Steps
from ._hyperparameters import KernelFit, Settings
from ._kernels import build_kernels
from ._member import Member
from ._routes import NEIGHBORS, RoutePlan
from ._rows import Measurements
from ._standardizer import Standardizer
from ._table import Places

# The rows that are left out, and the shares of their errors that steps and that four times the neighbours must save.
_TRIED, _GAIN_OF_STEPS, _GAIN_OF_NEIGHBORS = 1000, 0.05, 0.02


class Prepared(NamedTuple):
    encoding: TableEncoding
    measured: Measurements
    subset: Places
    kernels: list[ScaleKernel]
    settings: Settings

    def without_steps(self, choice: Any) -> "Prepared":
        """:param choice: The user's kernels."""
        encoding = replace(
            self.encoding, parts=[each for each in self.encoding.parts if not isinstance(each.view, Steps)]
        )
        measured, parts = (
            self.measured._replace(x=self.measured.x[:, self.encoding.even_features]),
            encoding.part_of_each_feature,
        )
        return Prepared(
            encoding, measured, self.subset, build_kernels(choice, len(parts)), self.settings._replace(parts=parts)
        )


class Trial:
    """The first kernel, fitted to neighbourhoods."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, y = prepared, SoftValue.of(prepared.measured.y).softened(prepared.measured.y)
        self._rows = prepared.measured._replace(known=0 * y).merged(Standardizer.of(y)(y))
        self._model = KernelFit(deepcopy(prepared.kernels[0]), prepared.settings)
        # The second fit has the neighbours that the first one's relevances give.
        for _ in range(2):
            self._model.fit(self._rows, prepared.subset, is_local=True)
        self._error = self._error_with(NEIGHBORS)

    def beats(self, cheaper: "Trial") -> bool:
        return self._error < (1 - _GAIN_OF_STEPS) * cheaper._error

    def needs_far_rows(self) -> bool:
        """A smooth target gains from all rows. For a rough one the nearest say nearly everything."""
        return self._error_with(4 * NEIGHBORS) < (1 - _GAIN_OF_NEIGHBORS) * self._error

    def _error_with(self, neighbors: int) -> float:
        x = torch.tensor(self._rows.x, device=self.prepared.settings.device)
        member = Member(self._model, self._rows, x, RoutePlan("neighbors", neighbors, _TRIED))
        return float(member.left_out.error.abs().mean())
