"""``MonteCarloKernel`` is the mean over real networks, and a whole GPyTorch kernel."""

import copy
import io
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from linear_operator.utils.errors import NanError
from torch import nn

from gp_deker import EmpiricalNTKernel, GradientFlow, MonteCarloKernel, NNGPKernel, NTKernel, fit
from gp_deker._support import reporting
from gp_deker.estimators import InfiniteWidthClassifier
from gp_deker.kernels import _monte_carlo, _one_sample, _random_networks

from ..modules import zoo
from ..modules.support import Written
from ..support import GP, ROOT, LargestTensor, assert_matches, dense, posterior_by_cholesky

both_kernels = pytest.mark.parametrize("tangent", [False, True])


def mlp(outputs=1, width=8):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, outputs))


def recording(make, built):
    def make_module():
        built.append(make())
        return built[-1]

    return make_module


def networks_of(built):
    """The first is built twice, to see that it repeats."""
    return [built[0], built[1], *built[3:]]


def normal(width):
    net = mlp(3, width)
    for layer in net[::2]:
        nn.init.normal_(layer.weight, std=(2 / layer.in_features) ** 0.5)
        nn.init.normal_(layer.bias, std=0.3)
    return net


@both_kernels
def test_it_converges_to_the_limit_at_the_rate_that_it_reports(tangent):
    """With one hidden layer, the mean is the limit at any width."""
    x, kind = torch.randn(12, 3), NTKernel if tangent else NNGPKernel
    limit = dense(kind.from_module(normal(32), 3, weight_variance=2, bias_variance=0.09), x)
    reported = []
    for samples in (8, 72):
        kernels = [MonteCarloKernel(lambda: normal(32), samples=samples, tangent=tangent, seed=i) for i in range(6)]
        actual = torch.stack([dense(each, x) - limit for each in kernels]).square().mean().sqrt()
        reported.append(torch.stack([each.standard_error(x) for each in kernels]).square().mean().sqrt())
        assert 0.6 < actual / reported[-1] < 1.5
    assert 2.4 < reported[0] / reported[1] < 3.6


def ending_with(change):
    return lambda: Written(lambda x, net: change(net(x)), mlp(2))


def with_last(**values):
    net = mlp(2)
    nn.init.constant_(net[2].weight, values["weight"])
    return net


@pytest.mark.parametrize(
    "make",
    [
        ending_with(torch.tanh),
        ending_with(lambda y: y.mul_(2)),
        ending_with(lambda y: y[:, :1]),
        lambda: with_last(weight=0.5),
        lambda: Written(lambda x, a: a(a(x).tanh()), nn.Linear(3, 3)),
        lambda: nn.Sequential(nn.Linear(3, 8), copy.deepcopy(ONE[2]).double()),
    ],
    ids=["an activation", "in place", "a part", "constant weights", "used twice", "a fixed head"],
)
def test_without_a_plain_readout_it_is_the_mean_product_of_outputs(make):
    built, x = [], torch.randn(5, 3)
    kernel = MonteCarloKernel(recording(make, built), samples=4)
    gram = dense(kernel, x)
    products = torch.stack([(y := each(x)) @ y.T / y.size(1) for each in networks_of(built)]).detach()
    assert_matches(gram, products.mean(0))
    assert_matches(kernel.standard_error(x), products.std(0) / 2)


def test_the_mean_over_a_readout_is_exact_and_gives_full_rank():
    built, x = [], torch.randn(9, 3)
    gram = dense(MonteCarloKernel(recording(ending_with(lambda y: y.view(-1, 1, 2)), built), samples=2), x)
    nets = [each.layers[0] for each in networks_of(built)]
    parts = [net[2].weight.square().mean() * (h := net[:2](x)) @ h.T + net[2].bias.square().mean() for net in nets]
    assert_matches(gram, sum(parts).detach() / 2)
    assert torch.linalg.matrix_rank(gram) == 9


