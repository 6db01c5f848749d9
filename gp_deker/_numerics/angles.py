"""Angles between input rows, accurate for equal, nearly equal, parallel and opposite rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._support.autograd import recomputed
from .records import Record, map_tensors

# Near pairs are recomputed from their coordinates, at most this many numbers at a time.
_NEAR_PAIR_BUDGET = 2**19
# They are a crowd if, beside a diagonal, they make up this share of the pairs.
_CROWD = 1 / 8


class Embedding(NamedTuple):
    """Each row as ``vector = (raw * scale, offset)``."""

    raw: Tensor
    scale: Tensor
    offset: Tensor
    norm: Tensor
    vector: Tensor

    @property
    def direction(self) -> Tensor:
        return self.vector * self.norm.reciprocal()


class Angles(NamedTuple):
    """The angle θ between every left and every right row."""

    #: ``1 - cos θ``. It is exactly 0 for tied rows alone: those whose correlation is 1 in every layer.
    versine: Tensor
    #: ``1 + cos θ`` to full relative accuracy, if some rows are nearly opposite.
    coversine: Tensor | None = None
    has_ties: bool = False
    #: The indices of pairs that are nearly parallel but not tied, one pair in each row, if there are any.
    close_pairs: Tensor | None = None


def zero_row_offset(dtype: torch.dtype) -> float:
    """The extra coordinate that gives a zero row a direction, at right angles to all other rows."""
    return torch.finfo(dtype).tiny ** 0.25


def embed(x: Tensor, scale: Tensor, bias_std: Tensor | None) -> Embedding:
    """Scale the columns of ``x`` and append the bias as one more coordinate."""
    scaled = x * scale
    if bias_std is None:
        limits = torch.finfo(x.dtype)
        is_zero = scaled.detach().square().sum(-1, keepdim=True) < limits.tiny / limits.eps
        offset = is_zero.to(x.dtype) * zero_row_offset(x.dtype)
    else:
        offset = bias_std.expand(*scaled.shape[:-1], 1)
    vectors = torch.cat([scaled, offset], dim=-1)
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return Embedding(x.expand_as(scaled), scale.expand_as(scaled), offset, norm, vectors)


def rough_versine(product: Tensor, norm1: Tensor, norm2: Tensor) -> Tensor:
    return 1 - product * (norm1.reciprocal() * norm2.reciprocal())


def rough_angles(left: Embedding, right: Embedding) -> Angles:
    """From a matrix product, with an absolute error of a few roundings in the versine. No rows count as tied."""
    if min(left.norm.size(-2), right.norm.size(-2)) <= left.vector.size(-1):
        # There are fewer products than coordinates, so it is cheaper to normalise afterwards.
        return Angles(rough_versine(left.vector @ right.vector.mT, left.norm, right.norm.mT))
    rows = left.direction
    columns = (rows if left.vector is right.vector else right.direction).mT
    if rows.dim() == columns.dim() == 3 and rows.size(0) == columns.size(0):
        return Angles(torch.baddbmm(rows.new_ones(()), rows, columns, alpha=-1))
    return Angles(1 - rows @ columns)


def exact_angles(left: Embedding, right: Embedding, *, biased: bool, homogeneous: bool) -> Angles:
    """Like :func:`rough_angles`, with nearly parallel and nearly opposite pairs recomputed from their coordinates.

    :param homogeneous: Whether positive multiples of a row without a bias are tied with it, as under ReLU.
    """
    versine = rough_angles(left, right).versine
    # A trace must record the general route, whatever its example inputs need.
    tracing = torch.jit.is_tracing()

    limits = torch.finfo(versine.dtype)
    margin, rough = _margin(versine.dtype), versine.detach()
    lowest, highest = (0.0, 2.0) if tracing else (extreme.item() for extreme in torch.aminmax(rough))
    any_opposite = highest > 2 - margin
    if not (lowest < margin or any_opposite):
        return Angles(versine)
    near = ((torch.minimum(rough, 2 - rough) if any_opposite else rough) < margin).nonzero()
    index = near.unbind(-1)

    def are_equal(pairs: Tensor) -> Tensor:
        return torch.eq(*gather_pairs(left.raw.detach(), right.raw.detach(), pairs, rough.shape[:-2])).all(-1)

    def gaps(pairs: Tensor) -> Tensor:
        sign = (1 - rough[pairs.unbind(-1)]).sign().unsqueeze(-1)
        return _gaps(*gather_pairs(left, right, pairs, rough.shape[:-2]), sign, biased)

    # Among neighbours most pairs are near, and one more product is far quicker than visiting each.
    is_crowded = not tracing and len(near) > rough.numel() * (_CROWD + 1 / min(rough.shape[-2:]))
    gap = _centred_versines(left.direction, right.direction)[index] if is_crowded else torch.zeros_like(rough[index])
    unknown, width = (gap == 0).nonzero().squeeze(-1), left.vector.size(-1)
    equal = torch.zeros_like(gap, dtype=torch.bool).index_put((unknown,), _in_chunks(are_equal, near[unknown], width))
    if not tracing and equal.all():
        return Angles(versine.index_put(index, gap.detach()), has_ties=True)
    unequal = unknown[~equal[unknown]]
    gap = gap.index_put((unequal,), _in_chunks(gaps, near[unequal], width))

    # Multiples of a row that are not tied with it get the smallest versine that is not 0.
    refined = gap if biased or homogeneous else gap.masked_fill((gap == 0) & ~equal, limits.tiny)
    coversine = None
    if any_opposite:
        opposite = rough[index] > 1
        coversine = (2 - versine).index_put(index, torch.where(opposite, gap, 2 - gap))
        refined = torch.where(opposite, 2 - gap, refined)
    close = None if tracing else near[(refined > 0) & (refined < 1)]
    has_ties = tracing or bool((refined == 0).any())
    return Angles(
        versine.index_put(index, refined), coversine, has_ties, close if close is not None and len(close) else None
    )


def screen_angles(rough: Tensor, equal: Tensor) -> tuple[Angles, Tensor]:
    """The elementwise part of :func:`exact_angles`, and 1 for each pair that needs the rest of it.

    :param equal: 1 for equal rows, and otherwise 0.
    """
    near = torch.minimum(rough, 2 - rough).detach() < _margin(rough.dtype)
    # A pair that is left out gets a right angle, which keeps its place finite.
    return Angles(torch.where(near, 1 - equal, rough), has_ties=True), torch.where(near, 1 - equal, 0.0)


def _margin(dtype: torch.dtype) -> float:
    """A product's error in the angle is eps/θ, which is too much for a versine within this of 0 or 2."""
    return torch.finfo(dtype).eps ** (1 / 3)


