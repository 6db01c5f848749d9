"""A module's kernel as a GPyTorch kernel: its parameters, its state, its inputs, and in models."""

import copy
import io
import pickle
import re
import warnings

import gpytorch
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import ScaleKernel
from gpytorch.priors import LogNormalPrior
from torch import nn

import gp_deker
from gp_deker import NNGPKernel, NTKernel
from gp_deker._engine.jit import program
from gp_deker._engine.jit.loops import LoopRunner
from gp_deker._engine.policy import choose_runner
from gp_deker._support import memory as _memory
from gp_deker._support import reporting
from gp_deker.activations import ReLU

from ..support import GP, assert_matches, both, dense, gradients, posterior_by_cholesky
from .support import SHAPE, Residual, Written, both_evaluations, both_kinds, both_nets, mlp, pooling_net, rows


def some_biases():
    module = pooling_net()
    module[3].bias = None
    return module


def test_variances_are_estimated_from_each_layers_weights():
    kernel = NNGPKernel.from_module(pooling_net(width=400), SHAPE)
    # Torch draws both from a uniform distribution up to 1/√fan_in. A mean square of m draws is off by 0.9/√m.
    torch.testing.assert_close(kernel.weight_variance, torch.full((1, 3), 1 / 3), rtol=4 * 0.9 / 400**0.5, atol=0)
    torch.testing.assert_close(kernel.bias_variance[0, :2], 1 / (3 * torch.tensor([18, 3600.0])), rtol=0.18, atol=0)


def test_one_number_is_one_parameter_and_a_list_is_one_for_each_layer():
    module, x = some_biases(), rows(3)
    shared = NTKernel.from_module(module, SHAPE, weight_variance=1.5, bias_variance=0.2)
    listed = NTKernel.from_module(module, SHAPE, weight_variance=[1.5] * 3, bias_variance=[0.2, 0, 0.2])
    assert [each.numel() for each in shared.parameters()] == [1, 1, 1]
    assert [each.numel() for each in listed.parameters()] == [1, 3, 2]
    assert_matches(dense(shared, x), dense(listed, x))
    for one, each in zip(*(gradients(dense(k, x), [*k.parameters()]) for k in (shared, listed)), strict=True):
        assert_matches(one, each.sum(-1, keepdim=True))
    listed.bias_variance = 2 * listed.bias_variance
    assert_matches(listed.bias_variance, [[0.4, 0, 0.4]])
    with pytest.raises(ValueError, match=r"layers \[1\]. Keep those at 0"):
        listed.bias_variance = [0.1, 0.1, 0.1]


def test_a_list_with_a_single_bias_and_no_bias_at_all():
    assert_matches(NTKernel.from_module(pooling_net(), SHAPE, bias_variance=[0, 0.3, 0]).bias_variance, [[0, 0.3, 0]])
    for kernel in (
        NTKernel.from_module(pooling_net(), SHAPE, bias_variance=0),
        NTKernel.from_module(pooling_net(bias=False), SHAPE),
        NTKernel.from_module(pooling_net(bias=False), SHAPE, bias_variance=0.1),
    ):
        assert [name for name, _ in kernel.named_parameters()] == ["raw_lengthscale", "raw_weight_variance"]
        assert not kernel.bias_variance.any()


def test_priors_and_constraints_reach_each_layer():
    options = {"bias_variance_prior": LogNormalPrior(0.0, 1.0), "weight_variance_constraint": Interval(0.01, 3.0)}
    kernel = NNGPKernel.from_module(some_biases(), SHAPE, bias_variance=[0.2, 0, 0.3], **options)
    ((name, _, prior, closure, _),) = kernel.named_priors()
    assert_matches(prior.log_prob(closure(kernel)), prior.log_prob(torch.tensor([[0.2, 0.3]])))
    kernel.sample_from_prior(name)
    assert (kernel.bias_variance > 0).tolist() == [[True, False, True]]
    with pytest.raises(ValueError, match="out of bounds"):
        kernel.weight_variance = [1.0, 4.0, 1.0]


