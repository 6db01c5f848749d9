"""Kernels of two convolutional networks on 32 x 32 x 3 images, beside jitted neural-tangents."""

import argparse
from itertools import product

import torch
from measure import describe_machine, in_a_fresh_process, medians, neural_tangents, peak_bytes, print_table, seconds
from torch import nn

from gp_deker import NNGPKernel, NTKernel

SHAPE = 3, 32, 32
KERNELS = {"nngp": NNGPKernel, "ntk": NTKernel}
MYRTLE, NO_POOLING = "Myrtle-5", "4 convolutions"
#: The rows and the columns of a timed matrix. The peer's are what it is fastest at.
OUR_SIZES = {MYRTLE: (32, 32), NO_POOLING: (256, 256)}
PEER_SIZES = {MYRTLE: (8, 8), NO_POOLING: (32, 32)}


def network(name: str) -> nn.Module:
    def layer(channels: int = 8) -> list[nn.Module]:
        return [nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.ReLU()]

    if name == MYRTLE:
        body = [*layer(3), *layer(), nn.AvgPool2d(2), *layer(), nn.AvgPool2d(2), *layer(), nn.AdaptiveAvgPool2d(1)]
    else:
        body = [*layer(3), *layer(), *layer(), *layer()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(8 if name == MYRTLE else 8 * 32 * 32, 1, bias=False))


def kernel_of(name: str, kind: str) -> torch.nn.Module:
    return KERNELS[kind].from_module(
        network(name), SHAPE, weight_variance=[2.0] * 5, parameterization="ntk", progress=False
    )


def images(count: int) -> torch.Tensor:
    return torch.randn(count, *SHAPE).flatten(1)


def our_seconds(name: str, kind: str, dtype: str, rounds: int) -> dict[str, float]:
    """For each pair: of the matrix, and of the backward pass that gives the gradient in all hyperparameters."""
    torch.set_default_dtype(getattr(torch, dtype))
    kernel, (x1, x2) = kernel_of(name, kind), map(images, OUR_SIZES[name])
    total = kernel(x1, x2).to_dense().sum()
    jobs = {
        "forward": torch.no_grad()(lambda: kernel(x1, x2).to_dense()),
        "gradient": lambda: total.backward(retain_graph=True),
    }
    return {job: time / (len(x1) * len(x2)) for job, time in medians(jobs, rounds).items()}


def whole_gram(name: str, dtype: str, n: int) -> list[float]:
    """Seconds for a new kernel's Gram matrix and for its gradient, and the gigabytes of the whole process."""
    torch.set_default_dtype(getattr(torch, dtype))
    kernel, x, grams = kernel_of(name, "nngp"), images(n), []
    forward = seconds(lambda: grams.append(kernel(x).to_dense()))
    return [forward, seconds(grams[0].sum().backward), peak_bytes() / 1e9]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--n", type=int, default=320, help="images in the whole Gram matrix, or 0 to skip it")
    parser.add_argument("--neural-tangents", metavar="PYTHON", help="the interpreter of an environment that has it")
    options = parser.parse_args()
    rows = []
    for name, dtype in product(OUR_SIZES, options.dtypes):
        theirs = {}
        if options.neural_tangents:
            theirs = neural_tangents(options.neural_tangents, "images", dtype, int(name == MYRTLE), *PEER_SIZES[name])
        for kind in KERNELS:
            ours = in_a_fresh_process(our_seconds, name, kind, dtype, options.rounds)
            peer = [1e3 * theirs[kind], theirs[kind] / ours["forward"]] if theirs else ["", ""]
            rows.append([name, kind.upper(), dtype, 1e3 * ours["forward"], *peer, ours["gradient"] / ours["forward"]])
    header = ["Network", "Kernel", "dtype", "gp_deker", "neural-tangents", "Speed-up", "Gradient, in forward passes"]
    print_table(f"Milliseconds for a pair of images; {describe_machine('cpu')}", header, rows)
    if options.n:
        dtype = options.dtypes[0]
        rows = [[name, *in_a_fresh_process(whole_gram, name, dtype, options.n)] for name in OUR_SIZES]
        header = ["Network", "Matrix, seconds", "Gradient, seconds", "Whole process, GB"]
        print_table(f"The NNGP's Gram matrix of {options.n} images, in {dtype}", header, rows)


if __name__ == "__main__":
    main()
