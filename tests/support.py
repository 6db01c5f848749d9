"""Models, kernel grids and comparisons that several test files use."""

import json
import math
from functools import partial
from pathlib import Path

import gpytorch
import pytest
import torch

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._engine import tiles
from gp_deker.activations import GELU, Elementwise, LeakyReLU, ReLU

ROOT = Path(__file__).parents[1]
ACTIVATIONS = ["relu", "leaky_relu", "abs", "identity", "erf", "gelu", "sin", "tanh", "sigmoid"]
FAMILIES = ["relu", "linear", "erf", "bernoulli"]
DATA_MAPS = ["arccos", "linear", "rbf", "erf", "zero"]
SOFTPLUS = Elementwise(torch.nn.functional.softplus)


def _builders():
    for kind in (NNGPKernel, NTKernel):
        for activation in [*ACTIVATIONS, SOFTPLUS]:
            yield partial(kind, depth=2, activation=activation)
        yield partial(kind, depth=0)
        yield partial(kind, depth=3, bias_variance=0)
        yield partial(kind, depth=2, residual=0.7, input_variance=0.4)
        yield partial(kind, depth=math.inf, residual=0.3)
    for activation in [*ACTIVATIONS[1:], SOFTPLUS]:
        yield partial(NTKernel, depth=math.inf, activation=activation)
    for family in FAMILIES:
        for data_map in DATA_MAPS:
            yield partial(DEKERKernel, depth=2, family=family, data_map=data_map)
            if data_map != "zero":
                yield partial(DEKERKernel, depth=math.inf, family=family, data_map=data_map)
    yield partial(DEKERKernel, depth=5, bias_variance=0)
    yield partial(DEKERKernel, depth=3, bias_variance=0, data_map="rbf")
    yield partial(DEKERKernel, depth=math.inf, bias_variance=0, data_map="linear")
    for activation in (GELU(), ReLU()):
        yield partial(DEKERKernel, depth=2, family=activation)
        yield partial(DEKERKernel, depth=math.inf, family=activation, data_map="rbf")


def _named(builders):
    return [
        pytest.param(each, id="-".join([each.func.__name__, *map(str, each.keywords.values())])) for each in builders
    ]


#: Every activation, family and data map, unrolled and at the fixed point. Call one with further keywords.
BUILDERS = list(_builders())
every_kernel = pytest.mark.parametrize("build", _named(BUILDERS))
every_fixed_point = pytest.mark.parametrize(
    "build", _named(each for each in BUILDERS if each.keywords["depth"] == math.inf)
)
#: One kernel for each code path above the formulas.
main_kernels = pytest.mark.parametrize(
    "build",
    _named(
        [
            partial(NNGPKernel),
            partial(NTKernel),
            partial(NTKernel, depth=math.inf, activation="erf"),
            partial(DEKERKernel),
            partial(DEKERKernel, depth=math.inf),
        ]
    ),
)


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, noise=None, mean=None, likelihood=None):
        if likelihood is None:
            likelihood = gpytorch.likelihoods.GaussianLikelihood()
        super().__init__(x, y, likelihood)
        self.mean_module = gpytorch.means.ZeroMean() if mean is None else mean
        self.covar_module = kernel
        self.to(x.dtype)
        if noise is not None:
            self.likelihood.noise = torch.as_tensor(noise, dtype=x.dtype)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def dense(kernel, x1, x2=None):
    return kernel(x1, x2).to_dense()


def assert_matches(actual, expected, tolerance=1e-12):
    """The largest error, relative to the largest expected value, is within the tolerance."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert actual.shape == expected.shape
    error = (actual.detach().double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max(), (
        f"error {error:.2e} against values up to {expected.abs().max():.2e}"
    )


def gradients(output, inputs):
    """The gradients of a fixed, unsymmetric weighting of the output."""
    weights = torch.arange(output.numel(), dtype=output.dtype, device=output.device).sin().reshape(output.shape)
    return torch.autograd.grad((output * (weights + 0.3)).sum(), inputs)


def use_small_tiles(monkeypatch, entries):
    monkeypatch.setattr(tiles, "_MAX_ENTRIES", entries)


def reference_cases(name):
    cases = json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())["cases"]
    return [pytest.param(case, id=case["name"]) for case in cases]


def kernel_for(case, kind, **keywords):
    """The kernel that a reference case describes."""
    names = "activation family data_map weight_variance bias_variance input_variance residual regularization"
    keywords |= {name: case[name] for name in [*names.split(), "data_variance", "data_mean"] if name in case}
    if "negative_slope" in case:
        keywords["activation"] = LeakyReLU(negative_slope=case["negative_slope"])
    return kind(depth=float(case["depth"]), **{"bias_variance": 0, **keywords})


def posterior_by_cholesky(model, x):
    """An exact GP's latent mean and covariance, in plain torch."""
    kernel, (train,) = model.covar_module, model.train_inputs
    factor = torch.linalg.cholesky(dense(kernel, train) + model.likelihood.noise * torch.eye(len(train)))
    weights = torch.cholesky_solve(dense(kernel, train, x), factor).T
    mean = model.mean_module(x) + weights @ (model.train_targets - model.mean_module(train))
    return mean.detach(), (dense(kernel, x) - weights @ dense(kernel, train, x)).detach()
