"""A progress bar for a long kernel matrix."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from tqdm.auto import tqdm

_SECONDS_BEFORE_A_BAR = 2.0
_ALLOWED = ContextVar("progress_allowed", default=True)


@contextlib.contextmanager
def allowing_bars(allowed: bool) -> Iterator[None]:
    """A caller that was asked for no bar of its own hides those of its kernels too."""
    token = _ALLOWED.set(allowed and _ALLOWED.get())
    try:
        yield
    finally:
        _ALLOWED.reset(token)


class Progress:
    """Whoever knows the total opens the bar, and whoever does the work advances it."""

    _bar: "tqdm[None] | None" = None
    _done = 0.0

    @contextlib.contextmanager
    def counting(self, pairs: int, wanted: bool) -> Iterator[None]:
        shown = wanted and _ALLOWED.get()
        self._done = 0.0
        self._bar = tqdm(
            desc="kernel", total=pairs, unit="pair", leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not shown
        )
        with self._bar:
            yield

    def advance(self, pairs: float) -> None:
        """A piece of work may be a fraction of a pair. The bar shows whole ones."""
        if self._bar is not None:
            self._done += pairs
            self._bar.update(min(round(self._done), self._bar.total) - self._bar.n)
