"""Building generated code in a clean thread, and running it on torch's threads."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from .._dependencies.threads import GLOBAL_STATE_LOCK

#: In entries times cost. Python sees an interrupt only between calls, so a call gives each thread some hundredths of
#: a second of work.
WORK_IN_A_CALL = 2**24

Built = TypeVar("Built")


def built_apart(build: Callable[[], Built]) -> Built:
    """A new thread is in none of the caller's modes, such as autocast, inference mode or a torch.func transform."""
    with GLOBAL_STATE_LOCK, ThreadPoolExecutor(1) as fresh:
        # What cannot be run counts as a failed build.
        _torch_parallel_for()
        return fresh.submit(build).result()


def run_workers(driver: int, workers: int, job: "array[int]") -> None:
    if _torch_parallel_for()(0, workers, 1, driver, job.buffer_info()[0]):
        raise RuntimeError("torch could not start its threads.")


@functools.cache
def _torch_parallel_for() -> Callable[..., int]:
    """From torch's stable C interface. Threads of our own would compete with torch's, which spin while they wait."""
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    (library,) = (path for path in (Path(torch.__file__).parent / "lib").iterdir() if path.name in names)
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
