"""How much memory there is, and refusing what cannot fit before the system kills the process for it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
import torch
from torch import Tensor

# Asking the system takes longer than a small kernel matrix does.
_SMALLEST_CHECKED_BYTES = 2**27
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@functools.cache
def total_bytes(device: torch.device) -> int:
    """The memory of a GPU, or of the machine or job. Choices go by this, so that they repeat from run to run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # In a container or a job, psutil's figure is the whole machine's.
    return min(psutil.virtual_memory().available, total_bytes(device) - psutil.Process().memory_info().rss)


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed >= _SMALLEST_CHECKED_BYTES and needed > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free on {device}. {remedy}")


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """``like.new_empty(shape)``, for a tensor that may be large."""
    if like.device.type != "cpu":
        return like.new_empty(shape)
    # NumPy asks the system for huge pages. With small ones, page faults take as long as a kernel matrix does.
    return torch.from_numpy(np.empty(shape, dtype=f"f{like.element_size()}"))


def _cgroup_limits() -> Iterator[int]:
    """The limits on this process's cgroup and on each of its ancestors, all of which bind. Only Linux has them."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A group with no limit has no such file, or one that says "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((root / folder / name).read_text())
