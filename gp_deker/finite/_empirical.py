"""The NNGP and NTK of one finite network."""

import torch
from torch import Tensor

from .._checks import Train, check_train
from ._description import check_rows
from ._network import Network


@torch.no_grad()
def empirical_nngp(network: Network, x1: Tensor, x2: Tensor | None = None) -> Tensor:
    """The output's covariance over draws of the last layer, with a skip connection averaged over the units."""
    covariance = empirical_ntk(network, x1, x2, train="readout")
    if network.residual and len(network.weights) > 1:
        below1, below2 = (network._trace(x)[-2].pre_activation for x in (x1, x1 if x2 is None else x2))
        covariance += (network.output_std * network.residual) ** 2 * below1 @ below2.mT / below1.size(-1)
    return covariance


@torch.no_grad()
def empirical_ntk(network: Network, x1: Tensor, x2: Tensor | None = None, *, train: Train = "all") -> Tensor:
    """``J(x1)·J(x2)ᵀ``, where J is the output's Jacobian in all weights or in the readout's.

    A layer's Jacobian is an outer product for each row, so memory is rows x width and not rows x parameters.
    """
    left = _jacobian_factors(network, "x1", x1)
    right = left if x2 is None else _jacobian_factors(network, "x2", x2)
    layers = list(zip(left, right, strict=True))[0 if check_train(train) == "all" else -1 :]
    return torch.stack([(out1 @ out2.mT) * (in1 @ in2.mT) for (out1, in1), (out2, in2) in layers]).sum(0)


def _jacobian_factors(network: Network, name: str, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each layer, the output's derivative in its pre-activation, and its inputs."""
    check_rows(name, x)

    def total_output(shifts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        trace = network._trace(x, shifts)
        return network.output_std * trace[-1].pre_activation.sum(), [layer.inputs for layer in trace]

    zeros = [weight.new_zeros(len(x), len(weight)) for weight in network.weights]
    return list(zip(*torch.func.grad(total_output, has_aux=True)(zeros), strict=True))
