"""Cases with laplace-torch's results. ``python -m tests.laplace.peer`` writes them, and needs that package."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FILE = Path(__file__).with_suffix(".json")
PRECISION, NOISE = 0.7, 0.09


def scrambled(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().sin().view(shape)


def case(likelihood):
    net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)).double()
    nn.utils.vector_to_parameters(scrambled(60), net.parameters())
    x, y = scrambled(14, 2, 6), scrambled(10, 3)
    return net, x[:10], y if likelihood == "regression" else y.argmax(1), x[10:]


def covariances_by_peer(likelihood):
    from laplace import Laplace

    net, x, y, x_new = case(likelihood)
    options = {"sigma_noise": NOISE**0.5} if likelihood == "regression" else {}
    fitted = Laplace(net, likelihood, "all", "full", prior_precision=PRECISION, **options)
    fitted.fit(DataLoader(TensorDataset(x, y), 4))
    return fitted.functional_variance(fitted.backend.jacobians(x_new)[0]).tolist()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    FILE.write_text(json.dumps({each: covariances_by_peer(each) for each in ("regression", "classification")}) + "\n")
