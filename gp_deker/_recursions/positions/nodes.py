"""The steps from two inputs to the covariances between their positions.

An :class:`Input` starts them, as the mean over its channels of the product of the two inputs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._network.axis import Maps
from ..._network.layer import Hyperparameters, PairState, RowState
from ..._network.spatial import Input
from ..._numerics.plain import PlainRunner
from ..graph import Graph


class Covariances(NamedTuple):
    """Between one position of a left row and one of a right row. Unlike versines, these can be averaged."""

    covariance: Tensor
    tangent: Tensor | None = None


@dataclass(frozen=True)
class Mix:
    """The sum of independent sources, each moved between positions by the same maps."""

    sources: tuple[int, ...]
    maps: Maps

    @property
    def grid(self) -> tuple[int, int]:
        return self.maps[0].targets, self.maps[1].targets

    @property
    def pools(self) -> bool:
        return any(each.pools for each in self.maps)

    def variances(self, sources: list[Tensor]) -> Tensor:
        """From those of the sources. After a pooling this is only an upper bound."""
        total = sum(sources[1:], start=sources[0])
        for dim, each in enumerate(self.maps):
            total = each.gather(total, dim, power=1 if each.pools else 2).sum(dim + 1)
        return total


class ChainTerms(NamedTuple):
    #: One over the std of the input.
    inverse_std: Tensor
    layers: Any
    #: Of the output.
    std: Tensor


@dataclass(frozen=True)
class Chain:
    """Layers that act on each position alone, as they do in a fully connected network.

    :param is_linear: Whether the covariances come out the same for any positive stand-in for the input's variance.
    :param trains: Whether a layer adds to the tangent kernel.
    """

    sources: tuple[int]
    grid: tuple[int, int]
    layers: Graph
    is_linear: bool
    trains: bool

    def rows(self, variance: Tensor, hyperparameters: Hyperparameters) -> ChainTerms:
        # A blank patch gets a tiny variance, but one whose powers stay finite in the backward pass.
        std = (variance + torch.finfo(variance.dtype).tiny ** (2 / 3)).sqrt()
        after, terms = self.layers.rows(RowState(std), self.layers.select(hyperparameters))
        return ChainTerms(std.reciprocal(), terms, after.std)


def through_layers(
    layers: Graph,
    state: Covariances,
    untied: Tensor | None,
    left: ChainTerms,
    right: ChainTerms,
    plain: PlainRunner | None = None,
) -> Covariances:
    """What a chain does to pairs of positions. Like a stage, this must not branch on tensor values."""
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
