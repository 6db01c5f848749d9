"""Kernels and finite networks of format 1."""

from dataclasses import replace
from typing import Any

from .._network.description import Description
from .._network.spatial import Input
from .._saved import upgrade
from ..finite import Network
from ..finite._matrices import Matrix
from ..kernels._base import RecursiveKernel


def description(old: Any) -> Description:
    nodes = [
        node._replace(operation=replace(node.operation, grid=node.grid)) if isinstance(node.operation, Input) else node
        for node in old.nodes
    ]
    return Description(tuple(nodes), old.input_shape, old.channel_axis)


@upgrade.register(RecursiveKernel)
def _kernel(kernel: Any, saved_format: int) -> None:
    for name in kernel._learnable:
        if (prior := getattr(kernel, f"{name}_prior", None)) is not None:
            getattr(type(kernel), name).register_prior(kernel, prior)
    if "_biased" in (state := vars(kernel)):
        is_standard, kernel.progress = state.pop("_parameterization") == "standard", state.pop("_progress")
        kernel._module = state.pop("_description").parameterized(state.pop("_biased"), is_standard=is_standard)


@upgrade.register(Network)
def _network(network: Any, saved_format: int) -> None:
    if "activation" in (state := vars(network)):
        w, b, g = (state.pop(f"{name}_std") ** 2 for name in ("weight", "bias", "input"))
        structure = state.pop("activation"), len(network.weights) - 1, state.pop("residual")
        network._description = Description.fully_connected(*structure, biased=b > 0, injected=g > 0)
        network._matrices = [Matrix.of(layer, w, b, g) for layer in network._description.weights.values()]
