"""Whether intervals cover what they claim."""

from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..metrics import Prediction, coverage
from ._text import keep_as_written


def plot_reliability(
    prediction: Prediction,
    y: ArrayLike | Tensor,
    *,
    quantiles: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how much of ``y`` central intervals cover against their level. Below the diagonal is overconfident.

    With ``classes``, draw a classifier's accuracy against its confidence, in eight bins of equal size.

    :param prediction: A distribution with the observation noise, ``(mean, std)``, or the predictions for
        ``quantiles``. Batches are pooled.
    :param y: The targets.
    :param quantiles: The probabilities, if ``prediction`` is what ``predict_quantiles`` returns for them.
    :param classes: The labels, if ``prediction`` is what ``predict_proba`` returns for them.
    :param label: The curve's name in the legend.
    :param ax: The axes of an earlier call, to compare several predictions.

    Example::

        ax = plot_reliability(model.likelihood(model(x_test)), y_test, label="NNGP")
    """
    if classes is None:
        levels, shares = _coverages(prediction, y, quantiles)
        names = {"xlabel": "level of the interval", "ylabel": "share of targets covered"}
    else:
        levels, shares = _accuracies(np.asarray(prediction), np.asarray(y), np.asarray(classes))
        names = {"xlabel": "confidence", "ylabel": "accuracy"}
    if ax is None:
        ax = pyplot.subplots(figsize=(4, 4), layout="constrained")[1]
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    ax.plot(levels, shares, label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1), **names)
    if label is not None:
        keep_as_written(*ax.legend().get_texts())
    return ax


def _coverages(prediction: Prediction, y: ArrayLike | Tensor, quantiles: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    levels = np.linspace(0.01, 0.99, 99)
    if quantiles is not None:
        # The widest interval is that between the outermost quantiles.
        levels = levels[(levels <= 1 - 2 * max(np.min(quantiles), 1 - np.max(quantiles)) + 1e-12) | (levels == 0.01)]
    covered = torch.as_tensor(coverage(prediction, y, levels, quantiles=quantiles)).numpy(force=True)
    return levels, covered.reshape(len(levels), -1).mean(-1)


def _accuracies(chances: NDArray[Any], y: NDArray[Any], classes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    if chances.shape != (y.size, classes.size) or not np.isin(y, classes).any():
        raise ValueError(
            f"Got probabilities of shape {chances.shape} for {y.size} labels and the classes {classes.tolist()}. Pass "
            "predict_proba(X), the labels of X, and the classifier's classes_."
        )
    confidence, is_right = chances.max(1), classes[chances.argmax(1)] == y.ravel()
    bins = np.array_split(confidence.argsort(), min(8, y.size))
    return np.array([confidence[each].mean() for each in bins]), np.array([is_right[each].mean() for each in bins])
