"""What one random network adds to a sampled kernel. Both estimates are unbiased, and positive semi-definite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._jacobians.batches import Batch, row_count
from .._jacobians.linearization import Linearization
from .._jacobians.products import tangent_diagonal, tangent_kernel
from .._network.preprocessing import map_arguments
from .._support.autograd import recomputed
from .._support.checks import Train
from .._support.private_names import write_count
from ._random_networks import Draw

# A network gets at most this many numbers of input at a time, which bounds the memory of its activations.
_NUMBERS_IN_A_BATCH = 2**18


def features(network: Linearization, readout: str | None, x: Tensor) -> Tensor:
    """Their inner products are the mean product of the outputs.

    :param readout: The name of a matrix that each network draws afresh around zero, and that may be its last layer's.
    """
    batches = x.split(max(1, _NUMBERS_IN_A_BATCH // x.shape[1:].numel()))
    if len(batches) == 1:
        return _features(network, readout, x)
    return torch.cat([recomputed(partial(_features, network, readout), each) for each in batches])


def tangent(network: Linearization, draw: Draw, train: Train, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
    """The tangent kernel of the outputs' sum with random signs, which takes a single backward pass."""
    names = draw.trained if train == "all" else [each for each in network.readout_names(x1) if each in draw.trained]
    if not names:
        raise ValueError(f"No parameter of train={train!r} requires a gradient. Leave some unfrozen in make_module.")
    mixed = _MixedOutputs(network.skeleton, network.tensors, dict.fromkeys(names, 1.0), draw.seed)
    return (tangent_diagonal if diag else tangent_kernel)(mixed, x1, x2)


def _features(network: Linearization, readout: str | None, x: Tensor) -> Tensor:
    """With one output the product has rank 1. So the mean over any last linear layer is taken exactly."""
    weight = network.tensors.get(readout or "")
    watched = None if weight is None else _Watched.of(weight)
    outputs = network(x, {} if watched is None else {str(readout): watched})
    if weight is None or watched is None or (layer := watched.layer_that_gave(outputs)) is None:
        return outputs.reshape(len(x), -1) / outputs.shape[1:].numel() ** 0.5
    positions = outputs.shape[1:].numel() // len(weight)
    scaled = layer.input.reshape(len(x), -1) * (torch.linalg.vector_norm(weight) / (weight.numel() * positions) ** 0.5)
    if layer.bias is None:
        return scaled
    return torch.cat([scaled, layer.bias.square().mean().sqrt().expand(len(x), 1)], dim=-1)


class _LinearCall(NamedTuple):
    input: Tensor
    bias: Tensor | None
    result: Tensor
    #: How often the input and the result had been written to.
    writes: list[int | None]


class _Watched(nn.Parameter):
    """A matrix that notes its uses. Watching all of a module's calls would switch off fused layers."""

    _plain: Tensor
    _uses: list[_LinearCall | None]

    @classmethod
    def of(cls, weight: Tensor) -> "_Watched":
        watched = cls(weight, requires_grad=False)
        watched._plain, watched._uses = weight, []
        return watched

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        found: list[_Watched] = []

        def plain(each: Any) -> Any:
            found.extend([each] * isinstance(each, cls))
            return each._plain if isinstance(each, cls) else each

        given, keywords = map_arguments(plain, (args, kwargs or {}))
        result, use = function(*given, **keywords), None
        if function is nn.functional.linear and not keywords and isinstance(args[1], cls):
            use = _LinearCall(given[0], (*given, None)[2], result, [*map(write_count, (given[0], result))])
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            found[0]._uses.append(use)
        return result

    def layer_that_gave(self, outputs: Tensor) -> _LinearCall | None:
        """Its only use, if the outputs are what that returned."""
        if len(self._uses) != 1 or (use := self._uses[0]) is None:
            return None
        if use.bias is not None and use.bias.dim() > 1:
            return None
        is_view = outputs.data_ptr() == use.result.data_ptr() and outputs.numel() == use.result.numel()
        is_unchanged = use.writes == [*map(write_count, (use.input, use.result))]
        return use if is_view and is_unchanged and outputs.is_contiguous() and use.result.is_contiguous() else None


@dataclass(frozen=True)
class _MixedOutputs(Linearization):
    seed: int

    def __call__(self, x: Batch, changed: Mapping[str, Tensor] | None = None) -> Tensor:
        outputs = super().__call__(x, changed).reshape(row_count(x), -1)
        signs = np.random.default_rng(self.seed).choice([-1.0, 1.0], (outputs.size(1), 1))
        return outputs @ torch.as_tensor(signs, dtype=outputs.dtype, device=outputs.device) / len(signs) ** 0.5
