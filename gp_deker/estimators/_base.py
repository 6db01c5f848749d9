"""What the regressor and the classifier share as scikit-learn estimators."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from sklearn.base import BaseEstimator


class SavedEstimator(BaseEstimator):
    """Its pickles carry a format number."""

    _FORMAT: ClassVar[int]
    _NOUN: ClassVar[str]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format": self._FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (saved := state.pop("_format")) > self._FORMAT:
            raise RuntimeError(f"This {self._NOUN} has format {saved}, from a newer gp_deker. Upgrade to load it.")
        super().__setstate__(state)
        if saved < self._FORMAT:
            self._upgrade()

    def _upgrade(self) -> None:
        """Turn the attributes of an earlier format into today's."""
        raise NotImplementedError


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
    for name in [name for name in vars(estimator) if name.endswith("_") or name in ("_ensemble", "_column_names")]:
        delattr(estimator, name)


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"torch cannot compute in float64 on device={device!r}: {error} Use device='cpu'.") from error
