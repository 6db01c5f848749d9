"""The eigenvalues and directions of the data's curvature in the weights, ``Σ JᵢᵀΛᵢJᵢ``, by one of three routes."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._jacobians.differentiator import FREEZE_SOME, Plan
from .._jacobians.factors import Jacobian
from .._jacobians.products import NUMBERS_KEPT
from .._saved import saved_as
from .._support.memory import require_memory, total_bytes

Route = Literal["auto", "function_space", "weight_space", "low_rank"]
#: Starts a pass over the training rows' ``RᵀJ``, where ``Λ = RRᵀ``. It takes the name of the job.
Pass = Callable[[str], Iterable[Jacobian]]

# An exact route has an eigenproblem of at most this size, which takes some seconds.
_LARGEST_EXACT = 4096
_DEFAULT_RANK, _LEAST_RANK = 1024, 16
# The stored gradients take at most this part of the memory.
_MEMORY_SHARE = 1 / 8


class Projected(NamedTuple):
    """Some rows' Jacobians, split into their parts along the directions and outside them."""

    #: ``rows x outputs x directions``.
    coordinates: Tensor
    #: ``rows x outputs x outputs``: the products of what is outside.
    remainder: Tensor

    def centred(self) -> "Projected":
        """That of the outputs less their mean."""
        half = self.remainder - self.remainder.mean(1, keepdim=True)
        return Projected(self.coordinates - self.coordinates.mean(1, keepdim=True), half - half.mean(2, keepdim=True))


@saved_as("curvature")
class Curvature(NamedTuple):
    """Its directions are orthonormal, and it is taken for zero outside them."""

    values: Tensor
    #: Vectors in weight space, as rows with one output: gradients at training rows, or the directions themselves.
    anchors: Jacobian
    #: ``anchors x directions``. Without it the anchors are the directions, and span all the weights.
    mixing: Tensor | None
    #: The trace of what the directions leave out.
    missed: float = 0.0

    def coordinates(self, jacobian: Jacobian) -> Tensor:
        products = jacobian.times(self.anchors).squeeze(-1)
        return products if self.mixing is None else products @ self.mixing

    def project(self, jacobian: Jacobian) -> Projected:
        coordinates, (rows, outputs) = self.coordinates(jacobian), jacobian.shape
        if self.mixing is None:
            return Projected(coordinates, coordinates.new_zeros(rows, outputs, outputs))
        return Projected(coordinates, jacobian.paired(jacobian) - coordinates @ coordinates.mT)

    def variances(self, projection: Projected, precisions: Tensor) -> Tensor:
        """``precisions x rows x outputs``, for each of these prior precisions."""
        along = projection.coordinates.square() @ (self.values.unsqueeze(-1) + precisions).reciprocal()
        outside = projection.remainder.diagonal(dim1=1, dim2=2).clamp_min(0).unsqueeze(-1) / precisions
        return (along + outside).movedim(-1, 0)

    def covariance_with(self, first: Jacobian, precision: float) -> Callable[[Jacobian], Tensor]:
        """Gives ``rows x outputs x first's rows x outputs``."""
        if self.mixing is None:
            moved = self.coordinates(first) / (self.values + precision)
            return lambda rows: torch.inner(self.coordinates(rows), moved)
        explained = self.coordinates(first) * (self.values / (self.values + precision))
        return lambda rows: (rows.times(first) - torch.inner(self.coordinates(rows), explained)) / precision

    def sampler(self, normal: Jacobian, precision: float) -> Callable[[Jacobian], Tensor]:
        """Gives ``rows x outputs x draws``, for posterior draws of the weights that come from standard normal ones."""
        kept = (precision / (self.values + precision)).sqrt()
        removed = self.coordinates(normal).squeeze(1) * (1 - kept)
        return lambda rows: (rows.times(normal).squeeze(-1) - self.coordinates(rows) @ removed.mT) / precision**0.5

    def covariances(self, projection: Projected, precision: float) -> Tensor:
        """``rows x outputs x outputs``."""
        coordinates, remainder = projection
        if self.mixing is not None:
            # As a difference, it may have negative eigenvalues from rounding.
            values, vectors = torch.linalg.eigh(remainder)
            remainder = vectors * values.clamp_min(0).unsqueeze(1) @ vectors.mT
        return coordinates / (self.values + precision) @ coordinates.mT + remainder / precision

    def scaled(self, factor: float) -> "Curvature":
        return self._replace(values=self.values * factor, missed=self.missed * factor)

    def log_determinants(self, precisions: Tensor) -> Tensor:
        """Of ``I + curvature/precision``. What is missed counts to first order, which is an upper bound."""
        return (self.values / precisions.unsqueeze(-1)).log1p().sum(-1) + self.missed / precisions


class Choice(NamedTuple):
    route: Route
    #: The size of its eigenproblem.
    size: int


