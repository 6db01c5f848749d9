"""Rows with many of their terms side by side in one tensor, since each tensor adds to the time of a call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.records import Layout, flatten
from .._recursions.positions.recursion import AnyRows


class Packing(NamedTuple):
    """What it takes to get a recursion's rows back from a few ``... x n x k`` tensors."""

    layout: Layout
    #: For each tensor, the widths of the terms in it.
    widths: tuple[tuple[int, ...], ...]

    def unpack(self, tensors: Iterable[Tensor]) -> Any:
        """An iterator may hold further tensors."""
        terms: list[Tensor] = []
        for widths, tensor in zip(self.widths, tensors, strict=False):
            # Each term becomes contiguous, which eager operations need for their speed.
            terms += [tensor] if len(widths) == 1 else tensor.mT.contiguous().mT.split(list(widths), dim=-1)
        return self.layout.fill(terms)


class PackedRows(NamedTuple):
    tensors: list[Tensor]
    packing: Packing

    @classmethod
    def of(cls, rows: AnyRows) -> "PackedRows":
        """The layers' terms are joined. The inputs and their embedding stay apart, since copying wide rows is slow."""
        apart, joined = flatten(rows[:-1]), flatten(rows.terms)
        widths = (*((term.size(-1),) for term in apart), tuple(term.size(-1) for term in joined))
        return cls([*apart, torch.cat(joined, dim=-1)], Packing(Layout.of(rows), widths))
