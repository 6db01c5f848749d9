import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from gp_deker import GradientFlow, NTKernel
from gp_deker.plotting import plot_bands, plot_losses

from .support import GP


@pytest.fixture
def flow():
    return GradientFlow(GP(torch.randn(5, 1), torch.randn(5), NTKernel()))


def test_bands_show_the_distribution_in_order(flow):
    x, axes = torch.tensor([1.0, -1, 0]), Figure().subplots(1, 2)
    result, ensemble = flow(x, torch.tensor([0.0, 5])), torch.randn(2, 4, 3)
    assert plot_bands(x, result, ensemble=ensemble, titles=["a", "b"], axes=axes) == list(axes)
    *members, mean = axes[1].lines
    np.testing.assert_allclose(mean.get_xydata(), torch.stack([x, result.mean[1].detach()], -1)[[1, 2, 0]])
    np.testing.assert_allclose([line.get_ydata() for line in members], ensemble[1][:, [1, 2, 0]])
    top = axes[1].collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((result.mean + 1.96 * result.stddev)[1].max().item())
    with pytest.raises(ValueError, match="2 times"):
        plot_bands(x, result, axes=axes[0])
    with pytest.raises(ValueError, match="m positions"):
        plot_bands(x[:2], result)
    with pytest.raises(ValueError, match="2 x members x 3"):
        plot_bands(x, result, ensemble=ensemble[:1])


def test_loss_curves(flow):
    times, held_out, ax = torch.logspace(-1, 2, 5), (torch.randn(3, 1), torch.randn(3)), Figure().subplots()
    assert plot_losses(flow, times, held_out=held_out, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), flow.train_loss(times).detach())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), flow.test_loss(*held_out, times).detach())
