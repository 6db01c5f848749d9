"""The rows that a fit reads, checked before the network runs on them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._jacobians.batches import layout_of, rows_of, three_rows
from .._jacobians.factors import Jacobian
from .._jacobians.products import NUMBERS_KEPT
from .._support.reporting import Progress
from .data import Batches, Labelled
from .likelihoods import Likelihood
from .network import Block, TrainedNetwork


class Summary(NamedTuple):
    """Each has a row for each example."""

    outputs: Tensor
    y: Tensor
    #: The outputs' derivative in a factor on all the uncertain weights.
    growth: Tensor
    #: Of the outputs' gradients.
    square_norms: Tensor


class Examples:
    """Labelled rows, with their Jacobians kept between passes if there is room.

    :param name: What the rows are, for messages.
    """

    def __init__(
        self, name: str, rows: Batches, network: TrainedNetwork, likelihood: Likelihood, progress: bool
    ) -> None:
        self._rows, self._network, self._likelihood, self._progress = rows, network, likelihood, progress
        self._kept: list[Block] | None = None
        self._summary: Summary | None = None
        self.count, plans = 0, {}
        for x, y in rows:
            plan = plans[layout_of(x)] = network.plan(x)
            if not self.count:
                likelihood.check_module(network, three_rows(x))
            likelihood.targets(y, plan.output_shape)
            self.count += len(y)
        if not self.count:
            raise ValueError(f"There are no {name} rows. Pass some, and mind a loader's drop_last=True.")
        if len(shapes := {tuple(plan.output_shape) for plan in plans.values()}) > 1:
            raise ValueError(f"The module's outputs for a row must have one shape; got {shapes}. Pool or pad them.")
        #: For the rows with the largest Jacobians.
        self.plan = max(plans.values(), key=lambda plan: plan.numbers)

    @cached_property
    def weights(self) -> Jacobian:
        """The network's uncertain ones, as one row."""
        flat = torch.cat([each.flatten() for each in self._network.weights]).double()
        return Jacobian.of_dense(flat.view(1, 1, -1), self._network.sizes)

    def blocks(self, job: str, stride: int = 1) -> Iterator[Block]:
        """A pass in float64, over all the rows or evenly spaced ones.

        :param job: What its progress bar says.
        """
        is_first, has_room = self._summary is None and stride == 1, self.count * self.plan.numbers <= NUMBERS_KEPT
        kept: list[Block] = []
        summaries = []
        with (bar := Progress()).counting(-(-self.count // stride), self._progress, "row", job):
            for block in self._spaced(stride):
                whole = block.double()._replace(y=self._likelihood.targets(block.y, self.plan.output_shape))
                if is_first:
                    growth = whole.jacobian.times(self.weights).flatten(1)
                    summaries.append(Summary(whole.outputs, whole.y, growth, whole.jacobian.square_norms))
                    kept += [block] * has_room
                yield whole
                bar.advance(len(block.y))
        if is_first:
            if sum(len(each.y) for each in summaries) != self.count:
                raise ValueError("The loader gives another number of rows in each pass. Pass list(loader).")
            self._summary, self._kept = Summary(*map(torch.cat, zip(*summaries, strict=True))), kept or None

    def summary(self) -> Summary:
        """The first pass leaves it."""
        if self._summary is None:
            for _ in self.blocks("outputs"):
                pass
        assert self._summary is not None
        return self._summary

    def _spaced(self, stride: int) -> Iterator[Block]:
        seen = 0

        def next_rows(count: int) -> slice:
            nonlocal seen
            seen += count
            return slice((count - seen) % stride, None, stride)

        if self._kept is not None:
            return filter(lambda block: len(block.y), (each.rows(next_rows(len(each.y))) for each in self._kept))
        batches = (Labelled(rows_of(x, rows := next_rows(len(y))), y[rows]) for x, y in self._rows)
        return self._network.blocks(filter(lambda batch: len(batch.y), batches))
