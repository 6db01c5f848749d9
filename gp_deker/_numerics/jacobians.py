"""Products of a module's Jacobians in its parameters, a few rows at a time."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from .._support.autograd import outside_inference_mode
from .._support.checks import is_finite
from .._support.memory import require_memory
from .._support.module_copies import copy_for_prediction, copy_of, in_place_of, tensors_of
from .._support.precision import full_precision
from .unfused import UnfusedLayers

# The Jacobian of one chunk of rows holds about this many numbers.
_NUMBERS_IN_A_CHUNK = 2**25
# More rows than this at a time would fill the memory with activations, whatever the number of parameters.
_ROWS_TIMES_OUTPUTS = 1024
# A module that may be random is run this many times on the same rows.
_REPEATS_IN_DOUBT = 20


class Factors(NamedTuple):
    """A part of a Jacobian, which for each row and output is the outer product of these two."""

    #: ``rows x outputs x k``.
    derivatives: Tensor
    #: ``rows x fan-in`` for the weights of a linear layer, and otherwise ones.
    inputs: Tensor


class ModuleSnapshot(NamedTuple):
    """A module as it is now, in eval mode. Nothing that happens to the module later reaches it."""

    #: A copy whose parameters and buffers hold no numbers. It is never run or changed, only copied.
    skeleton: nn.Module
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleSnapshot":
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError("The module has lazy layers with no weights yet. Call it once on a batch of inputs.")
        with outside_inference_mode():
            whole = copy_for_prediction(module, lambda each: in_place_of(each, each.detach().clone()))
            for layer in whole.modules():
                # cuDNN has no backward pass in eval mode, and the two modes differ only by dropout.
                if isinstance(layer, nn.RNNBase):
                    layer.training, layer.dropout = True, 0.0
            tensors = tensors_of(whole)
            empty = {id(t): in_place_of(t, torch.empty(t.shape, device="meta")) for t in tensors.values()}
            skeleton = copy_of(whole, lambda each: empty.get(id(each), each))
            return cls(skeleton, {name: each.detach() for name, each in tensors.items()})


@dataclass(frozen=True)
class Linearization:
    """A module at fixed weights. Inputs are ``rows x ...``, and whatever it gives for one row are its outputs.

    :param skeleton: This and the tensors are those of a :class:`ModuleSnapshot`.
    :param trained: The names of the parameters that the Jacobian is in, each with a factor for its part of a product.
    """

    skeleton: nn.Module
    tensors: Mapping[str, Tensor]
    trained: Mapping[str, float]
    #: Whether ``torch.func`` can run the module, which it cannot if that branches on values or has checkpoints.
    is_vectorized: bool = field(default=True, kw_only=True)

    def __call__(self, x: Tensor, changed: Mapping[str, Tensor] | None = None) -> Tensor:
        tensors, slots = {**self.tensors, **(changed or {})}, self._slots

        def filled(tensor: Tensor) -> Tensor:
            if (name := slots.get(id(tensor))) in tensors:
                return tensors[name]
            return (tensor.to(self._like) if tensor.is_floating_point() else tensor).detach().clone()

        # The module may work in place on its input.
        outputs = copy_of(self.skeleton, filled)(x.clone())
        if not isinstance(outputs, Tensor) or (len(x) > 1 and outputs.shape[:1] != x.shape[:1]):
            got = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ValueError(f"The module must return one tensor with a row for each input; got {got}. Wrap it.")
        return outputs

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "Linearization":
        tensors = {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in self.tensors.items()}
        other = replace(self, tensors=tensors)
        # Finding these takes as long as a small module's forward pass.
        vars(other)["_slots"] = self._slots
        return other

    @cached_property
    def _slots(self) -> dict[int, str]:
        return {id(each): name for name, each in tensors_of(self.skeleton).items()}

    def readout_names(self, x: Tensor) -> list[str]:
        """Those of the trained parameters that belong to the last submodule to use any."""
        with _Calls(self.trained_tensors) as calls:
            self(x[:1])
        if not (used := calls.uses):
            raise ValueError("The module uses no parameters. Pass one that does.")
        return [name for name in self.trained if name.rpartition(".")[0] == used[-1].rpartition(".")[0]]

    def product(self, x1: Tensor, x2: Tensor, *, across_outputs: bool = False) -> Tensor:
        """``J(x1)·J(x2)ᵀ``: the ``n x m`` mean over the outputs, or all of ``n x outputs x m x outputs``."""
        return self._adapting(partial(Linearization._product, across_outputs=across_outputs), x1, x2)

    def paired(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The diagonal of that mean."""
        return self._adapting(Linearization._paired, x1, x2)

    def _adapting(self, compute: Callable[["Linearization", Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
        sides = [x if torch.is_grad_enabled() else x.detach() for x in ([x1] if x1 is x2 else [x1, x2])]
        # Without grad mode some layers, such as an LSTM, take a faster path that has no derivative.
        with full_precision(self._like.device), torch.inference_mode(False), torch.enable_grad(), UnfusedLayers():
            self.check_is_function_of_row(x1, x2)
            try:
                result = compute(self, sides[0], sides[-1])
            except RuntimeError:
                # vmap also fails on random numbers, and those may seldom change the output.
                self.check_is_function_of_row(x1, x2, repeats=_REPEATS_IN_DOUBT)
                result = compute(replace(self, is_vectorized=False), sides[0], sides[-1])
        if not is_finite(result):
            raise NanError(f"The module's Jacobian is not finite in {result.dtype}. Check its weights and its inputs.")
        return result

    def check_is_function_of_row(self, x1: Tensor, x2: Tensor, repeats: int = 1) -> None:
        """A kernel needs the output for a row to depend on nothing but that row and the known tensors."""
        rows = torch.cat([x1[:1], x1[-1:], x2[len(x2) // 2 :][:1]]).detach()
        if len(rows) < 3:
            return
        # A layer of zeros would hide what happens before it from the output, but not from the Jacobian.
        zeros = {name: each for name, each in self.trained_tensors.items() if not each.any()}
        changed = {name: torch.arange(1, t.numel() + 1).sin().to(t).view(t.shape) / 10 for name, t in zeros.items()}
        with _Calls({}) as calls:
            outputs = self(rows, changed).detach()
        if calls.reads_other_parameters:
            raise ValueError(
                "The module reads a parameter that it does not hold, such as a global one in a helper function. Make "
                "that or its layer an attribute of the module, or freeze it with requires_grad_(False)."
            )
        rounding = torch.finfo(outputs.dtype).eps ** 0.5 * outputs.abs().max()
        if any(((self(rows, changed) - outputs).abs() > rounding).any() for _ in range(repeats)):
            raise ValueError(
                "The module is random: it gives other outputs for the same rows, even in eval mode. Turn the "
                "randomness off there, as F.dropout(h, p, training=self.training) does."
            )
        if ((self(rows[[1, 1, 1]], changed)[1] - outputs[1]).abs() > rounding).any():
            raise ValueError(
                "The module's output for a row depends on the other rows of the batch. Give batch norms running "
                "statistics, use batch_first=True for sequences, and reduce over no dimension that holds the rows."
            )

    def _product(self, x1: Tensor, x2: Tensor, across_outputs: bool) -> Tensor:
        if not (len(x1) and len(x2)):
            return self._of_no_rows(x1, x2, across_outputs)
        plan = self._plan(x1)
        shape = (len(x1), plan.outputs, len(x2), plan.outputs) if across_outputs else (len(x1), len(x2))
        like, what = self._like, f"A {len(x1)} x {len(x2)} tangent kernel"
        require_memory(3 * math.prod(shape) * like.element_size(), like.device, what, "Pass fewer rows.")
        blocks: dict[tuple[int, int], Tensor] = {}
        lefts, rights = x1.split(plan.rows), x2.split(plan.rows)
        for i, left in enumerate(self._factors(each, plan) for each in lefts):
            for j, chunk in enumerate(rights):
                if x1 is x2 and j < i:
                    blocks[i, j] = blocks[j, i].permute(2, 3, 0, 1) if across_outputs else blocks[j, i].mT
                else:
                    right = left if x1 is x2 and j == i else self._factors(chunk, plan)
                    blocks[i, j] = sum(self._block_parts(left, right, across_outputs), start=like.new_zeros(()))
        columns = 2 if across_outputs else 1
        return torch.cat([torch.cat([blocks[i, j] for j in range(len(rights))], columns) for i in range(len(lefts))])

    def _block_parts(self, left: list[Factors], right: list[Factors], across_outputs: bool) -> Iterator[Tensor]:
        for weight, one, two in zip(self.trained.values(), left, right, strict=True):
            inputs = weight * one.inputs @ two.inputs.mT
            if across_outputs:
                yield torch.einsum("nok,mpk->nomp", one.derivatives, two.derivatives) * inputs[:, None, :, None]
            else:
                yield one.derivatives.flatten(1) @ two.derivatives.flatten(1).mT * inputs / one.derivatives.size(1)

    def _paired(self, x1: Tensor, x2: Tensor) -> Tensor:
        if not len(x1):
            return self._like.new_zeros(0)
        plan, results = self._plan(x1), []
        for chunks in zip(x1.split(plan.rows), x2.split(plan.rows), strict=True):
            sides = [self._factors(chunk, plan) for chunk in chunks[: 1 if x1 is x2 else 2]]
            parts = [
                weight
                * torch.linalg.vecdot(one.derivatives, two.derivatives).mean(-1)
                * (one.inputs * two.inputs).sum(-1)
                for weight, one, two in zip(self.trained.values(), sides[0], sides[-1], strict=True)
            ]
            results.append(torch.stack(parts).sum(0))
        return torch.cat(results)

    @property
    def trained_tensors(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.trained}

    @property
    def _like(self) -> Tensor:
        return self.tensors[next(iter(self.trained))]

    def _of_no_rows(self, x1: Tensor, x2: Tensor, across_outputs: bool) -> Tensor:
        outputs = self(x1).shape[1:].numel()
        return self._like.new_zeros((len(x1), outputs, len(x2), outputs) if across_outputs else (len(x1), len(x2)))

    def _plan(self, x: Tensor) -> "_Plan":
        with _Calls(self.trained_tensors) as calls:
            outputs = self(x[:1]).numel()
        uses = Counter(calls.uses)
        # What a scripted layer reads cannot be seen from Python.
        sees_all = not any(isinstance(each, torch.jit.ScriptModule) for each in self.skeleton.modules())
        linear = [name for name in calls.inputs if uses[name] == 1 and self.is_vectorized and sees_all]
        sizes = (sum(each.shape) if name in linear else each.numel() for name, each in self.trained_tensors.items())
        numbers, like = outputs * sum(sizes), self._like
        remedy = "Freeze some parameters with requires_grad_(False), or keep fewer outputs."
        require_memory(4 * numbers * like.element_size(), like.device, "The Jacobian of one row", remedy)
        return _Plan(linear, outputs, max(1, min(_NUMBERS_IN_A_CHUNK // numbers, _ROWS_TIMES_OUTPUTS // outputs)))

    def _factors(self, x: Tensor, plan: "_Plan") -> list[Factors]:
        """A linear layer's derivatives are those in a shift of its output."""
        trained = self.trained_tensors
        linear = {name: trained[name] for name in plan.linear}
        start = trained | {name: weight.new_zeros(len(weight)) for name, weight in linear.items()}

        def outputs_of(point: dict[str, Tensor], row: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            with _Calls(linear, shifts=point) as calls:
                outputs = self(row.unsqueeze(0), {name: each for name, each in point.items() if name not in linear})
            return outputs.flatten(), calls.inputs

        if self.is_vectorized:
            jacobian = torch.func.jacrev(outputs_of, has_aux=True)
            derivatives, inputs = torch.func.vmap(jacobian, in_dims=(None, 0))(start, x)
        else:
            parts = [each for row in x for each in self._gradients_of_row(row)]
            derivatives, inputs = dict(zip(start, map(torch.stack, zip(*parts, strict=True)), strict=True)), {}
        flat = {name: each.reshape(len(x), plan.outputs, -1) for name, each in derivatives.items()}
        return [Factors(flat[name], inputs.get(name, flat[name].new_ones(len(x), 1))) for name in trained]

    def _gradients_of_row(self, row: Tensor) -> Iterator[list[Tensor]]:
        """For each output, those in all trained parameters. Plain autograd takes whatever the module trains with."""
        leaves = {name: each.clone().requires_grad_() for name, each in self.trained_tensors.items()}
        for output in self(row.unsqueeze(0), leaves).flatten():
            if not output.requires_grad:
                yield [torch.zeros_like(each) for each in leaves.values()]
            elif row.requires_grad:
                parts = torch.autograd.grad(output, [*leaves.values()], create_graph=True, materialize_grads=True)
                yield [each.to_dense() for each in parts]
            else:
                # The older kind of checkpoint allows no autograd.grad.
                output.backward(retain_graph=True)
                yield [torch.zeros_like(t) if t.grad is None else t.grad.to_dense() for t in leaves.values()]
                for each in leaves.values():
                    each.grad = None


class _Plan(NamedTuple):
    #: The weights that are read once, by a linear layer that gets one vector for a row.
    linear: Collection[str]
    outputs: int
    #: In a chunk.
    rows: int


class _Calls(TorchFunctionMode):
    """Notes which calls read these tensors, and adds any shifts to the outputs of their linear layers."""

    def __init__(self, tensors: Mapping[str, Tensor], shifts: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self._names, self._shifts = {id(tensor): name for name, tensor in tensors.items()}, shifts
        self.uses: list[str] = []
        self.inputs: dict[str, Tensor] = {}
        #: A running copy of the module holds plain tensors, so any parameter comes from outside it.
        self.reads_other_parameters = False

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size):
            map_aggregate((*args, kwargs), self._note)
        name = self._names.get(id(args[1])) if function is nn.functional.linear and len(args) > 1 else None
        # Grad mode is off in a custom autograd function, whose own backward has to give the derivative.
        if name is None or args[1].dim() != 2 or args[0].numel() != args[1].size(1) or not torch.is_grad_enabled():
            return result
        self.inputs[name] = args[0].flatten().clone()
        return result if self._shifts is None else result + self._shifts[name]

    def _note(self, argument: Any) -> None:
        self.reads_other_parameters |= isinstance(argument, nn.Parameter) and argument.requires_grad
        if id(argument) in self._names:
            self.uses.append(self._names[id(argument)])