@both_nets
@both_evaluations
def test_lengthscales_for_channels_and_for_features(net, evaluation):
    module, x = net(), rows(3)
    plain = NTKernel.from_module(module, SHAPE)
    for lengthscale in (torch.tensor([0.5, 2.0]), torch.rand(32) + 0.5):
        options = {"ard_num_dims": len(lengthscale), "lengthscale": lengthscale, "evaluation": evaluation}
        kernel, leaf = NTKernel.from_module(module, SHAPE, **options), lengthscale.requires_grad_()
        expected = dense(plain, (x.view(3, len(leaf), -1) / leaf[:, None]).flatten(1))
        assert_matches(actual := dense(ScaleKernel(kernel), x) / ScaleKernel(kernel).outputscale, expected)
        (of_raw,), (of_value,) = gradients(actual, [kernel.raw_lengthscale]), gradients(expected, [leaf])
        assert_matches(of_raw[0], of_value * kernel.raw_lengthscale[0].sigmoid(), 1e-10)


def test_channels_may_come_last():
    module, x, options = pooling_net(), torch.randn(3, *SHAPE), {"ard_num_dims": 2, "lengthscale": [0.5, 2.0]}
    last = NNGPKernel.from_module(Written(lambda x, net: net(x.permute(0, 3, 1, 2)), module), (4, 4, 2), **options)
    first = NNGPKernel.from_module(module, SHAPE, **options)
    assert_matches(dense(last, x.movedim(1, -1).flatten(1)), dense(first, x.flatten(1)))


@both_nets
@both_evaluations
def test_a_batch_of_kernels_on_active_columns(net, evaluation):
    module, x, weights = net(), torch.randn(4, 33), torch.rand(2, 3) + 1
    options = {"batch_shape": (2,), "active_dims": tuple(range(1, 33)), "evaluation": evaluation}
    kernel = NTKernel.from_module(module, SHAPE, weight_variance=weights, **options)
    expected = torch.stack([dense(NTKernel.from_module(module, SHAPE, weight_variance=w), x[:, 1:]) for w in weights])
    assert_matches(dense(kernel, x), expected)
    assert_matches(dense(kernel[1], x), expected[1])
    assert_matches(kernel(x, diag=True), expected.diagonal(dim1=-2, dim2=-1))
    assert kernel(x[:0], x).to_dense().shape == (2, 0, 4)


