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
    """Per-row terms of the vectors ``(raw * scale, offset) = norm * direction``."""

    raw: Tensor
    scale: Tensor
    offset: Tensor
    norm: Tensor
    direction: Tensor


class Separation(NamedTuple):
    """How far apart two sets of rows are. The optional parts are ``None`` when no pair needs them."""

    versine: Tensor
    #: ``2 - versine`` to full relative accuracy, given when some rows are nearly opposite.
    coversine: Tensor | None = None
    #: Indices of the pairs whose correlation is exactly 1 in every layer.
    tied: Tensors | None = None

    @property
    def state(self) -> Tensors:
        return (self.versine,) if self.coversine is None else (self.versine, self.coversine)

    def pin(self, versine: Tensor) -> Tensor:
        """Remove the rounding error at correlation ±1, which a recursion can amplify without bound."""
        if self.tied is not None:
            versine = versine.index_put(self.tied, versine.new_zeros(()))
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
    return Embedding(x.expand_as(scaled), scale.expand_as(scaled), offset, norm, vectors / norm)


def silence_rows(values: Tensor, left_is_silent: Tensor, right_is_silent: Tensor) -> Tensor:
    """Take out what :func:`zero_row_offset` leaves in the entries of zero rows, and keep their derivatives."""
    return values - values.detach() * torch.maximum(left_is_silent, right_is_silent.mT)


def separate(left_terms: Tensors, right_terms: Tensors, *, biased: bool, homogeneous: bool) -> Separation:
    """Compare every left row with every right row.

    :param homogeneous: Whether the recursion keeps positive multiples of a bias-free row at correlation 1.
    """
    left, right = Embedding(*left_terms), Embedding(*right_terms)
    cosine = left.direction @ right.direction.mT
    versine = 1 - cosine
    # A trace must record the general route, whatever its example inputs need.
    tracing = torch.jit.is_tracing()

    # The product's error in the angle is eps/θ; beyond this cosine the coordinates' differences take over.
    limit = 1 - torch.finfo(cosine.dtype).eps ** (1 / 3)
    cosine = cosine.detach()
    lowest, highest = (-1.0, 1.0) if tracing else (cosine.amin().item(), cosine.amax().item())
    if -limit <= lowest and highest <= limit:
        return Separation(versine)
    any_opposite = lowest < -limit
    near = ((cosine.abs() if any_opposite else cosine) > limit).nonzero()

    chunk_size = max(1, _NEAR_PAIR_BUDGET // left.direction.size(-1))
    if tracing or len(near) <= chunk_size:
        gap, equal = _near_gaps(left, right, cosine, near, biased)
    else:
        chunks = [
            checkpoint(_near_gaps, left, right, cosine, chunk, biased, use_reentrant=False, preserve_rng_state=False)
            for chunk in near.split(chunk_size)
        ]
        gap, equal = (torch.cat(parts) for parts in zip(*chunks, strict=True))

    index = near.unbind(-1)
    tied = gap == 0 if homogeneous else equal
    coversine = None
    if any_opposite:
        opposite = cosine[index] < 0
        tied = tied & ~opposite
        coversine = (2 - versine).index_put(index, torch.where(opposite, gap, 2 - gap))
        gap = torch.where(opposite, 2 - gap, gap)
    versine = versine.index_put(index, gap)
    return Separation(versine, coversine, near[tied].unbind(-1) if tracing or tied.any() else None)


def _near_gaps(left: Embedding, right: Embedding, cosine: Tensor, pairs: Tensor, biased: bool) -> tuple[Tensor, Tensor]:
    """``1 - |cosine|`` for the listed pairs, zero only for exact multiples, and whether their rows are equal."""
    *batch_index, row, column = pairs.unbind(-1)

    def gather(term: Tensor, position: Tensor) -> Tensor:
        return term.expand(*cosine.shape[:-2], *term.shape[-2:])[(*batch_index, position)]

    equal = (gather(left.raw.detach(), row) == gather(right.raw.detach(), column)).all(-1)
    if not torch.jit.is_tracing() and equal.all():
        return cosine.new_zeros(len(pairs)), equal

    one = Embedding(*(gather(term, row) for term in left))
    two = Embedding(*(gather(term, column) for term in right))
    sign = cosine[(*batch_index, row, column)].sign().unsqueeze(-1)
    raw2, direction2 = sign * two.raw, sign * two.direction

    # Subtracting the raw rows first is exact for close rows; the difference of their directions follows from it.
    difference = torch.cat([(one.raw - raw2) * one.scale, one.offset - sign * two.offset], dim=-1)
    norm_sum = one.norm + two.norm
    vector_sum = one.norm * one.direction + two.norm * direction2
    norm_difference = (difference * vector_sum).sum(-1, keepdim=True) / norm_sum
    chord = (2 * difference - (one.direction + direction2) * norm_difference) / norm_sum
    gap = (chord.square().sum(-1) / 2).clamp_min(torch.finfo(chord.dtype).tiny)

    exact = equal if biased else equal | (_ray(one.raw) == _ray(raw2)).all(-1)
    return gap.masked_fill(exact, 0.0), equal


def _ray(rows: Tensor) -> Tensor:
    """A label shared by all positive multiples of a row: equal quotients round to the same number."""
    rows = rows.detach()
    return rows / rows.abs().amax(-1, keepdim=True)
