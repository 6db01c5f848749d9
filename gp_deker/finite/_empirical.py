"""The NNGP and NTK of one finite network."""

import torch
from torch import Tensor

from .._checks import Train
from .._memory import require_memory
from ._description import check_rows
from ._module_network import ModuleNetwork
from ._network import Network

#: For each trained layer, the output's derivative in its pre-activation, and its inputs.
JacobianFactors = list[tuple[Tensor, Tensor]]


@torch.no_grad()
def empirical_nngp(network: Network, x1: Tensor, x2: Tensor | None = None) -> Tensor:
    """The output's covariance over draws of the last layer, with a skip connection averaged over the units."""
    if isinstance(network, ModuleNetwork):
        check_rows("x1", x1)
        check_rows("x2", x1 if x2 is None else x2)
        left = network._prior_features(x1)
        return left @ (left if x2 is None else network._prior_features(x2)).mT
    covariance = empirical_ntk(network, x1, x2, train="readout")
    if network.residual and len(network.weights) > 1:
        below1, below2 = (network._trace(x).last_hidden for x in (x1, x1 if x2 is None else x2))
        covariance += (network.output_std * network.residual) ** 2 * below1 @ below2.mT / below1.size(-1)
    return covariance


@torch.no_grad()
def empirical_ntk(network: Network, x1: Tensor, x2: Tensor | None = None, *, train: Train = "all") -> Tensor:
    """``J(x1)·J(x2)ᵀ``, where J is the output's Jacobian in all weights or in the readout's.

    A linear layer's Jacobian is an outer product for each row, so its memory is rows x width. A convolution's takes
    rows x parameters.
    """
    check_rows("x1", x1)
    if x2 is not None:
        check_rows("x2", x2)
    left = jacobian_factors(network, x1, train)
    return jacobian_product(left, left if x2 is None else jacobian_factors(network, x2, train))


def jacobian_factors(network: Network, x: Tensor, train: Train) -> JacobianFactors:
    def total_output(shifts: dict[int, Tensor]) -> tuple[Tensor, list[Tensor]]:
        trace = network._trace(x, shifts)
        return network.output_std * trace.output.sum(), [trace.inputs[layer] for layer in shifts]

    trained = list(enumerate(network.weights))[network._trained_layers(train)]
    zeros = {layer: weight.new_zeros(len(x), *network._positions(layer), len(weight)) for layer, weight in trained}
    derivatives, inputs = torch.func.grad(total_output, has_aux=True)(zeros)
    return list(map(_over_positions, derivatives.values(), inputs))


def _over_positions(derivative: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A sum of outer products is none itself, so the whole Jacobian becomes the first factor."""
    if derivative.shape[1:-1].numel() == 1:
        return derivative.flatten(1), inputs.flatten(1)
    needed = len(inputs) * derivative.size(-1) * inputs.size(-1) * inputs.element_size()
    require_memory(needed, inputs.device, "A convolution's Jacobian", "Pass fewer rows, or lower the width.")
    return (derivative.flatten(1, -2).mT @ inputs.flatten(1, -2)).flatten(1), inputs.new_ones(len(inputs), 1)


def jacobian_product(left: JacobianFactors, right: JacobianFactors) -> Tensor:
    (one, _), (two, _) = left[0], right[0]
    what = f"A {len(one)} x {len(two)} tangent kernel"
    require_memory(2 * len(left) * len(one) * len(two) * one.element_size(), one.device, what, "Pass fewer rows.")
    layers = zip(left, right, strict=True)
    return torch.stack([(out1 @ out2.mT) * (in1 @ in2.mT) for (out1, in1), (out2, in2) in layers]).sum(0)
