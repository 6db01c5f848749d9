"""Pairs of rows at or near correlation ±1, where a recursion can amplify one rounding error without bound."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._network.layer import Hyperparameters, Layer, PairState, RowState, as_columns
from .._numerics.angles import Angles
from .._numerics.plain import with_value
from .._numerics.records import map_tensors

# Below this amplification, the rounding error of a small versine stays within a thousand roundings of the result.
_HARMLESS_GAIN = 1e3
# A covariance that is a sum over a window's places and channels is off by a few roundings.
_ROUNDINGS_OF_A_SUM = 8


def start_state(angles: Angles) -> PairState:
    """The inputs' state, with the marks that :func:`hold_ties` reads."""
    versine = angles.versine.detach()
    untied = (versine != 0).to(versine.dtype) if angles.has_ties else versine.new_ones(()).expand_as(versine)
    opposite = None if angles.coversine is None else angles.coversine == 0
    if opposite is not None and not torch.jit.is_tracing() and not opposite.any():
        opposite = None
    return PairState(angles.versine, angles.coversine, untied=untied, opposite=opposite)


def hold_ties(state: PairState) -> PairState:
    """Put tied rows back at correlation 1, and opposite rows at -1 if only rounding has moved them."""
    versine = state.versine if state.untied is None else state.versine * state.untied.detach()
    if state.opposite is not None:
        versine = versine.masked_fill(state.opposite & (versine > 2 - 32 * torch.finfo(versine.dtype).eps), 2.0)
    return state._replace(versine=versine if state.plain is None else with_value(state.versine, versine))


@dataclass(frozen=True)
class HoldTies(Layer):
    """Goes before an activation that would amplify a rounding error at correlation ±1.

    :param by_rounding: Whether to take all that is within rounding of ±1 for ±1, as for equal patches of two images.
    """

    by_rounding: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        return state, None

    def pairs(self, state: PairState, left: None, right: None) -> PairState:
        state = hold_ties(state)
        if not self.by_rounding:
            return state
        versine, margin = state.versine, _ROUNDINGS_OF_A_SUM * torch.finfo(state.versine.dtype).eps
        held = versine.masked_fill(versine < margin, 0).masked_fill(versine > 2 - margin, 2)
        return state._replace(versine=held if state.plain is None else with_value(versine, held))


@dataclass(frozen=True)
class LayerStage:
    """A layer's rule for pairs. ``holds_ties`` is for a layer whose versine a later nonlinearity reads."""

    layer: Layer
    holds_ties: bool

    def __call__(self, state: PairState, left: Any, right: Any) -> PairState:
        after = self.layer.pairs(state, left, right)
        return hold_ties(after) if self.holds_ties and after.versine is not state.versine else after


@torch.no_grad()
def is_chaotic(layers: Sequence[Layer], terms: Sequence[Any], like: Tensor) -> Tensor:
    """For each row, whether these layers blow up a tiny angle to it. ``like`` has the shape of a row term."""
    terms, like = map_tensors(lambda term: term.unsqueeze(-2), (tuple(terms), like))
    angle = torch.full_like(like, 100 * torch.finfo(like.dtype).eps)
    state, chaotic = PairState(angle, source_versine=angle), torch.zeros_like(like, dtype=torch.bool)
    for layer, own_terms in zip(layers, terms, strict=True):
        state = layer.pairs(state, own_terms, as_columns(own_terms))
        chaotic = chaotic | (state.versine.abs() > _HARMLESS_GAIN * angle)
    return chaotic.squeeze(-2)
