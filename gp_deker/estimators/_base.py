"""What the regressor and the classifier share as scikit-learn estimators."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from sklearn.base import BaseEstimator

from ._encoding import TableEncoding
from ._table import Array


@contextlib.contextmanager
def keeping_earlier_fit(estimator: BaseEstimator) -> Iterator[None]:
    """Puts the estimator's attributes back after an error or an interrupt."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def forget_fit(estimator: BaseEstimator) -> None:
    """An earlier fit may have left attributes that the next does not set."""
    private = "_ensemble", "_column_names", "_rows", "_covariances", "_cells", "_map"
    for name in [name for name in vars(estimator) if name.endswith("_") or name in private]:
        delattr(estimator, name)


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"torch cannot compute in float64 on device={device!r}: {error} Use device='cpu'.") from error


def named_relevances(estimator: BaseEstimator, encoding: TableEncoding, relevances: Array) -> dict[Hashable, float]:
    """:param relevances: Of the features."""
    names = getattr(estimator, "_column_names", [f"x{i}" for i in range(len(encoding.readers))])
    return dict(zip(names, encoding.shares(relevances).tolist(), strict=True))
