"""Models, kernel grids and comparisons that several test files use."""

import contextlib
import json
import math
from functools import partial
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch import settings
from gpytorch.kernels import ScaleKernel
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._engine import tiles
from gp_deker.activations import GELU, Elementwise, LeakyReLU, ReLU

ROOT = Path(__file__).parents[1]
OLDER_GPYTORCH = TorchVersion(gpytorch.__version__) < "1.15.2"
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
#: A process builds each loop once, so the tests that need most of them all go to one worker.
shares_loops = pytest.mark.xdist_group("loops")
_MAIN = [
    partial(NNGPKernel),
    partial(NTKernel),
    partial(NTKernel, depth=math.inf, activation="erf"),
    partial(DEKERKernel),
    partial(DEKERKernel, depth=math.inf),
]
#: One kernel for each code path above the formulas.
main_kernels = pytest.mark.parametrize("build", _named(_MAIN))
#: Those, and one for each other kind of layer or of row terms.
varied_kernels = pytest.mark.parametrize(
    "build",
    _named(
        [
            *_MAIN,
            partial(NNGPKernel, depth=0),
            partial(NNGPKernel, depth=2, activation="tanh"),
            partial(NTKernel, depth=2, activation=SOFTPLUS),
            partial(NTKernel, depth=3, bias_variance=0),
            partial(NTKernel, depth=2, residual=0.7, input_variance=0.4),
            partial(NNGPKernel, depth=math.inf, residual=0.3),
            partial(DEKERKernel, depth=math.inf, family="erf", data_map="rbf"),
            partial(DEKERKernel, depth=5, bias_variance=0),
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


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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


def regression(n, kernel, noise=0.01, outputs=(), **keywords):
    x = torch.randn(n, 3)
    y = x[:, 0].sin() + x[:, 1].abs() + 0.1 * torch.randn(*outputs, n)
    return GP(x, y, ScaleKernel(kernel, batch_shape=kernel.batch_shape), noise=noise, **keywords).eval()


def afresh(model, compute):
    """``compute()`` matrix-free, and dense by Cholesky."""

    def run():
        free = any(getattr(module, "matrix_free", False) for module in model.modules())
        model.train().eval()
        with settings.fast_computations(free, free, free):
            return compute()

    return both(model, run)


def assert_agree(actual, mean, variance):
    torch.testing.assert_close(actual.mean, mean, rtol=0, atol=1e-5)
    torch.testing.assert_close(actual.variance, variance, rtol=1e-3, atol=0)


class LargestTensor(TorchDispatchMode):
    """The most numbers that any one operation has produced."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.size = max(self.size, each.untyped_storage().nbytes() // each.element_size())
        return result


def both(kernel, compute):
    """``compute()`` with the kernel matrix-free, and dense."""
    results = []
    for choice in (True, False):
        for module in kernel.modules():
            if hasattr(module, "matrix_free"):
                module.matrix_free = choice
        results.append(compute())
    return results


class OnMps(torch.Tensor):
    """Stands in for a tensor on Apple's MPS while :class:`WithoutFloat64` is active."""


class WithoutFloat64(TorchFunctionMode):
    """Raises MPS's error for a float64 result from such a tensor, unless it has been through ``cpu()``."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if any(isinstance(each, OnMps) for each in args) and getattr(result, "dtype", None) == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return result
