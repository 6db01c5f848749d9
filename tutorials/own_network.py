"""
Your own network under SGD
==========================

Your own MLP under torch.optim.SGD beside GradientFlow, and where the finite network leaves its limit.
"""

import argparse
from itertools import product

import gpytorch
import torch
from matplotlib import pyplot
from torch import nn

from gp_deker import GradientFlow, NTKernel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the script runs")
parser.add_argument("--output", default="own_network.png", help="where to save the picture")
options, _ = parser.parse_known_args()
widths, members, steps = ([16], 3, [1, 2, 5]) if options.quick else ([128, 512, 1024], 24, [2, 5, 20, 50, 200, 500])
LEARNING_RATE = 0.002
torch.manual_seed(0)
x, x_test = torch.randn(50, 4), torch.randn(200, 4)
y = x[:, 0].sin() + x[:, 1].abs()


# %%
# Nothing here knows of the limit: these are torch's own layers, initialisation and optimiser.
def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


def trained_outputs(net: nn.Module, momentum: float) -> torch.Tensor:
    optimizer, outputs = torch.optim.SGD(net.parameters(), lr=LEARNING_RATE, momentum=momentum), []
    for step in range(1, steps[-1] + 1):
        optimizer.zero_grad()
        (nn.functional.mse_loss(net(x)[:, 0], y) / 2).backward()
        optimizer.step()
        if step in steps:
            outputs.append(net(x_test)[:, 0].detach())
    return torch.stack(outputs)


# %%
# The limit needs only one untrained network.
class Model(gpytorch.models.ExactGP):
    def __init__(self, net: nn.Module) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.covar_module = NTKernel.from_module(net, input_shape=(4,))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.covar_module(x))


# %%
# Compare both at the test points.
_, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
print(f"After {steps} steps. The gap is in the mean, over the targets' deviation; the spread is over the flow's.")
for (color, width), momentum in product(enumerate(widths), (0.0, 0.8)):
    ensemble = torch.stack([trained_outputs(network(width), momentum) for _ in range(members)])
    flow = GradientFlow(Model(network(width)), learning_rate=LEARNING_RATE, noise=0.0, momentum=momentum)
    with torch.no_grad():
        limit = flow(x_test, steps=torch.tensor(steps))
        gap = (ensemble.mean(0) - limit.mean).square().mean(-1).sqrt() / y.std()
        spread = (ensemble.var(0).mean(-1) / limit.variance.mean(-1)).sqrt()
    label = f"width {width}, momentum {momentum:g}"
    print(f"{label:26} gap", *(f"{each:5.1%}" for each in gap), " spread", *(f"{each:4.2f}" for each in spread))
    for ax, values in zip(axes, (100 * gap, spread), strict=True):
        ax.plot(steps, values, color=f"C{color}", linestyle="--" if momentum else "-", marker=".", label=label)
axes[0].set(xscale="log", xlabel="steps", ylabel="gap in the mean, % of std(y)", ylim=0)
axes[1].set(xscale="log", xlabel="steps", ylabel="spread over the flow's")
axes[1].legend(fontsize="small")
pyplot.savefig(options.output, dpi=110)
print(f"Saved {options.output}")
