"""A copy of the user's network, which turns rows into blocks of outputs and Jacobians."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor, nn

from .._jacobians.batches import Batch, map_batch, split_batch, tensors_in, three_rows
from .._jacobians.differentiator import Differentiator, Plan, check_jacobian_is_finite
from .._jacobians.factors import Jacobian
from .._jacobians.linearization import Linearization, ModuleSnapshot
from .._saved import saved_as
from .._support.autograd import outside_inference_mode
from .._support.checks import check_float64, is_finite
from .._support.module_copies import copy_of, in_place_of, is_trainable, tensors_of
from .data import Labelled

_HALVES = (torch.float16, torch.bfloat16)


class Block(NamedTuple):
    #: ``rows x outputs``.
    outputs: Tensor
    jacobian: Jacobian
    y: Tensor

    def double(self) -> "Block":
        """A posterior variance can be a millionth of the prior's, and is found as a difference."""
        return Block(self.outputs.double(), self.jacobian.double(), self.y)

    def rows(self, rows: slice) -> "Block":
        return Block(self.outputs[rows], self.jacobian.rows(rows), self.y[rows])


@saved_as("trained network")
class TrainedNetwork:
    """The module as it is now, in eval mode. Its uncertain parameters are those that require gradients."""

    _differentiator: Differentiator | None = None
    _CACHES = ("_differentiator",)

    def __init__(self, module: nn.Module) -> None:
        self._uncertain = uncertain_names(module)
        self._skeleton, tensors = ModuleSnapshot.of(module)
        check_float64("LinearizedLaplace", tensors[self._uncertain[0]])
        # Half precision has too few digits for a Jacobian.
        with outside_inference_mode():
            self._tensors = {name: t.float() if t.dtype in _HALVES else t for name, t in tensors.items()}

    @cached_property
    def linearization(self) -> Linearization:
        return Linearization(self._skeleton, self._tensors, dict.fromkeys(self._uncertain, 1.0))

    @property
    def weights(self) -> list[Tensor]:
        """The uncertain ones."""
        return list(self.linearization.trained_tensors.values())

    @property
    def sizes(self) -> list[int]:
        return [each.numel() for each in self.weights]

    def module(self) -> nn.Module:
        """A new one like the original."""
        names = {id(each): name for name, each in tensors_of(self._skeleton).items()}
        return copy_of(self._skeleton, lambda t: in_place_of(t, self._tensors[names[id(t)]]) if id(t) in names else t)

    def plan(self, x: Batch) -> Plan:
        some = self.prepared(three_rows(x))
        with _naming_the_inputs(some):
            if self._differentiator is None:
                self._differentiator = Differentiator(self.linearization, some)
            return self._differentiator.plan(some)

    def blocks(self, batches: Iterable[Labelled]) -> Iterator[Block]:
        for x, y in batches:
            size = self.plan(x).rows_in_a_block
            assert self._differentiator is not None
            for inputs, targets in zip(split_batch(x, size), y.split(size), strict=True):
                with _naming_the_inputs(inputs):
                    outputs, jacobian = self._differentiator(self.prepared(inputs))
                if not is_finite(outputs):
                    raise NanError(f"The module's outputs are not finite in {outputs.dtype}. Check its weights.")
                for part in jacobian.parts:
                    part.map(check_jacobian_is_finite)
                yield Block(outputs, jacobian, targets.to(outputs.device))

    def prepared(self, x: Batch) -> Batch:
        """On the module's device, and in its precision."""
        like = self.linearization.like
        return map_batch(lambda each: each.to(like.device, like.dtype if each.is_floating_point() else None), x)


def uncertain_names(module: nn.Module) -> list[str]:
    if not (names := [name for name, each in tensors_of(module).items() if is_trainable(each)]):
        raise ValueError(
            "No parameter of the module requires a gradient, so none is uncertain. Call requires_grad_() on the "
            "module, or on its last layer."
        )
    return names


@contextlib.contextmanager
def _naming_the_inputs(x: Batch) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, KeyError, TypeError) as error:
        kinds = [f"shape {tuple(each.shape[1:])} and dtype {each.dtype}" for each in tensors_in(x)]
        described = kinds[0] if isinstance(x, Tensor) else dict(zip(x, kinds, strict=True))
        raise ValueError(
            f"The module fails on rows of {described}: {error}. Pass a batch of inputs as the module takes them."
        ) from error
