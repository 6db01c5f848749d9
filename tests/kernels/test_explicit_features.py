"""Explicit features against the exact kernels."""

import pytest
import torch
from gpytorch.kernels import MaternKernel
from torch import nn

from gp_deker import NNGPKernel, NTKernel
from gp_deker.kernels._explicit_features import LandmarkFeatures, LayeredFeatures, has_layered_features

from ..modules.support import ChannelNorm, Residual
from ..support import dense

SHAPE = 2, 5, 5


def conv(channels=6, **options):
    return nn.Conv2d(channels, 6, 3, **{"padding": 1, **options})


def pooled():
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 1)


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


NETWORKS = {
    "pooled": lambda: [conv(2), nn.ReLU(), nn.AvgPool2d(2), conv(bias=False), nn.ReLU(), *pooled()],
    "flattened": lambda: [conv(2), nn.Tanh(), conv(stride=2, padding=0), nn.GELU(), nn.Flatten(), nn.Linear(24, 1)],
    "skips": lambda: [conv(2), Residual(ChannelNorm(6), nn.ReLU(), conv()), nn.GroupNorm(1, 6), nn.ReLU(), *pooled()],
    "joined": lambda: [conv(2), nn.ReLU(), Joined(conv(), nn.ReLU()), conv(12).requires_grad_(False), *pooled()],
}
KERNELS = {
    "nngp": lambda net: NNGPKernel.from_module(net, SHAPE, ard_num_dims=2, lengthscale=[0.7, 1.5]),
    "ntk": lambda net: NTKernel.from_module(net, SHAPE, parameterization="ntk", weight_variance=1.5, origin=0.2),
    "standard ntk": lambda net: NTKernel.from_module(net, SHAPE),
}


@torch.no_grad()
def error(kernel, x, test, rank):
    features = LayeredFeatures(kernel, x.__getitem__, torch.arange(len(x)), rank)(test)
    return ((features @ features.T - (exact := dense(kernel, test))).norm() / exact.norm()).item()


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("network", NETWORKS)
def test_with_every_patch_as_a_landmark_they_give_the_kernel(network, kind):
    kernel, x = KERNELS[kind](nn.Sequential(*NETWORKS[network]())), torch.randn(3, 50)
    assert has_layered_features(kernel)
    assert error(kernel, x, x, 1600) < 1e-5


def test_they_approach_the_kernel_of_new_images():
    kernel, x = KERNELS["nngp"](nn.Sequential(*NETWORKS["pooled"]())), torch.randn(306, 50)
    coarse, medium, fine = (error(kernel, x[6:], x[:6], rank) for rank in (40, 200, 1000))
    assert coarse > medium > fine
    assert fine < 0.02


def test_a_wide_output_is_cut_to_the_rank():
    kernel, x = KERNELS["nngp"](nn.Sequential(conv(2), nn.ReLU(), nn.Flatten(), nn.Linear(150, 1))), torch.randn(90, 50)
    assert LayeredFeatures(kernel, x.__getitem__, torch.arange(90), 40)(x).shape == (90, 40)


def test_what_needs_means_has_none():
    centred = nn.Sequential(conv(2), nn.ReLU(), ChannelNorm(6), conv(), nn.ReLU(), *pooled())
    shifted = nn.Sequential(*NETWORKS["pooled"]())
    nn.init.constant_(shifted[0].bias, 1.0)
    kernels = [*(NNGPKernel.from_module(each, SHAPE) for each in (centred, shifted)), NNGPKernel(), MaternKernel()]
    assert not any(map(has_layered_features, kernels))


@torch.no_grad()
def test_landmark_features_are_exact_beside_a_landmark():
    kernel, x = MaternKernel(active_dims=(0, 2)), torch.randn(20, 3)
    features = LandmarkFeatures(kernel, x[:8])(x)
    torch.testing.assert_close(features @ features[:8].T, dense(kernel, x)[:, :8], atol=1e-6, rtol=0)
