"""Networks as people write them, against means over real networks."""

import copy
import json
import pickle
from functools import partial

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from torch import nn

import gp_deker
from gp_deker import GradientFlow, MonteCarloKernel, NNGPKernel, NTKernel, finite
from gp_deker._network import uniform

from ..support import GP, ROOT, assert_matches, both, dense, gradients, posterior_by_cholesky
from . import zoo
from .arrangements import ARRANGEMENTS, inputs
from .support import Written

REFERENCE = json.loads((ROOT / "tests" / "reference" / "zoo.json").read_text())
KINDS = {"nngp": NNGPKernel, "ntk": NTKernel}


def each_of(networks):
    return pytest.mark.parametrize("build", networks, ids=lambda build: build.__name__)


def rows_of(build):
    return torch.tensor(REFERENCE[build.__name__]["x"]).flatten(1)


def assert_agrees(build, key, mean, error):
    """Within three standard errors of both, and 1%."""
    expected = torch.tensor(REFERENCE[build.__name__][key])
    error = torch.hypot(error.max(), REFERENCE[build.__name__][f"{key}_standard_error"] * expected.max())
    assert (mean - expected).abs().max() < 3 * error + 0.01 * expected.max()
    assert error < 0.07 * expected.max()


@each_of(zoo.EXACT)
def test_the_limit_is_the_mean_over_wide_networks(build):
    kernels = [NTKernel.from_module(build(256), zoo.EXACT[build]) for _ in range(4)]
    for key, own in (("ntk", kernels), ("nngp", [each._prior_kernel() for each in kernels])):
        grams = torch.stack([dense(each, rows_of(build)) for each in own]).detach()
        assert_agrees(build, key, grams.mean(0), grams.std(0) / 2)


@each_of(zoo.SAMPLED)
@pytest.mark.parametrize("key", KINDS)
@pytest.mark.usefixtures("float32")
def test_the_others_are_refused_with_the_call_that_samples_them(build, key):
    shape, x = zoo.SAMPLED[build], rows_of(build)
    with pytest.raises(ValueError, match=r"(submodule '.+'|the module) \(\w+\): it .*MonteCarloKernel") as refusal:
        KINDS[key].from_module(build(8), shape)
    call = str(refusal.value).partition("kernel with ")[2].partition(", where")[0]
    kernel = eval(call, {"MonteCarloKernel": partial(MonteCarloKernel, samples=24), "make_module": partial(build, 64)})
    assert_agrees(build, key, dense(kernel, x), kernel.standard_error(x))


def samples_of(make, x, count):
    """Both kernels of real networks. The readout's mean is taken exactly, with the variance that it has."""
    for _ in range(count):
        module, last = make().eval(), []
        readout = next(each for each in module.modules() if getattr(each, "out_features", 0) == zoo.OUT)
        readout.register_forward_hook(lambda layer, given, result, last=last: last.append(given[0].flatten(1)))
        parts = [torch.autograd.grad(each, [*module.parameters()], retain_graph=True) for each in module(x)[:, 0]]
        jacobian = torch.stack([torch.cat([each.flatten() for each in part]) for part in parts])
        yield torch.stack([last[0] @ last[0].T * readout.weight.square().mean(), jacobian @ jacobian.T]).detach()


def assert_is_near(samples, limits):
    """A finite width biases the kernels by a few times its inverse."""
    samples, limits = torch.stack(samples).double(), torch.stack(limits).detach()
    size = limits.mean(0).amax((-2, -1), keepdim=True)
    error = (samples.var(0) / len(samples) + limits.var(0).nan_to_num() / len(limits)).sqrt()
    assert ((samples.mean(0) - limits.mean(0)).abs() < 4 * error + 0.03 * size).all()
    assert (error < 0.12 * size).all()


