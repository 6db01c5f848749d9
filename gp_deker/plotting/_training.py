"""Predictions and losses during training."""

from collections.abc import Sequence

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor

from .._flow import GradientFlow
from ._text import keep_as_written


def plot_bands(
    positions: Tensor,
    distribution: MultivariateNormal,
    *,
    ensemble: Tensor | None = None,
    titles: Sequence[str] | None = None,
    label: str = "infinite width",
    color: str = "C0",
    axes: Axes | Sequence[Axes] | None = None,
) -> list[Axes]:
    """Draw the mean and 95% band at each of T times, one panel for each, and return the panels.

    :param positions: Where the m test points lie on the horizontal axis.
    :param distribution: ``flow(x, times)``, with or without the likelihood's noise.
    :param ensemble: Finite networks' outputs, ``T x members x m``, to draw over the bands.
    :param titles: One for each panel.
    :param label: The mean's name in a legend.
    :param color: Of the mean and the band.
    :param axes: T panels to draw on. By default a new row of them.

    Example::

        line = torch.linspace(-2, 2, 50).unsqueeze(-1) * torch.ones(3)
        axes = plot_bands(line[:, 0], GradientFlow(model)(line, torch.tensor([1.0, 100.0])), titles=["early", "late"])
    """
    mean = _array(torch.atleast_2d(distribution.mean))
    variance = distribution.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).expand_as(distribution.mean)
    half_width = 1.96 * _array(torch.atleast_2d(variance.sqrt()))
    if mean.ndim != 2 or positions.numel() != mean.shape[-1]:
        raise ValueError(
            f"distribution has shape {tuple(distribution.mean.shape)} and positions {tuple(positions.shape)}. Pass "
            "times x m values of one output, and m positions."
        )
    members = None if ensemble is None else _array(ensemble if ensemble.dim() == 3 else ensemble.unsqueeze(0))
    if members is not None and members.shape[::2] != mean.shape:
        raise ValueError(f"ensemble must be {len(mean)} x members x {mean.shape[1]}; got shape {members.shape}.")
    if axes is None:
        size = (3.2 * len(mean), 3)
        axes = list(pyplot.subplots(1, len(mean), figsize=size, sharey=True, squeeze=False, layout="constrained")[1][0])
    panels = [axes] if isinstance(axes, Axes) else list(axes)
    if len(panels) != len(mean) or (titles is not None and len(titles) != len(mean)):
        raise ValueError(f"distribution holds {len(mean)} times. Pass as many axes and titles, or leave them out.")

    order = _array(positions).ravel().argsort()
    across = _array(positions).ravel()[order]
    for time, panel in enumerate(panels):
        centre, reach = mean[time, order], half_width[time, order]
        panel.fill_between(across, centre - reach, centre + reach, color=color, alpha=0.25, linewidth=0)
        if members is not None:
            lines = panel.plot(across, members[time][:, order].T, color="0.2", alpha=0.25, linewidth=0.4)
            lines[0].set_label("finite networks")
        # The caller makes the legend, so here a dollar sign can only be escaped.
        panel.plot(across, centre, color=color, label=label.replace("$", r"\$"))
        if titles is not None:
            keep_as_written(panel.set_title(titles[time]))
    return panels


@torch.no_grad()
def plot_losses(
    flow: GradientFlow,
    t: Tensor | None = None,
    *,
    steps: Tensor | None = None,
    held_out: tuple[Tensor, Tensor] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the expected loss against the amount of training. Several outputs are averaged.

    :param flow: Gives the losses.
    :param t: A 1-D tensor of times.
    :param steps: In place of ``t``, a 1-D tensor of numbers of steps.
    :param held_out: ``(x, y)``, to draw their loss beside the training loss.
    :param ax: The axes to draw on. By default new ones.

    Example::

        ax = plot_losses(GradientFlow(model), torch.logspace(-1, 5, 30), held_out=(x_test, y_test))
    """
    curves = {"train": flow.train_loss(t, steps=steps)}
    if held_out is not None:
        curves["test"] = flow.test_loss(*held_out, t, steps=steps)
    amounts = _array(torch.as_tensor(steps if t is None else t)).ravel()
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    for name, losses in curves.items():
        ax.plot(amounts, _array(losses).reshape(len(amounts), -1).mean(-1), label=name)
    ax.set(xscale="log", yscale="log", xlabel="steps" if t is None else "training time t", ylabel="expected loss")
    ax.legend()
    return ax


def _array(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().double().numpy()
