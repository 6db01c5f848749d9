"""Small modules, and their kernels from a plain recursion over all pairs of positions."""

import math

import pytest
import torch
from torch import nn

from gp_deker import NNGPKernel, NTKernel

both_kinds = pytest.mark.parametrize("kind", [NNGPKernel, NTKernel])
both_evaluations = pytest.mark.parametrize("evaluation", ["eager", "compiled"])
SHAPE = 2, 4, 4


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Written(nn.Module):
    """A module whose forward is ``function(x, *layers)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def build(layers):
    """From a reference case."""
    return [Residual(*build(given)) if name == "Residual" else getattr(nn, name)(**given) for name, given in layers]


def pooling_net(width=3, activation=nn.ReLU, bias=True):
    """For inputs of ``SHAPE``."""
    return nn.Sequential(
        nn.Conv2d(2, width, 3, padding=1, bias=bias),
        activation(),
        nn.AvgPool2d(2),
        nn.Conv2d(width, width, 3, padding=1, bias=bias),
        activation(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 1, bias=bias),
    )


def mlp(width=5, features=32):
    hidden = [nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 1))


#: One module for each of the two kinds of recursion.
both_nets = pytest.mark.parametrize("net", [pooling_net, mlp])


def rows(count, shape=SHAPE):
    return torch.randn(count, math.prod(shape))


@torch.no_grad()
def plain_kernels(module, x, parameterization):
    """The NNGP and NTK of images, with the module's own variances. Arrays are ``n x positions x n x positions``."""
    flat = x.flatten(2)
    covariance = torch.einsum("acp,bcq->apbq", flat, flat) / x.size(1)
    covariance, tangent, _ = _through(module, covariance, torch.zeros_like(covariance), x.shape[2:], parameterization)
    return covariance[:, 0, :, 0], tangent[:, 0, :, 0]


def _through(layer, covariance, tangent, grid, parameterization):
    if isinstance(layer, nn.Sequential):
        after = covariance, tangent, grid
        for each in layer:
            after = _through(each, *after, parameterization)
        return (after[0] + covariance, after[1] + tangent, grid) if isinstance(layer, Residual) else after
    variance = torch.einsum("apap->ap", covariance)
    one, two = variance[:, :, None, None], variance
    if isinstance(layer, nn.Flatten):
        return covariance, tangent, grid
    if isinstance(layer, nn.LayerNorm):
        scale = ((one + layer.eps) * (two + layer.eps)).rsqrt()
        return covariance * scale, tangent * scale, grid
    if isinstance(layer, nn.ReLU):
        norm = (one * two).sqrt()
        cosine = (covariance / norm).nan_to_num().clamp(-1, 1)
        angle = cosine.where(cosine < 1 - 1e-14, 1.0).acos()
        slope = (math.pi - angle) / (2 * math.pi)
        return norm * angle.sin() / (2 * math.pi) + covariance * slope, tangent * slope, grid
    if isinstance(layer, Sine):
        damping = (-(one + two) / 2).exp()
        return damping * covariance.sinh(), tangent * damping * covariance.cosh(), grid

    # The real layer shows where it sends each position: through each tap, or through its pool.
    impulses = torch.eye(math.prod(grid)).view(-1, 1, *grid)
    if isinstance(layer, nn.Linear):
        response = impulses.view(len(impulses), -1, 1, 1)
    elif isinstance(layer, nn.Conv2d):
        taps = torch.eye(math.prod(layer.kernel_size)).view(-1, 1, *layer.kernel_size)
        response = layer._conv_forward(impulses, taps, None)
    else:
        response = layer(impulses)
    maps = response.flatten(2)
    covariance, tangent = (
        torch.einsum("ptr,apbq,qts->arbs", maps, each, maps) / maps.size(1) for each in (covariance, tangent)
    )
    if not hasattr(layer, "weight"):
        return covariance, tangent, response.shape[2:]
    fan_in, has_bias = layer.weight[0].numel(), layer.bias is not None
    w, b = fan_in * layer.weight.square().mean(), layer.bias.square().mean() if has_bias else 0.0
    fresh = w * covariance + b if parameterization == "ntk" else fan_in * covariance + has_bias
    return w * covariance + b, fresh + w * tangent, response.shape[2:]


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()
