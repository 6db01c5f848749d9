"""Accuracy and calibration on the UCI regression sets with their standard splits, as Markdown tables.

An interrupted run goes on where it stopped. ``--fits`` with no value prints what the results file holds.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel
from measure import describe_machine, print_table, seconds
from results import ResultLog, mean_and_error
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm.auto import tqdm
from uci_data import Array, load_split, load_uci

from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.metrics import coverage, crps, log_likelihood

#: RMSE and test log-likelihood from the grid search in Yarin Gal's DropoutUncertaintyExps repository.
MC_DROPOUT = {
    "boston": (2.90, -2.40),
    "concrete": (4.82, -2.93),
    "energy": (0.54, -1.21),
    "wine": (0.62, -0.93),
    "yacht": (0.67, -1.25),
    "kin8nm": (0.08, 1.14),
    "naval": (0.00, 4.45),
    "power": (4.01, -2.80),
    "protein": (4.27, -2.87),
}


def botorch_kernel(ard_num_dims: int) -> Kernel:
    from botorch.models.kernels import InfiniteWidthBNNKernel

    return InfiniteWidthBNNKernel(depth=3)


#: For each fit: its keywords, and the rows of the table that it gives.
FITS = {
    "default": ({}, ["Regressor", "NNGP", "NTK", "DEKER", "Sine NNGP"]),
    "matern": ({"kernel": MaternKernel}, ["Matérn, calibrated", "Matérn"]),
    "botorch": ({"kernel": botorch_kernel}, ["BoTorch, calibrated", "BoTorch"]),
    "exact": ({"route": "exact"}, ["Regressor, exact route"]),
}


def predictions(regressor: InfiniteWidthRegressor, x: Array) -> Iterator[tuple[Array, Array]]:
    """The regressor's, and then those of each kernel alone and uncalibrated, from the same fit."""
    yield regressor.predict(x, return_std=True)
    whole = regressor._ensemble
    for member in whole.members:
        noise = member.model.likelihood.noise.item()
        regressor._ensemble = replace(whole, members=[member], weights=np.ones(1), noise=noise, factor=None)
        yield regressor.predict(x, return_std=True)


def run(options: argparse.Namespace, log: ResultLog, name: str, split: int, fit: str) -> None:
    x, y, x_test, y_test = load_split(options.folder, name, split)
    keywords, methods = FITS[fit]
    start = time.perf_counter()
    regressor = InfiniteWidthRegressor(**keywords, target_transform=None, device=options.device).fit(x, y)
    elapsed = time.perf_counter() - start
    seen = set(map(bytes, x))
    new = np.array([bytes(row) not in seen for row in x_test])
    for method, (mean, std) in zip(methods, predictions(regressor, x_test), strict=False):
        scores = {
            "rmse": np.sqrt(np.mean((mean - y_test) ** 2)),
            "log_likelihood": log_likelihood((mean, std), y_test),
            # On the test rows that equal no training row. Stored logs know it by this name.
            "without_twins": log_likelihood((mean[new], std[new]), y_test[new]),
            "coverage": 100 * coverage((mean, std), y_test),
            "crps": crps((mean, std), y_test),
            "seconds": elapsed,
            "sparse": regressor.route_ == "sparse",
        }
        log.add((name, split, method), {key: float(value) for key, value in scores.items()})


def report(log: ResultLog, name: str, splits: list[int]) -> None:
    on_new_rows = ["without_twins"] * (name == "wine")
    rows = []
    for method in (method for _, methods in FITS.values() for method in methods):
        if results := [log[name, split, method] for split in splits if (name, split, method) in log]:
            digits = {"rmse": 5 if name == "naval" else 4 if name == "kin8nm" else 3, "coverage": 1}
            keys = ["rmse", "log_likelihood", *on_new_rows, "coverage"]
            cells = [mean_and_error([result[key] for result in results], digits.get(key, 3)) for key in keys]
            rows.append([method + " (sparse)" * any(result["sparse"] for result in results), len(results), *cells])
    published = [mean_and_error([value], 2) for value in MC_DROPOUT[name]]
    rows.append(["MC dropout", 5 if name == "protein" else 20, *published, *[""] * (1 + len(on_new_rows))])
    header = ["Method", "Splits", "RMSE", "Log-likelihood", *["On new rows"] * len(on_new_rows), "95% coverage"]
    print_table(name, header, rows)


def time_against_scikit_learn(options: argparse.Namespace) -> None:
    rows = []
    for split in options.splits:
        x, y, _, _ = load_split(options.folder, "concrete", split)
        kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel()
        peer = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
        estimators = {"ours": InfiniteWidthRegressor(target_transform=None), "peer": peer}
        times = [seconds(lambda each=each, x=x, y=y: each.fit(x, y)) for each in estimators.values()]
        rows.append([split, *times, times[0] / times[1]])
    header = ["Split", "Regressor", "GaussianProcessRegressor", "Ratio"]
    print_table(f"Seconds to fit concrete, {describe_machine('cpu')}", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds NAME.npz with x, y and test_rows")
    parser.add_argument("--sets", nargs="+", choices=MC_DROPOUT, default=list(MC_DROPOUT)[:5])
    parser.add_argument("--splits", nargs="+", type=int, choices=range(20), default=list(range(20)))
    parser.add_argument("--fits", nargs="*", choices=FITS, default=["default", "matern", "botorch"])
    parser.add_argument("--results", default="results/uci.jsonl")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", action="store_true", help="only time fits on concrete beside scikit-learn's GP")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.time:
        return time_against_scikit_learn(options)

    log, counts = ResultLog(options.results), {name: len(load_uci(options.folder, name)[2]) for name in options.sets}
    jobs = [(name, split, fit) for split in options.splits for name in options.sets for fit in options.fits]
    jobs = [job for job in jobs if job[1] < counts[job[0]] and (*job[:2], FITS[job[2]][1][-1]) not in log]
    for job in (bar := tqdm(jobs)):
        bar.set_postfix_str("{}, split {}, {}".format(*job))
        run(options, log, *job)
    for name in options.sets:
        report(log, name, options.splits)


if __name__ == "__main__":
    main()
