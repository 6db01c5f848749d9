"""The way from input rows, through a graph of nodes with positions, to kernel values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._network.axis import SMALLER_STATE
from ..._network.layer import Hyperparameters, check_accuracy
from ..._network.spatial import Input
from ..._numerics.plain import PlainRunner
from ..._numerics.records import map_tensors
from ..._numerics.stages import Runner
from ..._support.autograd import recomputed
from ..._support.memory import require_memory
from ..._support.precision import full_precision
from ..recursion import Recursion, Rows
from .eager import Sides, evaluate
from .nodes import Chain, Mix, SpatialNode, UnitMoments, positions_first, positions_last
from .schedule import BlockSchedule, plan

# Eager operations repay their overhead on groups of this many pairs.
_EAGER_GROUP_SIZE = 64
# Rows are taken so many at a time that their temporaries hold about this many numbers.
_NUMBERS_IN_A_CHUNK = 2**23
# For each ReLU layer's worth of work, about this many numbers are kept of a position or of a pair of positions.
_NUMBERS_FOR_A_LAYER = 16


class SpatialRows(NamedTuple):
    """Everything about a set of rows that does not depend on other rows. Tensors are ``... x n x k``."""

    #: They tell which rows are equal.
    inputs: Tensor
    #: Those of each node, for one position after another.
    terms: tuple[Any, ...]

    @property
    def like(self) -> Tensor:
        return self.inputs


@dataclass(frozen=True)
class SpatialRecursion:
    """The counterpart of :class:`Recursion` for a network with positions. Its last node has only one."""

    nodes: tuple[SpatialNode, ...]
    #: Whether a rounding error in a correlation near ±1 can grow.
    needs_exact_angles: bool
    progress: bool = field(compare=False)
    #: Whether a bias comes before every step that is not linear.
    biased: bool = False
    #: Whether the inputs' row states have their means, and their loadings.
    needs_means: bool = False
    needs_loadings: bool = False

    equilibrium = None
    # The blocks have many shapes, and each would be compiled by itself.
    compile_effort = math.inf

    @cached_property
    def has_positions(self) -> bool:
        """A network with none is here because several of its layers read the inputs."""
        return any(node.grid != (1, 1) for node in self.nodes)

    @cached_property
    def stays_eager(self) -> bool:
        return any(chain.layers.stays_eager for chain in self._chains.values())

    @cached_property
    def schedule(self) -> BlockSchedule:
        return plan(self.nodes, _EAGER_GROUP_SIZE)

    @cached_property
    def cost(self) -> int:
        """Work for a pair of rows, in ReLU layers."""
        chains = self._chains.keys() & self.schedule.shapes.keys()
        return max(1, sum(self._chains[number].layers.cost * self.schedule.entries(number) for number in chains))

    @cached_property
    def block_cost(self) -> int:
        """Work and autograd memory for each entry of a block."""
        return max(1, sum(chain.layers.cost for chain in self._chains.values()))

    @cached_property
    def block_entries(self) -> int:
        """How many pairs of positions are computed at a time for one pair of rows."""
        return max(1, *(math.prod(each.block_shape) for each in self.schedule.passes))

    @cached_property
    def stored_entries(self) -> int:
        """How many are kept from one pass to the next."""
        return sum(map(self.schedule.entries, self.schedule.stored))

    def check_size(self, rows: int, like: Tensor) -> None:
        """Refuse these many rows, or a single pair of them, if that cannot fit in memory."""
        # A covariance, a tangent kernel, and the gradients of both.
        state = 4 * self.stored_entries + self.block_entries * self.block_cost * _NUMBERS_FOR_A_LAYER
        require_memory(state * like.element_size(), like.device, "The state of one pair of rows", SMALLER_STATE)
        what, remedy = f"Keeping the variances of {rows} rows at all positions", "Pass fewer rows at a time."
        require_memory(rows * self._numbers_for_a_row * like.element_size(), like.device, what, remedy)

    def rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> SpatialRows:
        inputs = x / hyperparameters["lengthscale"]
        terms_of = partial(self._terms, _variances(hyperparameters))
        if torch.jit.is_tracing():
            return SpatialRows(inputs.detach(), terms_of(inputs))
        numbers = inputs.shape[:-2].numel() * max(self._numbers_for_a_row, self.stored_entries, self.block_entries)
        chunks = inputs.split(max(1, _NUMBERS_IN_A_CHUNK // numbers), dim=-2)
        if len(chunks) == 1:
            return SpatialRows(inputs.detach(), terms_of(inputs))
        parts = [recomputed(terms_of, chunk) for chunk in chunks]
        return SpatialRows(inputs.detach(), map_tensors(lambda *each: torch.cat(each, dim=-2), *parts))

    def plain_rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> SpatialRows:
        """For a :class:`PlainRunner`."""
        inputs = x / hyperparameters["lengthscale"]
        return SpatialRows(inputs.detach(), self._terms(_variances(hyperparameters), inputs, plain=True))

    def entries(self, left: Any, right: Any, run: Runner, known: Tensor | None = None) -> Tensor:
        """The ``... x n x m`` kernel values between two sets of rows. They are eager, whatever the runner."""
        rank = max(left.inputs.dim(), right.inputs.dim())
        left, right = map_tensors(lambda term: term[(None,) * (rank - term.dim())], (left, right))
        equal = (left.inputs.unsqueeze(-2) == right.inputs.unsqueeze(-3)).all(-1) if self.needs_exact_angles else None
        one, two = (
            [
                map_tensors(partial(positions_first, grid=node.grid), each)
                for node, each in zip(self.nodes, terms, strict=True)
            ]
            for terms in (left.terms, right.terms)
        )
        result = evaluate(
            self.nodes, self.schedule, Sides(one, two, equal, run if isinstance(run, PlainRunner) else None)
        )
        return (result.covariance if result.tangent is None else result.tangent)[0, 0]

    @cached_property
    def _chains(self) -> dict[int, Chain]:
        return {number: node for number, node in enumerate(self.nodes) if isinstance(node, Chain)}

    @cached_property
    def _numbers_for_a_row(self) -> int:
        work = sum(math.prod(chain.grid) * max(1, chain.layers.cost) for chain in self._chains.values())
        return work * _NUMBERS_FOR_A_LAYER

    @cached_property
    def _variance_schedules(self) -> dict[int, BlockSchedule]:
        """For each node whose variances a nonlinearity needs, and that has them only from pairs of positions."""
        pooled: set[int] = set()
        schedules = {}
        for number, node in enumerate(self.nodes):
            if isinstance(node, Chain) and not node.is_linear:
                for source in pooled.intersection((*node.sources, *node.peers)):
                    schedules[source] = plan(self.nodes[: source + 1], _EAGER_GROUP_SIZE)
                    pooled.remove(source)
            elif (isinstance(node, Mix) and node.pools) or pooled.intersection(node.sources):
                pooled.add(number)
        return schedules

    def _terms(self, hyperparameters: Hyperparameters, inputs: Tensor, *, plain: bool = False) -> tuple[Any, ...]:
        terms: list[Any] = []
        moments: list[UnitMoments] = []
        with full_precision(inputs.device):
            for number, node in enumerate(self.nodes):
                if isinstance(node, Input):
                    own_terms: Any = node.vectors(inputs).movedim((-3, -2), (0, 1))
                    own = self._moments_of(own_terms)
                elif isinstance(node, Mix):
                    own, own_terms = node.moments([moments[source] for source in node.sources]), None
                else:
                    own, own_terms = node.rows(moments, hyperparameters)
                    if plain and node.is_linear:
                        # Near a row of zeros, second derivatives through its own tiny variance would not cancel.
                        own_terms = node.rows([UnitMoments(torch.ones_like(own.variance))] * number, hyperparameters)[1]
                terms.append(own_terms)
                if number in self._variance_schedules:
                    own = own._replace(variance=self._pooled_variances(number, terms, inputs))
                moments.append(own)
            if not plain:
                check_accuracy((chain.layers, terms[number].layers) for number, chain in self._chains.items())
        return map_tensors(positions_last, tuple(terms))

    def _moments_of(self, vectors: Tensor) -> UnitMoments:
        mean = vectors.sum(-1, keepdim=True) / vectors.size(-1) ** 0.5 if self.needs_means else None
        return UnitMoments(vectors.square().sum(-1, keepdim=True), mean, None, vectors if self.needs_loadings else None)

    def _pooled_variances(self, number: int, terms: list[Any], inputs: Tensor) -> Tensor:
        """Each row meets itself, as a 1 x 1 matrix."""
        own = map_tensors(lambda term: term.unsqueeze(-2), tuple(terms))
        equal = torch.ones_like(inputs[..., :1, None], dtype=torch.bool) if self.needs_exact_angles else None
        variances = evaluate(self.nodes, self._variance_schedules[number], Sides(own, own, equal)).covariance
        # Where a pool's members cancel, rounding may leave less than nothing.
        return variances.squeeze(-1).clamp_min(0)


def _variances(hyperparameters: Mapping[str, Tensor]) -> Hyperparameters:
    return Hyperparameters.of({name: each for name, each in hyperparameters.items() if name != "lengthscale"})


AnyRecursion: TypeAlias = Recursion | SpatialRecursion
AnyRows: TypeAlias = Rows | SpatialRows
