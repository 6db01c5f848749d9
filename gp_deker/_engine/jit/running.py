"""Building generated code in a clean thread, and running it on torch's threads."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from ..._support.threads import GLOBAL_STATE_LOCK
from .code import INTEGER, POINTER, Array, Code, check_can_compile

#: In entries times cost. Python sees an interrupt only between calls, so a call gives each thread some hundredths of
#: a second of work.
WORK_IN_A_CALL = 2**24

Built = TypeVar("Built")
# From the address of a driver, the number of workers and the address of their job.
_Launcher = Callable[[int, int, int], None]


def built_apart(build: Callable[[], Built]) -> Built:
    """A new thread is in none of the caller's modes, such as autocast, inference mode or a torch.func transform."""
    with GLOBAL_STATE_LOCK, ThreadPoolExecutor(1) as fresh:
        # What cannot be run counts as a failed build.
        check_can_compile()
        _launcher()
        return fresh.submit(build).result()


def run_workers(driver: int, workers: int, job: "array[int]") -> None:
    _launcher()(driver, workers, job.buffer_info()[0])


@functools.cache
def _launcher() -> _Launcher:
    """Threads of our own would compete with torch's, which spin while they wait."""
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    (path,) = (path for path in (Path(torch.__file__).parent / "lib").iterdir() if path.name in names)
    library = ctypes.CDLL(str(path))
    if hasattr(library, "torch_parallel_for"):
        return _through_torch(library)
    return _through_openmp(library) if hasattr(library, "GOMP_parallel") else _through_python


def _through_torch(library: ctypes.CDLL) -> _Launcher:
    """By torch's stable C interface."""
    library.torch_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    def launch(driver: int, workers: int, job: int) -> None:
        if library.torch_parallel_for(0, workers, 1, driver, job):
            raise RuntimeError("torch could not start its threads.")

    return launch


def _through_openmp(library: ctypes.CDLL) -> _Launcher:
    """An older torch has no such interface, but its threads are those of the OpenMP library that it is linked to."""
    library.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
    # OpenMP may start fewer threads than it is asked for, so each takes the next worker's share until none is left.
    code = Code(torch.float64, [INTEGER])
    shared = Array.at(code.arguments[0], INTEGER)
    for _ in code.range(shared[1]):
        worker = code.write("atomic_rmw", "add", shared.pointer_to(INTEGER), code.integer(1), "monotonic")
        code.break_unless(worker < shared[1])
        code.call_address(shared[2], [worker, worker + 1, code.write("inttoptr", shared[3], POINTER)])
    take_shares = code.compile()

    def launch(driver: int, workers: int, job: int) -> None:
        shared = array("q", [0, workers, driver, job])
        library.GOMP_parallel(take_shares, shared.buffer_info()[0], workers, 0)

    return launch


def _through_python(driver: int, workers: int, job: int) -> None:
    """On Windows an older torch has neither. ctypes lets go of the interpreter's lock while a worker runs."""
    work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(driver)
    with ThreadPoolExecutor(workers) as pool:
        for worker in range(1, workers):
            pool.submit(work, worker, worker + 1, job)
        work(0, 1, job)