@pytest.mark.parametrize("name", ARRANGEMENTS)
@pytest.mark.usefixtures("float32")
def test_other_arrangements_agree_with_real_and_with_finite_networks(name):
    (build, shape), x = ARRANGEMENTS[name], inputs(name).float()
    kernels = [NTKernel.from_module(build(128), shape).double() for _ in range(3)]
    limits = [torch.stack([dense(each, x.flatten(1)) for each in (k._prior_kernel(), k)]) for k in kernels]
    assert_is_near([*samples_of(partial(build, 128), x, 20)], limits)

    rows, kernel = x.flatten(1).double(), pickle.loads(pickle.dumps(kernels[0]))
    samples = []
    for network in (finite.Network(kernel, rows.size(1), 128) for _ in range(20)):
        parts = [torch.autograd.grad(each, [*network.parameters()], retain_graph=True) for each in network(rows)]
        jacobian = torch.stack([torch.cat([each.flatten() for each in part]) for part in parts])
        samples.append(torch.stack([finite.empirical_nngp(network, rows), jacobian @ jacobian.T]))
    assert_is_near(samples, limits[:1] * 2)


@pytest.mark.parametrize("name", ["uniform_relu_after_a_norm", "split_gates", "tokens_beside_numbers", "dense_block"])
def test_the_other_parameterisation_is_that_of_finite_networks(name):
    (build, shape), x = ARRANGEMENTS[name], inputs(name).flatten(1)
    kernel = NTKernel.from_module(build(64), shape, parameterization="ntk")
    samples = [finite.empirical_ntk(finite.Network(kernel, x.size(1), 256), x) for _ in range(12)]
    assert_is_near(samples, [dense(kernel, x)] * 2)


@pytest.mark.filterwarnings("ignore:.*unconverged")
@pytest.mark.parametrize("name", ["radiance_field", "uniform_tanh", "split_gates", "tokens_with_positions"])
def test_they_are_fitted_and_flow_like_any_kernel(name):
    (build, shape), x = ARRANGEMENTS[name], inputs(name, 24).flatten(1)
    kernel = NTKernel.from_module(build(32), shape, parameterization="ntk", evaluation="eager")
    model, start = GP(x[:20], x[:20, 0].sin(), ScaleKernel(kernel)), kernel.weight_variance.clone()
    gp_deker.fit(model, max_iter=3, progress=False)
    assert (kernel.weight_variance != start).any()
    mean, covariance = posterior_by_cholesky(model, x[20:])
    assert_matches(model(x[20:]).covariance_matrix, covariance, 1e-6)
    assert_matches(GradientFlow(model)(x[20:], float("inf")).mean, mean, 1e-6)
    assert_matches(*both(kernel, lambda: kernel(x).evaluate_kernel() @ x), 1e-11)
    assert_matches(kernel(x, diag=True), dense(kernel, x).diagonal())
    assert_matches(dense(kernel, x.view(2, 12, -1))[1], dense(kernel, x[12:]))
    assert_matches(dense(copy.deepcopy(kernel).float(), x.float()), dense(kernel, x).detach(), 2e-3)
    assert dense(kernel, x[:0], x).shape == (0, 24)


@pytest.mark.parametrize("name", ["biases_with_a_mean", "uneven_gains", "uniform_tanh"])
def test_a_state_brings_what_was_read_from_the_parameters(name):
    (build, shape), x = ARRANGEMENTS[name], inputs(name)
    saved, other = NTKernel.from_module(build(128), shape), build(128)
    nn.init.normal_(next(other.parameters()), std=0.3)
    other = NTKernel.from_module(other, shape)
    assert str(other).splitlines()[3:] != str(saved).splitlines()[3:]
    dense(other, x)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(dense(other, x), dense(saved, x))


