"""Angles between input rows, accurate for equal, nearly equal, parallel and opposite rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .interface import Tensors
from .pair import safe_sqrt

# Near pairs are recomputed from their coordinates, at most this many numbers at a time.
_NEAR_PAIR_BUDGET = 2**19


class Embedding(NamedTuple):
    """Per-row terms of ``vector = (raw * scale, offset)``."""

    raw: Tensor
    scale: Tensor
    offset: Tensor
    norm: Tensor
    vector: Tensor

    @property
    def direction(self) -> Tensor:
        return self.vector * self.norm.reciprocal()


class Separation(NamedTuple):
    """How far apart two sets of rows are."""

    versine: Tensor
    #: ``2 - versine`` to full relative accuracy, given when some rows are nearly opposite.
    coversine: Tensor | None = None
    #: Whether any versine may be exactly 0, which marks a pair whose correlation is 1 in every layer.
    has_ties: bool = False
    #: The fixed point's versines to rounding, if an earlier pass has found them.
    guess: Tensor | None = None

    @property
    def state(self) -> Tensors:
        return (self.versine,) if self.coversine is None else (self.versine, self.coversine)

    def pin(self, versine: Tensor) -> Tensor:
        """Remove the rounding error at correlation ±1, which a recursion can amplify without bound."""
        if self.has_ties:
            versine = versine.masked_fill(self.versine == 0, 0.0)
        if self.coversine is not None:
            still_opposite = (self.coversine == 0) & (versine > 2 - 32 * torch.finfo(versine.dtype).eps)
            versine = versine.masked_fill(still_opposite, 2.0)
        return versine


def zero_row_offset(dtype: torch.dtype) -> float:
    """The extra coordinate that gives a zero row a direction, at right angles to all other rows."""
    return torch.finfo(dtype).tiny ** 0.25


def embed(x: Tensor, scale: Tensor, bias_variance: Tensor | None) -> Embedding:
    """Scale the columns of ``x`` and append the bias as one more coordinate."""
    scaled = x * scale
    if bias_variance is None:
        limits = torch.finfo(x.dtype)
        is_zero = scaled.detach().square().sum(-1, keepdim=True) < limits.tiny / limits.eps
        offset = is_zero.to(x.dtype) * zero_row_offset(x.dtype)
    else:
        offset = safe_sqrt(bias_variance).expand(*scaled.shape[:-1], 1)
    vectors = torch.cat([scaled, offset], dim=-1)
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return Embedding(x.expand_as(scaled), scale.expand_as(scaled), offset, norm, vectors)


def separate(left_terms: Tensors, right_terms: Tensors, *, biased: bool, homogeneous: bool) -> Separation:
    """Compare every left row with every right row.

    :param homogeneous: Whether the recursion keeps positive multiples of a bias-free row at correlation 1.
    """
    left, right = Embedding(*left_terms), Embedding(*right_terms)
    versine = rough_versine(left, right)
    # A trace must record the general route, whatever its example inputs need.
    tracing = torch.jit.is_tracing()

    # The product's error in the angle is eps/θ; this close to 0 or 2 the coordinates' differences take over.
    limits = torch.finfo(versine.dtype)
    margin, rough = limits.eps ** (1 / 3), versine.detach()
    lowest, highest = (0.0, 2.0) if tracing else (extreme.item() for extreme in torch.aminmax(rough))
    any_opposite = highest > 2 - margin
    if not (lowest < margin or any_opposite):
        return Separation(versine)
    near = ((torch.minimum(rough, 2 - rough) if any_opposite else rough) < margin).nonzero()

    chunk_size = max(1, _NEAR_PAIR_BUDGET // left.vector.size(-1))
    if tracing or len(near) <= chunk_size:
        gap, equal = _near_gaps(left, right, rough, near, biased)
    else:
        chunks = [
            checkpoint(_near_gaps, left, right, rough, chunk, biased, use_reentrant=False, preserve_rng_state=False)
            for chunk in near.split(chunk_size)
        ]
        gap, equal = (torch.cat(parts) for parts in zip(*chunks, strict=True))

    index = near.unbind(-1)
    refined = gap if biased or homogeneous else gap.masked_fill((gap == 0) & ~equal, limits.tiny)
    coversine = None
    if any_opposite:
        opposite = rough[index] > 1
        coversine = (2 - versine).index_put(index, torch.where(opposite, gap, 2 - gap))
        refined = torch.where(opposite, 2 - gap, refined)
    return Separation(versine.index_put(index, refined), coversine, tracing or bool((refined == 0).any()))


def rough_versine(left_terms: Tensors, right_terms: Tensors) -> Tensor:
    """One minus the cosines from a matrix product, with an absolute error of a few roundings."""
    left, right = Embedding(*left_terms), Embedding(*right_terms)
    if min(left.norm.size(-2), right.norm.size(-2)) <= left.vector.size(-1):
        # There are fewer products than coordinates, so it is cheaper to normalise afterwards.
        return 1 - left.vector @ right.vector.mT * (left.norm.reciprocal() * right.norm.reciprocal().mT)
    rows = left.direction
    columns = (rows if left.vector is right.vector else right.direction).mT
    if rows.dim() == columns.dim() == 3 and rows.size(0) == columns.size(0):
        return torch.baddbmm(rows.new_ones(()), rows, columns, alpha=-1)
    return 1 - rows @ columns


def _near_gaps(left: Embedding, right: Embedding, rough: Tensor, pairs: Tensor, biased: bool) -> tuple[Tensor, Tensor]:
    """``1 - |cosine|`` for the listed pairs, zero only for exact multiples, and whether their rows are equal."""
    *batch_index, row, column = pairs.unbind(-1)

    def gather(term: Tensor, position: Tensor) -> Tensor:
        return term.expand(*rough.shape[:-2], *term.shape[-2:])[(*batch_index, position)]

    equal = (gather(left.raw.detach(), row) == gather(right.raw.detach(), column)).all(-1)
    if not torch.jit.is_tracing() and equal.all():
        return rough.new_zeros(len(pairs)), equal

    one = Embedding(*(gather(term, row) for term in left))
    two = Embedding(*(gather(term, column) for term in right))
    sign = (1 - rough[(*batch_index, row, column)]).sign().unsqueeze(-1)
    raw2, direction2 = sign * two.raw, sign * two.direction

    # Subtracting the raw rows first is exact for close rows; the difference of their directions follows from it.
    difference = torch.cat([(one.raw - raw2) * one.scale, one.offset - sign * two.offset], dim=-1)
    norm_sum = one.norm + two.norm
    vector_sum = one.vector + sign * two.vector
    norm_difference = (difference * vector_sum).sum(-1, keepdim=True) / norm_sum
    chord = (2 * difference - (one.direction + direction2) * norm_difference) / norm_sum
    gap = (chord.square().sum(-1) / 2).clamp_min(torch.finfo(chord.dtype).tiny)

    exact = equal if biased else equal | (_ray(one.raw) == _ray(raw2)).all(-1)
    return gap.masked_fill(exact, 0.0), equal


def _ray(rows: Tensor) -> Tensor:
    """A label shared by all positive multiples of a row: equal quotients round to the same number."""
    rows = rows.detach()
    return rows / rows.abs().amax(-1, keepdim=True)
