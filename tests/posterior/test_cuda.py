"""The iterative solvers, modules and the regressor on a GPU, against the CPU."""

import copy
import math

import gpytorch
import numpy as np
import pytest
import torch

from gp_deker import EmpiricalNTKernel, GradientFlow, NNGPKernel, NTKernel, fit
from gp_deker.estimators import InfiniteWidthRegressor

from ..modules.support import SHAPE, Written, pooling_net
from ..support import GP, assert_matches, dense, gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_matrix_free_inference():
    x, test = torch.randn(1000, 3), torch.randn(10, 3)
    kernel = gpytorch.kernels.ScaleKernel(NNGPKernel(1, matrix_free=False))
    on_cpu = GP(x, x[:, 0].sin() + 0.1 * torch.randn(1000), kernel, noise=0.01).eval()
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_gpu.covar_module.base_kernel.matrix_free = True

    def results(model, test):
        product = model.covar_module(*model.train_inputs) @ model.train_targets
        latents = model(test), GradientFlow(model)(test, torch.tensor([100.0, math.inf]))
        moments = [moment for latent in latents for moment in (latent.mean, latent.variance)]
        return [product, *gradients(product, list(model.covar_module.parameters())), *moments]

    for actual, expected in zip(results(on_gpu, test.cuda()), results(on_cpu, test), strict=True):
        assert_matches(actual.cpu(), expected.detach(), 1e-4)
    estimate, exact = (fit(model, progress=False) for model in (on_gpu, on_cpu))
    assert abs(estimate.log_marginal_likelihood - exact.log_marginal_likelihood) < 1 + 4 * estimate.standard_error


@pytest.mark.parametrize("route", ["exact", "matrix_free", "sparse"])
def test_regressor(route):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))[rng.integers(100, size=150)]
    y, test = np.sin(x[:, 0]) + 0.1 * rng.normal(size=150), rng.normal(size=(5, 2))
    on_gpu, on_cpu = (
        InfiniteWidthRegressor(NNGPKernel, route=route, num_inducing=40, device=device).fit(x, y).predict(test, True)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


def recurrent():
    return Written(lambda x, lstm: lstm(x.flatten(2))[0][:, -1], torch.nn.LSTM(16, 2, batch_first=True))


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(
    ("build", "tolerance"),
    [
        (lambda: NTKernel(), 1e-5),
        (lambda: NTKernel.from_module(pooling_net(), SHAPE), 1e-4),
        # cuDNN has a setting of its own for TF32, which is on by default.
        (lambda: EmpiricalNTKernel(recurrent(), SHAPE), 1e-2),
    ],
)
@pytest.mark.usefixtures("float32")
def test_kernels_in_float32(build, tolerance, precision):
    kernel, x = build(), torch.randn(64, 32)
    expected = dense(kernel, x.double()).detach()
    torch.set_float32_matmul_precision(precision)
    try:
        assert_matches(dense(kernel.cuda(), x.cuda()).cpu(), expected, tolerance)
    finally:
        torch.set_float32_matmul_precision("highest")
