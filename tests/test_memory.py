"""The memory that a process may use, and sizes that are refused at once."""

import psutil
import pytest
import torch

from gp_deker import DEKERKernel, NNGPKernel, finite
from gp_deker._support import memory as _memory

from .support import dense

CPU = torch.device("cpu")


@pytest.fixture
def total_under(tmp_path, monkeypatch):
    """The total memory for a process with this list of cgroups, or with none, and these files of limits."""
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory, "_CGROUP_ROOT", tmp_path)

    def total(own, limits):
        for name, text in {**limits, **({"own": own} if own else {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return _memory.total_bytes.__wrapped__(CPU)

    return total


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/memory.max": 2000, "slurm/job/memory.max": 1000, "slurm/job/step/memory.max": "max"},
        ),
        (
            "5:cpu:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 1000, "memory/other/memory.limit_in_bytes": 5},
        ),
        # In a container the process's own group is mounted as the root.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_the_tightest_cgroup_binds(total_under, own, limits):
    assert total_under(own, limits) == 1000


@pytest.mark.parametrize(
    ("own", "limits"), [(None, {}), ("0::/", {"memory.max": "max"}), ("0::/", {"memory.max": 2**62})]
)
def test_without_a_limit_it_is_the_machines(total_under, own, limits):
    assert total_under(own, limits) == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 1000,
                "job/memory.current": 950,
                "job/memory.stat": "anon 900\ninactive_file 20\nactive_file 30",
            },
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 920,
                "memory/memory.stat": "total_rss 900\ntotal_inactive_file 20",
            },
        ),
    ],
)
def test_what_other_processes_of_the_cgroup_hold_is_not_free_but_cached_files_are(total_under, own, files):
    total_under(own, files)
    assert _memory.free_bytes(CPU) == 100


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: NNGPKernel(10**9), ValueError, r"at most 100,000.*math\.inf"),
        (lambda: DEKERKernel(1e9), ValueError, "at most 100,000"),
        (lambda: finite.Network(NNGPKernel(), 2, 4, depth=10**6), ValueError, "at most 100,000"),
        (lambda: finite.Network(NNGPKernel(100), 2, 10**5), MemoryError, "Lower the width"),
        (lambda: finite.sgd_features(DEKERKernel(), torch.randn(3, 2), 10**6, 10**6), MemoryError, "Lower"),
        (lambda: NNGPKernel(ard_num_dims=10**12), MemoryError, "Lower ard_num_dims"),
        (lambda: dense(NNGPKernel(10**5), torch.randn(10**6, 1), torch.randn(1, 1)), MemoryError, "Lower the depth"),
    ],
)
def test_absurd_sizes_are_refused(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_network_that_is_too_deep_is_refused_before_it_is_described(monkeypatch):
    kernel = NNGPKernel(10**5)
    monkeypatch.setattr(NNGPKernel, "_fully_connected", None)
    with pytest.raises(MemoryError, match="Lower the width or the depth"):
        finite.Network(kernel, 3, 10**4)
