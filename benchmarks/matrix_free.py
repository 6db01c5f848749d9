"""Time, memory and accuracy of the matrix-free operator beside the dense matrix, as Markdown tables.

The ``agreement`` section also runs under ``torchrun``, and then shares its tiles among the ranks.
"""

import argparse
import math

import torch
from gpytorch.kernels import Kernel
from kernels import FEATURES, Model
from measure import describe_machine, in_a_fresh_process, medians, peak_bytes, print_table, seconds

from gp_deker import GradientFlow, NNGPKernel, fit
from gp_deker._fitting.likelihood import evidence
from gp_deker.distributed import shared_tiles


def normal(options: argparse.Namespace, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64, device=options.device)


def build(options: argparse.Namespace, matrix_free: bool) -> Kernel:
    kernel = NNGPKernel(ard_num_dims=FEATURES, evaluation=options.evaluation, matrix_free=matrix_free)
    return kernel.to(options.device, torch.float64)


def regression(options: argparse.Namespace, matrix_free: bool) -> Model:
    torch.manual_seed(0)
    x = normal(options, options.n, FEATURES)
    y = x[:, 0].sin() + x[:, 1].abs() + x[:, 2] * x[:, 3] / 2 + 0.1 * normal(options, options.n)
    model = Model(x, y, build(options, matrix_free))
    model.likelihood.noise = 0.01
    return model


def one_size(options: argparse.Namespace, n: int) -> list[object]:
    kernel = build(options, True)
    # Compiling is not timed, but its memory counts.
    (kernel(normal(options, 3000, FEATURES)) @ normal(options, 3000)).sum().backward()
    x, vector, results = normal(options, n, FEATURES), normal(options, n), []
    rounds = max(1, min(5, 20_000 // n)) * 2 - 1
    product = sorted(seconds(lambda: results.append(kernel(x) @ vector)) for _ in range(rounds))[rounds // 2]
    gradient = math.nan
    if not options.no_gradient:
        gradient = sorted(seconds(lambda each=each: each.backward(vector)) for each in results)[rounds // 2]
    return [n, product, gradient, 1e9 * (product + gradient) / n**2, peak_bytes() / 1e9]


def growth(options: argparse.Namespace) -> None:
    rows = [in_a_fresh_process(one_size, options, n) for n in options.sizes]
    header = ["n", "Product, s", "Gradient, s", "Both, ns over n²", "Peak of the process, GB"]
    print_table("One product and its gradient, each size in a fresh process", header, rows)


@torch.no_grad()
def cost(options: argparse.Namespace) -> None:
    x, free, stored = normal(options, options.n, FEATURES), build(options, True), build(options, False)
    jobs = {"Dense forward pass": lambda: stored(x).to_dense()}
    for columns in (1, 33):
        vectors = normal(options, options.n, columns)
        jobs[f"Product, {columns} column(s)"] = lambda vectors=vectors: free(x) @ vectors
    times = medians(jobs, 7)
    rows = [[name, time, time / times["Dense forward pass"]] for name, time in times.items()]
    print_table(f"The same entries at n = {options.n}", ["", "Seconds", "Over dense"], rows)


def agreement(options: argparse.Namespace) -> None:
    def results(matrix_free: bool) -> dict[str, tuple[list[torch.Tensor], float]]:
        model, test = regression(options, matrix_free).eval(), normal(options, 40, FEATURES)
        times = torch.tensor([10.0, 1e3, 1e5, math.inf])

        def product() -> list[torch.Tensor]:
            values = model.covar_module(*model.train_inputs) @ model.train_targets
            slopes = torch.autograd.grad(values, list(model.covar_module.parameters()), model.train_targets)
            return [values, torch.cat([slope.flatten() for slope in slopes])]

        @torch.no_grad()
        def moments(train: str | None) -> list[torch.Tensor]:
            latent = model(test) if train is None else GradientFlow(model, train)(test, times)
            return [latent.mean, latent.variance]

        jobs = {"Product, and its gradient": product, "Posterior": lambda: moments(None)}
        jobs |= {f"Flow, {train}": lambda train=train: moments(train) for train in ("all", "readout")}
        outputs: list[list[torch.Tensor]] = []
        elapsed = [seconds(lambda job=job: outputs.append(job())) for job in jobs.values()]
        return dict(zip(jobs, zip(outputs, elapsed, strict=True), strict=True))

    stored = results(False)
    with shared_tiles() as rank:
        free = results(True)
    rows = []
    for name, ((first, second), elapsed) in free.items():
        (one, two), dense_elapsed = stored[name]
        errors = [(first - one).abs().max(), (second / two - 1).abs().max()]
        errors[0] /= one.abs().max() if name.startswith("Product") else 1
        rows.append([name, *(f"{error:.0e}" for error in errors), elapsed, dense_elapsed])
    if rank == 0:
        header = ["", "Error of the mean", "Relative error of the variance", "Seconds", "Dense seconds"]
        print_table(f"Against the dense results at n = {options.n}, 40 test points", header, rows)


def fitting(options: argparse.Namespace) -> None:
    rows = []
    for matrix_free in (True, False):
        model, results = regression(options, matrix_free), []
        elapsed = seconds(lambda model=model, results=results: results.append(fit(model)))
        (result,), exact = results, evidence(model.train()).data.item()
        reported = f"{result.log_marginal_likelihood:.1f} ± {result.standard_error:.1f}"
        rows.append([matrix_free, result.converged, result.iterations, reported, f"{exact:.1f}", elapsed])
    header = ["Matrix-free", "Converged", "Iterations", "Reported likelihood", "By Cholesky", "Seconds"]
    print_table(f"fit at n = {options.n}", header, rows)


SECTIONS = {"growth": growth, "cost": cost, "agreement": agreement, "fit": fitting}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--evaluation", choices=["auto", "compiled", "eager"], default="auto")
    parser.add_argument("--n", type=int, default=3000)
    parser.add_argument("--sizes", nargs="+", type=int, default=[3000, 10_000, 30_000])
    parser.add_argument("--no-gradient", action="store_true", help="in the growth section")
    options = parser.parse_args()
    print(f"## float64, {options.evaluation}, {describe_machine(options.device)}")
    for section in options.sections:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
