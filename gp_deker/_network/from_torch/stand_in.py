"""What a module's ``forward`` is given in place of a tensor, so that each use of it can be read.

``torch.fx`` would do this by patching ``nn.Module`` for the whole process, and would take ``+=`` for ``+``.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from .calls import Call
from .refusals import CHANGES_A_PART, NoLimitError
from .symbols import Symbol

_UNARY = "neg", "pos", "abs", "invert"
_BINARY = "getitem", "eq", "ne", "lt", "le", "gt", "ge"
# These also have a reflected form and one that works in place.
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and_", "or_", "xor"


class StandIn:
    """Hands each call on it to ``read``, and returns what that does.

    :param meaning: What it is in the limit, or the refusal to raise if the module's output turns out to depend on it.
    :param tensor: Its numbers for a few rows, as the reading computes them.
    """

    def __init__(self, read: Callable[[Call], Any], meaning: Symbol | ValueError, tensor: Tensor) -> None:
        self.read, self.meaning, self.tensor = read, meaning, tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_method = torch.overrides.is_tensor_method_or_property(function)
        call = Call(function.__name__ if is_method else function, args, kwargs or {})
        return call.operands(cls)[0].read(call)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return lambda *args, **kwargs: self.read(Call(name, (self, *args), kwargs))
        return self.read(Call(getattr, (self, name), {}))

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["StandIn"]:
        return (self.read(Call(operator.getitem, (self, index), {})) for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise NoLimitError("has control flow that depends on its input. Take one fixed path, as nn.Sequential does.")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise NoLimitError(CHANGES_A_PART)


def _operator(name: str, *, reflected: bool = False, augmented: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        return self.read(Call(getattr(operator, name), args, {}, augmented))

    return method


for _name in (*_UNARY, *_BINARY, *_ARITHMETIC):
    setattr(StandIn, f"__{_name.rstrip('_')}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(StandIn, f"__r{_name.rstrip('_')}__", _operator(_name, reflected=True))
    setattr(StandIn, f"__i{_name.rstrip('_')}__", _operator(_name, augmented=True))
