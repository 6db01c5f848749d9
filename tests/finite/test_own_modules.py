"""The kernels and the training of a user's own finite module, against plain autograd and ``torch.optim``."""

import copy
import math
import pickle

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from linear_operator.utils.errors import NanError
from torch import nn

from gp_deker import EmpiricalNTKernel, GradientFlow, finite, fit
from gp_deker._jacobians import differentiator
from gp_deker.kernels import _empirical

from ..modules.support import Written
from ..support import GP, LargestTensor, assert_matches, dense, posterior_by_cholesky


def mlp(outputs=1, width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))


def cnn():
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout()]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))
    module(torch.randn(8, 2, 6, 6))
    return module


def tied():
    module = nn.Sequential(*mlp()[:4], *mlp()[2:])
    module[4].weight = module[2].weight
    return module


def frozen():
    module = mlp(2)
    module[0].bias.requires_grad_(False)
    module[2].weight.requires_grad_(False)
    return module


#: Each with the shape of one input.
MODULES = {
    "mlp": (mlp, (4,)),
    "three outputs": (lambda: mlp(3), (4,)),
    "a vector of outputs": (lambda: Written(lambda x, net: net(x).squeeze(), mlp()), (4,)),
    "cnn": (cnn, (2, 6, 6)),
    "tied": (tied, (4,)),
    "frozen": (frozen, (4,)),
    "a weight that is read twice": (lambda: Written(lambda x, a: a(x) * a.weight.sum(), nn.Linear(4, 2)), (4,)),
    "an unused layer": (lambda: Written(lambda x, a, b: a(x), mlp(), mlp()), (4,)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), (3, 4)),
    "recurrence": (lambda: Written(lambda x, a: a(x)[0][:, -1], nn.LSTM(4, 2, batch_first=True)), (3, 4)),
    "control flow": (lambda: Written(lambda x, a, b: a(x) if x.sum() > 0 else b(x), mlp(), mlp()), (4,)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), (4,)),
}


def jacobian(module, x):
    """``rows x outputs x parameters``, one backward pass at a time."""
    module = copy.deepcopy(module).eval()
    trained = [each for each in module.parameters() if each.requires_grad]

    def gradient(output):
        parts = torch.autograd.grad(output, trained, retain_graph=True, materialize_grads=True)
        return torch.cat([each.flatten() for each in parts])

    return torch.stack([torch.stack(list(map(gradient, module(row[None]).flatten()))) for row in x])


@pytest.mark.parametrize("rows_at_a_time", [1024, 2])
@pytest.mark.parametrize("name", MODULES)
def test_the_kernel_is_the_mean_product_of_the_jacobians(name, rows_at_a_time, monkeypatch):
    monkeypatch.setattr(differentiator, "_GRADIENTS_IN_A_BLOCK", rows_at_a_time)
    build, shape = MODULES[name]
    module, x = build(), torch.randn(5, *shape)
    before, full = copy.deepcopy(module.state_dict()), jacobian(module, x)
    expected, kernel, rows = (
        torch.einsum("nop,mop->nm", full, full) / full.size(1),
        EmpiricalNTKernel(module, shape),
        x.flatten(1),
    )
    assert_matches(kernel(rows, diag=True), expected.diag())
    assert_matches(kernel(rows[:2], rows[3:], diag=True), expected.diag(3))
    assert_matches(dense(kernel, rows), expected)
    assert_matches(dense(kernel, rows[:2], rows), expected[:2])
    assert_matches(finite.empirical_ntk(module, x), expected)
    assert module.training
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())


def test_no_tensor_holds_rows_times_parameters(monkeypatch):
    wide, x = mlp(width=200), torch.randn(100, 4)
    with LargestTensor() as largest:
        finite.empirical_ntk(wide, x)
    assert largest.size <= 200 * 200
    monkeypatch.setattr(differentiator, "_NUMBERS_IN_A_BLOCK", 10 * 200 * 200)
    with LargestTensor() as largest:
        finite.empirical_ntk(Written(lambda x, net: net(x[:, None].expand(-1, 2, -1)).sum(1), wide), x)
    assert 200 * 200 < largest.size <= 10 * 200 * 200


def test_batches_active_columns_no_rows_and_gradients_in_the_inputs():
    module, x = mlp(2), torch.randn(2, 3, 5)
    kernel = EmpiricalNTKernel(module, active_dims=(1, 2, 3, 4))
    expected = torch.stack([finite.empirical_ntk(module, each[:, 1:]) for each in x])
    assert_matches(dense(kernel, x), expected)
    assert_matches(kernel(x, diag=True), expected.diagonal(dim1=-2, dim2=-1))
    assert_matches(dense(kernel, x, x[1])[1], expected[1])
    assert_matches(dense(kernel.expand_batch(2), x), expected)
    assert dense(kernel, x[0, :0], x[0]).shape == (0, 3)
    assert torch.autograd.gradcheck(lambda z: dense(kernel, z), x[0].requires_grad_())


def test_the_kernel_is_a_copy_that_can_be_saved_and_converted():
    module, x = cnn().float(), torch.randn(3, 72)
    kernel, other = (EmpiricalNTKernel(each, (2, 6, 6)) for each in (module, cnn().float()))
    expected = dense(kernel, x)
    assert not torch.allclose(dense(other, x), expected)
    nn.init.zeros_(module[0].weight)
    other.load_state_dict(kernel.state_dict())
    dense(kernel, x).zero_()
    for each in (kernel, other, pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel).double()):
        assert_matches(dense(each, x), expected)
    assert dense(kernel, x.float()).dtype == torch.float32
    assert not list(kernel.parameters())


