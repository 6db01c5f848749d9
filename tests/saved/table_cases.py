"""Estimators with the parts that format 4 is the first to hold."""

from functools import partial

import numpy as np
import pandas as pd

from gp_deker import NNGPKernel
from gp_deker.estimators import InfiniteWidthClassifier, InfiniteWidthRegressor

from .cases import Case, X, Y
from .later_cases import IMAGES, LABELS

_SIZES = X[:, 0].numpy()
_DAYS = pd.date_range("2020-01-01", periods=len(X), freq="30D")
#: The first four rows come twice.
TABLE = pd.DataFrame({"size": _SIZES, "day": _DAYS, "kind": ["a", "b"] * 14}).iloc[[*range(len(X)), 0, 1, 2, 3]]
TARGETS = np.r_[Y, Y[:4] + 0.3].clip(0)
NEW = pd.concat([TABLE[:2], TABLE[4:8].assign(size=[0.1, -0.4, 50.0, 0.0])])

CASES = {
    "estimator of a quantity with zeros": Case(
        partial(InfiniteWidthRegressor, partial(NNGPKernel, 1)),
        lambda regressor: [regressor.predict_quantiles(NEW, [0.1, 0.5, 0.9]), *regressor.predict(NEW, True)],
        lambda regressor: regressor.fit(TABLE, TARGETS),
        1e-8,
    ),
    "estimator with neighbours": Case(
        partial(InfiniteWidthRegressor, partial(NNGPKernel, 1), route="neighbors"),
        lambda regressor: regressor.predict(NEW, return_cov=True),
        lambda regressor: regressor.fit(TABLE, TARGETS),
        1e-8,
    ),
    "estimator with features of a table": Case(
        partial(InfiniteWidthClassifier, route="features", rank=10),
        lambda classifier: [classifier.predict_proba(NEW)],
        lambda classifier: classifier.fit(TABLE, TARGETS > 0.5),
        1e-5,
    ),
    "estimator with features of images": Case(
        partial(InfiniteWidthClassifier, route="features", rank=16),
        lambda classifier: [classifier.predict_proba(IMAGES[:6] / 2)],
        lambda classifier: classifier.fit(IMAGES, LABELS),
        1e-5,
    ),
    "estimator with a kernel network": Case(
        InfiniteWidthClassifier,
        lambda classifier: [classifier.predict_proba(IMAGES[:6] / 2)],
        lambda classifier: classifier.fit(IMAGES, LABELS),
        1e-3,
    ),
    "estimator of classes that recur": Case(
        InfiniteWidthClassifier,
        lambda classifier: [classifier.predict_proba(NEW), classifier.left_out_proba_],
        lambda classifier: classifier.fit(TABLE, TARGETS > 0.5),
        1e-8,
    ),
}
