"""Several threads get the serial results, and leave the process as they found it."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gpytorch
import numpy as np
import pytest
import torch
from linear_operator import settings as operator_settings
from threadpoolctl import threadpool_info, threadpool_limits

from gp_deker import GradientFlow, NNGPKernel, NTKernel, fit

from .estimators.support import quick, table
from .support import regression

pytestmark = pytest.mark.usefixtures("default_solvers")


def process_state():
    classes = [each for module in (gpytorch.settings, operator_settings) for each in vars(module).values()]
    flags = [(each, each.on()) for each in classes if hasattr(each, "_default")]
    values = [(each, each.value()) for each in classes if hasattr(each, "_global_value")]
    return flags, values, list(warnings.filters), {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}


def assert_same_in_threads(jobs):
    expected, before, interval = [job() for job in jobs], process_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as pool:
            actual = list(pool.map(lambda job: job(), jobs))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert process_state() == before


def test_regressor_fits():
    def job(seed):
        x, y = table(40, seed=seed)
        route = ["exact", "sparse", "matrix_free", "exact"][seed % 4]
        return quick(route=route, num_inducing=20).fit(x, y).predict(x[:5] + 1, return_std=True)

    assert_same_in_threads([partial(job, seed) for seed in range(8)])


def test_numpys_threads_rest_during_the_whole_fit():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["prefix"] == "libscipy_openblas"}

    def kernel(ard_num_dims):
        seen.update(counts())
        return NNGPKernel(1, ard_num_dims=ard_num_dims)

    if not counts():
        pytest.skip("NumPy and SciPy do not bring their own OpenBLAS here")
    seen = set()
    with threadpool_limits(2, "blas"):
        quick(kernel=kernel).fit(*table(40))
        assert (seen, counts()) == ({1}, {2})


@pytest.mark.parametrize("t", [None, 10.0])
def test_one_regressors_predictions(t):
    kernel = NNGPKernel(1, active_dims=(0, 1)) + NTKernel(1, active_dims=(2,))
    regressor = quick(kernel=kernel).fit(*table(40))
    assert_same_in_threads([partial(regressor.predict, table(9, seed=seed)[0], True, t=t) for seed in range(40)])
    assert all(isinstance(each, torch.nn.Parameter) for each in regressor.model_.parameters())


def test_one_flows_predictions():
    flow = GradientFlow(regression(30, NNGPKernel(1, active_dims=(0, 2))).train())

    def job(x):
        with torch.no_grad():
            return flow(x, 10.0).variance.numpy()

    assert_same_in_threads([partial(job, x) for x in torch.randn(40, 5, 3)])


@pytest.mark.filterwarnings("ignore:fit stopped")
def test_fits_of_models():
    def job(x, y):
        model = regression(1, NNGPKernel(1, active_dims=(0, 1)))
        model.set_train_data(x, y, strict=False)
        return fit(model, max_iter=8, progress=False).log_marginal_likelihood

    assert_same_in_threads([partial(job, x, x[:, 0].sin() + 0.1 * x[:, 2]) for x in torch.randn(8, 30, 3)])
