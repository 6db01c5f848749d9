"""Random modules, in all the spellings of the supported layers: each is refused, or agrees with wide networks."""

import operator
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gp_deker import NNGPKernel, NTKernel

from ..support import dense
from .test_right_or_refused import Swish
from .test_wide_networks import tangent_kernel

WIDTH, DRAWS, POSITIONS = 256, 24, 3
VARIANCES = {"weight_variance": 1.5, "bias_variance": 0.1}

ACTIVATIONS = [
    torch.relu,
    F.gelu,
    nn.Tanh(),
    nn.ReLU(inplace=True),
    partial(F.leaky_relu, negative_slope=0.3, inplace=True),
    lambda h: h.abs_(),
    lambda h: h.clamp(min=0),
    lambda h: operator.imul(h, h.sigmoid()),
    lambda h: torch.where(h > 0, h, 0.2 * h),
]
LINEAR_STEPS = [
    lambda h: 0.7 * h,
    lambda h: operator.imul(h, 1.6),
    lambda h: operator.itruediv(h.view(h.shape), -2),
    lambda h: h.mul_(1.5),
    lambda h: h.clone(),
    lambda h: h.flatten(1).view_as(h),
    lambda h: h.to(h.dtype).contiguous(),
    lambda h: F.dropout(h, 0.5, training=False),
    lambda h: F.layer_norm(h.movedim(1, -1), (h.size(1),)).movedim(-1, 1),
]
SUMS = [operator.add, operator.iadd, operator.isub, torch.sub, lambda h, b: b.add_(h), partial(torch.add, alpha=0.5)]
TRAPS = [
    lambda h: Swish.apply(h, 0.2),
    lambda h: h.detach(),
    torch.no_grad()(torch.tanh),
    lambda h: [setattr(h, "data", 2 * h), h][1],
    lambda h: [operator.imul(h[:, : h.size(1) // 2], 3), h][1],
    lambda h: h * len(h),
]


class RandomModule(nn.Module):
    """Blocks that read the latest tensor, each perhaps added to an earlier one that a step in place has reached."""

    def __init__(self, seed, width):
        super().__init__()
        draw = random.Random(seed)
        self.has_positions, self.pools = draw.random() < 0.4, draw.random() < 0.5
        layer = partial(nn.Conv1d, kernel_size=3, padding=1) if self.has_positions else nn.Linear
        self.shape, self.blocks = (2, POSITIONS) if self.has_positions else (2,), []
        for _ in range(draw.randint(1, 3)):
            before = [draw.choice(LINEAR_STEPS), draw.choice(TRAPS if draw.random() < 0.1 else ACTIVATIONS)]
            self.blocks.append((before, draw.choice(SUMS) if draw.random() < 0.6 else None))
        self.layers = nn.ModuleList([layer(2, width), *(layer(width, width) for _ in self.blocks)])
        self.out = nn.Linear(width * (POSITIONS if self.has_positions and not self.pools else 1), width)
        for each in (*self.layers, self.out):
            nn.init.normal_(each.weight, std=(VARIANCES["weight_variance"] / each.weight[0].numel()) ** 0.5)
            nn.init.normal_(each.bias, std=VARIANCES["bias_variance"] ** 0.5)

    def forward(self, x):
        h = self.layers[0](x)
        for (before, add), layer in zip(self.blocks, self.layers[1:], strict=True):
            branch = h
            for step in before:
                branch = step(branch)
            h = layer(branch) if add is None else add(h, layer(branch))
        return self.out(h.mean(-1) if self.has_positions and self.pools else h.flatten(1))


def is_read_rightly(seed):
    """False if the module is refused."""
    module = RandomModule(seed, WIDTH)
    x, samples = torch.randn(3, *module.shape), []
    try:
        kernels = [kind.from_module(module, module.shape, **VARIANCES) for kind in (NNGPKernel, NTKernel)]
    except ValueError as error:
        # A step in place can put an activation right after another.
        has_trap = any(step in TRAPS for before, _ in module.blocks for step in before)
        assert ("from_module cannot take" if has_trap else "not Gaussian") in str(error)  # noqa: PT017
        return False
    for _ in range(DRAWS):
        # Saving copies lets autograd follow any step in place.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            outputs = (module := RandomModule(seed, WIDTH).float())(x.float())
        samples.append(torch.stack([outputs @ outputs.T / WIDTH, tangent_kernel(module, outputs[:, 0])]).detach())
    means, errors = torch.stack(samples).mean(0), torch.stack(samples).std(0) / DRAWS**0.5
    for kernel, mean, error in zip(kernels, means, errors, strict=True):
        expected = dense(kernel, x.flatten(1))
        # A finite width biases the kernels by a few times its inverse.
        assert ((mean - expected).abs() < 5 * error + 4 / WIDTH * expected.max()).all(), f"seed {seed}"
        assert error.max() < 0.1 * expected.max()
    return True


# A kink between two factors goes through the series, whose error is below the sampling error here.
@pytest.mark.filterwarnings("ignore:Elementwise.*is accurate only to about")
@pytest.mark.parametrize("first", [0, 20])
def test_each_is_refused_or_agrees_with_wide_networks(first):
    assert sum(map(is_read_rightly, range(first, first + 20))) >= 5
