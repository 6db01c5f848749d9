"""Recording what a module's ``forward`` does, down to torch's functions, and what to use in place of a refused one."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .._dependencies.threads import GLOBAL_STATE_LOCK
from ..activations import Activation

# Patterns for the names of torch's classes and functions, in lower case and without underscores.
_SUBSTITUTES = {
    r"max\w*pool|lppool|^a?(max|min)$": "Use average pooling, or a convolution with a stride.",
    r"(batch|instance|group|response|rms)norm": "Leave it out, or use a LayerNorm over the channels.",
    r"attention|transformer": "Mix the positions with a convolution or with average pooling.",
    r"^(rnn|lstm|gru)": "It uses its weights more than once. Use Conv1d layers.",
    r"softm(ax|in)": "Leave it out: the kernel describes the logits.",
    r"^[pr]relu": "Use a LeakyReLU with a fixed slope.",
    r"(script|optimized|traced)module": "Pass the module as it was before torch.jit or torch.compile.",
    r"embedding": "Pass one-hot rows to a Linear.",
    r"convtranspose|(conv|pool)3d|upsample|interpolate": "Use Conv1d, Conv2d and their average poolings.",
    r"^(matmul|b?mm|einsum|bilinear)$": "Apply weights with a Linear, and add branches in place of multiplying them.",
    r"^(cat|concat|concatenate|stack)$": "Pass each branch through a Linear or a convolution, and add the results.",
}


class NoLimitError(Exception):
    """Its text goes on from the name of a layer, and says what to do."""


class Scope(NamedTuple):
    """The submodule whose ``forward`` is running."""

    name: str
    kind: type

    def __str__(self) -> str:
        return f"submodule {self.name!r} ({self.kind.__name__})" if self.name else f"the module ({self.kind.__name__})"

    def refusal(self, reason: object) -> ValueError:
        return ValueError(f"from_module cannot take the limit of {self}: it {reason}")


def refuse_known(name: str) -> None:
    """Raise if this is the name of a layer that is known to have no limit."""
    for pattern, substitute in _SUBSTITUTES.items():
        if re.search(pattern, name.lower().replace("_", "")):
            raise NoLimitError(f"uses {name}, which has no infinite-width rule here. {substitute}")


class Trace(NamedTuple):
    #: Its ``get_attr`` nodes name attributes of ``root``. Each node has its :class:`Scope` in ``meta["scope"]``,
    #: and a call of an :class:`Activation` has that in ``meta["activation"]``.
    graph: fx.Graph
    root: nn.Module


def trace(module: nn.Module) -> Trace:
    """As at prediction. The module is not changed."""
    tracer = _Tracer(module)
    try:
        tensors = {id(each): each for each in (*module.parameters(), *module.buffers())}
        root = _Root(copy.deepcopy(module, tensors)).eval()
        for each in root.modules():
            own = {name: value for name, value in vars(each).items() if isinstance(value, Activation)}
            vars(each).update({name: partial(_as_one_call, activation) for name, activation in own.items()})
        # While it runs, fx reroutes the calls of all modules.
        with GLOBAL_STATE_LOCK:
            return Trace(tracer.trace(root), root)
    except NoLimitError as error:
        raise tracer.scopes[-1].refusal(error) from None
    except Exception as error:
        raise tracer.scopes[-1].refusal(
            f"cannot be traced by torch.fx ({type(error).__name__}: {error}). Write forward with one input and no "
            "control flow that depends on it or on its shape, or list the layers in an nn.Sequential."
        ) from error


def _as_one_call(activation: Activation, z: fx.Proxy) -> fx.Proxy:
    """Tracing through an activation of ours would lose its moments and its settings."""
    # fx hashes what a node calls, and a user's activation need not be hashable.
    result = z.tracer.create_proxy("call_function", Activation.__call__, (z,), {}, name="activation")
    result.node.meta["activation"] = activation
    return result


class _Root(nn.Module):
    """Leaves all arguments of the module but the first at their defaults."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        return self.module(x)


class _Tracer(fx.Tracer):
    """Descends into torch's own modules too, so that a layer and its functional spelling are read alike."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # After an error, the last is the one that raised it.
        self.scopes = [Scope("", type(module))]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        names = self.submodule_paths or {}
        # A module that `forward` makes on the spot has no name of its own.
        name = names[m].removeprefix("module").removeprefix(".") if m in names else self.scopes[-1].name
        self.scopes.append(Scope(name, type(m)))
        if type(m).__module__.startswith("torch."):
            refuse_known(type(m).__name__)
        if any(map(torch.nn.parameter.is_lazy, m.parameters(recurse=False))):
            raise NoLimitError("has no weights yet. Call the module once on a batch of inputs.")
        # These two check their input's rank, which fx takes for control flow.
        if isinstance(m, nn.CircularPad1d | nn.CircularPad2d):
            forward = partial(nn.functional.pad, pad=m.padding, mode="circular")
        result = forward(*args, **kwargs)
        self.scopes.pop()
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["scope"] = self.scopes[-1]
        return node
