"""The cost of GradientFlow at one and at 100 times, beside neural-tangents' gradient_descent_mse_ensemble."""

import argparse
from itertools import product

import torch
from kernels import FEATURES, Model
from measure import Job, describe_machine, medians, neural_tangents, print_table

from gp_deker import GradientFlow, NTKernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2000)
    parser.add_argument("--tests", type=int, default=500)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 100], help="how many times to predict at")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--neural-tangents", metavar="PYTHON", help="the interpreter of an environment that has it")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = Model(torch.randn(options.n, FEATURES), torch.randn(options.n), NTKernel())
    x, kept = torch.randn(options.tests, FEATURES), GradientFlow(model, noise=0.01)

    def job(call: str, count: int, moment: str) -> Job:
        times = torch.logspace(0, 4, count)
        return lambda: getattr((kept if call == "again" else GradientFlow(model, noise=0.01))(x, times), moment)

    theirs = {}
    if options.neural_tangents:
        sizes = options.n, FEATURES, options.tests, options.rounds, *options.times
        theirs = neural_tangents(options.neural_tangents, "flow", "float64", *sizes)
    rows = []
    for call, count in product(("first", "again"), options.times):
        moments = ("mean", "variance", "covariance_matrix")
        times = medians({moment: job(call, count, moment) for moment in moments}, options.rounds)
        peer = theirs.get(f"{call} {count}")
        rows.append([call, count, *times.values(), peer or "", peer / times["variance"] if peer else ""])
    header = ["Call", "Times", "Means", "With variances", "With covariances", "neural-tangents", "Speed-up, variances"]
    print_table(f"Seconds at n = {options.n}, {options.tests} test points; {describe_machine('cpu')}", header, rows)
    means = {(call, count): seconds for call, count, seconds, *_ in rows}
    for call, count in means:
        if count > 1 and (call, 1) in means:
            print(f"Means at {count} times over one time, {call} call: {means[call, count] / means[call, 1]:.2f}")


if __name__ == "__main__":
    main()
