"""Regressors that were saved in formats 1 and 2 get today's attributes, and predict new rows as they did."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from gpytorch.kernels import InducingPointKernel

from .._saved import upgrade
from .._solvers.posterior import CholeskyPosterior, InducingPosterior, IterativePosterior
from .._support.lazy_kernels import lazy_matrix
from ..estimators import InfiniteWidthRegressor
from ..estimators._encoding import Encoding, Quantity
from ..estimators._member import JITTER_TRIES, Noise
from ..estimators._model import RowNoiseLikelihood
from ..estimators._repeats import MergedRows
from ..estimators._variance_scale import VarianceScale
from .stand_ins import becoming


def _posterior(old: Any, **attributes: Any) -> SimpleNamespace:
    covariance = lazy_matrix(old._kernel, old.centers, old.centers).add_diagonal(old._noise)
    return SimpleNamespace(_weights=old.weights, _covariance=covariance, **attributes)


FirstVarianceScale = becoming(
    VarianceScale, lambda old: VarianceScale(old.places, old.squares, old.local_share, old.correction)
)
ExactPosterior = becoming(CholeskyPosterior, partial(_posterior, _jitter_tries=JITTER_TRIES))
MatrixFreePosterior = becoming(IterativePosterior, _posterior)
SparsePosterior = becoming(
    InducingPosterior,
    lambda old: SimpleNamespace(
        _weights=old.weights, _inducing_root=old._inducing_root, _precision_root=old._precision_root
    ),
)


@upgrade.register(InfiniteWidthRegressor)
def _regressor(regressor: Any, saved_format: int) -> None:
    if saved_format == 3:
        return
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
