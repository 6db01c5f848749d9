"""Gradient flow on the matrix-free operator, against the eigendecomposition."""

import math

import pytest
import torch
from linear_operator.utils.warnings import NumericalWarning

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel
from gp_deker._solvers import lanczos

from ..support import GP, LargestTensor, assert_agree, assert_matches, both, gradients, regression, use_small_tiles

TIMES = [0.0, 10.0, 1e4, math.inf]


@pytest.mark.parametrize(("kind", "train"), [(NNGPKernel, "all"), (NNGPKernel, "readout"), (DEKERKernel, "readout")])
def test_flow_matches_the_eigendecomposition(kind, train, iterative):
    model, x = regression(400, kind(1), noise=0.1), torch.randn(17, 3)
    flow = GradientFlow(model, train)

    def compute():
        with torch.no_grad():
            latent = flow(x, torch.tensor(TIMES))
        return latent, latent.variance, flow.error_estimate

    free, stored = both(model, compute)
    assert_agree(free[0], stored[0].mean, stored[1])
    assert 0 < free[2] <= 1e-5
    assert stored[2] == 0


def test_flow_stores_no_matrix(monkeypatch):
    use_small_tiles(monkeypatch, 40_000)
    model = regression(900, NNGPKernel(1, matrix_free=True))
    with torch.no_grad(), LargestTensor() as largest:
        GradientFlow(model)(torch.randn(3, 3), t=10.0).variance.sum()
    assert largest.size < 900**2 / 4


def test_flow_steps_covariances_and_stopping(iterative):
    model, x = regression(50, NTKernel(1), noise=0.2), torch.randn(20, 3, requires_grad=True)
    flow, y = GradientFlow(model, learning_rate=0.3), torch.randn(20)

    def compute():
        latent = flow(x, steps=torch.tensor([1, 40]))
        slope = gradients(latent.mean + latent.variance, x)
        return latent.mean, latent.covariance_matrix, slope, flow.max_learning_rate, flow.stopping_time(x, y)

    torch.testing.assert_close(*both(model, compute), rtol=1e-5, atol=1e-7)


def test_flow_without_noise_on_repeated_rows(iterative):
    x, test = torch.randn(30, 3).repeat(2, 1), torch.randn(4, 3)
    model = GP(x, torch.randn(60), NNGPKernel(1))
    free, stored = both(model, lambda: GradientFlow(model, noise=0.0)(test, math.inf).mean)
    assert_matches(free, stored.detach(), 1e-8)


def test_flow_warns_when_lanczos_runs_out_of_room_and_its_estimate_holds(iterative, monkeypatch):
    monkeypatch.setattr(lanczos, "_MAX_BASIS", 1)
    model, x = regression(400, NNGPKernel(1), noise=2e-4), torch.randn(20, 3)
    flow = GradientFlow(model, "readout")
    with pytest.warns(NumericalWarning, match="Lanczos did not converge"):
        free, stored = both(model, lambda: (flow(x, math.inf).mean, flow.error_estimate))
    # A change of the weights reaches a prediction through at most its prior deviation times the weights' norm.
    (train,) = model.train_inputs
    norm = (
        model.train_targets @ model.likelihood(model.forward(train)).covariance_matrix.inverse() @ model.train_targets
    )
    assert ((free[0] - stored[0]).abs() < free[1] * (norm * model.covar_module(x, diag=True)).sqrt()).all()


def test_flow_refuses_the_gradients_that_it_lacks(iterative):
    model = regression(40, NNGPKernel(1, matrix_free=True))
    with pytest.raises(RuntimeError, match=r"no gradient in the time, the kernel.*matrix_free=False"):
        GradientFlow(model)(torch.randn(2, 3), 1.0).mean.sum().backward()
