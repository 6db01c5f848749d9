"""Bayesian optimisation with make_covar_module, beside BoTorch's own kernels. An interrupted run resumes."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.exceptions import OptimizationWarning
from botorch.models import SingleTaskGP
from botorch.models.kernels import InfiniteWidthBNNKernel
from botorch.optim import optimize_acqf
from botorch.test_functions import (
    Ackley,
    Griewank,
    Hartmann,
    Levy,
    Powell,
    Rosenbrock,
    StyblinskiTang,
    SyntheticTestFunction,
)
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.kernels import ScaleKernel
from measure import describe_machine, print_table
from results import ResultLog, mean_and_error
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from gp_deker.botorch import make_covar_module

STARTS, STEPS, MAX_ITER = 20, 30, 50


class Problem(NamedTuple):
    dimensions: int
    #: How far each point of the unit cube is above the minimum.
    regret: Callable[[Tensor], Tensor]


def shifted(function: SyntheticTestFunction, seed: int, shift: float = 0.25, dimensions: int | None = None) -> Problem:
    """The box is moved by up to ``shift`` of its width along each axis. Further dimensions have no effect."""
    offset = shift * (2 * torch.rand(function.dim, generator=torch.Generator().manual_seed(seed)) - 1)
    lower, upper = function.bounds

    def regret(x: Tensor) -> Tensor:
        # The public call refuses points outside the usual box.
        return (
            function._evaluate_true(lower + (upper - lower) * (x[:, : function.dim] + offset)) - function.optimal_value
        )

    return Problem(dimensions or function.dim, regret)


def random_network(seed: int) -> Problem:
    """Its minimum is the least that projected gradient descent finds from 256 starts."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(50, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    for layer in net.requires_grad_(False)[::2]:
        nn.init.kaiming_normal_(layer.weight)
    x = (2 * torch.rand(256, 50) - 1).requires_grad_()
    optimizer = torch.optim.Adam([x], lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()
        x.data.clamp_(-1, 1)
    least = net(x).min().item()
    return Problem(50, lambda x: net(2 * x - 1)[:, 0] - least)


PROBLEMS: dict[str, Callable[[int], Problem]] = {
    "Hartmann-6": lambda seed: shifted(Hartmann(6), seed, 0.1),
    "Ackley-10": lambda seed: shifted(Ackley(10), seed),
    "Levy-20": lambda seed: shifted(Levy(20), seed),
    "Hartmann-6 in 100": lambda seed: shifted(Hartmann(6), seed, 0.1, 100),
    "ReLU network, 50": cache(random_network),
    "Rosenbrock-4": lambda seed: shifted(Rosenbrock(4), seed),
    "Styblinski-Tang-8": lambda seed: shifted(StyblinskiTang(8), seed, 0.1),
    "Griewank-30": lambda seed: shifted(Griewank(30), seed),
    "Griewank-8": lambda seed: shifted(Griewank(8), seed),
    "Styblinski-Tang-5": lambda seed: shifted(StyblinskiTang(5), seed, 0.1),
    "Powell-8": lambda seed: shifted(Powell(8), seed),
}
#: None stands for BoTorch's default, an RBF kernel with a prior on its lengthscales.
KERNELS = {
    "default": lambda d: None,
    "gp_deker": make_covar_module,
    "InfiniteWidthBNNKernel": lambda d: ScaleKernel(InfiniteWidthBNNKernel(depth=3)),
}


def optimize(problem: Problem, kernel: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    x = SobolEngine(problem.dimensions, scramble=True, seed=seed).draw(STARTS)
    bounds, start = torch.tensor([[0.0], [1.0]]).expand(2, problem.dimensions), time.process_time()
    for _ in range(STEPS):
        y = -problem.regret(x).unsqueeze(-1)
        model = SingleTaskGP(x, y, covar_module=KERNELS[kernel](problem.dimensions))
        options = {"maxiter": MAX_ITER}
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": options})
        acquisition = LogExpectedImprovement(model, best_f=y.max())
        x = torch.cat([x, optimize_acqf(acquisition, bounds, 1, num_restarts=4, raw_samples=256, options=options)[0]])
    return {"regret": problem.regret(x).min().item(), "seconds": (time.process_time() - start) / STEPS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS), help="the first is the base")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--results", default="results/optimization.jsonl")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", OptimizationWarning)
    log, rows = ResultLog(options.results), []
    for seed in options.seeds:
        for name in options.problems:
            for kernel in (each for each in options.kernels if (name, seed, each) not in log):
                log.add((name, seed, kernel), optimize(PROBLEMS[name](seed), kernel, seed))

    def values(name: str, kernel: str, what: str) -> list[float]:
        return [log[name, seed, kernel][what] for seed in options.seeds]

    for name in options.problems:
        for kernel in options.kernels:
            regret, base = (values(name, each, "regret") for each in (kernel, options.kernels[0]))
            ratio = statistics.geometric_mean(regret) / statistics.geometric_mean(base)
            seconds = statistics.fmean(values(name, kernel, "seconds"))
            rows.append([name, kernel, mean_and_error(regret, 2), ratio, seconds])
    header = ["Problem", "Kernel", "Final regret", "Geometric mean over the base's", "CPU seconds a step"]
    print_table(f"After {STARTS} Sobol points and {STEPS} steps; {describe_machine('cpu')}", header, rows)


if __name__ == "__main__":
    main()
