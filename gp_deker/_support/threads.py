"""Keeping our threads from undoing each other's changes to process-wide state."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from threadpoolctl import ThreadpoolController

#: Held around a call into a library that changes process-wide state and then puts back what it found. Two such calls
#: that overlap would leave the change in place for good. GPyTorch does this with a setting while it evaluates a lazy
#: kernel, and scikit-learn and SciPy do it with warning filters and thread counts.
GLOBAL_STATE_LOCK = threading.RLock()
_BLAS_LIMIT_OWNER = threading.Lock()


class Switch:
    """It is true inside its :meth:`on` block, for that thread alone."""

    def __init__(self) -> None:
        self._is_on = ContextVar("switch", default=False)

    def __bool__(self) -> bool:
        return self._is_on.get()

    @contextlib.contextmanager
    def on(self, wanted: bool = True) -> Iterator[None]:
        token = self._is_on.set(wanted or bool(self))
        try:
            yield
        finally:
            self._is_on.reset(token)


@contextlib.contextmanager
def single_threaded_scipy() -> Iterator[None]:
    """SciPy and NumPy take no thread count, and their idle BLAS threads would spin against torch's working ones.

    The limit is process-wide, so one thread at a time sets and lifts it, and the others go on without waiting.
    """
    if not _BLAS_LIMIT_OWNER.acquire(blocking=False):
        yield
        return
    limit = contextlib.ExitStack()
    try:
        with GLOBAL_STATE_LOCK:
            limit.enter_context(_scipy_blas().limit(limits=1))
        yield
    finally:
        with GLOBAL_STATE_LOCK:
            limit.close()
        _BLAS_LIMIT_OWNER.release()


@functools.cache
def _scipy_blas() -> ThreadpoolController:
    """Finding it among the loaded libraries takes longer than a small fit's step."""
    return ThreadpoolController().select(prefix="libscipy_openblas")
