"""Estimators that were saved in formats 1 to 3 get today's attributes, and predict new rows as they did."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from gpytorch.kernels import InducingPointKernel

from .._saved import upgrade
from .._solvers.posterior import JITTER_TRIES, CholeskyPosterior, InducingPosterior, IterativePosterior
from .._support.lazy_kernels import lazy_matrix
from ..estimators import InfiniteWidthClassifier, InfiniteWidthRegressor
from ..estimators._encoding import Levels, Quantity, TableEncoding
from ..estimators._features import MISSING, FeatureSet, Indicators, SoftValue, View
from ..estimators._model import RowNoiseLikelihood
from ..estimators._outcomes import Outcomes
from .predictors import MergedRows, NoiseOfRepeats, VarianceScale
from .stand_ins import becoming


def _posterior(old: Any, **attributes: Any) -> SimpleNamespace:
    covariance = lazy_matrix(old._kernel, old.centers, old.centers).add_diagonal(old._noise)
    return SimpleNamespace(_weights=old.weights, _covariance=covariance, **attributes)


def _encoding(old: Any) -> TableEncoding:
    """Each feature had a centre and a scale of its own, and no soft tails."""
    views: list[tuple[int, View, float]] = []
    for place, reader in enumerate(old.encoders):
        if isinstance(reader, Levels):
            views.append((place, reader.indicators, MISSING))
        elif reader is not None:
            views.append((place, SoftValue(0.0, 1.0, np.inf), vars(reader).pop("fill")))
            views += [(place, Indicators(np.array([MISSING])), MISSING)] * reader.marks_missing
    parts, start, scaling = [], 0, old.standardizer
    for place, view, fill in views or [(0, SoftValue(0.0, 1.0), 0.0)]:
        own = slice(start, start := start + (len(view.values) if isinstance(view, Indicators) else 1))
        parts.append(
            FeatureSet(
                place, view, fill, scaling.center[own], scaling.scale[own][0] if scaling.varies[own][0] else np.inf
            )
        )
    return TableEncoding(old.encoders, parts)


StandardizedEncoding = becoming(TableEncoding, _encoding)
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


@upgrade.register(InfiniteWidthClassifier)
def _classifier(classifier: Any, saved_format: int) -> None:
    classifier.route, classifier.rank = "auto", None
    if hasattr(classifier, "_regression"):
        state = vars(classifier)
        state.update(_model=state.pop("_regression"), _cells=state.pop("_rows").cpu().numpy())
        state.update(_keeps_features=True, _memory=None, route_="exact")


@upgrade.register(InfiniteWidthRegressor)
def _regressor(regressor: Any, saved_format: int) -> None:
    if saved_format < 3:
        regressor.target_transform = None
    if hasattr(regressor, "_ensemble"):
        if saved_format < 3:
            _to_format_3(regressor)
        regressor._outcomes = Outcomes(vars(regressor).pop("_transform"), None)


def _to_format_3(regressor: Any) -> None:
    scaling, ensemble = vars(regressor).pop("_features"), regressor._ensemble
    scales = np.where(scaling.varies, scaling.scale, np.inf)
    parts = [
        FeatureSet(i, SoftValue(0.0, 1.0, np.inf), mean, np.array([mean]), scales[i])
        for i, mean in enumerate(scaling.center)
    ]
    regressor._encoding = TableEncoding((Quantity("number"),) * len(parts), parts)
    regressor._transform, regressor.target_power_ = None, 1.0

    old = ensemble._rows
    counts = old.counts.astype(float)
    ensemble._rows = MergedRows(old.x, old.y, counts, counts, old.scatter * (1 - 1 / counts))
    # They did not widen their intervals away from the data.
    ensemble._familiar = np.full(len(ensemble.members), np.inf)
    for member in ensemble.members:
        model, likelihood, (x,) = member.model, member.model.likelihood, member.model.train_inputs
        has_scatter = hasattr(likelihood, "raw_scatter")
        scatter = likelihood.raw_scatter_constraint.transform(likelihood.raw_scatter).item() if has_scatter else 0.0
        member.noise = NoiseOfRepeats(likelihood.noise.item(), scatter)
        model.likelihood = RowNoiseLikelihood(
            x, x.new_tensor(member.noise.shared + scatter / counts), sum(member.noise)
        )
        if isinstance(model.covar_module, InducingPointKernel):
            model.covar_module.likelihood = model.likelihood
        model.eval()
        del member._rows
