"""Real torch modules, and ``finite.Network``, approach the kernels as they widen. Bounds come from sampling errors."""

import copy
import pickle

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch import nn

from gp_deker import GradientFlow, NNGPKernel, NTKernel, finite

from ..support import GP, assert_matches, dense
from .support import SHAPE, ChannelNorm, Residual, mlp, pooling_net, rows


def strided(width):
    return nn.Sequential(
        nn.Conv2d(2, width, 3, stride=2, padding=1),
        nn.GELU(),
        nn.AvgPool2d(2, 1),
        nn.Conv2d(width, width, 2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 8),
    )


def residual(width):
    norm = ChannelNorm(width, elementwise_affine=False)
    branch = Residual(norm, nn.ReLU(), nn.Conv2d(width, width, 2, dilation=2, padding=1, padding_mode="circular"))
    return nn.Sequential(nn.Conv2d(2, width, 3, bias=False), branch, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def partly_frozen(width):
    module = strided(width)
    module[0].weight.requires_grad_(False)
    module[3].bias.requires_grad_(False)
    return module


def variances(module):
    """Those of torch's own initialisation."""
    layers = [each for each in module.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    biases = [0.0 if each.bias is None else 1 / (3 * each.weight[0].numel()) for each in layers]
    return {"weight_variance": 1 / 3, "bias_variance": biases}


def gaussian(module):
    """Torch's uniform weights leave a first layer with few inputs slightly non-Gaussian, at any width."""
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            nn.init.normal_(parameter, std=(3 * layer.weight[0].numel()) ** -0.5)
    return module


def tangent_kernel(module, outputs):
    trained = [each for each in module.parameters() if each.requires_grad]
    parts = (torch.autograd.grad(each, trained, retain_graph=True) for each in outputs)
    jacobian = torch.stack([torch.cat([each.flatten() for each in part]) for part in parts])
    return jacobian @ jacobian.T


def assert_mean_is(samples, expected, resolution):
    """Within four standard errors, which are themselves a small part of the values."""
    samples = torch.stack(samples).detach()
    error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() < 4 * error).all()
    assert error.max() < resolution * expected.max()


# A finite width biases the kernel by about 1/width, which has to stay below the sampling error.
@pytest.mark.parametrize(
    ("net", "width", "draws"), [(strided, 128, 250), (residual, 512, 30), (partly_frozen, 128, 250), (mlp, 128, 800)]
)
def test_wide_torch_modules_have_these_kernels(net, width, draws):
    x, covariances, tangents = 2 * torch.randn(3, 2, 6, 6) if net is not mlp else 2 * torch.randn(3, *SHAPE), [], []
    for _ in range(draws):
        outputs = (module := gaussian(net(width)))(x)
        covariances.append(outputs @ outputs.T / outputs.size(1))
        tangents.append(tangent_kernel(module, outputs[:, 0]))
    prior, tangent = (kind.from_module(module, x.shape[1:], **variances(module)) for kind in (NNGPKernel, NTKernel))
    assert_mean_is(covariances, dense(prior, x.flatten(1)), 0.15 if net is mlp else 0.05)
    assert_mean_is(tangents, dense(tangent, x.flatten(1)), 0.01)


@pytest.mark.parametrize("parameterization", ["standard", "ntk"])
@pytest.mark.parametrize("net", [strided, residual, partly_frozen])
def test_finite_networks_of_another_width_have_these_kernels(net, parameterization):
    module, x = net(5), rows(3, (2, 6, 6))
    options = {"parameterization": parameterization, "ard_num_dims": 2, "lengthscale": [0.7, 1.5], "weight_variance": 2}
    prior, tangent = (ScaleKernel(kind.from_module(module, (2, 6, 6), **options)) for kind in (NNGPKernel, NTKernel))
    networks = [finite.Network(prior, 72, 128) for _ in range(40)]
    assert_mean_is([finite.empirical_nngp(each, x) for each in networks], dense(prior, x), 0.03)
    assert_mean_is([finite.empirical_ntk(each, x) for each in networks], dense(tangent, x), 0.03)
    assert_matches(finite.empirical_ntk(networks[0], x), tangent_kernel(networks[0], networks[0](x)))


def test_at_the_modules_own_width_a_finite_network_is_the_module():
    module, x = pooling_net(), rows(4)
    network = finite.Network(NTKernel.from_module(module, SHAPE), 32, 3)
    for weights, layer in zip(network.weights, (module[0], module[3], module[7]), strict=True):
        weights.data = torch.cat([layer.weight.movedim(1, -1).flatten(1), layer.bias[:, None]], dim=1).detach()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
    for _ in range(3):
        optimizer.zero_grad()
        ((module(x.view(-1, *SHAPE))[:, 0] - x[:, 0]).square().mean() / 2).backward()
        optimizer.step()
    list(finite.gradient_descent(network, x, x[:, 0], [3], learning_rate=0.3))
    for each in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert_matches(each(x.view(2, 2, 32)), module(x.view(-1, *SHAPE)).view(2, 2))
    linearized = finite.LinearizedNetwork(network, x, x[:, 1])
    assert_matches(linearized(x, float("inf")), x[:, 1], 1e-8)
    assert [*linearized.weight_change(1.0)] == [name for name, _ in network.named_parameters()]


@pytest.mark.parametrize("train", ["all", "readout"])
def test_the_flow_follows_sgd_at_the_users_own_learning_rate(train):
    x, rate, steps, outputs = rows(12), 0.02, 6, []
    images, y = x.view(-1, *SHAPE), 0.3 * x[:8].mean(1) + 0.2
    for _ in range(60):
        module = pooling_net(96)
        optimizer = torch.optim.SGD((module if train == "all" else module[-1]).parameters(), lr=rate)
        for _ in range(steps):
            optimizer.zero_grad()
            ((module(images[:8])[:, 0] - y).square().mean() / 2).backward()
            optimizer.step()
        outputs.append(module(images[8:])[:, 0])
    model = GP(x[:8], y, NTKernel.from_module(module, SHAPE, **variances(module)))
    predicted = GradientFlow(model, train, learning_rate=rate, noise=0.0)(x[8:], steps=steps)
    assert_mean_is(outputs, predicted.mean, 0.25)
    # The standard error of a standard deviation from m draws is 1/√(2m) of it.
    torch.testing.assert_close(torch.stack(outputs).std(0), predicted.stddev, rtol=4 / 120**0.5, atol=0)


@pytest.mark.parametrize("net", [strided, residual])
@pytest.mark.parametrize("parameterization", ["standard", "ntk"])
def test_the_flow_of_a_readout_uses_the_last_layers_tangent_kernel(net, parameterization):
    kernel, x = NTKernel.from_module(net(5), (2, 6, 6), parameterization=parameterization), rows(3, (2, 6, 6))
    tangent = kernel._tangent_kernel("readout") or kernel._prior_kernel()
    samples = [finite.empirical_ntk(finite.Network(kernel, 72, 128), x, train="readout") for _ in range(40)]
    assert_mean_is(samples, dense(tangent, x), 0.03)


def test_a_finite_network_refuses_what_the_module_fixes():
    kernel = NTKernel.from_module(pooling_net(), SHAPE)
    with pytest.raises(ValueError, match="fixes its depth at 2"):
        finite.Network(kernel, 32, 4, depth=5)
    with pytest.raises(ValueError, match="has 32 features"):
        finite.Network(kernel, 30, 4)
    with pytest.raises(MemoryError, match="Lower the width"):
        finite.Network(kernel, 32, 10**6)
