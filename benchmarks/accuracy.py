"""How far finite networks and SGD runs are from their limits, and the errors of features and of series."""

import argparse

import torch
from botorch.models import SingleTaskGP
from botorch.sampling.pathwise import gen_kernel_features
from measure import print_table

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, finite
from gp_deker.activations import Elementwise
from gp_deker.botorch import make_covar_module


def relative_error(draws: list[torch.Tensor], limit: torch.Tensor) -> float:
    """The root mean square over draws of the Frobenius error, relative to the limit's norm."""
    return float((torch.stack(draws) - limit).square().mean(0).sum().sqrt() / limit.norm())


def feature_errors(model: SingleTaskGP, x: torch.Tensor) -> list[float]:
    """Of one draw of 1024 features: in the prior covariance, and in the paths' exact deviations at ``x``."""
    kernel, (train,), noise = model.covar_module, model.train_inputs, model.likelihood.noise
    features = gen_kernel_features(kernel, x.size(-1), 1024)
    weights = torch.linalg.solve(
        kernel(train).to_dense() + noise * torch.eye(len(train)), kernel(train, x).to_dense()
    ).T
    variance = (features(x) - weights @ features(train)).square().sum(-1) + noise * weights.square().sum(-1)
    errors = ((variance / model.eval()(x).variance).sqrt() - 1).abs()
    return [relative_error([features(x) @ features(x).T], kernel(x).to_dense()), errors.median(), errors.max()]


def print_feature_errors(draws: int) -> None:
    x, rows = torch.rand(130, 4, dtype=torch.float64), []
    kinds = {"Default": None, "NNGP": NNGPKernel, "NTK": NTKernel, "DEKER": DEKERKernel}
    for name, kernel in ({name: make_covar_module(4, kind) for name, kind in kinds.items()} | {"RBF": None}).items():
        model = SingleTaskGP(x[:30], x[:30, :1].sin(), covar_module=kernel)
        errors = torch.tensor([feature_errors(model, x[30:]) for _ in range(draws)]).mean(0)
        rows.append([name, *(f"{each:.1%}" for each in errors)])
    print_table("Random features", ["Kernel", "Prior covariance", "Median deviation", "Worst deviation"], rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--features", action="store_true", help="only the error of random features")
    options = parser.parse_args()
    draws = options.draws
    torch.manual_seed(0)
    if options.features:
        return print_feature_errors(draws)
    x = torch.randn(16, 4)

    rows = []
    for width in (16, 64, 256, 1024, 4096):
        rows.append([width])
        for activation in ("relu", "tanh"):
            nngp, ntk = NNGPKernel(3, activation), NTKernel(3, activation)
            networks = (finite.Network(ntk, 4, width) for _ in range(draws))
            grams = [(finite.empirical_nngp(each, x), finite.empirical_ntk(each, x)) for each in networks]
            rows[-1] += [relative_error([g[i] for g in grams], k(x).to_dense()) for i, k in enumerate((nngp, ntk))]
    print_table("Networks of depth 3", ["Width", "ReLU NNGP", "ReLU NTK", "tanh NNGP", "tanh NTK"], rows)

    families, rows = ("relu", "linear", "erf", "bernoulli"), []
    for size in (8, 32, 128, 512):
        rows.append([size, features := round(size**1.5)])
        for kernel in (DEKERKernel(2, family) for family in families):
            grams = [finite.sgd_gram(kernel, x, size, features) for _ in range(draws)]
            rows[-1].append(relative_error(grams, kernel(x).to_dense()))
    print_table("Two SGD steps with the arccos map", ["d", "m", *families], rows)

    variances = [0.01, 1, 10, 100]
    rows = [
        [name, terms, *(f"{error:.0e}" for error in Elementwise(function, terms).error(torch.tensor(variances)))]
        for name in ("softplus", "silu", "elu")
        for function in [getattr(torch.nn.functional, name)]
        for terms in (64, 160)
    ]
    print_table("Elementwise.error at each variance", ["Function", "Terms", *map(str, variances)], rows)


if __name__ == "__main__":
    main()
