"""LinearizedLaplace beside laplace-torch, temperature scaling and the bare network. It needs laplace-torch."""

import argparse
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from laplace import Laplace
from measure import describe_machine, medians, print_table
from results import mean_and_error
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from uci_data import load_split

from gp_deker import LinearizedLaplace

Pair = tuple[Tensor, Tensor]
Predictor = Callable[[Tensor], Distribution]
TIMED_ROWS, BATCH = 256, 64


class Problem(NamedTuple):
    net: nn.Sequential
    training: Pair
    held_out: Pair
    test: Pair
    likelihood: str
    #: The targets' deviation, so that log-likelihoods are in their own units.
    unit: float = 1.0


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, outputs))


def cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10))


def trained(net: nn.Sequential, rows: Pair, test: Pair, epochs: int, unit: float = 1.0) -> Problem:
    """On four fifths of the rows, by Adam with a light weight decay."""
    x, y = rows
    own, held_out = torch.randperm(len(x)).split([len(x) - len(x) // 5, len(x) // 5])
    optimizer = torch.optim.Adam(net.parameters(), weight_decay=1e-4)
    loss, likelihood = (mse_loss, "regression") if y.is_floating_point() else (cross_entropy, "classification")
    for _ in range(epochs):
        for batch in own[torch.randperm(len(own))].split(BATCH):
            optimizer.zero_grad()
            loss(net(x[batch]), y[batch]).backward()
            optimizer.step()
    return Problem(net.eval(), (x[own], y[own]), (x[held_out], y[held_out]), test, likelihood, unit)


def problem(name: str, seed: int, options: argparse.Namespace) -> Problem:
    torch.manual_seed(seed)
    if name == "digits":
        order, digits = torch.randperm(1797), load_digits()
        x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
        return trained(mlp(64, 10), (x[:1100], y[:1100]), (x[1100:], y[1100:]), epochs=200)
    if name == "images":
        data = np.load(options.images)
        rows, test = (
            (torch.tensor(data[f"x_{part}"]).permute(0, 3, 1, 2) / 128 - 1, torch.tensor(data[f"y_{part}"]).long())
            for part in ("train", "test")
        )
        return trained(cnn(), rows, test, epochs=40)
    x, y, x_test, y_test = (torch.tensor(each).float() for each in load_split(options.uci, name, seed))
    rows, test = (
        ((one - x.mean(0)) / x.std(0), ((two - y.mean()) / y.std())[:, None]) for one, two in ((x, y), (x_test, y_test))
    )
    return trained(mlp(x.size(1), 1), rows, test, epochs=max(50, 200_000 // len(x)), unit=float(y.std()))


def bare(task: Problem, rows: Pair) -> Predictor:
    """With the noise or the temperature that suits these rows."""
    outputs = task.net(rows[0]).detach()
    if task.likelihood == "regression":
        return lambda x: Normal(task.net(x).detach(), mse_loss(outputs, rows[1]).sqrt())
    scales = torch.logspace(-1.5, 1, 200).tolist() if rows is task.held_out else [1.0]
    scale = min(scales, key=lambda each: cross_entropy(each * outputs, rows[1]).item())
    return lambda x: Categorical(logits=scale * task.net(x).detach())


def ours(task: Problem, weights: str, held_out: Pair | None) -> Predictor:
    task.net[:-1].requires_grad_(weights == "all")
    fitted = LinearizedLaplace(task.net, task.likelihood, progress=False).fit(*task.training, held_out=held_out)
    task.net.requires_grad_()
    print(fitted, flush=True)
    if task.likelihood == "classification":
        return lambda x: Categorical(fitted.predict_proba(x))
    return lambda x: Normal((own := fitted.predict(x)).mean, own.stddev)


def peer(task: Problem, weights: str) -> Iterator[Predictor]:
    """With Kronecker factors, tuned by the evidence and then by the held-out rows."""
    fitted = Laplace(task.net, task.likelihood, weights, "kron")
    fitted.fit(DataLoader(TensorDataset(*task.training), BATCH))
    # Its Jacobians take time that grows as the square of a batch, which a CNN's cannot afford.
    batch = 4 if task.training[0].dim() > 2 and weights == "all" else BATCH

    def predict(x: Tensor) -> Distribution:
        parts = [fitted(each) for each in x.split(batch)]
        if task.likelihood == "classification":
            return Categorical(torch.cat(parts))
        mean, variance = map(torch.cat, zip(*parts, strict=True))
        return Normal(mean, (variance[..., 0] + fitted.sigma_noise**2).sqrt())

    if task.likelihood == "classification":
        fitted.optimize_prior_precision(pred_type="glm", prior_structure="scalar")
    else:
        # Its own search leaves the noise at 1. Its regression example fits both like this.
        logs = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.Adam([logs], lr=0.1)
        for _ in range(300):
            optimizer.zero_grad()
            (-fitted.log_marginal_likelihood(logs[:1].exp(), logs[1:].exp())).backward()
            optimizer.step()
        fitted.prior_precision, fitted.sigma_noise = logs.detach().exp().split(1)
    yield predict
    if task.likelihood == "classification":
        loader = DataLoader(TensorDataset(*task.held_out), batch)
        grid = {"log_prior_prec_min": -1, "log_prior_prec_max": 4, "grid_size": 11 if batch < BATCH else 16}
        fitted.optimize_prior_precision("glm", "gridsearch", prior_structure="scalar", val_loader=loader, **grid)
    else:
        # Its grid search would score the means, which no prior changes.
        def loss(pair: Tensor) -> float:
            fitted.prior_precision, fitted.sigma_noise = pair.split(1)
            return -predict(task.held_out[0]).log_prob(task.held_out[1]).mean().item()

        pairs = torch.cartesian_prod(torch.logspace(-1, 4, 11), fitted.sigma_noise * torch.logspace(-0.6, 0.6, 13))
        loss(min(pairs, key=loss))
    yield predict


def methods(task: Problem) -> Iterator[tuple[str, Predictor]]:
    yield "The network", bare(task, task.training)
    yield "The network, held-out scale", bare(task, task.held_out)
    for weights, title in (("last_layer", "last layer"), ("all", "all weights")):
        for tuning, predictor in zip(("", ", held-out"), peer(task, weights), strict=True):
            yield f"laplace-torch, {title}{tuning}", predictor
        yield f"Ours, {title}", ours(task, weights, None)
        yield f"Ours, {title}, held-out", ours(task, weights, task.held_out)


def compare(name: str, options: argparse.Namespace) -> None:
    scores, covered, times = (defaultdict[str, list[float]](list) for _ in range(3))
    for seed in range(options.seeds):
        task, jobs = problem(name, seed, options), {}
        for method, predictor in methods(task):
            prediction, y = predictor(task.test[0]), task.test[1]
            scores[method].append(prediction.log_prob(y).mean().item() - np.log(task.unit))
            if isinstance(prediction, Normal):
                covered[method].append(100 * ((prediction.cdf(y) - 0.5).abs() < 0.475).float().mean().item())
            jobs[method] = partial(predictor, task.training[0][:TIMED_ROWS])
        for method, seconds in medians(jobs, rounds=3).items():
            times[method].append(1000 * seconds)
    rows = [
        [
            each,
            mean_and_error(scores[each]),
            mean_and_error(covered[each], 1) if covered else "",
            statistics.median(times[each]),
        ]
        for each in scores
    ]
    print_table(name, ["Method", "Test log-likelihood", "95% intervals cover", f"ms for {TIMED_ROWS} rows"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=["concrete", "power", "digits", "images"])
    parser.add_argument("--uci", required=True, help="the folder of NAME.npz files")
    parser.add_argument("--images", required=True, help="a file with x_train, y_train, x_test and y_test of CIFAR-10")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="laplace")
    print(describe_machine("cpu"))
    for each in arguments.problems:
        compare(each, arguments)
