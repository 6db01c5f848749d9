"""What regression and classification each make of a network's outputs."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode

from .._jacobians.batches import Batch
from .curvature import Curvature, Projected
from .network import TrainedNetwork


class Regression:
    """Gaussian noise, independent between the outputs."""

    @staticmethod
    def check_module(network: TrainedNetwork, x: Batch) -> None:
        """Any outputs will do."""

    @staticmethod
    def targets(y: Tensor, output_shape: torch.Size) -> Tensor:
        """``rows x outputs``."""
        if [size for size in y.shape[1:] if size != 1] != [size for size in output_shape if size != 1]:
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but the outputs have {(len(y), *output_shape)}. Pass one target a row "
                'for each output or, for labels, use "classification".'
            )
        return y.reshape(len(y), -1).double()


class Classification:
    """A softmax of the logits. A single logit is that of class 1 against class 0."""

    @staticmethod
    def check_module(network: TrainedNetwork, x: Batch) -> None:
        with _Squashed() as squashed:
            outputs = network.linearization(network.prepared(x))
        if sum(size > 1 for size in outputs.shape[1:]) > 1:
            raise ValueError(
                f"A classifier must give rows x classes, but gives {tuple(outputs.shape[1:])} for a row. Pool over the "
                "positions, or make each a row."
            )
        flat = outputs.reshape(len(outputs), -1)
        is_on_simplex = flat.size(1) > 1 and flat.min() >= 0 and (flat.sum(1) - 1).abs().max() < 1e-5
        if is_on_simplex or any(each.data_ptr() == outputs.data_ptr() for each in squashed.results):
            raise ValueError(
                "The module gives probabilities, and the logits are needed. Take the softmax or the sigmoid off its "
                "end, as module[:-1] does for a Sequential."
            )

    @staticmethod
    def targets(y: Tensor, output_shape: torch.Size) -> Tensor:
        """A label for each row."""
        classes = max(2, output_shape.numel())
        if y.numel() != len(y):
            raise ValueError(
                f"y must have one label for each row; got shape {tuple(y.shape)}. For one-hot rows, pass y.argmax(1)."
            )
        labels = y.flatten().long()
        if (wrong := (labels != y.flatten()) | (labels < 0) | (labels >= classes)).any():
            raise ValueError(
                f"The module has {classes} classes, so the labels must be whole numbers from 0 to {classes - 1}; got "
                f'{y.flatten()[wrong][0].item()}. Renumber them or, for a quantity, use "regression".'
            )
        return labels


Likelihood: TypeAlias = type[Regression] | type[Classification]


def log_probabilities(logits: Tensor, variances: Tensor | None = None) -> Tensor:
    """``... x classes``, averaged over Gaussian logits by the probit approximation.

    :param variances: From :func:`logit_variances`.
    """
    if logits.size(-1) > 1:
        logits = logits - logits.mean(-1, keepdim=True)
    if variances is not None:
        logits = logits * (1 + math.pi / 8 * variances).rsqrt()
    return (logits if logits.size(-1) > 1 else torch.cat([torch.zeros_like(logits), logits], -1)).log_softmax(-1)


def logit_variances(curvature: Curvature, projection: Projected, precisions: Tensor) -> Tensor:
    """What all the logits share never shrinks with more data, and changes no probability. So it is left out."""
    return curvature.variances(projection.centred() if projection.remainder.size(1) > 1 else projection, precisions)


def residuals(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-likelihood's gradient in the logits."""
    probabilities = log_probabilities(logits).exp()
    return (one_hot(labels, probabilities.size(1)) - probabilities)[:, -logits.size(1) :]


def curvature_root(logits: Tensor) -> Tensor:
    """``Rᵀ``, as ``rows x (classes - 1) x logits``, where ``RRᵀ = diag(p) - ppᵀ``.

    It is Cholesky's factor. Its row k sets class k against the later ones, and logarithms keep the tiny entries.
    """
    own = log_probabilities(logits)
    from_here = own.flip(-1).logcumsumexp(-1).flip(-1)
    later = from_here[:, 1:]
    contrasts = torch.eye(own.size(1)).to(own)[:-1] - (own.unsqueeze(1) - later.unsqueeze(2)).exp().triu(1)
    sizes = ((own[:, :-1] + later - from_here[:, :-1]) / 2).exp()
    return (sizes.unsqueeze(2) * contrasts)[..., -logits.size(1) :]


class _Squashed(TorchFunctionMode):
    """Keeps the results of softmaxes and sigmoids."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "").rstrip("_") in ("softmax", "sigmoid", "special_expit"):
            self.results.append(result)
        return result