def test_a_fit_computes_the_matrix_once_and_leaves_the_network_alone(monkeypatch):
    module, x = mlp(width=20), torch.randn(50, 4)
    before, calls, product = copy.deepcopy(module.state_dict()), [], _empirical.tangent_kernel
    monkeypatch.setattr(_empirical, "tangent_kernel", lambda *args: [calls.append(1), product(*args)][1])
    model = GP(x[:40], x[:40, 0].sin() + 0.1 * torch.randn(40), ScaleKernel(EmpiricalNTKernel(module)))
    assert fit(model, progress=False).converged
    assert len(calls) == 1
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    mean, covariance = posterior_by_cholesky(model, x[40:])
    for latent in (model(x[40:]), GradientFlow(model, "readout")(x[40:], math.inf)):
        assert_matches(latent.mean, mean, 1e-8)
        assert_matches(latent.covariance_matrix, covariance, 1e-8)


def test_the_nngp_is_the_covariance_over_draws_of_the_last_layer():
    module, x = (
        Written(lambda x, body, last: last(h := body(x)) + h[:, :2], mlp()[:4], nn.Linear(6, 2)),
        torch.randn(3, 4),
    )
    actual, last, samples = finite.empirical_nngp(module, x), module.layers[1], []
    stds = [each.square().mean().sqrt().item() for each in last.parameters()]
    for _ in range(3000):
        for parameter, std in zip(last.parameters(), stds, strict=True):
            nn.init.normal_(parameter, std=std)
        samples.append((outputs := module(x).detach()) @ outputs.T / 2)
    samples = torch.stack(samples)
    assert ((samples.mean(0) - actual).abs() < 4 * samples.std(0) / 3000**0.5).all()


@pytest.mark.parametrize("train", ["all", "readout"])
@pytest.mark.parametrize("momentum", [0.0, 0.7])
@pytest.mark.parametrize("name", ["mlp", "cnn", "frozen"])
def test_training_is_sgd_on_the_network_and_on_its_expansion(name, momentum, train):
    build, shape = MODULES[name]
    module, x, options = build().eval(), torch.randn(7, *shape), {"momentum": momentum, "train": train}
    start, twin = module(x).detach(), copy.deepcopy(module)
    y = torch.randn_like(start[:5])
    if train == "readout":
        twin[:-1].requires_grad_(False)
    full, trained = jacobian(twin, x), {key: each for key, each in twin.named_parameters() if each.requires_grad}
    change = torch.zeros(full.size(-1), requires_grad=True)
    optimizer = torch.optim.SGD([change, *trained.values()], lr=0.05, momentum=momentum)
    for _ in range(9):
        optimizer.zero_grad()
        errors = torch.cat([twin(x[:5]) - y, (start + full @ change)[:5] - y])
        (errors.square().sum() / 10).backward()
        optimizer.step()

    linearized = finite.LinearizedNetwork(module, x[:5], y.squeeze(-1), learning_rate=0.05, **options)
    assert list(finite.gradient_descent(module, x[:5], y.squeeze(-1), [4, 9], learning_rate=0.05, **options)) == [4, 9]
    assert_matches(module(x), twin(x).detach())
    assert_matches(
        linearized(x, steps=torch.tensor([0, 9])), torch.stack([start, start + full @ change.detach()]), 1e-9
    )
    moves = linearized.weight_change(steps=9)
    assert list(moves) == list(trained)
    assert_matches(torch.cat([each.flatten() for each in moves.values()]), change.detach(), 1e-8)


def test_bad_input():
    x, broken = torch.randn(3, 4), mlp()
    nn.init.constant_(broken[2].weight, math.nan)
    for error, message, call in [
        (TypeError, "torch.nn.Module", lambda: EmpiricalNTKernel(torch.tanh)),
        (TypeError, "torch.nn.Module", lambda: finite.empirical_ntk(torch.tanh, x)),
        (ValueError, "requires_grad_", lambda: EmpiricalNTKernel(mlp().requires_grad_(False))),
        (ValueError, "requires_grad_", lambda: finite.empirical_ntk(mlp().requires_grad_(False), x)),
        (ValueError, r"reshape\(-1, 72\)", lambda: dense(EmpiricalNTKernel(cnn(), (2, 6, 6)), torch.randn(3, 2, 6, 6))),
        (ValueError, "input_shape", lambda: dense(EmpiricalNTKernel(cnn()), torch.randn(3, 72))),
        (ValueError, "one tensor.*a tuple", lambda: dense(EmpiricalNTKernel(nn.LSTM(4, 2)), x)),
        (ValueError, "must be finite", lambda: dense(EmpiricalNTKernel(mlp()), x / 0)),
        (NanError, "Check its weights", lambda: dense(EmpiricalNTKernel(broken), x)),
        (NanError, "Check its weights", lambda: finite.empirical_ntk(broken, x)),
        (ValueError, r"y has shape \(3,\).*\(3, 2\)", lambda: finite.gradient_descent(mlp(2), x, x[:, 0], [1])),
        (ValueError, r"y has shape \(3,\).*\(3, 2\)", lambda: finite.LinearizedNetwork(mlp(2), x, x[:, 0])),
        (ValueError, "Pass steps", lambda: finite.LinearizedNetwork(mlp(), x, x[:, 0], momentum=0.5)(x, 1.0)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_inference_mode_gives_the_same_jacobians():
    net, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(4, 3)
    kernel, linearized = EmpiricalNTKernel(net), finite.LinearizedNetwork(net, x, x[:, 0], learning_rate=0.1)

    def results():
        return dense(kernel, x, x[:2]), finite.empirical_ntk(net, x), linearized.weight_change(steps=3)

    with torch.inference_mode():
        actual = results()
    torch.testing.assert_close(actual, results())
