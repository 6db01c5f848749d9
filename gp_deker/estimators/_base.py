"""What the regressor and the classifier share as scikit-learn estimators."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from sklearn.base import BaseEstimator

from .._engine.policy import BY_SIZE_ALONE
from .._support.reporting import NO_BARS
from .._support.threads import single_threaded_scipy
from ._encoding import TableEncoding
from ._table import Array


@contextlib.contextmanager
def fitting(estimator: BaseEstimator) -> Iterator[None]:
    """Clears an earlier fit, and puts it back after an error or an interrupt."""
    before = dict(vars(estimator))
    private = "_ensemble", "_column_names", "_rows", "_covariances", "_cells", "_map"
    try:
        for name in before:
            if name.endswith("_") or name in private:
                delattr(estimator, name)
        bars = NO_BARS.on(not estimator.progress)
        with torch.inference_mode(False), BY_SIZE_ALONE.on(), bars, single_threaded_scipy():
            yield
    except BaseException:
        estimator.__dict__ = before
        raise


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"torch cannot compute in float64 on device={device!r}: {error} Use device='cpu'.") from error


def named_relevances(estimator: BaseEstimator, encoding: TableEncoding, relevances: Array) -> dict[Hashable, float]:
    """:param relevances: Of the features."""
    names = getattr(estimator, "_column_names", [f"x{i}" for i in range(len(encoding.readers))])
    return dict(zip(names, encoding.shares(relevances).tolist(), strict=True))
