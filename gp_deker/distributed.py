"""One exact GP on several GPUs or machines."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from ._engine.products import Ranks, Task
from ._support.checks import check_number

__all__ = ["shared_tiles"]


@contextlib.contextmanager
def shared_tiles(timeout: float = 600.0) -> Iterator[int]:
    """Split every matrix-free product and its gradient among the processes that ``torchrun`` started.

    Each process holds all the data and the same model, makes the same calls, and gets the same results. Inside the
    block, kernels with ``matrix_free=None`` are matrix-free above 800 points. Entering it seeds torch in every process
    from rank 0's generator, so that random probes agree. Without ``torchrun`` or a process group it does nothing.

    :param timeout: The seconds that a rank waits for the others before it raises.
    :return: This process's rank.

    Example::

        with shared_tiles() as rank:
            fit(model, progress=rank == 0)
            mean = model(x_test).mean
    """
    limit = timedelta(seconds=check_number("timeout", timeout, allow_zero=False))
    if Ranks.current is not None:
        yield Ranks.current.rank
        return
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            yield 0
            return
        dist.init_process_group("gloo", timeout=limit)
        atexit.register(_leave_process_group)

    ranks = Ranks(None, dist.get_rank(), dist.get_world_size())
    try:
        seed = torch.randint(2**62, (1,), device="cpu")
        with ranks.naming_lost_ranks():
            ranks.group = dist.new_group(backend="gloo", timeout=limit)
            dist.broadcast(seed, src=0, group=ranks.group)
        torch.manual_seed(int(seed))
        Ranks.current = ranks
        yield ranks.rank
        ranks.agree(Task.LEAVING)
    finally:
        # Closing the connections tells a rank that is waiting for this one.
        group, ranks.group, Ranks.current = ranks.group, None, None
        if group is not None:
            dist.destroy_process_group(group)
            del group


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
