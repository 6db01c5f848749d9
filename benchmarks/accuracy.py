"""How far finite networks and SGD runs are from their limits, and the error of Elementwise activations."""

import argparse

import torch
from measure import print_table

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, finite
from gp_deker.activations import Elementwise


def relative_error(draws: list[torch.Tensor], limit: torch.Tensor) -> float:
    """The root mean square over draws of the Frobenius error, relative to the limit's norm."""
    return float((torch.stack(draws) - limit).square().mean(0).sum().sqrt() / limit.norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    draws = parser.parse_args().draws
    torch.manual_seed(0)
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
