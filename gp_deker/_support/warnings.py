"""Numerical warnings, which a search can silence for itself without touching the process's warning filters."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from linear_operator.utils.warnings import NumericalWarning

_SILENCED = ContextVar("silenced", default=False)


def warn_numerical(message: str) -> None:
    if not _SILENCED.get():
        warnings.warn(message, NumericalWarning, stacklevel=3)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop this package's numerical warnings, in this thread only."""
    token = _SILENCED.set(True)
    try:
        yield
    finally:
        _SILENCED.reset(token)
