"""Running a torch function on one entry, and writing what it does as vector code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._support.private_names import intercepting
from .code import Code, Value
from .operations import OPERATIONS

# These only move numbers about, as views do. Where they fill in zeros, those stand for the constant 0.
_REARRANGING = {"clone", "cat", "stack", "flip", "repeat", "_unsafe_view", "select_backward", "slice_backward"}
# These read nothing but a tensor's shape and dtype.
_CREATING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_ALLOCATING = {"empty_like", "new_empty", "new_empty_strided"}
# Each number of an entry is written out, so a longer sum, such as a quadrature, would take too long to build.
_MAX_NUMBERS = 200


class UnsupportedError(Exception):
    """The function does something that has no vector code."""


class Tracer:
    """Runs a function or its pullback, while each operation on its inputs also writes code.

    A traced tensor has a *shadow*: an integer tensor of its shape that says which value of the code each number is.
    Views and in-place changes act on the shadows just as they do on the tensors.
    """

    def __init__(self, code: Code) -> None:
        self._code, self._values = code, [code.vector(0)]
        # A tensor is kept beside its shadow, so that no other can take its id.
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}

    def input(self, values: Sequence[Value], shape: Sequence[int]) -> Tensor:
        # The tensor holds NaN. A value that a formula takes out of torch, as to NumPy, returns as NaN and is refused.
        return self._trace(torch.full(shape, math.nan, dtype=self._code.dtype), self._number(values, shape))

    def values_of(self, tensor: Tensor) -> list[Value]:
        return [self._values[index] for index in self._shadow(tensor).flatten().tolist()]

    def result_of(self, function: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Any:
        with torch.no_grad(), intercepting(self._run):
            return function(inputs)

    def gradients_of(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        inputs: list[Tensor],
        wanted: Sequence[bool],
        cotangents: list[Tensor],
    ) -> dict[int, list[Value]]:
        """By the input's position, for those of the wanted inputs that a gradient reaches."""
        with torch.enable_grad(), intercepting(self._run):
            leaves = {position: each.requires_grad_() for position, each in enumerate(inputs) if wanted[position]}
            results = zip(function(inputs), cotangents, strict=True)
            parts = [(each * weight).sum() for each, weight in results if each.requires_grad]
            gradients = torch.autograd.grad(parts, list(leaves.values()), allow_unused=True) if parts else ()
        return {
            position: self.values_of(each)
            for position, each in zip(leaves, gradients, strict=False)
            if each is not None
        }

    def _run(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        tensors = [each for argument in args for each in (argument if isinstance(argument, list) else [argument])]
        if name == "_efficientzerotensor":
            return torch.zeros(*args, **kwargs)
        if name in _CREATING or not any(id(each) in self._shadows for each in [*tensors, *kwargs.values()]):
            return operation(*args, **kwargs)
        if name in _ALLOCATING:
            return operation(*args, **kwargs).zero_()
        if name == "as_strided" and not (args[0].is_contiguous() and self._shadow(args[0]).is_contiguous()):
            raise UnsupportedError("A formula relies on a tensor's strides")
        if operation.is_view or name in _REARRANGING:
            result, shadow = operation(*args, **kwargs), operation(*map(self._shadow, args), **kwargs)
            if isinstance(result, Tensor):
                return self._trace(result, shadow)
            return [self._trace(*each) for each in zip(result, shadow, strict=True)]
        if name == "_to_copy" and args[0].dtype in (torch.bool, kwargs.get("dtype", args[0].dtype)):
            return self._trace(operation(*args, **kwargs), self._shadow(args[0]).clone())
        if name == "linalg_vector_norm" and args[1:2] in ((), (2,)):
            # This method is not intercepted again, so it calls itself for the operations that a norm is made of.
            squares = self._run(torch.ops.aten.mul.Tensor, (args[0], args[0]), {})
            sums = self._run(torch.ops.aten.sum.dim_IntList, (squares, *(args[2:] or [None])), {})
            return self._run(torch.ops.aten.sqrt.default, (sums,), {})
        if name == "sum":
            result = operation(*args, **kwargs)
            return self._trace(result, self._number(self._sums(*args[:2]), result.shape))
        if name.removesuffix("_") not in OPERATIONS or not kwargs.keys() <= {"alpha", "value"}:
            what = "branches on a tensor's value" if name == "_local_scalar_dense" else f"uses {operation}"
            raise UnsupportedError(f"A formula {what}")
        shadow = self._elementwise(name.removesuffix("_"), args, kwargs)
        if name.endswith("_"):
            shadow = self._shadow(args[0]).copy_(shadow)
        return self._trace(operation(*args, **kwargs), shadow)

    def _elementwise(self, name: str, args: Sequence[Any], kwargs: dict[str, float]) -> Tensor:
        shape = torch.broadcast_tensors(*(each for each in args if isinstance(each, Tensor)))[0].shape
        if shape.numel() > _MAX_NUMBERS:
            raise UnsupportedError(f"A formula handles over {_MAX_NUMBERS} numbers at once for one entry")

        def operands(argument: Any) -> list[Any]:
            if isinstance(argument, Tensor):
                return [self._values[index] for index in self._shadow(argument).expand(shape).flatten().tolist()]
            return [None if argument is None else self._constant(argument)] * shape.numel()

        results = [OPERATIONS[name](*each, **kwargs) for each in zip(*map(operands, args), strict=True)]
        return self._number([each if each.is_real else each.where(1, 0) for each in results], shape)

    def _sums(self, tensor: Tensor, dimensions: Sequence[int] | None = None) -> list[Value]:
        summed = list(dimensions or range(tensor.dim()))
        shadow = self._shadow(tensor).movedim(summed, list(range(len(summed))))
        groups = shadow.reshape(shadow.shape[: len(summed)].numel(), -1).T.tolist()
        return [sum((self._values[index] for index in group), start=self._values[0]) for group in groups]

    def _shadow(self, argument: Any) -> Any:
        """A tensor that has not been traced holds constants. Arguments that are no tensors stay as they are."""
        if isinstance(argument, list):
            return list(map(self._shadow, argument))
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) in self._shadows:
            return self._shadows[id(argument)][1]
        return self._number(list(map(self._constant, argument.flatten().tolist())), argument.shape)

    def _constant(self, number: float) -> Value:
        if math.isnan(number):
            raise UnsupportedError("A formula computes outside torch, or with NaN")
        return self._code.vector(torch.tensor(number, dtype=self._code.dtype).item())

    def _number(self, values: Sequence[Value], shape: Sequence[int]) -> Tensor:
        """A shadow for these new values."""
        self._values += values
        return torch.arange(len(self._values) - len(values), len(self._values)).view(shape)

    def _trace(self, tensor: Tensor, shadow: Tensor) -> Tensor:
        self._shadows[id(tensor)] = tensor, shadow
        return tensor