def _centred_versines(left: Tensor, right: Tensor) -> Tensor:
    """From a product of the directions less their mean. They are 0 where that is less precise than at the margin."""
    centre, margin = left.detach().mean(-2, keepdim=True), _margin(left.dtype)
    left, right = left - centre, right - centre
    squares = (left.square().sum(-1, keepdim=True) + right.square().sum(-1).unsqueeze(-2)) / 2
    versine = squares - left @ right.mT
    is_precise = (versine > margin * squares.clamp_min(margin)) & (versine < 1)
    return versine * is_precise


def gather_pairs(left: Record, right: Record, pairs: Tensor, batch_shape: torch.Size) -> tuple[Record, Record]:
    """The row terms of k listed pairs, ``k x width`` each. A pair is its batch indices, its row and its column."""
    *batch_index, row, column = pairs.unbind(-1)

    def gather(record: Record, position: Tensor) -> Record:
        return map_tensors(lambda term: term.expand(*batch_shape, -1, -1)[(*batch_index, position)], record)

    return gather(left, row), gather(right, column)


def _in_chunks(function: Callable[[Tensor], Tensor], pairs: Tensor, coordinates: int) -> Tensor:
    size = max(1, _NEAR_PAIR_BUDGET // coordinates)
    if torch.jit.is_tracing() or len(pairs) <= size:
        return function(pairs)
    return torch.cat([recomputed(function, chunk) for chunk in pairs.split(size)])


def _gaps(one: Embedding, two: Embedding, sign: Tensor, biased: bool) -> Tensor:
    """``1 - |cos θ|`` for unequal rows whose cosines have this sign. It is zero for exact multiples alone."""
    raw2, direction2 = sign * two.raw, sign * two.direction

    # Subtracting the raw rows first is exact for close rows; the difference of their directions follows from it.
    difference = torch.cat([(one.raw - raw2) * one.scale, one.offset - sign * two.offset], dim=-1)
    norm_sum = one.norm + two.norm
    vector_sum = one.vector + sign * two.vector
    norm_difference = (difference * vector_sum).sum(-1, keepdim=True) / norm_sum
    chord = (2 * difference - (one.direction + direction2) * norm_difference) / norm_sum
    gap = (chord.square().sum(-1) / 2).clamp_min(torch.finfo(chord.dtype).tiny)
    return gap if biased else gap.masked_fill((_ray(one.raw) == _ray(raw2)).all(-1), 0.0)


def _ray(rows: Tensor) -> Tensor:
    """A row over its largest entry. That is the same for all its positive multiples, to the last bit."""
    rows = rows.detach()
    return rows / rows.abs().amax(-1, keepdim=True)
