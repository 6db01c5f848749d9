"""A check of the reading against the module itself, run for real on a few rows.

A reading sees the calls that ``forward`` makes, but not all that the module does: a hook on a gradient, a custom
backward, a block without gradients, a branch on the batch size. Any of those changes an output or a gradient.

In both runs, the output of each layer of weights is compared and then replaced by the same random numbers. So nothing
vanishes or blows up with depth, and a difference shows in the layer after its cause.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ..._support.checks import Train, is_finite
from ..._support.module_copies import copy_for_prediction, in_place_of, is_trainable
from ..._support.private_names import gradient_hooks
from .calls import Call
from .places import ROWS
from .refusals import Scope

# Both runs are in float64, and differ by rounding within one layer.
_TOLERANCE = 1e-8
# Gradients below this may have lost digits to underflow.
_NEGLIGIBLE = 1e-250
_OTHER_VALUES = (
    "gets or gives other values when the module is really run than its calls account for. Look up to there for a "
    "write to .data, a random number, a test of a tensor's type or of the batch size, or a change in place to a part "
    "of a tensor, and write that step with plain torch functions."
)
_OTHER_GRADIENT = (
    "from_module cannot take the tangent kernel of this module: parameter {!r} gets another gradient than the "
    "module's layers account for, as under torch.no_grad(), a custom backward or a hook on a gradient, or as a "
    "learnable factor. Freeze what should not train with requires_grad_(False), or use EmpiricalNTKernel."
)


class NeutralCalls(TorchFunctionMode):
    """Under it, dropout does nothing and a cast leaves float64 as it is."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call = Call(function, args, kwargs or {})
        return call.run_neutrally() if isinstance(call.subject, Tensor) else call.run()


class _NotedLayer(NamedTuple):
    scope: Scope
    output: Tensor
    replacement: Tensor


class Probe:
    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        self._module, self._generator = module, torch.Generator().manual_seed(0)
        #: The real run has one more than the reading, so that what depends on their number shows.
        self.rows = self._random(ROWS + 1, *input_shape).sigmoid()
        # Numbers between 0 and 2 suit a logarithm and are valid tokens. Neighbours get different ones.
        self.rows.flatten(1)[::2, ::2] += 1
        self.rows.flatten(1)[1::2, 1::2] += 1
        self._parameters: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._addresses: set[int] = set()
        self._layers: dict[int, _NotedLayer] = {}

    def new_module(self) -> nn.Module:
        """A copy in float64 on the CPU. All such copies share their parameters."""
        return copy_for_prediction(self._module, self._converted)

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._originals

    def original(self, parameter: Any) -> Any:
        return self._originals.get(id(parameter), parameter)

    def saving(self) -> saved_tensors_hooks:
        """Autograd saves copies of all but the parameters, and so can follow any change in place."""
        return saved_tensors_hooks(
            lambda each: (
                each.detach() if each.is_sparse or each.data_ptr() in self._addresses else each.detach().clone()
            ),
            lambda each: each,
        )

    def fill_if_blank(self, weight: Tensor) -> None:
        """Weights of zero would hide all that is before them."""
        if not (is_finite(weight) and weight.any()):
            weight.data.copy_(self._random(*weight.shape))

    def note_layer(self, weight: Tensor, scope: Scope, numbers: Tensor, output: Tensor) -> None:
        """Keep a layer's output in the reading and replace it, if its first dimension is the rows."""
        if len(numbers) == ROWS and numbers[0].max() < numbers[1].min():
            # With opposite rows, no ReLU is off for both.
            draw = 2 * self._random(*output.shape[1:])
            layer = self._layers[id(weight)] = _NotedLayer(scope, output.detach().clone(), torch.stack([draw, -draw]))
            output.data.copy_(layer.replacement)

    def compare(self, read: Tensor, readout: Iterable[Tensor | None]) -> dict[Train, str]:
        """Raise unless the module gives the output that was read. Return the refusals of its tangent kernels."""
        scope, module = Scope("", type(self._module)), self.new_module()
        cotangent, expected = self._random(*read.shape), read.detach().clone()
        read_gradients = self._gradients(read, cotangent, with_hooks=False)
        with self.saving(), _RealRun(self._layers) as run:
            try:
                output = module(self.rows.clone())
            except Exception as error:
                raise scope.refusal(f"fails on a batch of {len(self.rows)} inputs ({error}). Mend that.") from error
            # The rows may be in any one dimension.
            output = output[tuple(map(slice, expected.shape))] if output.dim() == expected.dim() else output
            if run.differences or not _are_close(output, expected):
                raise [*run.differences, scope][0].refusal(_OTHER_VALUES)
            gradients = self._gradients(output, cotangent, with_hooks=True)

        names = {id(each): name for name, each in module.named_parameters()}
        wrong = [key for key, each in read_gradients.items() if not _are_close(gradients[key], each)]
        causes: dict[Train, list[int]] = {"all": wrong, "readout": [key for key in map(id, readout) if key in wrong]}
        return {
            kind: _OTHER_GRADIENT.format(names.get(keys[-1], "unregistered")) for kind, keys in causes.items() if keys
        }

    def _converted(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        if id(tensor) in self._parameters:
            return self._parameters[id(tensor)]
        values = tensor.detach()
        result = in_place_of(tensor, values.to("cpu", torch.float64 if values.is_floating_point() else None, copy=True))
        if isinstance(tensor, nn.Parameter):
            self._parameters[id(tensor)], self._originals[id(result)] = result, tensor
            self._addresses.add(result.data_ptr())
        return result

    def _gradients(self, output: Tensor, cotangent: Tensor, *, with_hooks: bool) -> dict[int, Tensor]:
        """Two sums of each parameter's gradient. Whole gradients would double the memory."""
        trained = list(filter(is_trainable, self._parameters.values()))
        sums = {id(each): torch.zeros(2, dtype=torch.float64, device="cpu") for each in trained}
        handles = [each.register_post_accumulate_grad_hook(partial(_sum_up, sums)) for each in trained]
        for each in trained if with_hooks else ():
            handles += map(each.register_hook, gradient_hooks(self.original(each)))
        if output.requires_grad:
            # Given a tensor, torch would leave the real run's mode, which a checkpoint needs when it runs again.
            torch.autograd.backward([get_gradient_edge(output)], [cotangent])
        for handle in handles:
            handle.remove()
        return sums

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")


class _RealRun(TorchFunctionMode):
    def __init__(self, layers: dict[int, _NotedLayer]) -> None:
        super().__init__()
        self._layers = layers
        self.differences: list[Scope] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call = Call(function, args, kwargs or {})
        result = call.run_neutrally()
        # A cast may or may not make a copy, and so may dropout in training. A module must not rely on either.
        if call.is_neutral and not isinstance(result, nn.Parameter) and call.kwargs.get("training") is not False:
            return result.clone()
        if (layer := self._layers.get(id(call.weight))) is not None:
            if _are_close(result[:ROWS], layer.output):
                result.data[:ROWS], result.data[ROWS:] = layer.replacement, layer.replacement[0]
            else:
                self.differences.append(layer.scope)
        return result


def _sum_up(sums: dict[int, Tensor], parameter: Tensor) -> None:
    assert parameter.grad is not None
    gradient = parameter.grad.to_dense()
    sums[id(parameter)] += torch.stack([gradient.sum(), torch.linalg.vector_norm(gradient, 1)])
    parameter.grad = None


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    rounding = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item() + _NEGLIGIBLE
    return torch.allclose(actual.detach().double(), expected, rtol=0, atol=rounding, equal_nan=True)