def test_a_state_with_other_constants_in_its_preprocessing_is_refused():
    def kernel(frequencies):
        return NNGPKernel.from_module(Written(lambda x, a: a((x @ frequencies).sin()), nn.Linear(4, 1)), 2)

    state = kernel(frequencies := torch.randn(2, 4)).state_dict()
    kernel(frequencies.clone()).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"saved from a kernel with.*constants="):
        kernel(torch.randn(2, 4)).load_state_dict(state)


def test_the_origin_and_lengthscales_come_before_the_preprocessing_and_spare_the_ids():
    module, x = ARRANGEMENTS["tokens_beside_numbers"][0](8), inputs("tokens_beside_numbers", 5)
    kernel = NTKernel.from_module(module, 3, origin=0.5, lengthscale=[[[2.0]], [[3.0]]], batch_shape=(2,))
    moved = torch.cat([x[:, :2], (x[:, 2:] - 0.5) / 3], 1)
    assert_matches(dense(kernel, x)[1], dense(NTKernel.from_module(module, 3), moved))


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize(
    ("token", "message"), [(1.5, "whole numbers; got 1.5"), (4, "from 0 to 3; got 4"), (-1, "got -1")]
)
def test_bad_tokens(column, token, message):
    kernel, x = NNGPKernel.from_module(ARRANGEMENTS["tokens_beside_numbers"][0](8), 3), torch.ones(2, 3)
    assert torch.equal(dense(kernel, x.long()), dense(kernel, x))
    x[1, column] = token
    with pytest.raises(ValueError, match=message):
        dense(kernel, x)


def test_rows_that_the_preprocessing_cannot_take():
    kernel = NNGPKernel.from_module(Written(lambda x, a: a(x.log()), nn.Linear(2, 1)), 2)
    with pytest.raises(ValueError, match=r"preprocessing \(log\) gives NaN"):
        dense(kernel, -torch.ones(1, 2))


def test_few_draws_of_a_bias_are_not_taken_for_a_mean():
    kernels = (
        NNGPKernel.from_module(nn.Sequential(nn.Linear(20, 2), nn.ReLU(), nn.Linear(2, 1)), 20) for _ in range(30)
    )
    assert not any("mean" in str(each) for each in kernels)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack([x, x * x], -1).view(len(x), -1),
        lambda x: torch.cat([x, torch.ones(len(x), 1), x.new_zeros(x.size(0), 1)], 1),
        lambda x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True),
        lambda x: torch.fft.fft(x).imag,
        lambda x: x.sort(1).values - x.max(1, keepdim=True)[0],
        lambda x: (x > 0).to(x.dtype) + (3 * x).long(),
        lambda x: (torch.ones(2, 3) @ x.T).T.sin(),
        lambda x: nn.functional.pad(x.detach(), (0, 2)),
        nn.LayerNorm(3, dtype=torch.float64),
    ],
)
def test_any_preprocessing_is_run_as_it_is(function):
    x = torch.randn(4, 3)
    body = nn.Sequential(nn.Linear(function(x).size(1), 4), nn.Tanh(), nn.Linear(4, 1))
    whole = NTKernel.from_module(
        nn.Sequential(function if isinstance(function, nn.Module) else Written(function), body), 3
    )
    alone = NTKernel.from_module(body, function(x).size(1))
    assert_matches(dense(pickle.loads(pickle.dumps(whole)), x), dense(alone, function(x)).detach())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_uniform_first_layer_can_be_traced_and_taken_in_chunks(monkeypatch):
    kernel, x = NTKernel.from_module(ARRANGEMENTS["uniform_tanh"][0](64), 1), torch.randn(5, 1).requires_grad_()
    expected = dense(kernel, x)
    traced = torch.jit.trace(lambda z: dense(kernel.requires_grad_(False), z), torch.randn(5, 1))
    assert_matches(traced(x), expected.detach(), 1e-9)
    monkeypatch.setattr(uniform, "_NUMBERS_IN_A_CHUNK", 5000)
    assert_matches(*gradients(dense(kernel, x), [x]), *gradients(expected, [x]), 1e-10)
