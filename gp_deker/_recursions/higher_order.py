"""Kernel values with second and forward-mode derivatives, and an error where those do not exist."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._network.layer import as_columns
from .._network.spatial import Input
from .._numerics.angles import Angles, Embedding, embed, exact_angles, gather_pairs, rough_angles
from .._numerics.plain import PlainRunner, with_value
from .._numerics.records import detached, map_tensors
from .._support.memory import require_memory
from .._support.precision import full_precision
from .positions.recursion import AnyRecursion, SpatialRecursion, SpatialRows
from .recursion import Recursion, Rows

# About this many numbers are kept for each entry in each ReLU layer's worth of work.
_NUMBERS_FOR_AN_ENTRY = 100
_AT_A_CUSP = (
    "This kernel has a cusp or a jump where two rows are equal, or without a bias are parallel, and this derivative "
    "moves two such rows apart. It does not exist there. Move the point off the other row, or use a smooth kernel "
    "such as NNGPKernel(activation='erf')."
)
_AT_ZERO = (
    "Before the first bias, a row of zeros has no direction, and so no second or forward-mode derivative. Move the "
    "row, or give the kernel a bias_variance."
)


def plain_entries(
    recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: Mapping[str, Tensor], *, diag: bool
) -> Tensor:
    """The matrix or its paired entries, all at once. A derivative in forward mode raises if it crosses a cusp."""
    recursion = getattr(recursion, "stand_in", None) or recursion
    # Paired entries are a batch of 1 x 1 matrices.
    paired = partial(map_tensors, lambda term: term.unsqueeze(-2) if diag else term)
    with full_precision(x1.device):
        if isinstance(recursion, SpatialRecursion):
            rows = tuple(recursion.plain_rows(x, hyperparameters) for x in (x1, x2))
            values = _of_branches(
                recursion, *paired((rows, tuple(x / hyperparameters["lengthscale"] for x in (x1, x2))))
            )
        else:
            recursion, run = replace(recursion, needs_exact_angles=True), PlainRunner()
            sides = [paired(recursion.solve_rows(x, hyperparameters, run)[0]) for x in ([x1] if x1 is x2 else [x1, x2])]
            values = _of_layers(recursion, sides[0], sides[-1], run)
    return values[..., 0, 0] if diag else values


def _of_layers(recursion: Recursion, left: Rows, right: Rows, run: PlainRunner) -> Tensor:
    _check_memory(recursion.cost, left.like, right.like)
    angles = _angles(recursion, left.embedding, right.embedding)
    source = None if left.source is None or right.source is None else _angles(recursion, left.source, right.source)
    values = recursion.values(
        recursion.start(angles, source)._replace(plain=run), left.terms, as_columns(right.terms), run
    )
    _refuse_where_undefined(run, left.embedding, right.embedding, angles, biased=recursion.input.biased)
    return values


def _of_branches(recursion: SpatialRecursion, rows: Sequence[SpatialRows], inputs: Sequence[Tensor]) -> Tensor:
    """For a network with no positions, in which several layers read the inputs."""
    _check_memory(recursion.cost, *inputs)
    values, one = recursion.entries(rows[0], rows[1], run := PlainRunner()), inputs[0].new_ones(())
    # A branch that reads only some of the features has its cusps where those are equal.
    for features in {node.features for node in recursion.nodes if type(node) is Input}:
        left, right = (embed(x[..., features], one, one if recursion.biased else None) for x in inputs)
        angles = exact_angles(*detached((left, right)), biased=recursion.biased, homogeneous=True)
        _refuse_where_undefined(run, left, right, angles, biased=recursion.biased)
    return values


def _check_memory(cost: int, left: Tensor, right: Tensor) -> None:
    """For the entries between these two sets of rows."""
    entries = torch.broadcast_shapes(left[..., :1].shape, right[..., :1].mT.shape).numel()
    needed = _NUMBERS_FOR_AN_ENTRY * entries * cost * left.element_size()
    require_memory(needed, left.device, f"A higher derivative of {entries} kernel values", "Take fewer rows at a time.")


def _refuse_where_undefined(
    run: PlainRunner, left: Embedding, right: Embedding, angles: Angles, *, biased: bool
) -> None:
    """After an evaluation, in which the runner has seen whether there is a cusp."""
    if run.has_cusp:
        _refuse_parting(left, right, angles)
    for side in () if biased else (left, right):
        directions = side.direction[side.offset[..., 0] > 0]
        _Unmoved.apply(_AT_ZERO, directions, torch.zeros_like(directions))


def _angles(recursion: Recursion, left: Embedding, right: Embedding) -> Angles:
    exact, formula = recursion.angles(*detached((left, right))), rough_angles(left, right).versine
    coversine = None if exact.coversine is None else with_value(2 - formula, exact.coversine)
    return exact._replace(versine=with_value(formula, exact.versine), coversine=coversine)


def _refuse_parting(left: Embedding, right: Embedding, angles: Angles) -> None:
    """Tied rows may move together, as those of a Gram matrix's diagonal do, or any under a hyperparameter."""
    is_tied = angles.versine == 0
    pairs = (is_tied if angles.coversine is None else is_tied | (angles.coversine == 0)).nonzero()
    one, two = gather_pairs(left, right, pairs, is_tied.shape[:-2])
    chord = torch.where(is_tied[pairs.unbind(-1)].unsqueeze(-1), one.direction, -one.direction) - two.direction
    _Unmoved.apply(_AT_A_CUSP, chord, torch.cat([each.vector / each.norm.detach() for each in (one, two)], dim=-1))


class _Unmoved(torch.autograd.Function):
    """Raises if a forward-mode derivative moves any row of ``watched`` by more than a rounding of ``scale``'s move."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, watched: Tensor, scale: Tensor) -> Tensor:
        return watched.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[str, Tensor, Tensor], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def jvp(ctx: Any, _: None, watched: Tensor, scale: Tensor) -> Tensor:
        rounding = torch.finfo(watched.dtype).eps ** 0.75 * scale.abs().sum(-1, keepdim=True)
        _RaiseIfAny.apply(watched.abs() > rounding, ctx.message)
        return watched.new_zeros(())


class _RaiseIfAny(torch.autograd.Function):
    """Takes a condition out of any number of ``vmap`` levels. In torch 2.5 an operator's own rule fails with two."""

    @staticmethod
    def forward(condition: Tensor, message: str) -> Tensor:
        return _raise_if_any(condition, message)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, condition: Tensor, message: str) -> tuple[Tensor, None]:
        return _RaiseIfAny.apply(condition, message), None


@torch.library.custom_op("gp_deker::raise_if_any", mutates_args=())
def _raise_if_any(condition: Tensor, message: str) -> Tensor:
    """Under ``hessian(..., vectorize=True)``, only an operator may look at values."""
    if condition.any():
        raise RuntimeError(message)
    return condition.any()
