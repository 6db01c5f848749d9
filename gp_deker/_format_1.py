"""Pickles of format 1 name private classes that have since moved or changed. This module alone knows the old names.

A class that has only moved is listed under its old name. One whose state has changed is listed with a function from
the old attributes to today's.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import families
from ._dependencies.lazy_kernels import lazy_matrix
from ._engine.matrix_free import MatrixFreeOperator
from ._numerics.angles import Embedding
from ._numerics.pair import GaussianPair
from ._posterior import CholeskyPosterior, InducingPosterior, IterativePosterior, LeftOut
from ._recursions.deker import DataTerms, UpdateTerms, deker_recursion
from ._recursions.network import Architecture
from ._recursions.network_layers import ActivationTerms, ResidualTerms, SumTerms
from ._recursions.recursion import LayerTerms, Recursion, Rows
from .estimators._member import JITTER_TRIES
from .estimators._model import RowNoiseLikelihood
from .estimators._standardizer import Standardizer
from .estimators._variance_scale import VarianceScale

_Old = SimpleNamespace
_Attributes = dict[str, Any]


def register_old_names() -> None:
    """Unpickling imports the package before any module in it, and then finds these."""
    old_names: dict[str, dict[str, type]] = {
        "_recursions.pair": {"GaussianPair": GaussianPair},
        "_recursions.network": {"NetworkRecursion": _Old},
        "_recursions.deker": {"DEKERRecursion": _Old},
        "_engine.operator": {"MatrixFreeOperator": _upgraded(MatrixFreeOperator, _operator), "_Plan": _Old},
        "estimators._calibration": {"VarianceScale": _upgraded(VarianceScale, _variance_scale)},
        "estimators._table": {"Standardizer": Standardizer},
        "estimators._model": {"RepeatedRowsLikelihood": RowNoiseLikelihood},
        "estimators._posteriors": {
            "ExactPosterior": _upgraded(CholeskyPosterior, _exact_posterior),
            "MatrixFreePosterior": _upgraded(IterativePosterior, _matrix_free_posterior),
            "SparsePosterior": _upgraded(InducingPosterior, _sparse_posterior),
            "LeftOut": LeftOut,
        },
    }
    for module, names in old_names.items():
        name = f"{__package__}.{module}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


def _upgraded(kind: type, upgrade: Callable[[_Old], _Attributes]) -> type:
    def set_state(self: object, state: _Attributes) -> None:
        vars(self).update(upgrade(_Old(**state)))
        self.__class__ = kind

    return type(kind.__name__, (kind,), {"__setstate__": set_state})


def _variance_scale(old: _Old) -> _Attributes:
    return vars(VarianceScale(old.places, old.squares, old.local_share, old.correction))


def _matrix_free_posterior(old: _Old) -> _Attributes:
    covariance = lazy_matrix(old._kernel, old.centers, old.centers).add_diagonal(old._noise)
    return {"_weights": old.weights, "_covariance": covariance}


def _exact_posterior(old: _Old) -> _Attributes:
    return {**_matrix_free_posterior(old), "_jitter_tries": JITTER_TRIES}


def _sparse_posterior(old: _Old) -> _Attributes:
    roots = {"_inducing_root": old._inducing_root, "_precision_root": old._precision_root}
    return {"_weights": old.weights, **roots}


def _operator(old: _Old) -> _Attributes:
    """A matrix-free kernel matrix, by itself or in the caches of a model that has predicted."""
    structure = old._plan.recursion
    left = _rows(structure, old._plan.group_sizes, old._left)
    right = left if old._symmetric else _rows(structure, old._plan.group_sizes, old._right)
    operator = MatrixFreeOperator.between(_recursion(structure), left, right, old._plan.choose_runner)
    return vars(operator.mul(old._scale))


def _recursion(old: _Old) -> Recursion:
    if hasattr(old, "family"):
        return deker_recursion(old.family, old.data_map, old.depth, old.biased)
    train: Any = {"nngp": None, "ntk": "all", "readout": "readout"}[old.output]
    return Architecture(old.activation, old.depth, old.residual, old.biased, old.injected, train).recursion()


def _rows(structure: _Old, group_sizes: tuple[int, ...], flat: tuple[Tensor, ...]) -> Rows:
    stream = iter(flat)
    embedding, source, (std, *stays_zero), *groups = ([next(stream) for _ in range(size)] for size in group_sizes)
    layers: list[Any]
    if hasattr(structure, "family"):
        kind = families._ReLUTerms if structure.family._homogeneous else families._MomentTerms
        integrate = partial(structure.family._integrate, derivative=False)
        updates = [UpdateTerms(group[0], kind(*group[1:]), integrate(group[0])) for group in groups[1:]]
        layers = [DataTerms(*groups[0]), *updates] if updates else []
    else:
        layers = [_network_terms(structure, group) for group in groups]
    settled = layers.pop() if structure.depth == float("inf") else None
    terms = LayerTerms(tuple(layers), settled, std, stays_zero[0] if stays_zero else None)
    return Rows(Embedding(*embedding), Embedding(*source) if source else None, terms)


def _network_terms(structure: _Old, terms: list[Tensor]) -> Any:
    """From ``([std, rms], weights, [bias or input], [skip])``. The last three are relative to the layer's std."""
    activation = None
    if not structure.activation._homogeneous:
        integrals = structure.activation._integrate(terms[0], derivative=structure.output == "ntk")
        activation = ActivationTerms(terms.pop(0), terms.pop(0), integrals)
    skip = terms.pop() if structure.residual else None
    branch = torch.hypot(*terms) if len(terms) == 2 else terms[0]
    serial = activation, SumTerms(terms[0] / branch, terms[1] / branch) if len(terms) == 2 else None
    return serial if skip is None else ResidualTerms(serial, SumTerms(branch, skip))