def choose_route(route: Route, rank: int | None, gradients: int, parameters: int, plan: Plan, like: Tensor) -> Choice:
    """And refuse what cannot fit in memory.

    :param gradients: How many the training rows have in all.
    """
    anchor_bytes = 8 * (plan.derivatives + plan.inputs)
    affordable = int(_MEMORY_SHARE * total_bytes(like.device) / anchor_bytes)
    sizes: dict[Route, int] = {"weight_space": parameters, "function_space": gradients}
    if route == "auto":
        fits = [
            each
            for each in sizes
            if sizes[each] <= _LARGEST_EXACT and (each == "weight_space" or gradients <= affordable)
        ]
        route = min(fits, key=sizes.__getitem__, default="low_rank")
    sizes["low_rank"] = min(gradients, rank or max(_LEAST_RANK, min(_DEFAULT_RANK, affordable)))
    size = sizes[route]
    # Gathering the anchors takes copies of them, and an eigenproblem takes four matrices.
    needed = 4 * 8 * size**2 + (0 if route == "weight_space" else 3 * size * anchor_bytes)
    needed += like.element_size() * min(NUMBERS_KEPT, gradients * plan.numbers) + 4 * 8 * plan.numbers
    what = f"The {route!r} route, with {parameters:,} uncertain weights and a matrix of {size:,} x {size:,},"
    remedy = "Lower the rank." if route == "low_rank" else 'Use route="low_rank".'
    require_memory(needed, like.device, what, f"{remedy} {FREEZE_SOME}")
    return Choice(route, size)


def find_curvature(choice: Choice, gradients: Pass, sizes: list[int]) -> Curvature:
    """:param sizes: Of the parameters."""
    if choice.route == "weight_space":
        values, vectors = _eigen(_sum_of_squares(each.dense for each in gradients("weight space")))
        return Curvature(values, Jacobian.of_dense(vectors.mT.unsqueeze(1), sizes), None)
    if choice.route == "function_space":
        return _spanned_by(Jacobian.joined([_flattened(each) for each in gradients("function space")]))
    basis, traces = _spanned_by(_sample(gradients("low rank, 1 of 2"), choice.size)), []

    def coordinates() -> Iterator[Tensor]:
        for each in gradients("low rank, 2 of 2"):
            traces.append(float(each.square_norms.sum()))
            yield basis.coordinates(each)

    values, vectors = _eigen(_sum_of_squares(coordinates()))
    assert basis.mixing is not None
    return Curvature(values, basis.anchors, basis.mixing @ vectors, max(0.0, sum(traces) - float(values.sum())))


def _spanned_by(anchors: Jacobian) -> Curvature:
    """The curvature of these gradients alone."""
    values, vectors = _eigen(anchors.times(anchors)[:, 0, :, 0])
    kept = values > 100 * torch.finfo(values.dtype).eps * values[-1]
    return Curvature(values[kept], anchors, vectors[:, kept] / values[kept].sqrt())


def _sample(blocks: Iterable[Jacobian], count: int) -> Jacobian:
    """Gradients drawn in proportion to their share of the curvature, in one pass (Efraimidis and Spirakis, 2006)."""
    generator, least = torch.Generator().manual_seed(0), -math.inf
    drawn: list[Jacobian] = []
    keys: list[Tensor] = []
    for block in blocks:
        norms = block.square_norms.flatten()
        new = norms / torch.empty(len(norms), dtype=norms.dtype, device="cpu").exponential_(generator=generator).to(
            norms
        )
        entering = (new > least).nonzero().squeeze(1)
        drawn.append(block.entries(entering))
        keys.append(new[entering])
        if sum(map(len, keys)) > 1.25 * count:
            drawn, keys = _largest(drawn, keys, count)
            least = float(torch.cat(keys).min())
    return Jacobian.joined(_largest(drawn, keys, count)[0])


def _largest(drawn: list[Jacobian], keys: list[Tensor], count: int) -> tuple[list[Jacobian], list[Tensor]]:
    stays = (torch.cat(keys).argsort(descending=True, stable=True).argsort() < count).split([*map(len, keys)])
    kept = [(each.rows(mask), own[mask]) for each, own, mask in zip(drawn, keys, stays, strict=True) if mask.any()]
    return [each for each, _ in kept], [own for _, own in kept]


def _flattened(jacobian: Jacobian) -> Jacobian:
    return jacobian.entries(torch.arange(jacobian.shape.numel(), device=jacobian.parts[0].derivatives.device))


def _sum_of_squares(blocks: Iterable[Tensor]) -> Tensor:
    """``ΣAᵀA``, where each A is a block with all its rows and outputs in one dimension."""
    flat = (each.flatten(0, 1) for each in blocks)
    total = (first := next(flat)).mT @ first
    for each in flat:
        total.addmm_(each.mT, each)
    return total


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp_min(0), vectors
