"""A matrix and its pullback by generated loops. The entries that those defer are computed eagerly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._support.autograd import has_memory
from ..tiles import Tile, Tiling, eager_budget, tile_budget
from .loops import LoopRunner
from .program import Outcome

# Deferred pairs get their own copies of both rows' terms, at most this many numbers at a time.
_GATHERED_NUMBERS = 2**20
# With more, torch multiplies a stored tile faster.
_MAX_VECTORS_IN_THE_LOOP = 48
_CPU = torch.device("cpu")


def loop_budget() -> int:
    """The loops keep no layers for their pullback, and each thread has a cache of its own."""
    return tile_budget(1, _CPU) * torch.get_num_threads()


@dataclass(frozen=True)
class GeneratedTiling(Tiling):
    """The loops take the whole matrix at once. If they defer too many entries, they are tried on each tile alone."""

    run: LoopRunner

    def result(self, terms: Sequence[Tensor]) -> Tensor:
        result = self._allocate(terms[0])
        if (outcome := self._run_loops(terms, result, pullback=False)) is None:
            del result
            return super().result(terms) if self._has_tiles else self._eager(self.shape, self.symmetric).result(terms)
        for (batch, row, column), pieces in self._gather(terms, outcome.deferred):
            result[batch, row, column] = values = self._for_pairs(len(row)).result(pieces).flatten()
            if self.symmetric:
                result[batch, column, row] = values
        return result

    def gradients(
        self, terms: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        if not has_memory(gradient) or (outcome := self._run_loops(terms, gradient, pullback=True)) is None:
            if self._has_tiles:
                return super().gradients(terms, wanted, gradient, known)
            return self._eager(self.shape, self.symmetric).gradients(terms, wanted, gradient, known)
        totals = outcome.gradients
        for (batch, row, column), pieces in self._gather(terms, outcome.deferred):
            cotangent, locations = gradient[batch, row, column], self._locations(batch, row, column, len(terms))
            if self.symmetric:
                cotangent = cotangent + gradient[batch, column, row] * (row != column)
            eager, needed = self._for_pairs(len(row)), [wanted[i] for i, _ in locations]
            parts = eager.gradients(pieces, needed, cotangent.view(-1, 1, 1), None)
            for part, (i, index) in zip(parts, locations, strict=True):
                if part is not None:
                    total = part.new_zeros(terms[i].shape) if (so_far := totals[i]) is None else so_far
                    totals[i] = total.index_put_(index, part.squeeze(1), accumulate=True)
        return totals

    def product(self, terms: Sequence[Tensor], vectors: Tensor) -> Tensor:
        """Up to some dozens of vectors are multiplied inside the loop, which then stores no tile at all."""
        batch, rows, columns = self.shape
        if vectors.size(-1) > _MAX_VECTORS_IN_THE_LOOP or self.ranks > 1 or rows > columns or not vectors.numel():
            return super().product(terms, vectors)
        program = self.run.loops.for_product(self.packing, vectors.size(-1), symmetric=self.symmetric)
        count = len(self.packing.widths)
        inputs = [*terms[:count], vectors[:, :rows], *([] if self.symmetric else [*terms[count:], vectors])]
        # A symmetric matrix has the vectors on both sides, so their gradient is twice the product.
        weight = vectors.new_tensor(0.5 if self.symmetric else 1.0).expand(batch, rows, columns, 1)
        if isinstance(program, Exception) or (outcome := program.run(inputs, weight)) is None:
            return super().product(terms, vectors)
        result = outcome.gradients[count]
        assert result is not None
        for (member, row, column), pieces in self._gather(terms, outcome.deferred):
            values = self._for_pairs(len(row)).result(pieces).view(-1, 1)
            result.index_put_((member, row), values * vectors[member, column], accumulate=True)
            if self.symmetric:
                mirrored = values * (row != column).unsqueeze(-1) * vectors[member, row]
                result.index_put_((member, column), mirrored, accumulate=True)
        return result

    def values(self, tile: Tile, terms: Sequence[Tensor]) -> Tensor:
        return self._of(tile).result(self._pieces(tile, terms))

    def _pull_back_tile(
        self, tile: Tile, pieces: list[Tensor], wanted: list[bool], cotangent: Tensor, known: Tensor | None
    ) -> list[Tensor | None]:
        return self._of(tile).gradients(pieces, wanted, cotangent, known)

    @property
    def _has_tiles(self) -> bool:
        return math.prod(self.shape) > self.budget

    def _of(self, tile: Tile) -> "GeneratedTiling":
        return replace(self, shape=tile.shape, symmetric=False)

    def _eager(self, shape: tuple[int, int, int], symmetric: bool = False) -> Tiling:
        budget = eager_budget(self.recursion, _CPU)
        return Tiling(self.recursion, self.run, self.packing, shape, symmetric, budget, progress=self.progress)

    def _for_pairs(self, count: int) -> Tiling:
        """For deferred entries, as a batch of 1 x 1 matrices."""
        return self._eager((count, 1, 1))

    def _pairs_at_a_time(self, terms: Sequence[Tensor]) -> int:
        return max(1, _GATHERED_NUMBERS // sum(term.size(-1) for term in terms))

    def _advance(self, share: float) -> None:
        if self.progress is not None:
            self.progress.advance(share * math.prod(self.shape) / (1 + self.symmetric))

    def _run_loops(self, terms: Sequence[Tensor], matrix: Tensor, *, pullback: bool) -> Outcome | None:
        """``None`` leaves the whole matrix to the caller."""
        program = self.run.loops.for_entries(self.packing, symmetric=self.symmetric, pullback=pullback)
        if isinstance(program, Exception):
            self.run.on_failure(program)
            return None
        _, rows, columns = self.shape
        if rows <= columns:
            return program.run(terms, matrix.unsqueeze(-1), self._advance)
        # Vectors and threads go along the columns, so the loops get the transpose of a tall matrix.
        half = len(terms) // 2
        if (outcome := program.run([*terms[half:], *terms[:half]], matrix.mT.unsqueeze(-1), self._advance)) is None:
            return None
        deferred, gradients = outcome
        return Outcome(None if deferred is None else deferred[:, [0, 2, 1]], gradients[half:] + gradients[:half])

    def _gather(self, terms: Sequence[Tensor], pairs: Tensor | None) -> Iterator[tuple[Sequence[Tensor], list[Tensor]]]:
        """Chunks of the pairs: their batch, row and column indices, and their terms as 1 x 1 matrices."""
        for chunk in () if pairs is None else pairs.split(self._pairs_at_a_time(terms)):
            batch, row, column = chunk.unbind(-1)
            locations = self._locations(batch, row, column, len(terms))
            yield (batch, row, column), [terms[i].detach()[index].unsqueeze(1) for i, index in locations]
