"""The way from input rows, through a sequence of layers, to kernel values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._network.layer import Hyperparameters, Layer, PairState, RowState, as_columns, check_accuracy
from .._numerics.angles import Angles, Embedding, exact_angles, gather_pairs, rough_angles
from .._numerics.fixed_point import Solution
from .._numerics.pair import safe_sqrt
from .._numerics.records import map_tensors
from .._numerics.sphere import Sphere
from .._numerics.stages import EAGER, Runner, Step
from .._support.precision import full_precision
from .equilibrium import Equilibrium
from .ties import LayerStage, is_chaotic, start_state


class InputLayer(Protocol):
    """The first layer. It is linear, so its covariance is the inner product of two vectors."""

    @property
    def biased(self) -> bool: ...

    @property
    def trained(self) -> bool:
        """Whether its weights add to the tangent kernel."""

    def embed(
        self, x: Tensor, lengthscale: Tensor, hyperparameters: Hyperparameters
    ) -> tuple[Embedding, Embedding | None]:
        """Each row's vector, and another if later layers read the input again with weights of their own."""


class LayerTerms(NamedTuple):
    """The row terms that meet those of other rows elementwise. Tensors are ``... x n x k``."""

    #: Those of each layer in turn.
    layers: tuple[Any, ...]
    #: Those of the equilibrium's layer, at its fixed point.
    equilibrium: Any
    #: The output's standard deviation.
    std: Tensor
    #: See :class:`RowState`.
    stays_zero: Tensor | None


class Rows(NamedTuple):
    """Everything about a set of rows that does not depend on other rows. Tensors are ``... x n x k``."""

    embedding: Embedding
    source: Embedding | None
    terms: LayerTerms

    @property
    def like(self) -> Tensor:
        """A term with the whole batch shape."""
        return self.embedding.norm


