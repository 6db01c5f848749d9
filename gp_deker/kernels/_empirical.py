"""The tangent kernel of one finite network."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NanError
from torch import Tensor, nn
from typing_extensions import Self

from .._numerics.jacobians import Linearization, ModuleSnapshot
from .._saved import Saved
from .._support.autograd import outside_inference_mode
from .._support.checks import check_module, check_shape
from .._support.module_copies import is_trainable, tensors_of
from .._support.private_names import write_count
from ._input_checks import check_inputs, check_paired, check_whole_rows, interchangeable
from ._prediction import ExactPredictionStrategy, check_missing_targets_are_left_out


class _Kept(NamedTuple):
    x: Tensor
    #: Each with how often it had been written to.
    weights: list[tuple[Tensor, int | None]]
    gram: Tensor

    def is_for(self, x: Tensor, weights: Iterable[Tensor]) -> bool:
        pairs = zip(self.weights, weights, strict=True)
        is_unchanged = all(old is new and writes == write_count(new) for (old, writes), new in pairs)
        return is_unchanged and (x.dtype, x.device) == (self.x.dtype, self.x.device) and torch.equal(x, self.x)


class EmpiricalNTKernel(Saved, Kernel):
    """``J(x)·J(x′)ᵀ``, where J is a module's Jacobian in the parameters that require gradients.

    With several outputs it is the mean of their kernels. It keeps a copy of the module as it is now, in eval mode, and
    has no hyperparameters: put it in a ``ScaleKernel``. The latest Gram matrix is kept, so a fit computes it once.

    :param module: Any module, trained or not, that takes a batch of inputs and returns one tensor. In eval mode it
        must not be random, and the rows of a batch must not interact.
    :param input_shape: Of one input, which the kernel takes flattened to a row. By default the module gets the rows.
    :param active_dims: The columns to use.

    Example::

        net = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        gram = EmpiricalNTKernel(net)(x_train).to_dense()
    """

    prediction_strategy = ExactPredictionStrategy
    _kept: _Kept | None = None
    _CACHES = ("_kept",)

    def __init__(
        self,
        module: nn.Module,
        input_shape: Sequence[int] | int | None = None,
        *,
        active_dims: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(active_dims=active_dims)
        self._trained = [name for name, each in tensors_of(check_module(module)).items() if is_trainable(each)]
        if not self._trained:
            raise ValueError("No parameter of the module requires a gradient. Call module.requires_grad_() first.")
        self.input_shape = None if input_shape is None else check_shape("input_shape", input_shape)
        skeleton, tensors = ModuleSnapshot.of(module)
        # In a tuple the skeleton is no submodule, and as buffers the weights are nothing that a fit would move.
        self._skeleton = (skeleton,)
        self._buffer_names = {name: f"module/{name.replace('.', '/')}" for name in tensors}
        registered = dict([*module.named_parameters(), *module.named_buffers()])
        for name, tensor in tensors.items():
            # A state leaves out the parameters that the module's own does.
            self.register_buffer(self._buffer_names[name], tensor, persistent=name in registered)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        check_missing_targets_are_left_out()
        check_whole_rows(last_dim_is_batch)
        check_inputs(x1, x2, None, self.input_shape)
        if diag:
            check_paired(x1, x2)
        if x1.dim() == x2.dim() == 2:
            return self._unbatched(x1, x1 if interchangeable(x1, x2) else x2, diag)
        batch_shape = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        one, two = (x.expand(*batch_shape, -1, -1).flatten(0, -3) for x in (x1, x2))
        if diag:
            return self.forward(one.flatten(0, 1), two.flatten(0, 1), diag).view(*batch_shape, -1)
        if interchangeable(two, two[:1].expand_as(two)):
            # Under an acquisition function, every candidate meets the same training rows.
            return self.forward(one.flatten(0, 1), two[0]).view(*batch_shape, x1.size(-2), x2.size(-2))
        return torch.stack(list(map(self.forward, one, two))).unflatten(0, batch_shape)

    def expand_batch(self, *sizes: Any) -> Self:
        # It serves any batch as it is. GPyTorch would give the weights a batch dimension.
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The skeleton never changes, and may hold what cannot be copied.
        memo[id(self._skeleton)] = self._skeleton
        result = memo[id(self)] = object.__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    @property
    def _tensors(self) -> dict[str, Tensor]:
        """By their names in the module."""
        return {name: self.get_buffer(own) for name, own in self._buffer_names.items()}

    def _unbatched(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        if x1 is not x2 or (x1.requires_grad and torch.is_grad_enabled()):
            return self._computed(x1, x2, diag)
        if (kept := self._kept) is None or not kept.is_for(x1, self._tensors.values()):
            if diag:
                return self._computed(x1, x1, diag)
            weights = [(each, write_count(each)) for each in self._tensors.values()]
            kept = self._kept = _Kept(x1.detach().clone(), weights, self._computed(x1, x1, diag))
        return (kept.gram.diagonal() if diag else kept.gram).clone()

    @outside_inference_mode()
    def _computed(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        own = self._tensors[self._trained[0]].dtype
        widest = torch.promote_types(torch.promote_types(x1.dtype, x2.dtype), own)
        sides = [x.unflatten(-1, self.input_shape or (-1,)) for x in ([x1] if x1 is x2 else [x1, x2])]
        errors = []
        for weights, inputs in _dtypes_to_try(sides, own, widest):
            tensors = {name: t.to(weights) if t.is_floating_point() else t for name, t in self._tensors.items()}
            linearization = Linearization(self._skeleton[0], tensors, dict.fromkeys(self._trained, 1.0))
            cast = [x.to(inputs) for x in sides]
            try:
                return (linearization.paired if diag else linearization.product)(cast[0], cast[-1]).to(widest)
            except (NanError, torch.OutOfMemoryError):
                raise
            except IndexError as error:
                raise ValueError(
                    f"The module indexes out of range on inputs of shape {tuple(sides[0].shape[1:])}: {error}. Keep "
                    "any tokens below the embedding's size, and pass another shape as input_shape."
                ) from error
            except RuntimeError as error:
                errors.append(error)
        raise ValueError(
            f"The module fails on a batch of inputs of shape {tuple(sides[0].shape[1:])}: {errors[0]}. If it takes "
            "another shape, pass that as input_shape. If it takes tokens, pass whole numbers."
        ) from errors[0]


def _dtypes_to_try(
    sides: list[Tensor], own: torch.dtype, widest: torch.dtype
) -> Iterator[tuple[torch.dtype, torch.dtype]]:
    """For the weights and the inputs. A module may cast to its own, and a model or an estimator makes tokens floats."""
    are_integers = not any(x.is_floating_point() for x in sides)
    for weights in dict.fromkeys([widest, own]):
        yield weights, sides[0].dtype if are_integers else weights
        if all(torch.equal(x, x.long().to(x.dtype)) for x in sides):
            yield weights, weights if are_integers else torch.int64
