"""An elementwise function that a ``forward`` spells out in one or more calls, such as ``h * torch.sigmoid(h)``."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._saved import saved_as
from ...activations import Activation
from ...activations._elementwise import as_activation


@saved_as("expression")
@dataclass(frozen=True, repr=False)
class Expression:
    """A call whose arguments are expressions or constants. Unlike a closure, it can be pickled and printed.

    :param function: Or the name of a tensor's method. ``None`` stands for the variable itself.
    """

    function: Callable[..., Any] | str | None = None
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    def __call__(self, z: Tensor) -> Tensor:
        # The copy protects the variable from calls that work in place.
        return z.clone() if self.function is None else self._on(lambda operand: operand(z))

    def __repr__(self) -> str:
        if self.function is None:
            return "z"
        keywords = [f"{name}={value!r}" for name, value in self.kwargs if name != "inplace"]
        return f"{name_of(self.function).strip('_')}({', '.join([*map(repr, self.args), *keywords])})"

    def __hash__(self) -> int:
        # A user's activation need not be hashable.
        return hash(repr(self))

    def activation(self) -> Activation:
        if isinstance(self.function, Activation) and self.args == (VARIABLE,):
            return self.function
        return as_activation(self)

    def is_elementwise(self) -> bool:
        # Beside huge numbers, a softmax of the others would be 0 whichever of them are there.
        return all(map(self._acts_alone_on, (_probe(), _probe().sin())))

    def is_boolean(self) -> bool:
        return self(_probe()).dtype == torch.bool

    def slope(self) -> float | None:
        """c, if the function is ``c·z``."""
        return line.slope if (line := self.line()) is not None and not line.intercept else None

    def line(self) -> "Line | None":
        """Its coefficients, if the function is ``a·z + b``."""
        z = _probe()
        intercept, values = float(self(z.new_zeros(1))), self(z).double()
        slope = (float(values[-1]) - intercept) / float(z[-1])
        fits = ((values - slope * z - intercept).abs() <= 1e-14 * (abs(slope * z) + abs(intercept))).all()
        return Line(slope, intercept) if fits else None

    def factored(self) -> "Factored":
        """Without its factors, ``2·relu(z/3)`` is found to have a closed form."""
        if (slope := self.slope()) is not None:
            return Factored(1.0, None, slope)
        operands = {each for each in (*self.args, *dict(self.kwargs).values()) if isinstance(each, Expression)}
        if len(operands) == 1:
            (inner,), outer = operands, self._mapped(lambda _: VARIABLE)
            if (slope := outer.slope()) is not None:
                rest = inner.factored()
                return rest._replace(after=rest.after * slope)
            if (slope := inner.slope()) is not None:
                return Factored(slope, outer, 1.0)
        return Factored(1.0, self, 1.0)

    def _acts_alone_on(self, z: Tensor) -> bool:
        try:
            whole, part = self(z), self(z[3::2])
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return False
        if not (isinstance(whole, Tensor) and whole.shape == z.shape and part.shape == z[3::2].shape):
            return False
        return torch.allclose(whole[3::2], part, equal_nan=True)

    def _on(self, value_of: Callable[["Expression"], Tensor]) -> Tensor:
        filled = self._mapped(value_of)
        assert self.function is not None
        return call(self.function, filled.args, dict(filled.kwargs))

    def _mapped(self, change: Callable[["Expression"], Any]) -> "Expression":
        def mapped(argument: Any) -> Any:
            return change(argument) if isinstance(argument, Expression) else argument

        return replace(self, args=tuple(map(mapped, self.args)), kwargs=tuple((k, mapped(v)) for k, v in self.kwargs))


VARIABLE = Expression()


class Line(NamedTuple):
    slope: float
    intercept: float


class Factored(NamedTuple):
    """``after·function(before·z)``."""

    before: float
    function: Expression | None
    after: float


def name_of(function: Callable[..., Any] | str) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", repr(function))


def call(function: Callable[..., Any] | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A string names a method of the first argument."""
    return getattr(args[0], function)(*args[1:], **kwargs) if isinstance(function, str) else function(*args, **kwargs)


def _probe() -> Tensor:
    sizes = 2 ** torch.arange(-20, 40, dtype=torch.float64, device="cpu")
    return torch.cat([sizes, -sizes])
