"""Training with momentum, against ``torch.optim.SGD`` itself."""

import math
import pickle

import mpmath
import pytest
import torch
from torch import nn

from gp_deker import GradientFlow, NNGPKernel, NTKernel
from gp_deker._flow.schedule import Schedule

from ..support import GP, assert_matches, dense, gradients, regression


def learned_by_sgd(gram, learning_rate, momentum, steps):
    """The matrix that takes targets to a kernel model's coefficients."""
    root = torch.linalg.cholesky(gram)
    weights = torch.zeros_like(gram, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=learning_rate, momentum=momentum)
    for _ in range(steps):
        optimizer.zero_grad()
        ((root @ weights - torch.eye(len(gram))).square().sum() / (2 * len(gram))).backward()
        optimizer.step()
    return torch.linalg.solve(root.T, weights.detach())


@pytest.mark.parametrize("train", ["all", "readout"])
@pytest.mark.parametrize("momentum", [0.3, 0.9])
@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.usefixtures("iterative")
@torch.no_grad()
def test_means_covariances_and_losses_are_those_of_sgd(train, momentum, matrix_free):
    x, y, test, steps = torch.randn(9, 3), torch.randn(9), torch.randn(4, 3), [0, 1, 2, 7, 40]
    prior, tangent = NNGPKernel(), NTKernel() if train == "all" else NNGPKernel()
    flow = GradientFlow(GP(x, y, NTKernel(matrix_free=matrix_free), noise=0.1), train, momentum=momentum)
    flow.learning_rate, noise = 0.9 * flow.max_learning_rate, 0.1 * torch.eye(9)
    latent, losses = flow(test, steps=torch.tensor(steps)), flow.test_loss(test, y[:4], steps=torch.tensor(steps))
    for index, count in enumerate(steps):
        gram = dense(tangent, x) + noise
        with torch.enable_grad():
            learned = learned_by_sgd(gram, flow.learning_rate, momentum, count)
        gain = dense(tangent, test, x) @ learned
        cross = gain @ dense(prior, x, test)
        covariance = dense(prior, test) - cross - cross.T + gain @ (dense(prior, x) + noise) @ gain.T
        assert_matches(latent.mean[index], gain @ y, 1e-10)
        assert_matches(latent.covariance_matrix[index], covariance, 1e-10)
        assert_matches(losses[index], ((gain @ y - y[:4]).square() + covariance.diag()).mean() / 2, 1e-10)


@pytest.mark.parametrize("shrink", [1e-14, 1e-7, (1 - 0.8**0.5) ** 2, 0.5, 3.59])
def test_the_response_keeps_its_digits_at_any_rate_and_at_critical_damping(shrink):
    steps = [1, 5, 1000, 10**9]
    with mpmath.workdps(60):
        step = mpmath.matrix([[1 + mpmath.mpf(0.8) - shrink, -0.8], [1, 0]])
        expected = torch.tensor([float((1 - (step**count * mpmath.ones(2, 1))[0]) / shrink) for count in steps])
    schedule = Schedule(torch.tensor(steps).double(), rate=1.0, discrete=True, momentum=0.8)
    torch.testing.assert_close(schedule.response(torch.tensor([[shrink]]))[:, 0], expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("train", ["all", "readout"])
def test_gradients_in_the_hyperparameters(train):
    model, x = regression(8, NTKernel()), torch.randn(3, 3)
    flow, raw = GradientFlow(model, train, 0.3, momentum=0.8), model.covar_module.base_kernel.raw_weight_variance

    def moments():
        latent = flow(x, steps=torch.tensor([3, 20]))
        return latent.mean + latent.variance

    (slope,), sides = gradients(moments(), [raw]), []
    for change in (1e-6, -2e-6):
        raw.data += change
        sides.append(moments())
    weights = gradients(probe := torch.zeros_like(sides[0], requires_grad=True), [probe])[0]
    assert slope.item() == pytest.approx(((sides[0] - sides[1]) * weights).sum().item() / 2e-6, rel=1e-6)


def test_sgd_diverges_just_above_the_largest_stable_rate():
    model = regression(8, NTKernel())
    flow = GradientFlow(model, momentum=0.8)
    gram = (dense(model.covar_module, *model.train_inputs) + model.likelihood.noise * torch.eye(8)).detach()
    below, above = (learned_by_sgd(gram, share * flow.max_learning_rate, 0.8, 300) for share in (0.99, 1.01))
    assert below.abs().max() < 1e2 < 1e6 < above.abs().max()
    flow.learning_rate = flow.max_learning_rate
    with pytest.raises(ValueError, match="largest stable rate"):
        flow(torch.randn(1, 3), steps=1)


def test_the_stopping_time_is_the_best_step():
    x = torch.randn(60, 3)
    y = x[:, 0] + torch.randn(60)
    flow = GradientFlow(model := GP(x[:30], y[:30], NTKernel(), noise=1e-3), momentum=0.9)
    flow.learning_rate = flow.max_learning_rate / 4
    latent = flow(x[30:], steps=torch.arange(500))
    scores = torch.distributions.Normal(latent.mean, (latent.variance + 1).sqrt()).log_prob(y[30:]).sum(-1)
    assert 0 < flow.stopping_time(x[30:], y[30:], noise=1.0, discrete=True) == scores.argmax() < 400
    assert_matches(flow(x, steps=math.inf).mean, GradientFlow(model)(x, math.inf).mean)


def test_continuous_time_and_bad_momenta_are_refused():
    model = regression(5, NTKernel())
    flow, (x,) = GradientFlow(model, momentum=0.5), model.train_inputs
    for call in (lambda: flow(x, 1.0), lambda: flow.train_loss(1.0), lambda: flow.stopping_time(x, x[:, 0])):
        with pytest.raises(ValueError, match=r"no continuous time.*steps"):
            call()
    for momentum in (-0.1, 1.0, math.nan, "0.9"):
        with pytest.raises(ValueError, match="momentum must be"):
            GradientFlow(model, momentum=momentum)
    assert pickle.loads(pickle.dumps(flow)).momentum == 0.5


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("momentum", [0.0, 0.8])
def test_the_flow_follows_default_mlps_of_width_512(momentum):
    x, outputs = torch.randn(70, 4), []
    y = x[:50, 0].sin() + x[:50, 1].abs()
    for _ in range(40):
        net = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.002, momentum=momentum)
        for _ in range(20):
            optimizer.zero_grad()
            ((net(x[:50])[:, 0] - y).square().mean() / 2).backward()
            optimizer.step()
        outputs.append(net(x[50:])[:, 0].detach())
    flow = GradientFlow(GP(x[:50], y, NTKernel.from_module(net, 4)), learning_rate=0.002, noise=0.0, momentum=momentum)
    assert (flow(x[50:], steps=20).mean - torch.stack(outputs).mean(0)).square().mean().sqrt() < 0.05 * y.std()