@dataclass(frozen=True)
class Recursion:
    """A kernel's structure: an input layer, some layers, and perhaps one that is repeated for ever.

    This is all that the engine sees of a kernel. It calls :meth:`rows` once, and :meth:`entries` for each tile.
    Their elementwise parts, :meth:`solve_rows` and :meth:`values`, leave all arithmetic to a runner.
    """

    input: InputLayer
    layers: tuple[Layer, ...]
    equilibrium: Equilibrium | None
    #: Whether, without a bias, positive multiples of a row stay perfectly correlated.
    homogeneous: bool
    #: Whether a rounding error in a correlation near ±1 can grow.
    needs_exact_angles: bool
    #: If the layers find versines by subtraction: slower ones, with the same row terms, that keep tiny ones' digits.
    close_layers: tuple[Layer, ...] | None
    #: How many times more work than usual it takes to repay ``torch.compile``. Infinite if it cannot be compiled.
    compile_effort: float
    #: What the inputs are lifted to first, if anything.
    sphere: Sphere | None = None
    #: Whether the row states start with loadings.
    needs_loadings: bool = False
    #: The same kernel for higher derivatives, if this one lacks them at a row of zeros.
    stand_in: Any = field(default=None, compare=False)

    #: How many entries are computed at a time for one pair of rows. A network with positions has more.
    block_entries = 1

    @cached_property
    def cost(self) -> int:
        """Work and autograd memory per entry, in ReLU layers."""
        return max(1, sum(layer.cost for layer in self.layers) + (self.equilibrium.cost if self.equilibrium else 0))

    @cached_property
    def stays_eager(self) -> bool:
        return any(layer.stays_eager for layer in self.layers)

    def rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> Rows:
        with full_precision(x.device):
            rows, _ = self.solve_rows(x, hyperparameters, EAGER)
            self._check_accuracy(rows.terms)
        return rows

    def entries(self, left: Rows, right: Rows, run: Runner, known: Tensor | None = None) -> Tensor:
        """The ``... x n x m`` kernel values between two sets of rows.

        :param known: The same values from an earlier pass, as a start for any solve.
        """
        angles = self.angles(left.embedding, right.embedding)
        state, columns = self.start(angles, self.source_angles(left, right)), as_columns(right.terms)
        fragile = self._fragile_pairs(angles, left.terms)
        if fragile is None:
            return self.values(state, left.terms, columns, run, known)

        # The main pass treats fragile pairs as tied, which keeps them finite, and a second pass replaces them.
        assert state.untied is not None
        index = fragile.unbind(-1)
        held = state._replace(untied=state.untied.index_put(index, state.untied.new_zeros(())))
        values = self.values(held, left.terms, columns, run, known)
        return values.index_put(index, self._close_values(state, left, right, fragile))

    def solve_rows(self, x: Tensor, values: Mapping[str, Tensor], run: Runner) -> tuple[Rows, Solution | None]:
        """The rows for these values of the hyperparameters and, if there is an equilibrium, its solve for them."""
        others = {name: value for name, value in values.items() if name != "lengthscale"}
        hyperparameters = run.inline(Hyperparameters.of, others)
        inputs = (
            (x, values["lengthscale"]) if self.sphere is None else run.inline(self.sphere, x, values["lengthscale"])
        )
        embedding, source = run.inline(self.input.embed, *inputs, hyperparameters)
        stays_zero = None if self.input.biased else run.inline(_is_zero_row, embedding.offset)
        added = embedding.norm if self._starts_from_source else None if source is None else source.norm
        state = RowState(embedding.norm, stays_zero, added, loadings=embedding.vector if self.needs_loadings else None)
        layer_terms = []
        for layer in self.layers:
            state, terms = run.inline(layer.rows, state, layer.select(hyperparameters))
            layer_terms.append(terms)

        variances = settled_terms = None
        if self.equilibrium is not None:
            variances = self.equilibrium.solve_variances(state, hyperparameters, run)
            std = run.inline(safe_sqrt, variances.value)
            state, settled_terms = run.inline(self.equilibrium.layer.rows, state._replace(std=std), hyperparameters)
            state = state._replace(std=std)
        terms = LayerTerms(tuple(layer_terms), settled_terms, state.std, state.stays_zero)
        return Rows(embedding, source, terms), variances

    def angles(self, left: Embedding, right: Embedding) -> Angles:
        if not self.needs_exact_angles:
            return rough_angles(left, right)
        return exact_angles(left, right, biased=self.input.biased, homogeneous=self.homogeneous)

    def source_angles(self, left: Rows, right: Rows) -> Angles | None:
        return None if left.source is None or right.source is None else self.angles(left.source, right.source)

    def start(self, angles: Angles, source: Angles | None) -> PairState:
        """The state after the input layer."""
        state = start_state(angles) if self.needs_exact_angles else PairState(angles.versine)
        if self._starts_from_source:
            state = state._replace(source_versine=state.versine)
        elif source is not None:
            state = state._replace(source_versine=source.versine)
        return state._replace(tangent=1 - state.versine) if self.input.trained else state

    def solve_entries(
        self, state: PairState, left: LayerTerms, right: LayerTerms, run: Runner, known: Tensor | None = None
    ) -> tuple[PairState, Solution]:
        """The state that enters the equilibrium, and the solve for its versines."""
        assert self.equilibrium is not None
        for step in _steps(self.layers, left, right):
            state = (EAGER if _has_opposite_rows(state) else run)(step.stage, state, step.left, step.right)
        guess = None
        if known is not None and self.equilibrium.tangent_layer is None:
            guess = 1 - known / (left.std * right.std).detach()
        terms = left.equilibrium, right.equilibrium
        return state, self.equilibrium.solve_versines(state, *terms, run, cusp=self.homogeneous, guess=guess)

    def values(
        self, state: PairState, left: LayerTerms, right: LayerTerms, run: Runner, known: Tensor | None = None
    ) -> Tensor:
        """The kernel values, from the state after the input layer. The right terms are :func:`as_columns`."""
        if self.equilibrium is None:
            steps = _steps(self.layers, left, right)
        else:
            state, solution = self.solve_entries(state, left, right, run, known)
            state, steps = PairState(solution.value, source_versine=state.source_versine, plain=state.plain), []
            if (layer := self.equilibrium.tangent_layer) is not None:
                steps.append(Step(LayerStage(layer, holds_ties=False), left.equilibrium, right.equilibrium, layer.cost))
        steps.append(Step(_scale, left.std, right.std, cost=0))
        # Opposite rows are rare, so the runner is spared the second kind of state that they need.
        while len(steps) > 1 and _has_opposite_rows(state):
            state = steps.pop(0)(state)
        values = run.finish(steps, state._replace(coversine=None, opposite=None))
        if left.stays_zero is None or right.stays_zero is None:
            return values
        return run.inline(_without_zero_rows, values, left.stays_zero, right.stays_zero)

    @property
    def _starts_from_source(self) -> bool:
        """A network's fixed point has no first layer but its injected input."""
        return self.equilibrium is not None and not self.layers

    def _fragile_pairs(self, angles: Angles, left: LayerTerms) -> Tensor | None:
        """The close pairs for which the layers would blow up the rounding error of a subtraction, if there are any."""
        if self.close_layers is None or angles.close_pairs is None:
            return None
        chaotic = is_chaotic(self.layers, left.layers, left.std).expand_as(angles.versine)
        pairs = angles.close_pairs[chaotic[angles.close_pairs.unbind(-1)]]
        return pairs if len(pairs) else None

    def _close_values(self, state: PairState, left: Rows, right: Rows, pairs: Tensor) -> Tensor:
        assert self.close_layers is not None
        one, two = gather_pairs(left.terms, right.terms, pairs, state.versine.shape[:-2])
        # Taking the shorter row first gives both orders of a pair the same rounding errors.
        swap = torch.gt(*gather_pairs(left.embedding.norm, right.embedding.norm, pairs, state.versine.shape[:-2]))
        one, two = (map_tensors(lambda a, b: torch.where(swap, b, a), *order) for order in ((one, two), (two, one)))
        state = map_tensors(lambda tensor: tensor[pairs.unbind(-1)].view(-1, 1, 1), state)
        one, two = map_tensors(lambda term: term.unsqueeze(-2), (one, two))
        return replace(self, layers=self.close_layers).values(state, one, as_columns(two), EAGER)[:, 0, 0]

    def _check_accuracy(self, terms: LayerTerms) -> None:
        layers = list(zip(self.layers, terms.layers, strict=True))
        if self.equilibrium is not None:
            layers.append((self.equilibrium.layer, terms.equilibrium))
        check_accuracy(layers)


def _steps(layers: Sequence[Layer], left: LayerTerms, right: LayerTerms) -> list[Step]:
    sides = zip(layers, left.layers, right.layers, strict=True)
    return [
        Step(LayerStage(layer, holds_ties=position < len(layers)), left_terms, right_terms, layer.cost)
        for position, (layer, left_terms, right_terms) in enumerate(sides, start=1)
    ]


def _has_opposite_rows(state: PairState) -> bool:
    return state.coversine is not None or state.opposite is not None


def _is_zero_row(offset: Tensor) -> Tensor:
    return (offset > 0).to(offset.dtype)


def _without_zero_rows(values: Tensor, left_stays_zero: Tensor, right_stays_zero: Tensor) -> Tensor:
    """A row of zeros was given a tiny length. This removes its trace from the values, and keeps their derivatives."""
    return values - values.detach() * torch.maximum(left_stays_zero, right_stays_zero).detach()


def _scale(state: PairState, left_std: Tensor, right_std: Tensor) -> Tensor:
    """The last stage of every kernel: the tangent kernel if a layer is trained, and otherwise the covariance."""
    return left_std * (1 - state.versine if state.tangent is None else state.tangent) * right_std