@both_kernels
def test_diagonals_batches_columns_and_gradients(tangent, monkeypatch):
    kernel, x = MonteCarloKernel(lambda: mlp(2), samples=3, tangent=tangent, active_dims=(1, 2, 3)), torch.randn(6, 4)
    gram = dense(kernel, x)
    assert torch.linalg.eigvalsh(gram).min() > 0
    monkeypatch.setattr(_one_sample, "_NUMBERS_IN_A_BATCH", 6)
    monkeypatch.setattr(_monte_carlo, "_BAND", 2)
    assert_matches(kernel(x.flip(0), diag=True), gram.diagonal().flip(0))
    assert_matches(dense(kernel, x.view(2, 3, 4))[1], gram[3:, 3:])
    assert_matches(dense(kernel, x.view(3, 2, 4), x)[1], gram[2:4])
    assert_matches(dense(kernel, x.float()), gram, 1e-6)
    assert dense(kernel, x[:0], x).shape == (0, 6)
    with torch.inference_mode():
        assert_matches(dense(kernel, x[1:]), gram[1:, 1:])
    assert torch.autograd.gradcheck(lambda z: dense(kernel, z), x[:3].clone().requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(
        lambda z: dense(kernel, z, 2 * z), x[:2].clone().requires_grad_(), fast_mode=True
    )


def test_it_follows_from_the_seed_and_leaves_the_callers_random_state_alone(monkeypatch):
    def make():
        net = mlp()
        net[0].weight.data *= np.random.rand() + random.random()
        return net

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    x, before = torch.randn(4, 3), states()
    expected = dense(MonteCarloKernel(make, samples=3), x)
    assert states() == before
    monkeypatch.setattr(_random_networks, "_KEPT_FRACTION", 0)
    np.random.seed(1)
    kernel = MonteCarloKernel(make, samples=3)
    assert torch.equal(dense(kernel, x), expected)
    assert len(kernel._networks._kept) == 2
    assert not torch.allclose(dense(MonteCarloKernel(make, samples=3, seed=1), x), expected)


@both_kernels
def test_a_gradient_keeps_no_activations_and_forms_no_jacobian_of_a_linear_layer(tangent):
    saved, x = [], torch.randn(50, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        gram = dense(MonteCarloKernel(lambda: mlp(), samples=8), x)
    assert sum(saved) <= 8 * x.numel()
    gram = dense(
        MonteCarloKernel(lambda: nn.Sequential(mlp(200, 200), nn.Linear(200, 1)), samples=2, tangent=tangent), x
    )
    with LargestTensor() as largest:
        gram.sum().backward()
    assert x.grad.any()
    assert largest.size < 4 * 200 * 200


@both_kernels
def test_a_lambda_is_saved_without_its_networks(tangent):
    x, width = torch.randn(4, 3), 2000
    kernel = MonteCarloKernel(lambda: mlp(1, width), samples=3, tangent=tangent)
    expected, file = dense(kernel, x), io.BytesIO()
    torch.save(kernel, file)
    assert file.tell() < 8 * width
    torch.set_default_dtype(torch.float32)
    for each in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(kernel)):
        each.load_state_dict(kernel.state_dict())
        assert torch.equal(dense(each, x), expected)
    with pytest.raises(RuntimeError, match="other networks"):
        MonteCarloKernel(lambda: mlp(1, width), samples=3, tangent=tangent, seed=1).load_state_dict(kernel.state_dict())


def test_a_pickle_loads_in_another_process():
    kernel, x = MonteCarloKernel(lambda: nn.Sequential(nn.Linear(3, 4), nn.PReLU()), samples=2), torch.randn(1, 3)
    script = "import pickle, sys; kernel, x = pickle.load(sys.stdin.buffer); print(kernel(x, diag=True).item())"
    result = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((kernel, x)), capture_output=True, cwd=ROOT
    )
    assert float(result.stdout) == pytest.approx(dense(kernel, x).item(), rel=1e-12), result.stderr


def test_a_pickle_whose_function_has_changed_says_so(monkeypatch):
    saved = pickle.dumps(MonteCarloKernel(mlp))
    monkeypatch.setattr(mlp, "__defaults__", (1, 9))
    with pytest.raises(ValueError, match="no longer builds"):
        dense(pickle.loads(saved), torch.randn(2, 3))


