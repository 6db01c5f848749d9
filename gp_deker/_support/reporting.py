"""Warnings and progress bars, which a caller can silence for its own thread."""

import contextlib
import math
import warnings
from collections.abc import Iterator

from linear_operator.utils.warnings import NumericalWarning
from tqdm.auto import tqdm

from .threads import Switch

#: For numerical warnings. The process's own warning filters are shared by all threads.
NO_WARNINGS = Switch()
#: A caller that was asked for no bar of its own hides those of its kernels too.
NO_BARS = Switch()
_SECONDS_BEFORE_A_BAR = 2.0


def warn_numerical(message: str) -> None:
    if not NO_WARNINGS:
        warnings.warn(message, NumericalWarning, stacklevel=3)


class Progress:
    """Whoever knows the total opens the bar, and whoever does the work advances it."""

    _bar: "tqdm[None] | None" = None
    _done = 0.0

    @contextlib.contextmanager
    def counting(self, total: int | None, wanted: bool, unit: str = "pair", job: str = "kernel") -> Iterator[None]:
        shown = wanted and not NO_BARS
        self._done = 0.0
        self._bar = tqdm(desc=job, total=total, unit=unit, leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not shown)
        with self._bar:
            yield

    def advance(self, done: float) -> None:
        """A piece of work may be a fraction of a unit. The bar shows whole ones."""
        if self._bar is not None:
            self._done += done
            self._bar.update(min(round(self._done), self._bar.total or math.inf) - self._bar.n)
