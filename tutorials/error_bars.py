"""
Error bars for a trained network
================================

LinearizedLaplace on a regression with a gap in its data, and on a classifier whose images drift from those it knows.
"""

import argparse

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn

from gp_deker import LinearizedLaplace
from gp_deker.metrics import coverage

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--quick", action="store_true", help="little training, to check that the script runs")
parser.add_argument("--output", default="error_bars.png", help="where to save the picture")
options, _ = parser.parse_known_args()
torch.manual_seed(0)


def train(net: nn.Module, loss: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    for _ in range(10 if options.quick else 600):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()


# %%
# The training inputs leave a gap in the middle, and the test inputs reach beyond both ends.
x, x_test = torch.cat([2 * torch.rand(40, 1) - 3, 2 * torch.rand(40, 1) + 1]), torch.linspace(-4, 4, 400)[:, None]
y, y_test = ((2 * each).sin() + 0.3 * each + 0.15 * torch.randn_like(each) for each in (x, x_test))
net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
train(net, nn.MSELoss(), x, y)

# %%
# The network stays the prediction, and gets a spread.
laplace = LinearizedLaplace(net, "regression").fit(x, y)
prediction, draws = laplace.predict(x_test), laplace.sample(x_test, 5)[..., 0].T
mean, std = prediction.mean[:, 0], prediction.stddev[:, 0]
noise_alone = mean, (net(x) - y).detach().std().expand(len(x_test))
print(f"95% intervals cover {coverage(prediction, y_test[:, 0]):.0%} of the test targets.")
print(f"Those from the training error alone cover {coverage(noise_alone, y_test[:, 0]):.0%}.")

# %%
# A small CNN learns scikit-learn's digits. Some held-out images choose its prior.
digits, order = load_digits(), torch.randperm(1797)
images, labels = torch.tensor(digits.images / 16).float()[order, None], torch.tensor(digits.target)[order]
sizes = [30, 20, 20, 1727] if options.quick else [600, 400, 797, 0]
training, held_out, (images, labels), _ = zip(images.split(sizes), labels.split(sizes), strict=True)
cnn = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
train(cnn, nn.CrossEntropyLoss(), *training)
laplace = LinearizedLaplace(cnn, "classification").fit(*training, held_out=held_out)
print(laplace)

# %%
# The test images are turned further and further.
angles, rows = torch.arange(0.0, 91, 30 if options.quick else 10), []
for angle in angles.deg2rad():
    turn = torch.tensor([[angle.cos(), -angle.sin(), 0], [angle.sin(), angle.cos(), 0]]).expand(len(images), 2, 3)
    grid = nn.functional.affine_grid(turn, list(images.shape), align_corners=False)
    turned = nn.functional.grid_sample(images, grid, align_corners=False)
    own, ours = cnn(turned).detach().softmax(1), laplace.predict_proba(turned)
    rows.append([each.mean().item() for each in (own.amax(1), ours.amax(1), (ours.argmax(1) == labels).float())])

_, (left, right) = pyplot.subplots(1, 2, figsize=(9.5, 3.4), layout="constrained")
left.fill_between(x_test[:, 0], mean - 1.96 * std, mean + 1.96 * std, alpha=0.2, label="95% interval")
left.plot(x_test, draws, "C0", linewidth=0.5)
left.plot(x_test, mean, "C0", label="network, and 5 draws")
left.plot(x_test, y_test, ".", color="0.6", markersize=2, label="test")
left.plot(x, y, "k.", markersize=4, label="training")
left.set(xlabel="input", ylabel="target")
left.legend(fontsize="small")
right.plot(angles, rows, marker=".", label=["the network's confidence", "with LinearizedLaplace", "accuracy"])
right.set(xlabel="degrees that the digits are turned", ylim=(0, 1.02))
right.legend(fontsize="small")
pyplot.savefig(options.output, dpi=110)
print(f"Saved {options.output}")
