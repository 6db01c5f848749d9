"""What the kernels that run real networks share: GPyTorch's contract, and the dtypes that a module may want."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NanError
from torch import Tensor
from typing_extensions import Self

from .._saved import Saved
from .._support.autograd import outside_inference_mode
from .._support.checks import check_shape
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


class FiniteWidthKernel(Saved, Kernel):
    """It has no hyperparameters. The latest Gram matrix is kept, so a fit computes it once."""

    prediction_strategy = ExactPredictionStrategy
    _kept: _Kept | None = None
    _CACHES = ("_kept",)

    def __init__(self, input_shape: Sequence[int] | int | None, active_dims: tuple[int, ...] | None) -> None:
        super().__init__(active_dims=active_dims)
        self.input_shape = None if input_shape is None else check_shape("input_shape", input_shape)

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

    @property
    def _tensors(self) -> dict[str, Tensor]:
        """Those that the values depend on, and that may change."""
        return {}

    @property
    def _module_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def _entries(self, dtype: torch.dtype, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        """With the weights in this dtype, for inputs as the module takes them."""
        raise NotImplementedError

    def _unbatched(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        if x1 is not x2 or (x1.requires_grad and torch.is_grad_enabled()):
            return self._computed(self._entries, x1, x2, diag)
        if (kept := self._kept) is None or not kept.is_for(x1, self._tensors.values()):
            if diag:
                return self._computed(self._entries, x1, x1, diag)
            weights = [(each, write_count(each)) for each in self._tensors.values()]
            kept = self._kept = _Kept(x1.detach().clone(), weights, self._computed(self._entries, x1, x1, diag))
        return (kept.gram.diagonal() if diag else kept.gram).clone()

    @outside_inference_mode()
    def _computed(self, entries: Callable[..., Tensor], x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        own = self._module_dtype
        widest = torch.promote_types(torch.promote_types(x1.dtype, x2.dtype), own)
        sides = [x.unflatten(-1, self.input_shape or (-1,)) for x in ([x1] if x1 is x2 else [x1, x2])]
        errors = []
        for weights, inputs in _dtypes_to_try(sides, own, widest):
            cast = [x.to(inputs) for x in sides]
            try:
                return entries(weights, cast[0], cast[-1], diag).to(widest)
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
