"""Timing, peak memory and the neural-tangents peer, shared by the benchmarks."""

import json
import multiprocessing
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

Job = Callable[[], object]


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """Warm median times. The jobs take turns, so that a change in the machine's speed reaches them all."""
    for job in jobs.values():
        job()
    times = [[seconds(job) for job in jobs.values()] for _ in range(rounds)]
    return {name: statistics.median(column) for name, column in zip(jobs, zip(*times, strict=True), strict=True)}


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    # A forked process starts with a peak of memory of its own, where a spawned one would inherit its parent's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def peak_extra_bytes(make_job: Callable[..., Job], *arguments: Any) -> int:
    """How far a job raises the peak memory of a fresh process, or of its GPU, above that of making the job."""
    return in_a_fresh_process(_peak_extra_bytes, make_job, arguments)


def _peak_extra_bytes(make_job: Callable[..., Job], arguments: Sequence[Any]) -> int:
    job = make_job(*arguments)
    before = peak_bytes()
    job()
    return peak_bytes() - before


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def neural_tangents(python: str, *arguments: object) -> dict[str, float]:
    """Run ``neural_tangents_peer.py`` with the interpreter of its own environment."""
    command = [python, str(Path(__file__).with_name("neural_tangents_peer.py")), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def describe_machine(device: str) -> str:
    where = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} {platform.machine()} threads"
    )
    return f"torch {torch.__version__}, {where}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    sys.stdout.flush()
