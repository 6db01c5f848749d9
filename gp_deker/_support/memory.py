"""How much memory there is, and refusing what cannot fit before the system kills the process for it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import psutil
import torch
from scipy.sparse import issparse
from torch import Tensor

# Asking the system takes longer than a small kernel matrix does.
_SMALLEST_CHECKED_BYTES = 2**27
_NUMBERS_AT_A_TIME = 2**24
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupFiles(NamedTuple):
    """What one version of Linux's cgroups calls things."""

    folder: str
    limit: str
    usage: str
    #: The entries of ``memory.stat`` for cached files. The usage counts them, but the system frees them on demand.
    cache: tuple[str, ...]


_VERSION_1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))


class _Cgroup(NamedTuple):
    folder: Path
    files: _CgroupFiles
    limit: int

    @property
    def used(self) -> int:
        """By all the processes in it. Some sandboxes show only the limit, and then this process alone is known."""
        try:
            entries = dict(map(str.split, (self.folder / "memory.stat").read_text().splitlines()))
            usage = int((self.folder / self.files.usage).read_text())
        except OSError:
            return psutil.Process().memory_info().rss
        return usage - sum(int(entries.get(name, 0)) for name in self.files.cache)


@functools.cache
def total_bytes(device: torch.device) -> int:
    """The memory of a GPU, or of the machine or job. Choices go by this, so that they repeat from run to run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *(group.limit for group in _limited_cgroups())])


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # In a container or a job, psutil's figure is the whole machine's.
    return min([psutil.virtual_memory().available, *(group.limit - group.used for group in _limited_cgroups())])


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed >= _SMALLEST_CHECKED_BYTES and needed > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free on {device}. {remedy}")


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """``like.new_empty(shape)``, for a tensor that may be large."""
    return allocate_on_cpu(shape, like.dtype) if like.is_cpu else like.new_empty(shape)


def allocate_on_cpu(shape: Sequence[int], dtype: torch.dtype, make: Any = np.empty, by_columns: bool = False) -> Tensor:
    # NumPy asks the system for huge pages. With small ones, page faults take as long as a kernel matrix does.
    stored = make((*shape[:-2], shape[-1], shape[-2]) if by_columns else shape, f"f{dtype.itemsize}")
    return torch.from_numpy(stored.swapaxes(-1, -2) if by_columns else stored)


def rows_at_a_time(wanted: int, numbers_in_a_row: int) -> int:
    """Fewer than are wanted, if they are as long as large images."""
    return min(wanted, math.ceil(_NUMBERS_AT_A_TIME / numbers_in_a_row))


def stored_table(table: Any) -> Any:
    """A lazy frame or a sparse matrix with all its cells in memory. Any other table is returned as it is."""
    if issparse(table):
        # Encoding a table takes a few copies of it.
        needed, what = 5 * 8 * math.prod(table.shape), f"A sparse X of shape {table.shape}, which is made dense,"
        require_memory(needed, torch.device("cpu"), what, "Reduce its columns, as sklearn's TruncatedSVD does.")
        return table.toarray()
    frame = nw.from_native(table, pass_through=True)
    return frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else table


def _limited_cgroups() -> Iterator[_Cgroup]:
    """This process's cgroup and each of its ancestors, all of whose limits bind. Only Linux has them."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, group = _VERSION_1 if controllers else _VERSION_2, PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / files.folder / each for each in (group, *group.parents)):
            # A group with no limit has no such file, or one that says "max".
            with contextlib.suppress(OSError, ValueError):
                yield _Cgroup(folder, files, int((folder / files.limit).read_text()))
