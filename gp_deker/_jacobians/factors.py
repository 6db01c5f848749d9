"""Jacobians in the form that linear and convolution layers give them, and their products."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._saved import saved_as

# A product takes so many rows at a time that its temporaries hold about this many numbers.
_NUMBERS_IN_A_TEMPORARY = 2**22
# Writing a number to a temporary and reading it back takes as long as about this many multiplications.
_PRICE_OF_A_TEMPORARY = 128


@saved_as("factors")
class Factors(NamedTuple):
    """The Jacobian in one parameter: for each row and output, a sum over positions of outer products of these two."""

    #: ``rows x outputs x positions x units``.
    derivatives: Tensor
    #: ``rows x positions x fan-in``. Without it there is one position, whose units are all the parameter's numbers.
    inputs: Tensor | None = None

    @classmethod
    def of_layer(cls, derivatives: Tensor, inputs: Tensor) -> "Factors":
        """Multiplied out if that makes products cheaper, as it does for a convolution on many positions."""
        factors = cls(derivatives, inputs)
        return factors if stays_factored(*inputs.shape[1:]) else cls(factors.dense.unsqueeze(2))

    @property
    def dense(self) -> Tensor:
        """``rows x outputs x numbers``."""
        if self.inputs is None:
            return self.derivatives.squeeze(2)
        return (self.derivatives.mT.flatten(1, 2) @ self.inputs).view(*self.derivatives.shape[:2], -1)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(function(self.derivatives), None if self.inputs is None else function(self.inputs))


def stays_factored(positions: int, fan_in: int) -> bool:
    """For each unit, a product of two rows takes positions² multiplications if factored, and fan-in if not."""
    return 2 * positions**2 <= fan_in


@saved_as("jacobian")
@dataclass(frozen=True)
class Jacobian:
    """``rows x outputs x parameters``, in a part for each parameter."""

    parts: Sequence[Factors]

    @classmethod
    def of_dense(cls, dense: Tensor, sizes: Sequence[int]) -> "Jacobian":
        return cls([Factors(each.unsqueeze(2).contiguous()) for each in dense.split(list(sizes), dim=-1)])

    @classmethod
    def joined(cls, jacobians: Sequence["Jacobian"]) -> "Jacobian":
        """All their rows."""
        if len(jacobians) == 1:
            return jacobians[0]
        return cls([_joined(parts) for parts in zip(*(each.parts for each in jacobians), strict=True)])

    @property
    def shape(self) -> torch.Size:
        """``rows x outputs``."""
        return self.parts[0].derivatives.shape[:2]

    @property
    def dense(self) -> Tensor:
        return torch.cat([part.dense for part in self.parts], dim=-1)

    @property
    def square_norms(self) -> Tensor:
        """Of each row's and output's gradient."""
        return self.paired(self).diagonal(dim1=1, dim2=2)

    def double(self) -> "Jacobian":
        return Jacobian([part.map(Tensor.double) for part in self.parts])

    def rows(self, rows: slice | Tensor) -> "Jacobian":
        return Jacobian([part.map(lambda each: each[rows]) for part in self.parts])

    def entries(self, flat: Tensor) -> "Jacobian":
        """A row with one output for each of these places in the flattened ``rows x outputs``."""
        rows, outputs = flat // self.shape[1], flat % self.shape[1]
        return Jacobian(
            [Factors(one[rows, outputs, None], None if two is None else two[rows]) for one, two in self.parts]
        )

    def mixed(self, mixing: Tensor) -> "Jacobian":
        """That of new outputs, which the ``rows x new x outputs`` matrices make of the old."""
        return self._with(lambda each: (mixing @ each.flatten(2)).unflatten(2, each.shape[2:]))

    def stacked(self) -> "Jacobian":
        """With one output and a copy of the parameters for each old one, so that products sum over the outputs."""
        return self._with(lambda each: each.transpose(1, 2).flatten(2).unsqueeze(1))

    def times(self, other: "Jacobian") -> Tensor:
        """``J·J′ᵀ``, as ``rows x outputs x other rows x other outputs``."""
        return _total(map(_product, self.parts, other.parts))

    def paired(self, other: "Jacobian") -> Tensor:
        """Its blocks for each row with the same row of the other: ``rows x outputs x other outputs``."""
        return _total(map(_paired, self.parts, other.parts))

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Jacobian":
        return Jacobian([part._replace(derivatives=change(part.derivatives)) for part in self.parts])


def _total(terms: Iterable[Tensor]) -> Tensor:
    return sum(rest := iter(terms), start=next(rest))


def _joined(parts: Sequence[Factors]) -> Factors:
    """Sequences of several lengths are padded with zeros."""
    inputs = [part.inputs for part in parts if part.inputs is not None]
    if len(inputs) < len(parts):
        return Factors(torch.cat([part.dense for part in parts]).unsqueeze(2))
    most = max(each.size(1) for each in inputs)

    def padded(tensors: list[Tensor]) -> Tensor:
        return torch.cat([t if t.size(-2) == most else pad(t, (0, 0, 0, most - t.size(-2))) for t in tensors])

    return Factors(padded([part.derivatives for part in parts]), padded(inputs))


def _product(left: Factors, right: Factors) -> Tensor:
    if left.inputs is None:
        return _multiplied_out(left, right) if right.inputs is None else _product(right, left).permute(2, 3, 0, 1)
    (_, outputs, positions, units), fan_in = left.derivatives.shape, left.inputs.size(2)
    others = right.derivatives.shape[:3].numel()
    if right.inputs is not None:
        multiply, numbers = _both_factored, outputs * positions * others
    elif positions * (fan_in + _PRICE_OF_A_TEMPORARY) < outputs * fan_in:
        multiply, numbers = _through_weights, positions * others * units
    else:
        multiply, numbers = _multiplied_out, outputs * units * fan_in
    size = max(1, _NUMBERS_IN_A_TEMPORARY // max(1, numbers))
    return torch.cat(
        [multiply(each, right) for each in map(Factors, left.derivatives.split(size), left.inputs.split(size))]
    )


def _both_factored(left: Factors, right: Factors) -> Tensor:
    of_inputs = torch.einsum("nti,msi->ntms", left.inputs, right.inputs)[:, None, :, :, None]
    terms = torch.einsum("notu,mpsu->notmps", left.derivatives, right.derivatives) * of_inputs
    return terms.sum((2, 5)) if terms.size(2) * terms.size(5) > 1 else terms[:, :, 0, :, :, 0]


def _through_weights(left: Factors, right: Factors) -> Tensor:
    """Each of the right's gradients is a matrix of weights, which meets a row's inputs once for all its outputs."""
    weights = right.dense.unflatten(2, (left.derivatives.size(3), -1))
    return torch.einsum("notu,ntmpu->nomp", left.derivatives, torch.einsum("nti,mpui->ntmpu", left.inputs, weights))


def _multiplied_out(left: Factors, right: Factors) -> Tensor:
    return torch.inner(left.dense, right.dense)


def _paired(left: Factors, right: Factors) -> Tensor:
    if left.inputs is None or right.inputs is None:
        return left.dense @ right.dense.mT
    moved = torch.einsum("nts,npsu->nptu", left.inputs @ right.inputs.mT, right.derivatives)
    return left.derivatives.flatten(2) @ moved.flatten(2).mT
