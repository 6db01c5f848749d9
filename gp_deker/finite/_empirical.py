"""The NNGP and NTK of one finite network."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from .._jacobians.products import tangent_kernel
from .._support.checks import Train
from ._modules import check_inputs, linearize, readout_names, trained_names
from ._network import Network


@torch.no_grad()
def empirical_nngp(network: nn.Module, x1: Tensor, x2: Tensor | None = None) -> Tensor:
    """The output's covariance over draws of the last layer, with what passes that by averaged over the units.

    For a module of your own, the last layer's weights and bias are drawn with the mean squares that they have now. The
    output must be linear in them.

    :param network: A :class:`Network`, or any module, which is read in eval mode.
    :param x1: A batch of inputs as the network takes them.
    :param x2: Another. By default ``x1``.

    Example::

        network = Network(NTKernel(depth=2), in_features=3, width=64)
        gram = empirical_nngp(network, x_test)
    """
    x2 = _second(network, x1, x2)
    if isinstance(network, Network):
        return network._prior_features(x1) @ network._prior_features(x2).mT
    linearization = linearize(network, readout_names(network, x1))
    readout = {name: linearization.tensors[name] for name in linearization.trained}
    variances = {name: each.square().mean().item() for name, each in readout.items()}
    zeros = {name: torch.zeros_like(each) for name, each in readout.items()}
    past1, past2 = (linearization(x, zeros).reshape(len(x), -1) for x in (x1, x2))
    return tangent_kernel(replace(linearization, trained=variances), x1, x2) + past1 @ past2.mT / past1.size(-1)


@torch.no_grad()
def empirical_ntk(network: nn.Module, x1: Tensor, x2: Tensor | None = None, *, train: Train = "all") -> Tensor:
    """``J(x1)·J(x2)ᵀ``, where J is the output's Jacobian in all weights or in the readout's.

    :param network: A :class:`Network`, or any module, which is read in eval mode. Its frozen parameters are left out,
        and the kernels of several outputs are averaged.
    :param x1: A batch of inputs as the network takes them.
    :param x2: Another. By default ``x1``.
    :param train: ``"all"`` for all layers, or ``"readout"`` for the last.

    Example::

        network = Network(NTKernel(depth=2), in_features=3, width=64)
        gram = empirical_ntk(network, x_test)
    """
    x2 = _second(network, x1, x2)
    return tangent_kernel(linearize(network, trained_names(network, train, x1)), x1, x2)


def _second(network: nn.Module, x1: Tensor, x2: Tensor | None) -> Tensor:
    check_inputs(network, "x1", x1)
    if x2 is not None:
        check_inputs(network, "x2", x2)
    return x1 if x2 is None else x2