def test_it_is_fitted_and_its_flow_is_that_of_the_limit():
    x = torch.randn(16, 3)
    limit = NTKernel.from_module(normal(64), 3, weight_variance=2, bias_variance=0.09)
    models = [GP(x[:12], x[:12, 0].sin(), ScaleKernel(k)) for k in (MonteCarloKernel(lambda: normal(64)), limit)]
    for train in ("all", "readout"):
        sampled, exact = (GradientFlow(each, train, learning_rate=0.02)(x[12:], steps=5) for each in models)
        assert_matches(sampled.mean, exact.mean.detach(), 0.05)
        assert_matches(sampled.stddev, exact.stddev.detach(), 0.05)
    fit(models[0], progress=False)
    assert_matches(models[0](x[12:]).mean, posterior_by_cholesky(models[0], x[12:])[0], 1e-8)


@both_kernels
def test_a_transformer_on_tokens_serves_a_classifier(tangent):
    def make():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        return Written(lambda x, a, b, c: c(b(a(x)).mean(1)), nn.Embedding(5, 8), encoder, nn.Linear(8, 2))

    x = torch.randint(0, 5, (140, 3)).numpy()
    labels, kernel = (x == 0).any(1), MonteCarloKernel(make, samples=6, tangent=tangent)
    assert InfiniteWidthClassifier(kernel).fit(x[:120], labels[:120]).score(x[120:], labels[120:]) > 0.9
    with pytest.raises(ValueError, match="tokens below the embedding's size"):
        dense(kernel, torch.full((3, 4), 5.0))
    with pytest.raises(ValueError, match="whole numbers"):
        dense(kernel, torch.full((3, 4), 0.5))


def test_a_slow_matrix_shows_progress_unless_it_is_asked_not_to(monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_A_BAR", 0)
    for progress in (True, False):
        dense(MonteCarloKernel(mlp, samples=5, progress=progress), torch.randn(2, 3))
        assert ("/5 " in capsys.readouterr().err) == progress


def seeded():
    torch.manual_seed(1)
    return mlp()


def unseeded():
    net = mlp()
    net[0].weight.data *= np.random.default_rng().random()
    return net


ONE = mlp()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: ONE, {}, "same network each time"),
        (lambda: copy.deepcopy(ONE), {}, "same network each time"),
        (seeded, {}, "same network each time"),
        (unseeded, {}, "another network from the same seed"),
        (ONE, {}, "must be a function.*EmpiricalNTKernel"),
        (lambda: 3, {}, "must return a torch.nn.Module"),
        (mlp, {"samples": 0}, "samples"),
        (mlp, {"samples": 10**9}, "at most 1,000,000"),
        (mlp, {"seed": -1}, "seed must be"),
        (mlp, {"input_shape": (2, 2)}, r"reshape\(-1, 4\)"),
        (lambda: nn.Linear(4, 1), {}, "fails on a batch.*input_shape"),
        (lambda: mlp().requires_grad_(False), {"tangent": True}, "requires a gradient"),
        (ending_with(lambda y: y - y.mean(0)), {}, "depends on the other rows"),
        (ending_with(nn.functional.dropout), {}, "is random"),
        (ending_with(lambda y: (y - 9).log()), {}, "not finite"),
    ],
)
def test_bad_arguments_and_modules(make, options, message):
    with pytest.raises((ValueError, TypeError, NanError), match=message):
        dense(MonteCarloKernel(make, **{"samples": 2, **options}), torch.randn(4, 3))


def attending(width):
    def forward(x, first, last):
        h, mask = first(x)[:, None], torch.ones(5, 5, dtype=torch.bool).tril()
        return last(nn.functional.scaled_dot_product_attention(h, h, h, mask, scale=0.7).mean((1, 2)))

    return Written(forward, nn.Linear(6, width), nn.Linear(width, 1))


@pytest.mark.filterwarnings("error:.*performance drop")
@pytest.mark.parametrize("build", [attending, zoo.transformer])
def test_the_tangent_kernel_of_attention_has_input_gradients(build):
    module, x = build(4).eval(), torch.randn(2, 30, requires_grad=True)
    parts = [
        torch.autograd.grad(each, [*module.parameters()], retain_graph=True) for each in module(x.view(2, 5, 6))[:, 0]
    ]
    first = EmpiricalNTKernel(Written(lambda z, net: net(z)[:, 0], module), (5, 6))
    assert_matches(dense(first, x)[0, 1], sum(map(torch.sum, map(torch.mul, *parts))))
    kernel = MonteCarloKernel(lambda: build(4), (5, 6), samples=2, tangent=True)
    assert torch.autograd.gradcheck(lambda z: dense(kernel, z), x, fast_mode=True)
