"""Time and memory of the kernels beside GPyTorch's, BoTorch's and neural-tangents', as Markdown tables."""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial

import gpytorch
import torch
from botorch.models.kernels import InfiniteWidthBNNKernel
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from measure import (
    Job,
    describe_machine,
    in_a_fresh_process,
    medians,
    neural_tangents,
    peak_extra_bytes,
    print_table,
    seconds,
)

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._fitting.likelihood import evidence

FEATURES = 9
OURS: dict[str, Callable[..., Kernel]] = {
    "NNGP": NNGPKernel,
    "NTK": NTKernel,
    "DEKER": DEKERKernel,
    "DEKER, fixed point": partial(DEKERKernel, depth=math.inf),
    "tanh NNGP": partial(NNGPKernel, activation="tanh"),
}
PEERS: dict[str, Callable[..., Kernel]] = {
    "RBF": RBFKernel,
    "Matérn": MaternKernel,
    "BoTorch": lambda ard_num_dims: InfiniteWidthBNNKernel(depth=3),
}


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), ScaleKernel(kernel)
        self.to(x)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def normal(options: argparse.Namespace, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=getattr(torch, options.dtype), device=options.device)


def gram_job(options: argparse.Namespace, name: str, n: int, features: int = FEATURES, **keywords: object) -> Job:
    """The Gram matrix and its gradient in the hyperparameters."""
    x, weights = normal(options, n, features), normal(options, n, n)
    kernel = (OURS | PEERS)[name](ard_num_dims=features, **keywords).to(x)
    return lambda: kernel(x).to_dense().backward(weights)


