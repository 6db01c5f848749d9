"""The kernels of gated and concatenated modules beside a plain one's, and MonteCarloKernel beside its networks."""

import argparse
from functools import partial

import torch
from measure import Job, describe_machine, medians, peak_extra_bytes, print_table
from torch import Tensor, nn

from gp_deker import MonteCarloKernel, NNGPKernel, NTKernel

FEATURES, WIDTH, DEPTH, SAMPLES = 20, 256, 3, 16


class MLP(nn.Module):
    """Each hidden layer is plain, is multiplied by a gate, or is concatenated with the input."""

    def __init__(self, kind: str, features: int = FEATURES) -> None:
        super().__init__()
        self.kind, sizes = kind, [features] + [WIDTH + features * (kind == "concatenated")] * DEPTH
        self.layers, self.gates = (nn.ModuleList(nn.Linear(each, WIDTH) for each in sizes[:-1]) for _ in range(2))
        self.head = nn.Linear(sizes[-1], 1)

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for layer, gate in zip(self.layers, self.gates, strict=True):
            h = layer(h).relu() * gate(h) if self.kind == "gated" else layer(h).relu()
            h = torch.cat([h, x], -1) if self.kind == "concatenated" else h
        return self.head(h)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(8, 64), nn.Linear(64, 1)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)).mean(1))


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))


def pooling_net() -> nn.Module:
    blocks = (each for size in (3, 32) for each in (nn.Conv2d(size, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 4 * 4, 1))


#: Each with the shape of its inputs, and the number of inputs to its last layer.
SAMPLED = {
    "MLP": (perceptron, (FEATURES,), WIDTH),
    "CNN with max pooling": (pooling_net, (3, 16, 16), 512),
    "Transformer": (Encoder, (16, 8), 64),
}


def exact(n: int, rounds: int) -> None:
    def job(kind: type, module: nn.Module, features: int = FEATURES) -> Job:
        kernel, x = kind.from_module(module, features), torch.randn(n, features)
        return lambda: kernel(x).to_dense().sum().backward()

    rows = []
    for kind in (NNGPKernel, NTKernel):
        with_means = MLP("plain")
        for layer in with_means.layers:
            nn.init.constant_(layer.bias, 0.1)
        jobs = {name: job(kind, MLP(name)) for name in ("plain", "gated", "concatenated")}
        jobs |= {"constant biases": job(kind, with_means), "3 inputs, uniform": job(kind, MLP("plain", 3), 3)}
        plain, *others = medians(jobs, rounds).values()
        rows.append([kind.__name__, 1e3 * plain, *(each / plain for each in others)])
    title = f"A Gram matrix and its gradient at n = {n}, over the plain MLP's time; {describe_machine('cpu')}"
    print_table(title, ["Kernel", "plain, ms", *list(jobs)[1:]], rows)


@torch.no_grad()
def sampled(n: int, rounds: int) -> None:
    def by_hand(networks: list[nn.Module], x: Tensor, features: Tensor) -> Tensor:
        for network in networks:
            network(x)
        return features @ features.T

    rows = []
    for name, (make, shape, width) in SAMPLED.items():
        kernel, x = MonteCarloKernel(make, shape, samples=SAMPLES, progress=False), torch.randn(n, *shape)
        jobs = {
            # The same rows would be answered from the kernel's cache.
            "kernel": lambda kernel=kernel, x=x: kernel(x.flatten(1) + torch.rand(())).to_dense(),
            "by hand": partial(by_hand, [make().eval() for _ in range(SAMPLES)], x, torch.randn(n, SAMPLES * width)),
        }
        ours, floor = medians(jobs, rounds).values()
        rows.append([name, ours, floor, ours / floor])
    header = ["Network", "Kernel, seconds", "Forward passes and one product", "Ratio"]
    print_table(f"MonteCarloKernel's NNGP of {SAMPLES} networks at n = {n}", header, rows)


def sampled_job(tangent: bool, samples: int, n: int) -> Job:
    kernel = MonteCarloKernel(perceptron, samples=samples, tangent=tangent, progress=False)
    x = torch.randn(n, FEATURES, requires_grad=True)
    return lambda: kernel(x).to_dense().sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    exact(options.n, options.rounds)
    torch.set_default_dtype(torch.float32)
    sampled(options.n, options.rounds)
    sizes = [(SAMPLES, options.n), (10 * SAMPLES, options.n)]
    rows = [[*size, *(peak_extra_bytes(sampled_job, each, *size) / 1e6 for each in (False, True))] for size in sizes]
    print_table("Its rise in peak memory for the MLP with input gradients, MB", ["Samples", "n", "NNGP", "NTK"], rows)


if __name__ == "__main__":
    main()
