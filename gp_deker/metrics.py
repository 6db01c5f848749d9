"""Scores of predictions, point by point.

Each takes the targets and either a distribution from GPyTorch or ``LinearizedLaplace``, noise included, or the
``(mean, std)`` that ``predict(X, return_std=True)`` returns. It averages over the points and keeps any batch dimensions
or outputs. The result is a tensor for a distribution, and otherwise a float or an array. With ``quantiles=``,
:func:`crps` and :func:`coverage` take what ``predict_quantiles`` returns for those.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from numpy.typing import ArrayLike
from scipy.interpolate import make_interp_spline
from scipy.stats import norm
from torch import Tensor
from torch.distributions import MultivariateNormal as Gaussian
from torch.distributions import Normal

from ._support.checks import check_finite, check_quantiles, deviations_of_interval
from ._support.model_checks import check_targets

__all__ = ["coverage", "crps", "log_likelihood"]

Prediction: TypeAlias = Gaussian | tuple[ArrayLike, ArrayLike] | ArrayLike


def log_likelihood(prediction: Prediction, y: ArrayLike | Tensor) -> Any:
    """The mean log density of the targets. Higher is better.

    :param prediction: A distribution with the observation noise, or ``(mean, std)``.
    :param y: The targets.

    Example::

        score = log_likelihood(model.likelihood(model(x_test)), y_test)
    """
    mean, std, targets = _read(prediction, y)
    # GPyTorch's own would floor the variances of a distribution in small units.
    return _like(prediction, Normal(0.0, 1.0).log_prob((targets - mean) / std).mean(-1) - std.log().mean(-1))


def crps(prediction: Prediction, y: ArrayLike | Tensor, *, quantiles: ArrayLike | None = None) -> Any:
    """The mean continuous ranked probability score, in the targets' units. Lower is better.

    From quantiles it is twice their pinball loss, where each stands for the probabilities that are nearest to it.

    :param prediction: A distribution with the observation noise, or ``(mean, std)``.
    :param y: The targets.
    :param quantiles: The probabilities, if ``prediction`` is what ``predict_quantiles`` returns for them.

    Example::

        score = crps(model.likelihood(model(x_test)), y_test)
    """
    if quantiles is not None:
        levels, values, observed = _read_quantiles(prediction, y, quantiles)
        shares = np.diff(np.concatenate([[0], (levels[1:] + levels[:-1]) / 2, [1]]))
        errors = observed[..., None] - values
        return (2 * errors * (levels - (errors < 0)) @ shares).mean(0)
    mean, std, targets = _read(prediction, y)
    z = (targets - mean) / std
    scores = z * torch.erf(z / math.sqrt(2)) + (math.sqrt(2) * torch.exp(-z.square() / 2) - 1) / math.sqrt(math.pi)
    return _like(prediction, (std * scores).mean(-1))


def coverage(
    prediction: Prediction, y: ArrayLike | Tensor, level: ArrayLike = 0.95, *, quantiles: ArrayLike | None = None
) -> Any:
    """The fraction of targets inside each level's central interval. Several levels become the first dimension.

    :param prediction: A distribution with the observation noise, or ``(mean, std)``.
    :param y: The targets.
    :param level: The probability that the interval should hold, or a list of those.
    :param quantiles: The probabilities, if ``prediction`` is what ``predict_quantiles`` returns for them.

    Example::

        shares = coverage(model.likelihood(model(x_test)), y_test, level=[0.5, 0.95])
    """
    if quantiles is not None:
        return _coverage_of_quantiles(*_read_quantiles(prediction, y, quantiles), deviations_of_interval(level))
    # GPyTorch's `quantile_coverage_error` drops the sign, which tells too wide from too narrow.
    mean, std, targets = _read(prediction, y)
    distance = ((targets - mean) / std).abs()
    reach = torch.as_tensor(deviations_of_interval(level)).to(distance)
    inside = distance <= reach.view(*reach.shape, *[1] * distance.dim())
    return _like(prediction, inside.to(distance.dtype).mean(-1))


def _coverage_of_quantiles(levels: Any, values: Any, observed: Any, reach: Any) -> Any:
    known = norm.ppf(levels)
    if np.max(reach) > min(-known[0], known[-1]) + 1e-9:
        raise ValueError(
            f"The interval needs the quantiles {norm.cdf(-np.max(reach)):g} and {norm.cdf(np.max(reach)):g}, but those "
            f"given run from {levels[0]:g} to {levels[-1]:g}. Predict those too, or lower the level."
        )
    # Between the given ones, quantiles are taken to run as a Gaussian's do.
    quantile = make_interp_spline(known, np.moveaxis(values, -1, 0), k=1)
    return ((quantile(-reach) <= observed) & (observed <= quantile(reach))).mean(np.ndim(reach))


def _read_quantiles(prediction: Any, y: Any, quantiles: ArrayLike) -> tuple[Any, Any, Any]:
    """The probabilities in rising order, the predictions for them along the last axis, and the targets."""
    levels, values, targets = np.atleast_1d(check_quantiles(quantiles)), _tensor(prediction), _tensor(y)
    if not targets.dim() or not targets.numel() or values.shape != (*targets.shape, len(levels)):
        raise ValueError(
            f"prediction has shape {tuple(values.shape)}, for y of shape {tuple(targets.shape)} and {len(levels)} "
            "quantiles. Pass a row of quantiles for each target."
        )
    check_finite("y", targets)
    check_finite("prediction", values)
    levels, order = np.unique(levels, return_index=True)
    return levels, values.numpy(force=True)[..., order], targets.numpy(force=True)


def _read(prediction: Prediction, y: ArrayLike | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Means, deviations and targets, with the points last."""
    if isinstance(prediction, MultivariateNormal):
        mean, variance = prediction.mean, prediction.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        multitask = isinstance(prediction, MultitaskMultivariateNormal)
        std = prediction.stddev if multitask else variance.expand_as(mean).sqrt()
    elif isinstance(prediction, Gaussian) and prediction.mean.dim() == 2:
        multitask = _tensor(y).dim() > 1 or prediction.mean.size(1) > 1
        mean, std = (each if multitask else each[:, 0] for each in (prediction.mean, prediction.stddev))
    elif isinstance(prediction, tuple | list) and len(prediction) == 2:
        (mean, std), multitask = map(_tensor, prediction), False
    else:
        raise TypeError(
            f"prediction must be a MultivariateNormal or (mean, std); got a {type(prediction).__name__}. Use "
            "predict(X, return_std=True), or say which quantiles these are with quantiles=."
        )
    targets = _tensor(y).to(mean)
    if mean.shape != std.shape or not mean.dim() or not mean.numel():
        raise ValueError(
            f"mean and std have shapes {tuple(mean.shape)} and {tuple(std.shape)}. Pass one of each a point."
        )
    check_targets("y", targets, mean.shape, event_rank=1 + multitask)
    for name, values in (("y", targets), ("mean", mean), ("std", std)):
        check_finite(name, values)
    if not (std > 0).all():
        raise ValueError(f"std must be positive, but goes down to {std.min():g}. Include the observation noise.")
    return (mean.mT, std.mT, targets.mT) if multitask else (mean, std, targets)


def _tensor(values: ArrayLike | Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.tensor(np.array(values, dtype=np.float64))


def _like(prediction: Prediction, score: Tensor) -> Any:
    return score if isinstance(prediction, Gaussian) else score.detach().cpu().numpy()[()]
