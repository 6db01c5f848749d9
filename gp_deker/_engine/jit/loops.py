"""The generated loops of one recursion: its programs, each built at its first use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._network.layer import PairState, as_columns
from ..._numerics.angles import Angles, Embedding, rough_versine, screen_angles
from ..._numerics.records import Layout, flatten
from ..._numerics.stages import Runner
from ..._recursions.positions.recursion import AnyRecursion
from ..._recursions.recursion import Recursion, Rows
from ..packing import Packing
from .assembly import Function, Signature
from .code import registers_for
from .program import Program
from .recorder import Recorder
from .routines import Slots

# Multiplying rows of this many features is as much work as a ReLU layer.
_FEATURES_IN_A_LAYER = 16

Structure = TypeVar("Structure", bound=AnyRecursion)


class InputWidths(NamedTuple):
    """What a program starts from. Its one row holds the hyperparameters side by side, and perhaps one row of x1."""

    #: The name and the width of each hyperparameter.
    hyperparameters: tuple[tuple[str, int], ...]
    features: int
    #: How many of the inputs are part of the program's row, and how many are its columns.
    in_row: int
    in_columns: int

    @classmethod
    def of(cls, hyperparameters: dict[str, Tensor], features: int, in_row: int, in_columns: int) -> "InputWidths":
        return cls(tuple((name, each.size(-1)) for name, each in hyperparameters.items()), features, in_row, in_columns)

    def split(self, hyperparameters: Tensor) -> dict[str, Tensor]:
        names, widths = zip(*self.hyperparameters, strict=True)
        return dict(zip(names, hyperparameters.split(widths, dim=-1), strict=True))


class InputProgram(NamedTuple):
    program: Program
    #: Of all the terms of a row in one tensor.
    packing: Packing


@dataclass
class Programs(Generic[Structure]):
    recursion: Structure
    dtype: torch.dtype
    _built: dict[object, Any] = field(default_factory=dict, init=False)

    def once(self, key: object, build: Callable[[], Any]) -> Any:
        """The error in place of a program that cannot be built, which is not tried again."""
        if (built := self._built.get(key)) is None:
            try:
                built = build()
            except Exception as error:
                built = error
            self._built[key] = built
        return built


@dataclass(frozen=True)
class LoopRunner(Runner):
    """The choice of generated loops. The few stages that they leave to it run eagerly.

    :param on_failure: Called when the entries' program cannot be built. If it returns, all stages run eagerly.
    """

    loops: Any
    on_failure: Callable[[Exception], None]


class Loops(Programs[Recursion]):
    """Each method gives the error in place of a program that cannot be built."""

    def from_inputs(self, inputs: InputWidths, *, pullback: bool) -> InputProgram | Exception:
        """Its results are all the terms of a row if there is one input, and the entries if there are two."""

        def build() -> InputProgram:
            def results(run: Recorder, row: list[Tensor], columns: list[Tensor]) -> list[Tensor]:
                sides.extend(self.rows(x, inputs.split(row[0]), run) for x in [*row[1:], *columns])
                return flatten(sides[0]) if len(sides) == 1 else self._entries(run, *sides)

            sides: list[Rows] = []
            in_row = (sum(width for _, width in inputs.hyperparameters), *[inputs.features] * inputs.in_row)
            widths = in_row, (inputs.features,) * inputs.in_columns
            signature = Signature(
                Slots(self.dtype), *widths, symmetric=False, pullback=pullback, registers=self._registers
            )
            program = Program(results, signature, self.recursion.cost + inputs.features)
            packing = Packing(Layout.of(sides[0]), (tuple(term.size(-1) for term in flatten(sides[0])),))
            return InputProgram(program, packing)

        return self.once((inputs, pullback), build)

    def for_entries(self, packing: Packing, *, symmetric: bool, pullback: bool) -> Program | Exception:
        """Its rows and its columns are packed rows."""

        def entries(run: Recorder, row: list[Tensor], column: list[Tensor]) -> list[Tensor]:
            return self._entries(run, packing.unpack(row), packing.unpack(column))

        return self._for_packed(entries, packing, (), symmetric=symmetric, pullback=pullback)

    def for_product(self, packing: Packing, vectors: int, *, symmetric: bool) -> Program | Exception:
        """The pullback of the entries times ``u·v``, where u and v follow the packed rows. In u it gives ``K·v``."""

        def weighted(run: Recorder, row: list[Tensor], column: list[Tensor]) -> list[Tensor]:
            with torch.no_grad():
                (entries,) = self._entries(run, packing.unpack(row), packing.unpack(column))
            return [run.inline(torch.mul, entries, run.dot(row[-1], column[-1]))]

        return self._for_packed(weighted, packing, (vectors,), symmetric=symmetric, pullback=True)

    def rows(self, x: Tensor, hyperparameters: dict[str, Tensor], run: Runner) -> Rows:
        """Without the copies of the inputs, unless they are needed to tell close rows apart."""
        rows, _ = self.recursion.solve_rows(x, hyperparameters, run)
        if self.recursion.needs_exact_angles:
            return rows
        dropped = {"raw": x[..., :0], "scale": x[..., :0]}
        return Rows(rows.embedding._replace(**dropped), rows.source and rows.source._replace(**dropped), rows.terms)

    def _for_packed(
        self, function: Function, packing: Packing, further: tuple[int, ...], *, symmetric: bool, pullback: bool
    ) -> Program | Exception:
        def build() -> Program:
            widths, features = (*map(sum, packing.widths), *further), max(map(max, packing.widths))
            signature = Signature(Slots(self.dtype), widths, widths, symmetric, pullback, self._registers)
            return Program(function, signature, self.recursion.cost + features // _FEATURES_IN_A_LAYER)

        return self.once((packing, further, symmetric, pullback), build)

    @property
    def _registers(self) -> int:
        equilibrium = self.recursion.equilibrium
        layers = [*self.recursion.layers, *([equilibrium.layer] if equilibrium else [])]
        return registers_for(layer.cost for layer in layers)

    def _entries(self, run: Recorder, left: Rows, right: Rows) -> list[Tensor]:
        def product(one: Embedding | None, two: Embedding | None) -> _Product | None:
            return None if one is None or two is None else _Product(run.dot(one.vector, two.vector), one.norm, two.norm)

        equal = run.equal(left.embedding.raw, right.embedding.raw) if self.recursion.needs_exact_angles else None
        products = product(left.embedding, right.embedding), product(left.source, right.source)
        state, near = run.inline(self._start, products, equal)
        run.deferred += flatten(near)
        return [self.recursion.values(state, left.terms, as_columns(right.terms), run)]

    def _start(self, products: tuple["_Product | None", ...], equal: Tensor | None) -> tuple[PairState, Any]:
        """The state after the input layer, and flags for the pairs whose angles a product cannot give."""

        def angles(product: _Product | None) -> tuple[Any, Tensor | None]:
            if product is None:
                return None, None
            versine = rough_versine(*product)
            return (Angles(versine), None) if equal is None else screen_angles(versine, equal)

        both_angles, near = zip(*map(angles, products), strict=True)
        return self.recursion.start(*both_angles), near


class _Product(NamedTuple):
    product: Tensor
    norm1: Tensor
    norm2: Tensor
