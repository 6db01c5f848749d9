"""InfiniteWidthClassifier on CIFAR-10 and on digits, beside a small CNN and an RBF Gaussian process."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from matplotlib import pyplot
from measure import describe_machine, print_table
from results import ResultLog
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from gp_deker.estimators import InfiniteWidthClassifier

BINS = 8
CNN_STEPS = 800


class Split(NamedTuple):
    x_train: np.ndarray
    x_test: np.ndarray
    y_train: np.ndarray
    y_test: np.ndarray


def cifar(path: str, n: int) -> Split:
    """The first n/10 training images of each class."""
    with np.load(path) as data:
        rows = np.stack([np.flatnonzero(data["y_train"] == label)[: n // 10] for label in range(10)], axis=1).ravel()
        return Split(data["x_train"][rows], data["x_test"], data["y_train"][rows], data["y_test"])


def digits(n: int) -> Split:
    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 8, 8, 1)
    return Split(*train_test_split(images, labels, train_size=n, test_size=1000, stratify=labels, random_state=0))


def classifier(kernel: object, *, as_table: bool = False) -> Callable[[Split], np.ndarray]:
    def probabilities(split: Split) -> np.ndarray:
        x_train, x_test = (x.reshape(len(x), -1) if as_table else x for x in split[:2])
        return InfiniteWidthClassifier(kernel).fit(x_train, split.y_train).predict_proba(x_test)

    return probabilities


def small_cnn(split: Split, steps: int = CNN_STEPS) -> np.ndarray:
    """Three convolutions with batch normalisation, on 80% of the images. The others choose its temperature."""
    torch.manual_seed(0)
    centre, spread = split.x_train.mean((0, 1, 2)), split.x_train.std((0, 1, 2))
    x, x_test = (torch.tensor((each - centre) / spread, dtype=torch.float32).movedim(-1, 1) for each in split[:2])
    y, layers = torch.tensor(split.y_train).long(), []
    for inputs, outputs in ((x.size(1), 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    train, held_out = map(torch.tensor, train_test_split(np.arange(len(y)), test_size=0.2, stratify=y, random_state=0))
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        batch = train[torch.randperm(len(train))[:64]]
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        logits = torch.cat([*map(net.eval(), x[held_out].split(500))])
        best = minimize_scalar(lambda s: nn.functional.cross_entropy(s * logits, y[held_out]).item(), bounds=(0.05, 5))
        return (best.x * torch.cat([*map(net, x_test.split(500))])).double().softmax(1).numpy()


METHODS = {
    "myrtle5": classifier("myrtle5"),
    "patches": classifier("patches"),
    "default": classifier(None),
    "default, as a table": classifier(None, as_table=True),
    "small CNN": small_cnn,
    "RBF GP": classifier(RBFKernel()),
}


def scores(method: str, split: Split) -> dict[str, float]:
    """With the confidence and the accuracy of each equally large bin of the test images."""
    start = time.perf_counter()
    probabilities = METHODS[method](split)
    seconds, confidence = time.perf_counter() - start, probabilities.max(1)
    correct = probabilities.argmax(1) == split.y_test
    log_likelihood = np.log(probabilities[np.arange(len(correct)), split.y_test]).mean()
    result = {"accuracy": correct.mean(), "confidence": confidence.mean(), "log-likelihood": log_likelihood}
    for number, rows in enumerate(np.array_split(confidence.argsort(), BINS)):
        result |= {f"confidence {number}": confidence[rows].mean(), f"accuracy {number}": correct[rows].mean()}
    return {**result, "seconds": seconds}


def plot(log: ResultLog, jobs: dict[tuple[str, int], list[str]], path: str) -> None:
    _, axes = pyplot.subplots(1, len(jobs), figsize=(3 * len(jobs), 3.2), layout="constrained", squeeze=False)
    for ax, ((data, n), methods) in zip(axes[0], jobs.items(), strict=True):
        ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
        for method in methods:
            curve = ([log[data, n, method][f"{name} {i}"] for i in range(BINS)] for name in ("confidence", "accuracy"))
            ax.plot(*curve, ".-", label=method, color=f"C{list(METHODS).index(method)}")
        ax.set(title=f"{data}, n = {n}", xlabel="confidence", ylabel="accuracy")
        ax.legend(fontsize="small", loc="lower right")
    pyplot.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cifar", help="an .npz file with x_train, y_train, x_test and y_test; without it, digits alone"
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[1280, 2560])
    parser.add_argument("--results", default="results/classification.jsonl", help="finished jobs are not run again")
    parser.add_argument("--plot", default="reliability.png")
    options = parser.parse_args()
    jobs = {("digits", 300): ["default", "myrtle5", "patches", "default, as a table", "small CNN", "RBF GP"]}
    for n in options.sizes if options.cifar else []:
        jobs["CIFAR-10", n] = ["default", "small CNN", "RBF GP"]
    log, rows = ResultLog(options.results), []
    for (data, n), methods in jobs.items():
        for method in methods:
            if (key := (data, n, method)) not in log:
                log.add(key, scores(method, digits(n) if data == "digits" else cifar(options.cifar, n)))
            shares = (f"{log[key][name]:.1%}" for name in ("accuracy", "confidence"))
            rows.append([*key, *shares, f"{log[key]['log-likelihood']:.3f}".replace("-", "−"), log[key]["seconds"]])
    header = ["Data", "n", "Method", "Accuracy", "Mean confidence", "Log-likelihood", "Seconds"]
    print_table(f"Fitting and predicting; {describe_machine('cpu')}", header, rows)
    plot(log, jobs, options.plot)


if __name__ == "__main__":
    main()
