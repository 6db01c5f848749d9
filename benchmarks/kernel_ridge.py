"""Tsuchida and Ong, appendix J.2: kernel ridge regression on a grid, beside a DEKER fitted by marginal likelihood.

On each split, a grid column takes the setting with the least leave-one-out error on the training rows. The grid is the
paper's without what repeats or is degenerate: negative biases give the same kernels as positive ones, and without data
a fixed point ignores the inputs. That leaves the DEKER 864 Gram matrices to choose from, each network 48 and RBF 24.

A fitted column is ScaleKernel(DEKERKernel()) with a constant mean, after fit. Targets are centred on the training rows.
Inputs are standardised over all rows, test inputs included, so that one inverse gives all splits' errors.

The folder holds yacht.npz, energy.npz and concrete.npz. Diabetes comes with scikit-learn.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gpytorch
import torch
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from measure import describe_machine, print_table
from results import ResultLog, mean_and_error
from sklearn.datasets import load_diabetes
from torch import Tensor
from tqdm.auto import tqdm
from uci_data import load_uci

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, fit

SETS = ("diabetes", "yacht", "energy", "concrete")
TEST_SHARE = 0.2
RIDGES = (0.05, 0.1, 0.5)
SCALES = (0.5, 1, 2, 4)
# The paper also lists -0.1 and -1, which give the same inner products.
BIASES = (0, 0.1, 1)
DEPTHS = (2, 3, 4, 5)
GRIDS = {
    "RBF": {"scale": SCALES, "lengthscale": (0.5, 1, 2, 4, 8, 16)},
    "NNGP": {"scale": SCALES, "bias": BIASES, "depth": DEPTHS},
    "NTK": {"scale": SCALES, "bias": BIASES, "depth": DEPTHS},
    "DEKER": {
        "scale": SCALES,
        "bias": BIASES,
        "depth": (*DEPTHS, math.inf),
        "regularization": (1, 2, 4),
        "data_mean": (0, 0.1, 0.5, 1, 2),
    },
}
#: Whether each fitted column has a lengthscale for every feature.
FITTED = {"DEKER, fitted": False, "DEKER, fitted, ARD": True}

Setting = dict[str, float]


@dataclass(frozen=True)
class Problem:
    """A data set, with each split's rows as a row of ``train`` and of ``test``."""

    name: str
    x: Tensor
    y: Tensor
    train: Tensor
    test: Tensor


def make_problem(name: str, x: Tensor, y: Tensor, repeats: int) -> Problem:
    """The inputs are standardised over all rows, so that one Gram matrix serves every split."""
    orders = [torch.randperm(len(y), generator=torch.Generator().manual_seed(seed)) for seed in range(repeats)]
    test, train = torch.stack(orders).tensor_split([round(TEST_SHARE * len(y))], dim=1)
    spread = x.std(0)
    return Problem(name, (x - x.mean(0)) / spread.where(spread > 0, 1), y, train, test)


def ridge_errors(gram: Tensor, ridge: float, problem: Problem) -> tuple[Tensor, Tensor]:
    """Each split's leave-one-out RMSE on its training rows, and its test RMSE, from one inverse over all rows.

    The inverse of a split's training block is the Schur complement of the test block in that inverse.
    """
    train, test = problem.train, problem.test
    centre = problem.y[train].mean(1, keepdim=True)
    # The test rows keep a target of zero, so theirs cannot reach the choice of a setting.
    targets = gram.new_zeros(len(train), len(gram)).scatter(1, train, problem.y[train] - centre)
    noisy = gram.clone()
    noisy.diagonal().add_(ridge)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(noisy)).mT.contiguous()

    factor = torch.linalg.cholesky(inverse[test.unsqueeze(2), test.unsqueeze(1)])
    whitened = torch.linalg.solve_triangular(factor, inverse[test], upper=False)
    projected = whitened @ targets.unsqueeze(-1)
    weights = targets @ inverse - (projected.mT @ whitened).squeeze(1)
    diagonal = inverse.diagonal() - whitened.square().sum(1)
    left_out = weights.gather(1, train) / diagonal.gather(1, train)
    predictions = centre - torch.linalg.solve_triangular(factor.mT, projected, upper=True).squeeze(-1)
    return root_mean_square(left_out), root_mean_square(predictions - problem.y[test])


def root_mean_square(errors: Tensor) -> Tensor:
    return errors.square().mean(-1).sqrt()


def settings(column: str) -> Iterator[Setting]:
    for values in itertools.product(*GRIDS[column].values()):
        setting = dict(zip(GRIDS[column], values, strict=True))
        # Without data the fixed point is zero.
        if not (setting.get("depth") == math.inf and setting["data_mean"] == 0):
            yield setting


@torch.no_grad()
def gram_matrix(column: str, x: Tensor, scale: float, bias: float = 0, **arguments: float) -> Tensor:
    x = torch.cat([scale * x, x.new_full((len(x), 1), bias)], dim=1)
    if column == "RBF":
        kernel = RBFKernel().initialize(**arguments)
    elif column == "DEKER":
        kernel = DEKERKernel(data_variance=0, bias_variance=0, evaluation="eager", **arguments)
    else:
        # This lengthscale makes the first layer x·x′, as the DEKER's is.
        kind, lengthscale = {"NNGP": NNGPKernel, "NTK": NTKernel}[column], math.sqrt(2 / x.size(1))
        kernel = kind(weight_variance=2, bias_variance=0, lengthscale=lengthscale, evaluation="eager", **arguments)
    return kernel(x).to_dense()


