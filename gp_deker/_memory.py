"""How much memory there is, and refusing what cannot fit before the system kills the process for it."""

import contextlib
import functools
import os
import re
from pathlib import Path

import torch

_ASSUMED_BYTES = 16 * 2**30
# Asking the system takes longer than a small kernel matrix does.
_SMALLEST_CHECKED_BYTES = 2**27
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total_bytes(device: torch.device) -> int:
    """The memory of a GPU, or of the machine or container. Choices go by this, so that they repeat from run to run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=_ASSUMED_BYTES)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    try:
        status = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        available, own = (1024 * int(re.findall(rf"{name}:\s*(\d+)", status)[0]) for name in ("MemAvailable", "VmRSS"))
    except (OSError, IndexError):
        return total_bytes(device)
    # In a container the first figure is the host's.
    return min(available, total_bytes(device) - own)


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed >= _SMALLEST_CHECKED_BYTES and needed > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free on {device}. {remedy}")
