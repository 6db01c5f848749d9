"""Every private name in a pickle of formats 1 to 3, and what is loaded in its place. No name is ever added here."""

import sys
from types import ModuleType
from typing import Any

from .. import activations, finite, kernels
from .. import estimators as public
from .._engine.matrix_free import MatrixFreeOperator, OperatorPlan
from .._flow import GradientFlow
from .._network.description import Description
from .._network.weights import FirstWeights
from .._recursions import deker, equilibrium
from .._recursions.positions.nodes import Chain, Mix
from .._recursions.recursion import Recursion
from .._recursions.ties import HoldTies
from .._saved import KINDS
from ..finite._features import RandomFeatures
from . import estimators, operators
from .kernels import description
from .stand_ins import Old, becoming


def _own(package: ModuleType, names: str) -> dict[str, type]:
    return {name: getattr(package, name) for name in names.split()}


def _unused(names: str) -> dict[str, type]:
    """Caches, and what a conversion only reads."""
    return dict.fromkeys(names.split(), Old)


# By module. A text is the word of a class in today's format.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "activations._elementwise": _own(activations, "Elementwise"),
    "activations._piecewise_linear": _own(activations, "Abs Identity LeakyReLU ReLU"),
    "activations._smooth": _own(activations, "Erf GELU Sigmoid Sin Tanh"),
    "_numerics.pair": _own(activations, "GaussianPair"),
    "_recursions.pair": _own(activations, "GaussianPair"),
    # Kernels, and what is made from them.
    "kernels._deker": _own(kernels, "DEKERKernel"),
    "kernels._empirical": _own(kernels, "EmpiricalNTKernel"),
    "kernels._network": _own(kernels, "NNGPKernel NTKernel"),
    "kernels._module": {"ModuleNNGPKernel": kernels.NNGPKernel, "ModuleNTKernel": kernels.NTKernel},
    "kernels._hyperparameter": _unused("_get _set"),
    "kernels._prediction": {"ExactPredictionStrategy": "prediction strategy"},
    "_modules.description": {
        "Description": becoming(Description, description),
        "Node": "node",
        "Input": "input",
        "Sum": "sum",
    }
    | {"Weights": "weights", "Pool": "pool", "Nonlinear": "activation", "Norm": "layer norm", "Scale": "scale"},
    "_modules.expression": {"Expression": "expression"},
    "_positions.axis": {"AxisMap": "axis map", "Links": Old},
    "_fitting": {"FitResult": "fit result"},
    "_flow": {"GradientFlow": GradientFlow},
    "_flow.eigenbasis": _unused("Decomposition"),
    "_flow.spectrum": {"Spectrum": "spectrum"},
    "_jacobians": _unused("Linearization"),
    "_recursions.inspection": {"FixedPointReport": "fixed-point report"},
    "finite._description": {"InputScaling": "input scaling"},
    "finite._features": {"RandomFeatures": RandomFeatures},
    "finite._linearized": _own(finite, "LinearizedNetwork"),
    "finite._module_layers": {"Matrix": "matrix", "Part": "part of a matrix"},
    "finite._module_network": {"ModuleNetwork": finite.Network},
    "finite._network": _own(finite, "Network"),
    # Estimators.
    "estimators._calibration": {"VarianceScale": estimators.FirstVarianceScale},
    "estimators._class_inputs": {"Preparation": "preparation"},
    "estimators._classifier": _own(public, "InfiniteWidthClassifier"),
    "estimators._encoding": {"Encoding": estimators.StandardizedEncoding, "Levels": "levels", "Quantity": "quantity"},
    "estimators._ensemble": {"Ensemble": "ensemble"},
    "estimators._images": {"ChannelStandardizer": "channel scaling", "Layout": "image layout"}
    | _own(public, "ImageWhitener"),
    "estimators._member": {"Member": "member", "Noise": "noise"},
    "estimators._model": {"TabularGP": "model", "_scatter_precision": Old}
    | dict.fromkeys(["RepeatedRowsLikelihood", "RowNoiseLikelihood"], "likelihood"),
    "estimators._one_hot": {"Calibration": "calibration", "OneHotRegression": "one-hot regression"},
    "estimators._posteriors": _own(estimators, "ExactPosterior MatrixFreePosterior SparsePosterior")
    | {"LeftOut": "left out"},
    "estimators._regressor": _own(public, "InfiniteWidthRegressor"),
    "estimators._repeats": {"MergedRows": "merged rows"},
    "estimators._standardizer": {"Standardizer": "scaling"},
    "estimators._table": {"Standardizer": "scaling"},
    "estimators._transform": {"PowerTransform": "power transform"},
    "estimators._variance_scale": {"VarianceScale": "variance scale"},
    "_posterior": {"CholeskyPosterior": "exact posterior", "IterativePosterior": "iterative posterior"}
    | {"InducingPosterior": "sparse posterior", "LeftOut": "left out"},
    "_solvers.conjugate_gradients": _unused("ConjugateGradients"),
    "_solvers.low_rank": _unused("LowRank"),
    # Matrix-free operators.
    "_engine.operator": {"MatrixFreeOperator": becoming(MatrixFreeOperator, operators.first_operator), "_Plan": Old},
    "_engine.matrix_free": {"MatrixFreeOperator": "matrix-free operator", "_UnstoredSum": "unstored sum"}
    | {"Plan": becoming(OperatorPlan, lambda old: operators.plan(old.recursion, old.choose_runner))},
    "_engine.policy": _unused("choose_runner"),
    "_numerics.angles": _unused("Embedding"),
    "_numerics.records": _unused("Layout"),
    "activations._base": _unused("Integrals"),
    "families": _unused("_MomentTerms _ReLUTerms"),
    "_recursions.deker": _own(deker, "Data Features Update") | _unused("DEKERRecursion DataTerms UpdateTerms"),
    "_recursions.equilibrium": _own(equilibrium, "Equilibrium SettledTangent"),
    "_recursions.recursion": {"Recursion": Recursion} | _unused("LayerTerms Rows"),
    "_recursions.network": _unused("NetworkRecursion"),
    "_recursions.network_layers": {"Input": FirstWeights, "Activate": "activation", "Dense": "weights"}
    | _own(operators, "Residual Serial")
    | _unused("ActivationTerms ResidualTerms SumTerms"),
    "_recursions.module_layers": {"HoldTies": HoldTies, "Multiply": "scale", "Normalize": "layer norm"}
    | {"Graph": operators.ModuleGraph, "StandardTangent": operators.ModuleTangent}
    | _own(operators, "ModuleDense ModuleInput")
    | _unused("OwnVariances StandardTerms Vertex"),
    "_positions.nodes": {"Pixels": "input", "Mix": Mix, "Chain": Chain, "ChainTerms": Old},
    "_positions.recursion": {"SpatialRecursion": operators.WithPositions, "SpatialRows": Old},
    "_positions.schedule": _unused("Group Move Pairs Pass Route Schedule"),
}


def register() -> None:
    """Unpickling imports the package first, and then finds these. A name that is still in use keeps its class."""
    for module, names in _OLD_NAMES.items():
        path = f"gp_deker.{module}"
        for name, kind in names.items():
            vars(sys.modules.setdefault(path, ModuleType(path))).setdefault(
                name, KINDS[kind] if isinstance(kind, str) else kind
            )
