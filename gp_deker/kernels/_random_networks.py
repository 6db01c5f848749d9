"""Networks that a user's function builds afresh, each from a seed of its own."""

import contextlib
import math
import pickle
import random
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn
from typing_extensions import Self

from .._jacobians.linearization import Linearization, ModuleSnapshot
from .._saved import saved_as
from .._support.autograd import outside_inference_mode
from .._support.memory import total_bytes
from .._support.module_copies import is_trainable, tensors_of
from .._support.threads import GLOBAL_STATE_LOCK

# Networks are kept up to this fraction of the memory. The others are built again at each call.
_KEPT_FRACTION = 1 / 16


class Draw(NamedTuple):
    #: In all its parameters.
    network: Linearization
    #: The names of those that require a gradient.
    trained: list[str]
    seed: int

    @property
    def fingerprint(self) -> float:
        """It changes with the draw, and hardly with the processor's rounding."""
        starts = (each.flatten()[:64].cpu().double() for each in self.network.tensors.values())
        return math.fsum((each * torch.arange(1, len(each) + 1, device="cpu").sin()).sum().item() for each in starts)


@saved_as("random networks")
class RandomNetworks:
    """A pickle holds the function and the seed, and none of the weights."""

    def __init__(self, make_module: Callable[[], nn.Module], seed: int) -> None:
        if isinstance(make_module, nn.Module) or not callable(make_module):
            raise TypeError(
                f"make_module must be a function that builds a fresh module, such as lambda: Net(); got a "
                f"{type(make_module).__name__}. For one fixed network, use EmpiricalNTKernel."
            )
        self._make_module, self.seed, self._default_dtype = make_module, seed, torch.get_default_dtype()
        first, second = self._built(0), self._built(1)
        self.fingerprint = first.fingerprint
        if not first.network.trained or second.fingerprint == self.fingerprint:
            raise ValueError(
                "make_module returns the same network each time. Build its layers inside the function, as in "
                "lambda: Net(), and neither seed nor load their weights there. For one fixed network, use "
                "EmpiricalNTKernel."
            )
        if not self.is_drawn_like(self._built(0).fingerprint):
            raise ValueError(
                "make_module builds another network from the same seed, so the kernel could not be repeated or saved. "
                "Draw from the global generators of torch, NumPy or random, and keep no state between calls."
            )
        ones, twos = first.network.tensors, second.network.tensors
        #: The names of the tensors that are not drawn afresh, such as those of a pretrained part.
        self.fixed = [name for name, each in ones.items() if name in twos and torch.equal(each, twos[name])]
        self._kept.update({0: first, 1: second})
        self.dtype = ones[next(iter(first.network.trained))].dtype

    def __getitem__(self, number: int) -> Draw:
        if not self._kept:
            if not self.is_drawn_like((first := self._built(0)).fingerprint):
                raise ValueError(
                    "make_module no longer builds the networks that this kernel was made with, as after a change to "
                    "the module's code or to torch's initialisation. Make the kernel again, and refit its model."
                )
            self._kept[0] = first
        return self._kept.get(number) or self._built(number)

    def keeps(self, number: int) -> bool:
        """Whether there is room for this network, which is then built."""
        if number in self._kept:
            return True
        tensors = list(self[0].network.tensors.values())
        if has_room := number * sum(each.nbytes for each in tensors) <= _KEPT_FRACTION * total_bytes(tensors[0].device):
            self._kept[number] = self[number]
        return has_room

    def is_drawn_like(self, fingerprint: float) -> bool:
        return math.isclose(fingerprint, self.fingerprint, rel_tol=1e-5, abs_tol=1e-5)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_make_module": cloudpickle.dumps(self._make_module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _make_module=pickle.loads(state["_make_module"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The networks never change, so copies of a kernel share them.
        return self

    @cached_property
    def _kept(self) -> dict[int, Draw]:
        return {}

    @outside_inference_mode()
    def _built(self, number: int) -> Draw:
        seed = int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        with GLOBAL_STATE_LOCK, _seeded(seed, self._default_dtype):
            if not isinstance(module := self._make_module(), nn.Module):
                raise TypeError(f"make_module must return a torch.nn.Module; got a {type(module).__name__}.")
        tensors = tensors_of(module)
        parameters = {name: 1.0 for name, each in tensors.items() if isinstance(each, nn.Parameter)}
        trained = [name for name, each in tensors.items() if is_trainable(each)]
        return Draw(Linearization(*ModuleSnapshot.of(module), parameters), trained, seed)


@contextlib.contextmanager
def _seeded(seed: int, default_dtype: torch.dtype) -> Iterator[None]:
    """Layers take no generator, so the global ones are seeded and then put back. The dtype changes what is drawn."""
    before = random.getstate(), np.random.get_state(), torch.get_default_dtype()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            torch.cuda.manual_seed_all(seed)
            torch.set_default_dtype(default_dtype)
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
            torch.set_default_dtype(before[2])
