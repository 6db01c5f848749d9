"""Regressors that were saved in formats 1 and 2 get today's attributes, and predict new rows as they did."""

from typing import Any

import numpy as np
from gpytorch.kernels import InducingPointKernel

from ._encoding import Encoding, Quantity
from ._member import Noise
from ._model import RowNoiseLikelihood
from ._repeats import MergedRows


def upgrade_regressor(regressor: Any) -> None:
    regressor.target_transform = None
    if not hasattr(regressor, "_ensemble"):
        return
    scaling, ensemble = vars(regressor).pop("_features"), regressor._ensemble
    regressor._encoding = Encoding(tuple(Quantity("number", center) for center in scaling.center), scaling)
    regressor._transform, regressor.target_power_ = None, 1.0

    old = ensemble._rows
    counts, ones = old.counts.astype(float), np.ones(len(old.x))
    ensemble._rows = MergedRows(old.x, old.y, counts, 0 * ones, counts, old.scatter * (1 - 1 / counts), ones)
    # They did not widen their intervals away from the data.
    ensemble._familiar = np.full(len(ensemble.members), np.inf)
    for member in ensemble.members:
        model, likelihood, (x,) = member.model, member.model.likelihood, member.model.train_inputs
        has_scatter = hasattr(likelihood, "raw_scatter")
        scatter = likelihood.raw_scatter_constraint.transform(likelihood.raw_scatter).item() if has_scatter else 0.0
        member.noise = Noise(likelihood.noise.item(), scatter)
        model.likelihood = RowNoiseLikelihood(
            x, x.new_tensor(member.noise.shared + scatter / counts), sum(member.noise)
        )
        if isinstance(model.covar_module, InducingPointKernel):
            model.covar_module.likelihood = model.likelihood
        model.eval()
        del member._rows
