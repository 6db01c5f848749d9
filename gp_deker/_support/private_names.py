"""Every private or experimental name that this package uses from other libraries.

Each is looked up when it is used, so a library that drops one breaks that use alone. The underscored hooks that
subclasses override, such as ``LinearOperator._matmul`` and ``Module._apply``, stay with those subclasses.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from gpytorch import Module
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from llvmlite import binding
from torch import Tensor


def trace_symbolically(function: Callable[..., Any], examples: list[Tensor]) -> Any:
    """The graph of ``function`` for any sizes. Only compiling needs it."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic")(*examples)


def mark_size_unknown(tensor: Tensor, dimension: int, name: str, typical: int) -> None:
    """Have the compiler serve any size of this dimension, 1 included. Only compiling needs it."""
    if torch.__version__ < "2.13":
        raise RuntimeError(f"Compiling for a GPU needs torch 2.13 or later, and this is {torch.__version__}.")
    from torch._dynamo.decorators import mark_unbacked

    mark_unbacked(tensor, dimension, hint_override=typical, shape_id=name)


def intercepting(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A block in which this thread's ATen operators go to ``handler(operator, args, kwargs)``, below autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # To skip that compiler, torch would import it, which takes longer than building our loops.
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(operator, args, kwargs or {})

    return Mode()


def compiler_cause(error: Exception) -> Exception:
    """The error that ``torch.compile`` has wrapped."""
    return getattr(error, "inner_exception", error)


def write_count(tensor: Tensor) -> int | None:
    """How often the tensor has been changed in place, or ``None`` if torch does not say."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def own_tensors(module: torch.nn.Module) -> list[Any]:
    """Its tables of parameters and of buffers. Unlike ``setattr``, they take any tensor."""
    return [module._parameters, module._buffers]


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((tensor._backward_hooks or {}).values())


def forget_backward_hooks(module: torch.nn.Module) -> None:
    """Calling a module that has any looks for tensors among its inputs and outputs."""
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def uncompiled(module: torch.nn.Module) -> dict[str, Any]:
    """Its attributes, such that a module with them runs eagerly even if this one went through ``torch.compile``."""
    state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    inner = module._modules.get("_orig_mod")
    return state if inner is None else state | {"forward": inner.__call__}


def is_loading_samples(module: Module) -> bool:
    """Whether GPyTorch is giving the module's parameters a batch of Monte Carlo samples."""
    return not getattr(module, "_strict_init", True)


def is_interleaved(distribution: MultitaskMultivariateNormal) -> bool:
    """Whether the covariance lists all tasks of one point before the next point."""
    return distribution._interleaved


def submatrix(operator: LinearOperator, rows: Tensor) -> LinearOperator:
    """These rows and the same columns. Indexing twice would lose the symmetry, which halves the work."""
    return operator._getitem(rows, rows, *[slice(None)] * len(operator.batch_shape))


def set_value(setting: Any, value: float) -> None:
    """Outside any ``with`` block, for one of GPyTorch's settings that hold a number."""
    setting._set_value(value)


def set_default_state(flag: Any, *, on: bool) -> None:
    """For one of GPyTorch's settings that are on or off. A state that the user has set is kept apart, and wins."""
    flag._default = on


def calling_model() -> ExactGP | None:
    """The model whose call this thread is in. GPyTorch tells a kernel nothing of it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not ExactGP.__call__.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def free_passes(manager: Any) -> None:
    """After 0.44, closing one of llvmlite's pass managers frees nothing: a base class hides the method that would."""
    getattr(binding, "NewPassManager", type(manager))._dispose(manager)
    manager.detach()


def unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """``scaled_dot_product_attention`` in plain operations."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype).log()
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]