@both_nets
def test_saved_kernels_and_states_come_back(net):
    kernel, x = NTKernel.from_module(net(), SHAPE), rows(3)
    file = io.BytesIO()
    torch.save(kernel.state_dict(), file)
    file.seek(0)
    other = NTKernel.from_module(net(), SHAPE)
    assert not torch.allclose(dense(other, x), dense(kernel, x))
    other.load_state_dict(torch.load(file))
    for each in (other, pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert torch.equal(dense(each, x), dense(kernel, x))


def test_the_state_of_another_network_is_refused():
    state, circular = NTKernel.from_module(pooling_net(), SHAPE).state_dict(), pooling_net()
    circular[0] = nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")
    for other in (circular, pooling_net(width=4), pooling_net(activation=nn.GELU)):
        with pytest.raises(RuntimeError, match="saved from a kernel with"):
            NTKernel.from_module(other, SHAPE).load_state_dict(state)
    narrow, wide = (NTKernel.from_module(pooling_net(width), SHAPE, parameterization="ntk") for width in (3, 4))
    wide.load_state_dict(narrow.state_dict())
    assert torch.equal(wide.weight_variance, narrow.weight_variance)


@pytest.mark.usefixtures("float32")
def test_the_kernel_has_the_modules_precision_and_its_exact_variances():
    options = {"weight_variance": [1.7, 0.3, 1.1], "bias_variance": [0.1, 0, 0.7]}
    assert NTKernel.from_module(some_biases(), SHAPE).dtype == torch.float32
    for kernel in (
        NTKernel.from_module(some_biases().double(), SHAPE, **options),
        NTKernel.from_module(some_biases(), SHAPE, **options).double(),
    ):
        for name, values in options.items():
            assert_matches(getattr(kernel, name), [values], 1e-15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_variance": [1.0, 1.0]}, r"2 entries.*3 layers of weights.*\['0', '3', '7'\]"),
        ({"weight_variance": [1.0, -1.0, 1.0]}, "finite and positive"),
        ({"bias_variance": [0.1, 0.1, 0.1]}, "'3' a variance, but it has no bias"),
        ({"parameterization": "NTK"}, "Did you mean 'ntk'"),
        ({"ard_num_dims": 5}, "Use 2 for.*or 32"),
        ({"active_dims": (0, 1)}, "2 columns.*needs 32"),
        ({"input_shape": (2, 0, 4)}, "input_shape must be"),
        ({"module": nn.ReLU}, "instance of torch.nn.Module"),
        ({"depth": 3}, "unknown keyword depth"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NNGPKernel.from_module(**{"module": some_biases(), "input_shape": SHAPE, **options})


def test_zero_weights_and_frozen_modules_say_what_to_do():
    module = pooling_net()
    nn.init.zeros_(module[-1].weight)
    with pytest.raises(ValueError, match=r"'7': its weight has the variance 0.0.*pass weight_variance"):
        NNGPKernel.from_module(module, SHAPE)
    with pytest.raises(ValueError, match="requires_grad_"):
        NTKernel.from_module(pooling_net().requires_grad_(False), SHAPE)


@both_nets
@pytest.mark.parametrize("shape", [(5, 31), (5, *SHAPE)])
def test_rows_of_another_length_are_shown_the_reshape(net, shape):
    kernel, message = NNGPKernel.from_module(net(), SHAPE), r"x1.reshape\(-1, 32\)"
    with pytest.raises(ValueError, match=message):
        kernel(torch.randn(shape))
    with pytest.raises(ValueError, match=message):
        ScaleKernel(kernel)(torch.randn(shape)).to_dense()


def test_a_state_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(_memory, "free_bytes", lambda device: 2**30)
    with pytest.raises(MemoryError, match=r"state of one pair of rows needs .* GB.*stride"):
        NNGPKernel.from_module(nn.Sequential(nn.Conv2d(2, 2, 1), nn.AvgPool2d(2, 1), *pooling_net()), (2, 120, 120))
    kernel = NNGPKernel.from_module(pooling_net(), (2, 16, 16))
    monkeypatch.setattr(ReLU, "_rms", None)
    with pytest.raises(MemoryError, match="40000 rows"):
        dense(kernel, torch.zeros(1, 512).expand(40000, -1))


@both_nets
@both_evaluations
def test_matrix_free_products_and_their_gradients(net, evaluation):
    kernel, x = NTKernel.from_module(net(), SHAPE, evaluation=evaluation), rows(70).requires_grad_()
    vectors = torch.randn(70, 2)

    def results():
        product = kernel(x).evaluate_kernel() @ vectors
        return [
            product,
            kernel(x).evaluate_kernel()[3:9, 5:].to_dense(),
            *gradients(product, [x, *kernel.parameters()]),
        ]

    for free, stored in zip(*both(kernel, results), strict=True):
        assert_matches(free, stored, 1e-11)


@both_evaluations
def test_torchs_transforms_and_modes(evaluation):
    kernel, x = NTKernel.from_module(pooling_net(), SHAPE, evaluation=evaluation), rows(3)
    expected = torch.autograd.functional.jacobian(lambda z: dense(kernel, z), x)
    assert_matches(torch.func.jacrev(lambda z: dense(kernel, z))(x), expected)
    assert_matches(torch.autograd.functional.jacobian(lambda z: dense(kernel, z), x, vectorize=True), expected)
    with torch.inference_mode():
        inferred = dense(kernel, x)
    with torch.autocast("cpu"):
        assert_matches(dense(copy.deepcopy(kernel).float(), x.float()), inferred, 1e-5)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda z: dense(kernel, z).sum(), x)


@both_kinds
def test_a_fit_learns_every_layers_variances_and_predicts(kind):
    x = rows(60)
    y = x.view(-1, *SHAPE)[:, 0].abs().mean((1, 2)) * 10
    kernel = kind.from_module(some_biases(), SHAPE, ard_num_dims=2)
    model, start = GP(x[:45], y[:45], kernel, mean=gpytorch.means.ConstantMean()), copy.deepcopy(kernel)
    with pytest.warns(UserWarning, match="unconverged"):
        gp_deker.fit(model, max_iter=25, progress=False)
    assert all((new != old).all() for new, old in zip(kernel.parameters(), start.parameters(), strict=True))
    assert kernel.lengthscale[0, 1] > 3 * kernel.lengthscale[0, 0]
    predicted, (mean, covariance) = model(x[45:]), posterior_by_cholesky(model, x[45:])
    assert_matches(predicted.mean, mean, 1e-6)
    assert_matches(predicted.variance, covariance.diagonal(), 1e-6)
    assert (mean - y[45:]).std() < 0.7 * y.std()


def test_a_default_kernel_takes_the_loops_for_a_few_large_images():
    kernel = NNGPKernel.from_module(pooling_net(), (2, 32, 32))
    assert isinstance(choose_runner("auto", kernel._recursion, 16, 2048, torch.ones(())), LoopRunner)


@both_evaluations
def test_a_long_matrix_shows_progress_unless_it_is_asked_not_to(evaluation, monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_A_BAR", 0)
    counts, advance = [], reporting.Progress.advance
    monkeypatch.setattr(reporting.Progress, "advance", lambda self, n: [counts.append(n), advance(self, n)])
    kernel, x = NNGPKernel.from_module(pooling_net(), SHAPE, evaluation=evaluation), rows(80)
    dense(kernel, x, x[:70])
    assert re.search(r" \d+/5600 ", capsys.readouterr().err)
    assert sum(counts) == pytest.approx(5600)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gp_deker.fit(GP(x[:5], x[:5, 0], kernel), max_iter=1, progress=False)
    kernel.progress = False
    dense(kernel, x)
    assert not capsys.readouterr().err


def test_an_interrupt_comes_between_tasks_and_leaves_the_kernel_whole(monkeypatch):
    kernel, x = NNGPKernel.from_module(pooling_net(), SHAPE, evaluation="compiled"), rows(60)
    monkeypatch.setattr(program, "WORK_IN_A_CALL", 1)
    expected, done = dense(kernel, x), []

    def interrupt(self, pairs):
        done.append(pairs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(reporting.Progress, "advance", interrupt)
        with pytest.raises(KeyboardInterrupt):
            dense(kernel, x)
    assert done[0] < 60**2 / 4
    assert torch.equal(dense(kernel, x), expected)


class Branching(ReLU):
    def _versine(self, pair, *scales):
        return super()._versine(pair) if pair.versine.sum() < 1e9 else pair.versine


def test_loops_that_cannot_be_built_leave_the_work_to_torch():
    module, x = pooling_net(), rows(20, (2, 16, 16))
    expected = dense(NNGPKernel.from_module(module, (2, 16, 16)), x)
    module[1] = Written(Branching())
    with pytest.warns(RuntimeWarning, match="branches on a tensor's value"):
        assert_matches(dense(NNGPKernel.from_module(module, (2, 16, 16)), x), expected)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (pooling_net, (2, 224, 224), r"'1' has 224 x 224 positions.*2\.5e\+09 pairs.*stride"),
        (lambda: nn.Sequential(nn.Conv1d(1, 2, 1), nn.ReLU(), *pooled_sequence()), (1, 200_000), "pools 200,000"),
        (lambda: nn.Sequential(*(nn.Linear(1, 1) for _ in range(2001))), 1, r"2,001 layers.*at most 2,000.*depth="),
    ],
)
def test_sizes_past_the_limits_are_refused(build, shape, message):
    with pytest.raises(ValueError, match=message):
        NNGPKernel.from_module(build(), shape)


def pooled_sequence():
    return nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(2, 1)


def test_large_images_pass_with_a_stride_or_with_small_pools():
    strided = nn.Sequential(nn.Conv2d(2, 2, 7, stride=4), *pooling_net())
    flattened = nn.Sequential(*pooling_net()[:3], nn.Flatten(), nn.Linear(3 * 112 * 112, 1))
    assert all(NNGPKernel.from_module(each, (2, 224, 224)).input_shape[-1] == 224 for each in (strided, flattened))


def test_an_attribute_of_a_plain_kernel_is_true_or_absent():
    mixed = nn.Linear(2, 3), Residual(nn.ReLU(), nn.Linear(3, 3)), nn.Tanh(), nn.Linear(3, 1)
    kernel = NNGPKernel.from_module(nn.Sequential(*mixed), 2)
    assert not hasattr(kernel, "residual")
    assert not hasattr(kernel, "activation")
    assert NNGPKernel.from_module(mlp(), SHAPE).activation == ReLU()


def injected(activation, bias=True):
    def forward(x, first, second, again, third, once_more, out):
        h = activation(second(activation(first(x))) + again(x))
        return out(activation(third(h) + once_more(x)))

    hidden = [each for _ in range(2) for each in (nn.Linear(4, 4, bias), nn.Linear(3, 4, bias=False))]
    return Written(forward, nn.Linear(3, 4, bias), *hidden, nn.Linear(4, 1, bias))


@pytest.mark.parametrize("point", [[0.3, -1.0, 0.5], [0.0, 0.0, 0.0], [1.0, 2.0, 3.0]], ids=["any", "zero", "tied"])
@pytest.mark.parametrize(
    ("kind", "activation"), [(NNGPKernel, torch.relu), (NTKernel, torch.erf), (NTKernel, torch.sin)]
)
def test_hessians_where_each_layer_reads_the_inputs(kind, activation, point):
    """The same network is a plain kernel with an input_variance, but for its last layer."""
    variances = {"weight_variance": [1.3, 1.3, 0.4, 1.3, 0.4, 1.3, 0.4], "bias_variance": [0.2, 0.2, 0, 0.2, 0, 0.2, 0]}
    module = injected(activation)
    whole = Written(lambda x, net, last: net(x) + last(x), module, nn.Linear(3, 1, bias=False))
    ours = kind.from_module(whole, 3, parameterization="ntk", **variances)
    plain = kind(3, activation, weight_variance=1.3, bias_variance=0.2, input_variance=0.4)
    x, z = torch.cat([torch.randn(4, 3), torch.tensor([[1.0, 2.0, 3.0]])]), torch.tensor([point])
    for of in (lambda k: lambda z: dense(k, z, x).sum(), lambda k: lambda z: k(z, diag=True).sum()):
        expected = torch.autograd.functional.hessian(of(plain), z)
        assert_matches(torch.autograd.functional.hessian(of(ours), z), expected, 1e-7)
        assert_matches(torch.func.hessian(of(ours))(z), expected, 1e-7)


@pytest.mark.parametrize(
    ("bias", "point", "message"), [(True, 1.0, "cusp"), (False, 2.0, "cusp"), (False, 0.0, "zeros")]
)
def test_those_hessians_raise_where_they_do_not_exist(bias, point, message):
    kernel, x = NTKernel.from_module(injected(torch.relu, bias), 3), torch.ones(1, 3)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.functional.hessian(lambda z: dense(kernel, z, x).sum(), point * x)
