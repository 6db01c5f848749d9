"""Matrix-free kernel matrices, by themselves or in the caches of a model that has predicted.

They hold row terms and no hyperparameters, so a layer's ``pairs`` is all that is called, and ``rows`` must go on
giving the same tensors in the same order.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._engine.matrix_free import MatrixFreeOperator, OperatorPlan
from .._network.description import Description
from .._network.junctions import Sum
from .._network.pointwise import Scale
from .._network.spatial import Input
from .._network.weights import FirstWeights, StandardTangent, Weights
from .._numerics.records import flatten
from .._recursions.deker import deker_recursion
from .._recursions.graph import Graph, Vertex
from .._recursions.lowering import recursion_of
from .._recursions.positions.recursion import AnyRecursion, SpatialRecursion
from .stand_ins import becoming


def _has_bias(old: Any) -> bool:
    return old.variances.fields[1] is not None


# The layers of commit a5916a1.
Serial = becoming(Graph, lambda old: Graph.in_series(old.layers))
Residual = becoming(
    Graph, lambda old: Graph((Vertex(old.branch, (0,)), Vertex(Scale(old.weight), (0,)), Vertex(Sum(), (1, 2))))
)
ModuleGraph = becoming(Graph, lambda old: Graph(tuple(Vertex(v.fields[0] or Sum(), v.fields[1]) for v in old.vertices)))
ModuleInput = becoming(FirstWeights, lambda old: FirstWeights("weight_variance", _has_bias(old), False, old.trained))
ModuleDense = becoming(Weights, lambda old: Weights(_has_bias(old), trained=old.trained))
ModuleTangent = becoming(StandardTangent, lambda old: StandardTangent(0, _has_bias(old), old.fan_in, old.trains_bias))
WithPositions = becoming(
    SpatialRecursion, lambda old: SpatialRecursion(old.nodes, old.needs_exact_angles, old.progress)
)


def plan(recursion: AnyRecursion, choose_runner: "partial[Any]") -> OperatorPlan:
    """Any row and any hyperparameters with a fixed point show which terms there are."""
    inputs = [node for node in getattr(recursion, "nodes", ()) if isinstance(node, Input)]
    row = torch.ones(1, 1 + max((max(each.features) for each in inputs), default=0))
    values = {"lengthscale": 1, "regularization": 9, "weight_variance": 0.01, "bias_variance": 1, "input_variance": 1}
    kernel = SimpleNamespace(_recursion=recursion, evaluation=choose_runner.args[0])
    return OperatorPlan(kernel, row, {name: row.new_full((1, 1), value) for name, value in values.items()})


def first_operator(old: Any) -> MatrixFreeOperator:
    """Of commit 9935424, which had other terms."""
    made = old._plan.recursion
    if hasattr(made, "family"):
        recursion: AnyRecursion = deker_recursion(made.family, made.data_map, made.depth, made.biased)
    else:
        structure, train = (made.activation, made.depth, made.residual), {"nngp": None, "ntk": "all"}
        description = Description.fully_connected(*structure, biased=made.biased, injected=made.injected)
        recursion = recursion_of(description, train.get(made.output, "readout"), False)
    sides = [old._left] if old._symmetric else [old._left, old._right]
    terms = [term for side in sides for term in _first_terms(made, old._plan.group_sizes, side)]
    return MatrixFreeOperator(old._scale, *terms, plan=plan(recursion, old._plan.choose_runner))


def _first_terms(made: Any, group_sizes: Sequence[int], flat: Sequence[Tensor]) -> list[Tensor]:
    stream = iter(flat)
    embedding, source, output, *groups = (tuple(next(stream) for _ in range(size)) for size in group_sizes)
    if hasattr(made, "family"):
        layers = [*groups[:1], *((each, made.family._integrate(each[0], derivative=False)) for each in groups[1:])]
    else:
        layers = [_first_layer_terms(made, list(each)) for each in groups]
    return flatten((embedding, source, *(layers if made.depth else ()), output))


def _first_layer_terms(made: Any, terms: list[Tensor]) -> tuple[Any, ...]:
    """From ``([std, rms], weights, [bias or input], [skip])``. The last three are relative to the layer's std."""
    activation = None
    if not made.activation._homogeneous:
        std, rms, *terms = terms
        activation = std, rms, made.activation._integrate(std, derivative=made.output == "ntk")
    skip = terms.pop() if made.residual else None
    branch = torch.hypot(*terms) if len(terms) == 2 else terms[0]
    added = (terms[0] / branch, terms[1] / branch) if len(terms) == 2 else None
    return activation, added, None if skip is None else (branch, skip)
