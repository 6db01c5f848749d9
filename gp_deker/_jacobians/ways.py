"""Three ways to a Jacobian for each row, the quickest first. One that does not suit a module raises RuntimeError.

The derivative in a tapped parameter comes from that in a shift of its layer's result, which is far smaller.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._support.autograd import is_forward_mode
from .batches import Batch, map_batch, row_count, split_batch, tensors_in
from .calls import Calls, Tap
from .factors import Factors, Jacobian
from .linearization import Linearization
from .unfused import UnfusedLayers


class FirstOrder(NamedTuple):
    """A network at some rows, to first order in its weights."""

    #: ``rows x outputs``.
    outputs: Tensor
    jacobian: Jacobian


def by_batch(network: Linearization, x: Batch, taps: Mapping[str, Tap]) -> FirstOrder:
    """One plain forward pass, and a backward pass for each output. All the parameters in use must be tapped."""
    rows, keeps_graph, trained = row_count(x), _is_differentiated(x), network.trained_tensors
    unused = {name: each.clone().requires_grad_() for name, each in trained.items() if name not in taps}
    shifts: dict[str, Tensor] = {}

    def new_shift(name: str, result: Tensor) -> Tensor:
        return shifts.setdefault(name, result.new_zeros(()).expand(result.shape).requires_grad_())

    with _unfused_if(keeps_graph), Calls({name: trained[name] for name in taps}, new_shift) as calls:
        outputs = network(x, unused).reshape(rows, -1)
    if not sorted(calls.uses) == sorted(shifts) == sorted(taps):
        raise RuntimeError("These rows take another path through the module.")

    def pulled_back(cotangent: Tensor) -> list[Tensor]:
        leaves = [*(shifts[name] for name in taps), *unused.values()]
        parts = torch.autograd.grad(outputs, leaves, cotangent, True, keeps_graph, allow_unused=True)
        if any(each is not None for each in parts[len(taps) :]):
            raise RuntimeError("These rows use a parameter that has no tap.")
        pairs = zip(taps, parts, strict=False)
        return [calls.taps[name].by_position(shifts[name].detach() if t is None else t, rows) for name, t in pairs]

    ones = torch.eye(outputs.size(1), dtype=outputs.dtype, device=outputs.device)
    derivatives = [
        torch.stack(each, 1) for each in zip(*(pulled_back(one.expand_as(outputs)) for one in ones), strict=True)
    ]
    # Where a layer has the rows in another order or dimension, any other mix of rows and outputs shows it.
    mix = (
        torch.arange(1, outputs.numel() + 1, device=outputs.device).double().square().sin().to(outputs).view_as(outputs)
    )
    for each, actual in zip(derivatives, pulled_back(mix) if rows > 1 else (), strict=False):
        expected = (mix.unsqueeze(1) @ each.detach().flatten(2)).view_as(actual)
        if (actual - expected).abs().max() > torch.finfo(actual.dtype).eps ** 0.5 * expected.abs().max():
            raise RuntimeError("A layer does not hold the rows in its first dimension.")

    parts = {name: _zeros(each, outputs) for name, each in unused.items()}
    with torch.set_grad_enabled(keeps_graph):
        for name, each in zip(taps, derivatives, strict=True):
            tap = calls.taps[name]
            parts[name] = _factors(each, None if tap.inputs is None else tap.by_position(tap.inputs(), rows))
    return _expansion(network, outputs, parts, keeps_graph)


def by_vmap(network: Linearization, x: Batch, taps: Mapping[str, Tap]) -> FirstOrder:
    """Any parameters, in a module that does not branch on values and has no checkpoints."""
    rows, trained = row_count(x), network.trained_tensors
    start = trained | {name: trained[name].new_zeros(tap.shape) for name, tap in taps.items()}

    def outputs_of(point: dict[str, Tensor], row: Batch) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
        changed = {name: each for name, each in point.items() if name not in taps}
        with UnfusedLayers(), Calls({name: trained[name] for name in taps}, lambda name, _: point[name]) as calls:
            outputs = network(map_batch(lambda each: each.unsqueeze(0), row), changed).flatten()
        return outputs, (outputs, {name: tap.inputs() for name, tap in calls.taps.items() if tap.inputs})

    jacobian = torch.func.jacrev(outputs_of, has_aux=True)
    derivatives, (outputs, inputs) = torch.func.vmap(jacobian, in_dims=(None, 0))(start, x)
    parts = {
        name: Factors(each.reshape(*outputs.shape, 1, -1)) for name, each in derivatives.items() if name not in taps
    }
    for name, tap in taps.items():
        read = tap.by_position(inputs[name], rows) if name in inputs else None
        parts[name] = _factors(tap.by_position(derivatives[name], *outputs.shape), read)
    return _expansion(network, outputs, parts, keeps_graph=True)


def by_row(network: Linearization, x: Batch, taps: Mapping[str, Tap]) -> FirstOrder:
    """Plain autograd, with no taps, takes whatever the module trains with."""
    keeps_graph, outputs, gradients = _is_differentiated(x), [], list[list[Tensor]]()
    leaves = {name: each.clone().requires_grad_() for name, each in network.trained_tensors.items()}
    for row in split_batch(x, 1):
        with _unfused_if(keeps_graph):
            outputs.append(network(row, leaves).flatten())
        gradients.extend(_gradients(outputs[-1], [*leaves.values()], keeps_graph))
        outputs[-1] = outputs[-1].detach()
    columns = zip(leaves, zip(*gradients, strict=True), strict=True)
    parts = {name: Factors(torch.stack(each).view(len(outputs), len(outputs[0]), 1, -1)) for name, each in columns}
    return _expansion(network, torch.stack(outputs), parts, keeps_graph)


def _gradients(outputs: Tensor, leaves: list[Tensor], keeps_graph: bool) -> Iterator[list[Tensor]]:
    for output in outputs:
        if not output.requires_grad:
            yield [torch.zeros_like(each) for each in leaves]
        elif keeps_graph:
            parts = torch.autograd.grad(output, leaves, create_graph=True, materialize_grads=True)
            yield [each.to_dense() for each in parts]
        else:
            # The older kind of checkpoint allows no autograd.grad.
            output.backward(retain_graph=True)
            yield [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in leaves]
            for each in leaves:
                each.grad = None


def _is_differentiated(x: Batch) -> bool:
    return any(each.requires_grad or is_forward_mode(each) for each in tensors_in(x))


def _unfused_if(wanted: bool) -> contextlib.AbstractContextManager[object]:
    return UnfusedLayers() if wanted else contextlib.nullcontext()


def _factors(derivatives: Tensor, inputs: Tensor | None) -> Factors:
    return Factors(derivatives.sum(2, keepdim=True)) if inputs is None else Factors.of_layer(derivatives, inputs)


def _zeros(parameter: Tensor, outputs: Tensor) -> Factors:
    units = len(parameter) if parameter.dim() else 1
    inputs = parameter.new_zeros(len(outputs), 1, parameter.numel() // max(1, units))
    return Factors.of_layer(parameter.new_zeros(*outputs.shape, 1, units), inputs)


def _expansion(network: Linearization, outputs: Tensor, parts: Mapping[str, Factors], keeps_graph: bool) -> FirstOrder:
    jacobian = []
    for name, factor in network.trained.items():
        part = parts[name] if keeps_graph else parts[name].map(Tensor.detach)
        jacobian.append(part if factor == 1 else part._replace(derivatives=factor**0.5 * part.derivatives))
    return FirstOrder(outputs.detach(), Jacobian(jacobian))
