"""What a layer is, and the two states that it advances: one row's, and a pair of rows'."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair, safe_sqrt
from .._numerics.plain import PlainPair, PlainRunner
from .._numerics.records import Record, map_tensors
from ..activations._base import Nonlinearity


class Hyperparameters(NamedTuple):
    """A kernel's hyperparameters by name, ``... x 1 x k`` each, without the lengthscale. A removed term is missing."""

    values: dict[str, Tensor]
    #: The square root of each variance, under the variance's name, computed once for all layers.
    stds: dict[str, Tensor]

    @classmethod
    def of(cls, values: dict[str, Tensor]) -> "Hyperparameters":
        stds = {name: safe_sqrt(value) for name, value in values.items() if name.endswith("_variance")}
        return cls(values, stds)

    def columns(self, first: int, count: int) -> "Hyperparameters":
        """Those of some layers of weights. A variance has a column for each layer, or a single one for all."""

        def own(named: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: t if t.size(-1) == 1 else t.narrow(-1, first, count) for name, t in named.items() if count}

        return Hyperparameters(own(self.values), own(self.stds))


class DataMoments(NamedTuple):
    """``E[Y²]`` and ``E[Y]`` of the data that a DEKER makes from a row."""

    square: Tensor
    mean: Tensor


class RowState(NamedTuple):
    """One unit of a layer, for each row by itself. Tensors are ``... x n x 1``."""

    #: The root of its mean square.
    std: Tensor
    #: Without a bias: 1 for a row of zeros that every layer so far has kept at zero, and 0 for other rows.
    stays_zero: Tensor | None = None
    #: Of the input that every layer of a network reads again, together with the bias.
    source_std: Tensor | None = None
    #: A DEKER's data, and without a bias also those of a row of zeros.
    data: DataMoments | None = None
    data_at_zero: DataMoments | None = None
    #: The mean over the units. It is ``None`` where that is 0, and in a network that never needs it.
    mean: Tensor | None = None
    #: What is still to be added to every unit. All other fields, and the pair states, leave it out.
    shift: Tensor | None = None
    #: For a first layer whose weights are not Gaussian: the unit's slope in each of them, at unit variance.
    loadings: Tensor | None = None
    #: For a norm: the states of the other parts of a concatenation that it takes together with this one.
    peers: tuple[Any, ...] = ()

    def scaled(self, factor: Tensor | float) -> "RowState":
        """A tensor must be positive."""
        size = abs(factor) if isinstance(factor, float | int) else factor
        mean, shift, loadings = (None if t is None else factor * t for t in (self.mean, self.shift, self.loadings))
        return self._replace(std=size * self.std, mean=mean, shift=shift, loadings=loadings)

    def shifted(self, by: Tensor | float) -> "RowState":
        return self.never_zero()._replace(shift=self.or_zeros(self.shift) + by)

    def or_zeros(self, term: Tensor | None) -> Tensor:
        """For its mean or its shift."""
        return torch.zeros_like(self.std) if term is None else term

    def never_zero(self) -> "RowState":
        """After a layer that moves a row of zeros."""
        return self if self.stays_zero is None else self._replace(stays_zero=torch.zeros_like(self.stays_zero))


class PairState(NamedTuple):
    """One unit of a layer, for each pair of rows. Tensors are ``... x n x m``.

    The covariance is ``std1 * std2 * (1 - versine)``. Holding the versine keeps the digits of small angles.
    """

    versine: Tensor
    #: ``2 - versine`` to full accuracy. It lasts until the first nonlinearity, and only if rows are nearly opposite.
    coversine: Tensor | None = None
    #: The tangent kernel over ``std1 * std2``, or ``None`` while no layer is trained.
    tangent: Tensor | None = None
    #: The versine of what every layer reads again: a network's injected input, or a DEKER's data.
    source_versine: Tensor | None = None
    #: 0 for tied rows and 1 for all others, in a kernel that has to tell them apart.
    untied: Tensor | None = None
    #: Whether the input rows are exactly opposite, if any are.
    opposite: Tensor | None = None
    #: Set only while derivatives beyond the first are wanted.
    plain: PlainRunner | None = None

    def pair(self, std1: Tensor, std2: Tensor) -> GaussianPair:
        if self.plain is None:
            return GaussianPair(std1, std2, self.versine, self.coversine)
        return PlainPair(std1, std2, self.versine, self.coversine, self.plain)


class Layer(ABC):
    """One layer of an infinitely wide model. A subclass is a frozen dataclass, and holds no tensors."""

    #: Work and autograd memory per entry, in ReLU layers.
    cost = 0
    #: Whether its time goes to matrix products, which torch computes faster than any generated code.
    stays_eager = False

    @abstractmethod
    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, Any]:
        """The next row state, and the row terms: a record of the ``... x n x k`` tensors that :meth:`pairs` needs."""

    def pairs(self, state: PairState, left: Any, right: Any) -> PairState:
        """The next pair state, from both sides' row terms. A layer that only scales each row leaves it as it is.

        This is a stage: it must not branch on tensor values.
        """
        return state

    def select(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """What :meth:`rows` is given. Layers that differ only in this are equal, and so share their compiled code."""
        return hyperparameters

    def next_std(self, state: RowState, hyperparameters: Hyperparameters) -> Tensor:
        """What a solve for the variances iterates. A layer with costly row terms can skip them here."""
        return self.rows(state, hyperparameters)[0].std

    def nonlinearity_inputs(self, terms: Any) -> Iterator[tuple[Nonlinearity, Tensor]]:
        """Each nonlinearity in the layer whose moments may be approximate, with the std of its input."""
        return iter(())


def as_columns(terms: Record) -> Record:
    """The terms of the right rows, ``... x k x m`` each, so that they broadcast against those of the left."""
    return map_tensors(lambda term: term.mT, terms)


def check_accuracy(layers: Iterable[tuple[Layer, Any]]) -> None:
    """Give each nonlinearity one look at the variances that it meets in all these layers, each with its row terms."""
    # A user's nonlinearity need not be hashable, so they are told apart by identity.
    nonlinearities, stds = {}, defaultdict(list)
    for layer, terms in layers:
        for nonlinearity, std in layer.nonlinearity_inputs(terms):
            nonlinearities[id(nonlinearity)] = nonlinearity
            stds[id(nonlinearity)].append(std)
    for key, nonlinearity in nonlinearities.items():
        nonlinearity._check_range(stds[key])
