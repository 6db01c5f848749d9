"""Modules whose parameters say more than their variances, and the layers that format 4 is the first to hold."""

from functools import partial

import torch
from torch import nn

from gp_deker import MonteCarloKernel, NNGPKernel, NTKernel

from .cases import TEST, Case, kernel_case
from .later_cases import network_case


def filled(module):
    """With evenly spread numbers, which are the same in every version of torch."""
    for place, each in enumerate(module.parameters()):
        if each.dim() > 1:
            each.data = ((place + 0.618034 * torch.arange(1, each.numel() + 1)) % 1 - 0.5).view_as(each).to(each)
        elif each.std(correction=0) > 0:
            each.data.fill_(0.3)
    return module


def misread():
    """Commit a5916a1 took its weights and its constant biases for Gaussian, and left its gain out."""
    module = filled(
        nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 6), nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 1))
    )
    nn.init.constant_(module[3].weight, 5)
    return module


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 4), nn.BatchNorm1d(4)
        self.first, self.gate, self.last = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(12, 1)

    def forward(self, x):
        h = self.norm(self.first(torch.cat([x.sin(), x.cos()], 1))).relu()
        return self.last(torch.cat([h * self.gate(h), self.table((x[:, :2] + 1.5).long()).flatten(1)], 1))


def everything():
    return NTKernel.from_module(filled(Everything()), 3)


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 1))


#: Written by commit a5916a1.
MISREAD = {
    "misread ntk": kernel_case(lambda: NTKernel.from_module(misread(), 3)),
    "misread nngp": kernel_case(lambda: NNGPKernel.from_module(misread(), 3, parameterization="ntk")),
}
CASES = {
    **MISREAD,
    "every layer": kernel_case(everything),
    "network of every layer": network_case(everything),
    "sampled kernel": Case(partial(MonteCarloKernel, small, samples=3), lambda kernel: [kernel(TEST).to_dense()]),
}