def warmed_gram_job(options: argparse.Namespace, name: str, features: int, keywords: dict[str, object]) -> Job:
    for n in (20, options.n // 8):
        gram_job(options, name, n, features, **keywords)()
    return gram_job(options, name, options.n, features, **keywords)


def gram_times(options: argparse.Namespace, n: int) -> dict[str, float]:
    jobs = {name: gram_job(options, name, n) for name in PEERS | OURS}
    jobs["NNGP, eager"] = gram_job(options, "NNGP", n, evaluation="eager")
    return medians(jobs, options.rounds * max(1, options.n // n))


def gram(options: argparse.Namespace) -> None:
    sizes = [options.n // 30, options.n // 10, options.n // 3, options.n]
    columns = [in_a_fresh_process(gram_times, options, n) for n in sizes]
    if options.neural_tangents:
        theirs = neural_tangents(options.neural_tangents, "gram", options.dtype, options.n, FEATURES)
        columns[-1] |= {f"neural-tangents {get.upper()}": time for get, time in theirs.items()}
    rows = [[name, *(each[name] / each["RBF"] if name in each else "" for each in columns)] for name in columns[-1]]
    rows[0] = ["RBF, ms", *(1e3 * each["RBF"] for each in columns)]
    print_table("Gram matrix, forward and backward, as time over RBF's", ["n", *map(str, sizes)], rows)


def first_call_time(options: argparse.Namespace, name: str) -> float:
    gram_job(options, "RBF", 20)()
    return seconds(gram_job(options, name, 20, evaluation="compiled"))


def first_calls(options: argparse.Namespace) -> None:
    times = [in_a_fresh_process(first_call_time, options, name) for name in OURS]
    print_table("Seconds for a process's first compiled call, forward and backward", list(OURS), [times])


def fit_step(options: argparse.Namespace) -> None:
    x, y = normal(options, options.n, FEATURES), normal(options, options.n)
    stock = Model(x, y, RBFKernel(ard_num_dims=FEATURES))

    def stock_step() -> None:
        with gpytorch.settings.fast_computations(False, False, False):
            gpytorch.ExactMarginalLogLikelihood(stock.likelihood, stock)(stock(x), y).backward()

    jobs: dict[str, Job] = {"Stock ExactGP, RBF": stock_step}
    model, matrix = Model(x, y, NNGPKernel(ard_num_dims=FEATURES)), torch.eye(options.n).to(x) + x @ x.mT
    jobs["fit, NNGP"] = lambda: evidence(model).with_priors.backward()
    jobs["A Cholesky factor and inverse alone"] = lambda: torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    times = medians(jobs, options.rounds)
    rows = [[name, time, time / times["Stock ExactGP, RBF"]] for name, time in times.items()]
    print_table(f"One likelihood and its gradient, n = {options.n}", ["Step", "Seconds", "Over stock"], rows)


def small_calls(options: argparse.Namespace) -> None:
    def acquisition_job(name: str, copied: bool) -> Job:
        candidates, train = normal(options, 1024, 1, FEATURES).requires_grad_(), normal(options, 100, FEATURES)
        # An ExactGP hands every candidate its own copy of the training inputs, and asks for gradients in those too.
        train = train.repeat(1024, 1, 1).requires_grad_() if copied else train
        kernel, weights = (OURS | PEERS)[name](ard_num_dims=FEATURES).to(train), normal(options, 1024, 1, 100)
        inputs = [candidates, train] if copied else [candidates]
        return lambda: torch.autograd.grad(kernel(candidates, train).to_dense(), inputs, weights)

    calls = {
        "1024 × 1 × 100, shared rows": partial(acquisition_job, copied=False),
        "1024 × 1 × 100, copied rows": partial(acquisition_job, copied=True),
        "n = 1000, D = 3072": lambda name: gram_job(options, name, 1000, 3072),
    }
    rows = []
    for label, make in calls.items():
        rounds = options.rounds * (1 if "3072" in label else 10)
        times = medians({name: make(name) for name in ("NNGP", "BoTorch", "RBF")}, rounds)
        rows.append([label, *(1e3 * time for time in times.values()), times["NNGP"] / times["BoTorch"]])
    header = ["Call", "NNGP, ms", "BoTorch, ms", "RBF, ms", "NNGP over BoTorch"]
    print_table("Batched and wide calls, forward and backward", header, rows)


def growth(options: argparse.Namespace) -> None:
    rows = []
    for n, depth in [(10_000, 3), (3000, 1), (3000, 10), (3000, 30)]:
        n = n * options.n // 3000
        jobs = {"RBF": gram_job(options, "RBF", n), "NNGP": gram_job(options, "NNGP", n, depth=depth)}
        times = medians(jobs, min(options.rounds, 3))
        rows.append([n, depth, times["NNGP"], times["NNGP"] / times["RBF"]])
    print_table("An NNGP's Gram matrix, forward and backward", ["n", "Depth", "Seconds", "Over RBF"], rows)


def memory(options: argparse.Namespace) -> None:
    cases: list[tuple[str, int, dict[str, object]]] = [(name, FEATURES, {}) for name in ("RBF", "BoTorch")]
    cases += [("NNGP", FEATURES, {"depth": depth}) for depth in (3, 30)]
    cases += [("NTK", FEATURES, {"depth": 30, "evaluation": "eager"}), ("NNGP", 3072, {"depth": 3})]
    matrix = options.n**2 * getattr(torch, options.dtype).itemsize
    rows = []
    for name, features, keywords in cases:
        extra = peak_extra_bytes(warmed_gram_job, options, name, features, keywords)
        rows.append([name, features, keywords.get("depth", ""), keywords.get("evaluation", ""), extra / matrix])
    header = ["Kernel", "D", "Depth", "Evaluation", "n × n matrices"]
    print_table(f"Peak extra memory, forward and backward, n = {options.n}", header, rows)


SECTIONS = {
    "gram": gram,
    "first": first_calls,
    "fit": fit_step,
    "small": small_calls,
    "growth": growth,
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--dtype", nargs="+", choices=["float64", "float32"], default=["float64", "float32"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--n", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--neural-tangents", metavar="PYTHON", help="the interpreter of an environment that has it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        # A GPU's compile times are those of a first run, unless the caller names a cache.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("BENCHMARK_CACHE", empty_cache)
        for dtype in options.dtype:
            print(f"\n## {dtype}, {describe_machine(options.device)}")
            for section in options.sections:
                torch.manual_seed(0)
                SECTIONS[section](argparse.Namespace(**{**vars(options), "dtype": dtype}))


if __name__ == "__main__":
    main()
