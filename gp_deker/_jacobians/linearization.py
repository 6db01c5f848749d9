"""A copy of a module at fixed weights, as a function of its inputs and of those weights."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._support.autograd import outside_inference_mode
from .._support.module_copies import copy_for_prediction, copy_of, in_place_of, tensors_of
from .batches import Batch, map_batch, row_count, rows_of, three_rows
from .calls import Calls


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

    def __call__(self, x: Batch, changed: Mapping[str, Tensor] | None = None) -> Tensor:
        tensors, slots = {**self.tensors, **(changed or {})}, self._slots

        def filled(tensor: Tensor) -> Tensor:
            if (name := slots.get(id(tensor))) in tensors:
                return tensors[name]
            return (tensor.to(self.like) if tensor.is_floating_point() else tensor).detach().clone()

        # The module may work in place on its input.
        module, x, rows = copy_of(self.skeleton, filled), map_batch(Tensor.clone, x), row_count(x)
        outputs = module(**x) if isinstance(x, dict) and not _takes_one_dict(module, x) else module(x)
        # Hugging Face's models return a record.
        outputs = outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs
        if not isinstance(outputs, Tensor) or (rows > 1 and outputs.shape[:1] != (rows,)):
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

    @property
    def trained_tensors(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.trained}

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and the device of the weights."""
        return self.tensors[next(iter(self.trained))]

    def readout_names(self, x: Tensor) -> list[str]:
        """Those of the trained parameters that belong to the last submodule to use any."""
        with Calls(self.trained_tensors) as calls:
            self(x[:1])
        if not (used := calls.uses):
            raise ValueError("The module uses no parameters. Pass one that does.")
        return [name for name in self.trained if name.rpartition(".")[0] == used[-1].rpartition(".")[0]]

    def check_is_function_of_row(self, x: Batch, repeats: int = 1) -> None:
        """The output for a row must depend on nothing but that row and the known tensors. It tries three rows."""
        rows = map_batch(Tensor.detach, three_rows(x))
        # A layer of zeros would hide what happens before it from the output, but not from the Jacobian.
        zeros = {name: each for name, each in self.trained_tensors.items() if not each.any()}
        changed = {name: torch.arange(1, t.numel() + 1).sin().to(t).view(t.shape) / 10 for name, t in zeros.items()}
        with Calls({}) as calls:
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
        if ((self(rows_of(rows, [1, 1, 1]), changed)[1] - outputs[1]).abs() > rounding).any():
            raise ValueError(
                "The module's output for a row depends on the other rows of the batch. Give batch norms running "
                "statistics, use batch_first=True for sequences, and reduce over no dimension that holds the rows."
            )


def some_rows(x1: Tensor, x2: Tensor) -> Tensor:
    """Three rows of both sides for :meth:`Linearization.check_is_function_of_row`."""
    return torch.stack([x1[0], x2[len(x2) // 2], x1[-1]])


def _takes_one_dict(module: nn.Module, x: dict[str, Tensor]) -> bool:
    """And not its entries as keywords."""
    parameters = inspect.signature(module.forward).parameters
    is_named = any(name in parameters for name in x)
    return not is_named and any(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
