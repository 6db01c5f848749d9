"""A torch function that is one of the named activations gets its closed form."""

import pytest
import torch
from torch import nn

from gp_deker import NNGPKernel, NTKernel
from gp_deker.activations import Elementwise, LeakyReLU

from ..support import assert_matches, dense


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.relu, "relu"),
        (nn.ReLU(), "relu"),
        (nn.ReLU(inplace=True), "relu"),
        (lambda z: z.clamp_min(0), "relu"),
        (nn.functional.leaky_relu, "leaky_relu"),
        (nn.LeakyReLU(0.3), LeakyReLU(0.3)),
        (torch.abs, "abs"),
        (nn.Identity(), "identity"),
        (torch.erf, "erf"),
        (nn.GELU(), "gelu"),
        (torch.sin, "sin"),
        (nn.Tanh(), "tanh"),
        (torch.sigmoid, "sigmoid"),
    ],
)
def test_a_function_is_recognised(function, named):
    x = torch.randn(5, 2)
    assert_matches(dense(NTKernel(2, function), x), dense(NTKernel(2, named), x).detach(), 1e-15)


@pytest.mark.parametrize(
    "function", [nn.ReLU6(), nn.GELU("tanh"), nn.Softplus(beta=1e4), nn.ELU(), lambda z: 2 * z.relu(), torch.cos]
)
def test_a_similar_function_keeps_its_series(function):
    assert isinstance(NNGPKernel(activation=function).activation, Elementwise)


def test_a_state_saved_with_the_series_loads_into_the_closed_form():
    saved = NNGPKernel(activation=Elementwise(torch.relu), weight_variance=1.7).state_dict()
    kernel = NNGPKernel(activation=torch.relu)
    kernel.load_state_dict(saved)
    assert kernel.weight_variance.item() == pytest.approx(1.7)
    with pytest.raises(RuntimeError, match="saved from a kernel with"):
        NNGPKernel(activation=torch.tanh).load_state_dict(saved)
