"""The steps from two inputs to the covariances between their positions.

An :class:`Input` starts them, as the mean over its channels of the product of the two inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._network.axis import AxisMap, Maps
from ..._network.junctions import product_mean, product_rule
from ..._network.layer import Hyperparameters, PairState, RowState
from ..._network.spatial import Input
from ..._numerics.plain import PlainRunner
from ..._numerics.records import map_tensors
from ..._support.autograd import sum_of
from ..graph import Graph


class Covariances(NamedTuple):
    """Between one position of a left row and one of a right row. Unlike versines, these can be averaged."""

    covariance: Tensor
    tangent: Tensor | None = None

    def times(self, other: "Covariances") -> "Covariances":
        """Of the product with an independent branch."""
        return Covariances(self.covariance * other.covariance, product_rule(self, other))


class UnitMoments(NamedTuple):
    """A :class:`RowState` for each position, with a variance, which can be averaged."""

    variance: Tensor
    mean: Tensor | None = None
    shift: Tensor | None = None
    loadings: Tensor | None = None

    def times(self, other: "UnitMoments") -> "UnitMoments":
        return UnitMoments(self.variance * other.variance, product_mean(self.mean, other.mean))

    def state(self) -> RowState:
        # A blank patch gets a tiny variance, but one whose powers stay finite in the backward pass.
        std = (self.variance + torch.finfo(self.variance.dtype).tiny ** (2 / 3)).sqrt()
        return RowState(std, mean=self.mean, shift=self.shift, loadings=self.loadings)


@dataclass(frozen=True)
class Mix:
    """The sum of independent sources, each moved between positions by the same maps."""

    sources: tuple[int, ...]
    maps: Maps
    #: Other nodes that it is scheduled as if it read them too.
    after: tuple[int, ...] = ()

    @property
    def grid(self) -> tuple[int, int]:
        return self.maps[0].targets, self.maps[1].targets

    @property
    def pools(self) -> bool:
        return any(each.pools for each in self.maps)

    def moments(self, sources: list[UnitMoments]) -> UnitMoments:
        """From those of the sources. After a pooling the variance is only a positive stand-in."""
        total = UnitMoments._make(reduce(sum_of, field) for field in zip(*sources, strict=True))
        total = total if len(sources) == 1 else total._replace(loadings=None)
        for dim, each in enumerate(self.maps):
            total = _moved(total, each, dim)
        return total


def _moved(moments: UnitMoments, by: AxisMap, dim: int) -> UnitMoments:
    def added(values: Tensor, power: int | None = None) -> Tensor:
        return by.gather(values, dim, power).sum(dim + 1)

    variance = added(moments.variance, power=1 if by.pools else 2)
    if by.pools or by.window == 1:
        return UnitMoments(variance, *map_tensors(added, moments[1:]))
    # Taps become channels.
    mean = None if moments.mean is None else added(moments.mean, power=2)
    loadings = None if moments.loadings is None else by.gather(moments.loadings, dim).movedim(dim + 1, -1).flatten(-2)
    return UnitMoments(variance, mean, None, loadings)


class ChainTerms(NamedTuple):
    #: One over the std of the input.
    inverse_std: Tensor
    layers: Any
    #: Of the output.
    std: Tensor


@dataclass(frozen=True)
class Chain:
    """Layers that act on each position alone, as they do in a fully connected network.

    :param sources: With two, the layers get their product. Both must hold the same pairs in the same pass.
    :param is_linear: Whether the covariances come out the same for any positive stand-in for the input's variance.
    :param trains: Whether a layer adds to the tangent kernel.
    :param peers: See :class:`RowState`.
    """

    sources: tuple[int, ...]
    grid: tuple[int, int]
    layers: Graph
    is_linear: bool
    trains: bool
    peers: tuple[int, ...] = ()

    def rows(self, moments: Sequence[UnitMoments], hyperparameters: Hyperparameters) -> tuple[UnitMoments, ChainTerms]:
        """:param moments: Of all earlier nodes."""
        before = reduce(UnitMoments.times, (moments[source] for source in self.sources)).state()
        before = before._replace(peers=tuple(moments[peer].state() for peer in self.peers))
        after, terms = self.layers.rows(before, self.layers.select(hyperparameters))
        own = UnitMoments(after.std.square(), after.mean, after.shift, after.loadings)
        return own, ChainTerms(before.std.reciprocal(), terms, after.std)


def through_layers(
    layers: Graph,
    sources: Sequence[Covariances],
    untied: Tensor | None,
    left: ChainTerms,
    right: ChainTerms,
    plain: PlainRunner | None = None,
) -> Covariances:
    """What a chain does to pairs of positions. Like a stage, this must not branch on tensor values."""
    state = reduce(Covariances.times, sources)
    inverse, scale = left.inverse_std * right.inverse_std, left.std * right.std
    tangent = None if state.tangent is None else state.tangent * inverse
    before = PairState(1 - state.covariance * inverse, tangent=tangent, untied=untied, plain=plain)
    after = layers.pairs(before, left.layers, right.layers)
    return Covariances((1 - after.versine) * scale, None if after.tangent is None else after.tangent * scale)


#: A node's sources are places in a sequence of nodes, before its own.
SpatialNode: TypeAlias = Input | Mix | Chain


def positions_first(term: Tensor, grid: tuple[int, int]) -> Tensor:
    """From ``... x n x (height·width·k)`` to ``height x width x ... x n x k``: layers take positions for a batch."""
    return term.unflatten(-1, (*grid, -1)).movedim((-3, -2), (0, 1))


def positions_last(term: Tensor) -> Tensor:
    """The inverse of :func:`positions_first`."""
    return term.movedim((0, 1), (-3, -2)).flatten(-3)
