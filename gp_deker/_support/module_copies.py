"""Copies of a user's module that run on other tensors, and leave the original alone.

``copy.deepcopy`` fails on pruned weights and on locks, and its copy of a closure still uses the original's parameters.
``functional_call`` misses a parameter in a plain list. So the copy is made here, of all that ``forward`` can reach.
"""

import copy
import dis
import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .private_names import own_tensors, uncompiled


def copy_of(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """With ``convert(tensor)`` in place of each tensor, which it is called on once."""
    return _Copier(convert).copied(module)


def copy_for_prediction(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Such a copy in eval mode, with the layers that are not registered as submodules too."""
    copier = _Copier(convert)
    result = copier.copied(module)
    for each in copier.modules:
        if each.training:
            each.eval()
    return result


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers by name, and after them any other parameters that it reaches."""
    named = dict([*module.named_parameters(), *module.named_buffers()])
    known, reached = set(map(id, named.values())), []

    def note(tensor: Tensor) -> Tensor:
        reached.append(tensor)
        return tensor

    copy_of(module, note)
    others = [each for each in reached if is_trainable(each) and id(each) not in known]
    return named | {f"unregistered_{place}": each for place, each in enumerate(others)}


def is_trainable(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def in_place_of(original: Tensor, values: Tensor) -> Tensor:
    """``values`` as a parameter if the original is one, and frozen if that is."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(is_trainable(original))


class _Copier:
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        # The originals are kept, so that no other object gets the id of one.
        self._originals: list[object] = []
        self._copies: dict[int, Any] = {}
        self.modules: list[nn.Module] = []

    def copied(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | type):
            return value
        if id(value) not in self._copies:
            # Every module has a dozen empty tables of hooks, which would take most of the time.
            is_empty = type(value) in (dict, OrderedDict, set) and not value
            self._remember(value, type(value)() if is_empty else self._new(value))
        return self._copies[id(value)]

    def _remember(self, value: Any, result: Any) -> Any:
        self._originals.append(value)
        self._copies[id(value)] = result
        return result

    def _new(self, value: Any) -> Any:
        match value:
            case Tensor():
                return self._convert(value)
            case torch.jit.ScriptModule():
                return self._scripted(value)
            case nn.Module():
                return self._module(value)
            case FunctionType():
                return self._function(value)
            case MethodType():
                return MethodType(value.__func__, self.copied(value.__self__))
            case partial():
                return partial(self.copied(value.func), *self.copied(value.args), **self.copied(value.keywords))
            case tuple():
                items = [self.copied(each) for each in value]
                return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        """What cannot be copied is shared, and so is what would close a file or the like when its copy is deleted."""
        try:
            result = self._remember(value, value if hasattr(type(value), "__del__") else copy.copy(value))
        except Exception:
            return value
        # A class's own way of copying may leave both with one table of attributes.
        if result is value or getattr(result, "__dict__", None) is getattr(value, "__dict__", ()):
            return self._remember(value, value)
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                # Some containers cannot be written to, and most of those hold only numbers and text.
                if (new := self.copied(item)) is not item:
                    result[key] = new
        getattr(result, "__dict__", {}).update(self._values(getattr(value, "__dict__", {})))
        return result

    def _values(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self.copied(each) for name, each in named.items()}

    def _module(self, module: nn.Module) -> nn.Module:
        result = self._remember(module, object.__new__(type(module)))
        self.modules.append(result)
        state, forward = uncompiled(module), type(module).forward
        if isinstance(module, nn.DataParallel | DistributedDataParallel):
            state["forward"] = module.module.__call__
        vars(result).update(self._values(state))
        if "forward" not in state and (own := self.copied(forward)) is not forward:
            vars(result)["forward"] = partial(own, result)
        return result

    def _scripted(self, module: nn.Module) -> nn.Module:
        result = copy.deepcopy(module)
        self.modules.append(result)
        for old, new in zip(module.modules(), result.modules(), strict=True):
            for before, after in zip(own_tensors(old), own_tensors(new), strict=True):
                for name, tensor in before.items():
                    after[name] = self.copied(tensor)
        return result

    def _function(self, function: FunctionType) -> FunctionType:
        """A function that can be imported is left as it is unless it holds parameters, since only it can be pickled."""
        code, cells = function.__code__, function.__closure__ or ()
        held = {name: each for name in _global_names(code) if _has_parameters(each := function.__globals__.get(name))}
        variables = {place: cell.cell_contents for place, cell in enumerate(cells) if cell != CellType()}
        if "<" not in function.__qualname__:
            variables = {place: each for place, each in variables.items() if _has_parameters(each)}
        defaults = function.__defaults__ or ()
        if not (held or _has_parameters(defaults) or any(not isinstance(each, type) for each in variables.values())):
            return function
        closure = tuple(CellType() if place in variables else cell for place, cell in enumerate(cells))
        namespace = dict(function.__globals__) if held else function.__globals__
        result = self._remember(function, update_wrapper(FunctionType(code, namespace, closure=closure), function))
        result.__defaults__, result.__kwdefaults__ = self.copied(defaults), self.copied(function.__kwdefaults__)
        namespace.update(self._values(held))
        for place, value in variables.items():
            closure[place].cell_contents = self.copied(value)
        return result


def _has_parameters(value: object) -> bool:
    """Whether it is a parameter or a layer that trains, or a container with one in it."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return any(any(map(is_trainable, each.parameters() if isinstance(each, nn.Module) else [each])) for each in items)


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    return own + [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]