def score_setting(problem: Problem, column: str, setting: Setting) -> dict[str, float]:
    """Each split's errors at the ridge that its training rows choose."""
    gram = gram_matrix(column, problem.x, **setting)
    errors = torch.stack([torch.stack(ridge_errors(gram, ridge, problem), dim=1) for ridge in RIDGES], dim=1)
    result = {}
    for split, by_ridge in enumerate(errors.tolist()):
        (left_out, test), ridge = min(zip(by_ridge, RIDGES, strict=True), key=lambda each: each[0][0])
        result |= {f"left out {split}": left_out, f"test {split}": test, f"ridge {split}": ridge}
    return result


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(kernel)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def score_fit(problem: Problem, split: int, ard: bool) -> dict[str, float]:
    x, y, train, test = problem.x, problem.y, problem.train[split], problem.test[split]
    centre, spread = y[train].mean(), y[train].std()
    kernel = DEKERKernel(ard_num_dims=x.size(1) if ard else None, evaluation="eager")
    model = Model(x[train], (y[train] - centre) / spread, kernel)
    converged = fit(model, progress=False).converged
    with torch.no_grad():
        error = root_mean_square(centre + spread * model(x[test]).mean - y[test])
    return {"test": error.item(), "converged": float(converged)}


def run_grid(log: ResultLog, problem: Problem, column: str) -> list[dict[str, float]]:
    """For each split, the test error of the setting with the least leave-one-out error."""
    repeats, scored = len(problem.test), []
    for setting in tqdm(list(settings(column)), desc=f"{problem.name}, {column}", mininterval=1):
        key = (problem.name, column, repeats, *(f"{name}={value}" for name, value in setting.items()))
        if key not in log:
            start = time.perf_counter()
            log.add(key, score_setting(problem, column, setting) | {"seconds": time.perf_counter() - start})
        scored.append(log[key])
    chosen = [min(scored, key=lambda result: result[f"left out {split}"]) for split in range(repeats)]
    seconds = sum(result["seconds"] for result in scored) / repeats
    return [
        {"test": result[f"test {split}"], "ridge": result[f"ridge {split}"], "seconds": seconds}
        for split, result in enumerate(chosen)
    ]


def run_fits(log: ResultLog, problem: Problem, column: str) -> list[dict[str, float]]:
    keys = [(problem.name, column, split) for split in range(len(problem.test))]
    for split, key in enumerate(tqdm(keys, desc=f"{problem.name}, {column}")):
        if key not in log:
            start = time.perf_counter()
            log.add(key, score_fit(problem, split, FITTED[column]) | {"seconds": time.perf_counter() - start})
    return [log[key] for key in keys]


def report(results: dict[str, dict[str, list[dict[str, float]]]]) -> None:
    errors, differences, limits, times = [], [], [], []
    for name, columns in results.items():
        tests = {column: [split["test"] for split in splits] for column, splits in columns.items()}
        errors.append([name, *(mean_and_error(values, 2) for values in tests.values())])
        baseline = tests.pop("DEKER")
        paired = [[ours - base for ours, base in zip(values, baseline, strict=True)] for values in tests.values()]
        differences.append([name, *(mean_and_error(values, 2) for values in paired)])
        at_edge = [sum(split["ridge"] == min(RIDGES) for split in columns[column]) for column in GRIDS]
        unconverged = [sum(not split["converged"] for split in columns[column]) for column in FITTED]
        limits.append([name, *at_edge, *unconverged])
        times.append([name, *(statistics.fmean(split["seconds"] for split in each) for each in columns.values())])
    header = ["Set", *GRIDS, *FITTED]
    print_table("Test RMSE", header, errors)
    print_table("Test RMSE less the grid DEKER's, split by split", [h for h in header if h != "DEKER"], differences)
    print_table("Splits whose grid chose the smallest ridge, or whose fit did not converge", header, limits)
    print_table("Seconds a split", header, times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="the folder of NAME.npz files, for any set but diabetes")
    parser.add_argument("--sets", nargs="+", default=SETS, metavar="NAME", help=f"by default {', '.join(SETS)}")
    parser.add_argument("--repeats", type=int, default=5, help="the number of random 80/20 splits")
    parser.add_argument("--results", type=Path, default="results/kernel_ridge.jsonl", help="the file to resume from")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}.")
    if options.folder is None and set(options.sets) != {"diabetes"}:
        parser.error("Only diabetes is built in. Give the folder of NAME.npz files, or --sets diabetes.")
    torch.set_default_dtype(torch.float64)

    problems = []
    for name in options.sets:
        x, y = load_diabetes(return_X_y=True) if name == "diabetes" else load_uci(options.folder, name)[:2]
        problems.append(make_problem(name, torch.tensor(x), torch.tensor(y), options.repeats))
    log = ResultLog(options.results)
    results = {
        problem.name: {column: run_grid(log, problem, column) for column in GRIDS}
        | {column: run_fits(log, problem, column) for column in FITTED}
        for problem in problems
    }
    print(f"{describe_machine('cpu')}, {options.repeats} splits")
    report(results)


if __name__ == "__main__":
    main()
