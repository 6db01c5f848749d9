"""
Which frequencies a network learns first
========================================

A coordinate network with and without Fourier features: what its NTK predicts of training, beside the trained networks.
"""

import argparse
import math

import gpytorch
import torch
from matplotlib import pyplot
from torch import nn

from gp_deker import GradientFlow, NTKernel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the script runs")
parser.add_argument("--output", default="fourier_features.png", help="where to save the picture")
options, _ = parser.parse_known_args()
width, members, last = (16, 2, 10) if options.quick else (1024, 8, 3000)
steps = torch.logspace(0, math.log10(last), 12).round().long().unique()
torch.manual_seed(0)

# %%
# The signal is the sum of three waves, and a network's task is to give it from the coordinate.
FREQUENCIES = 1, 3, 8
x = torch.linspace(-1, 1, 129)[:-1, None]
waves = torch.stack([(math.pi * each * x[:, 0]).sin() for each in FREQUENCIES])
y = waves.sum(0)


class CoordinateNetwork(nn.Module):
    def __init__(self, frequencies: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.pi * torch.arange(1, frequencies + 1))
        self.body = nn.Sequential(nn.Linear(2 * frequencies or 1, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.frequencies):
            angles = x * self.frequencies
            x = torch.cat([angles.sin(), angles.cos()], dim=-1)
        return self.body(x)


def trained_outputs(net: nn.Module, learning_rate: float) -> torch.Tensor:
    optimizer, outputs = torch.optim.SGD(net.parameters(), lr=learning_rate), []
    for step in range(1, last + 1):
        optimizer.zero_grad()
        (nn.functional.mse_loss(net(x)[:, 0], y) / 2).backward()
        optimizer.step()
        if step in steps:
            outputs.append(net(x)[:, 0].detach())
    return torch.stack(outputs)


# %%
# The kernel takes the module as it is written, features included.
class Model(gpytorch.models.ExactGP):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.covar_module = NTKernel.from_module(net, input_shape=(1,))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.covar_module(x))


def learned(outputs: torch.Tensor) -> torch.Tensor:
    """How much of each wave the outputs hold."""
    return outputs.float() @ waves.T / waves.square().sum(-1)


# %%
# Each network trains at half the learning rate at which its kernel says that it would diverge.
_, axes = pyplot.subplots(2, 2, figsize=(9, 5.6), sharey="row", layout="constrained")
for (top, bottom), (title, frequencies) in zip(axes.T, {"Plain": 0, "With Fourier features": 10}.items(), strict=True):
    model = Model(CoordinateNetwork(frequencies))
    with torch.no_grad():
        learning_rate = len(x) / torch.linalg.eigvalsh(model.covar_module(x).to_dense())[-1].item()
        limit = GradientFlow(model, learning_rate=learning_rate, noise=0.0)(x, steps=steps).mean
    trained = torch.stack([trained_outputs(CoordinateNetwork(frequencies), learning_rate) for _ in range(members)])
    gap = (learned(limit) - learned(trained.mean(0))).abs().max()
    print(f"{title}: the prediction is within {gap:.1%} of each wave")
    for color, frequency in enumerate(FREQUENCIES):
        top.plot(steps, learned(limit)[:, color], f"C{color}", label=f"frequency {frequency}")
        top.plot(steps, learned(trained.mean(0))[:, color], f"C{color}o", markersize=4)
    top.set(title=title, xscale="log", xlabel="steps")
    bottom.plot(x, y, color="0.8", linewidth=4, label="signal")
    bottom.plot(x, limit[-1], "k", linewidth=1, label="NTK")
    bottom.plot(x[::2], trained[0, -1, ::2], "C3.", markersize=4, label="one network")
    bottom.set(xlabel="coordinate")
axes[0, 0].set(ylabel="fraction learned")
axes[0, 1].legend(title="lines: NTK, dots: networks", fontsize="small", title_fontsize="small")
axes[1, 0].set(ylabel=f"after {last} steps")
axes[1, 0].legend(fontsize="small")
pyplot.savefig(options.output, dpi=110)
print(f"Saved {options.output}")
