import copy
import math
from functools import partial

import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import MaternKernel, MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, LinearMean
from gpytorch.utils.grid import ScaleToBounds

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, fit

from ..support import (
    GP,
    LargestTensor,
    assert_matches,
    dense,
    kernel_for,
    posterior_by_cholesky,
    reference_cases,
    varied_kernels,
)

both_modes = pytest.mark.parametrize("train", ["all", "readout"])
TIMES = [0, 0.7, 30, math.inf]


def small_model(kernel=None, n=6, **keywords):
    kernel = NTKernel(weight_variance=2, bias_variance=0.1) if kernel is None else kernel
    return GP(torch.randn(n, 3), torch.randn(n), kernel, **{"noise": 0.1, **keywords})


def by_matrix_functions(tangent, prior, noise, x, y, test, decay):
    """The formulas as written, with ``decay(G̃/n)`` for what is left of the initial error."""
    noisy_tangent, noisy_prior = (dense(kernel, x) + torch.diag(noise.expand(len(x))) for kernel in (tangent, prior))
    gain = dense(tangent, test, x) @ torch.linalg.solve(
        noisy_tangent, torch.eye(len(x)) - decay(noisy_tangent / len(x))
    )
    cross = gain @ dense(prior, x, test)
    return (gain @ y).detach(), (dense(prior, test) - cross - cross.T + gain @ noisy_prior @ gain.T).detach()


def assert_moments(distribution, mean, covariance, tolerance=1e-10):
    assert_matches(distribution.mean, mean, tolerance)
    assert_matches(distribution.variance, covariance.diagonal(dim1=-2, dim2=-1), tolerance)
    assert_matches(distribution.covariance_matrix, covariance, tolerance)


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel])
@pytest.mark.parametrize("case", reference_cases("gradient_flow"))
def test_reference_values(case, kind):
    model = GP(torch.tensor(case["x_train"]), torch.tensor(case["y_train"]), kernel_for(case, kind))
    flow = GradientFlow(model, case["train"], case["learning_rate"], case["noise"])
    result = flow(torch.tensor(case["x_test"]), torch.tensor([float(t) for t in case["times"]]))
    tolerance = 1e-4 if case["activation"] == "tanh" else 1e-8
    assert_matches(result.mean, case["mean"], tolerance)
    assert_matches(result.covariance_matrix, case["covariance"], tolerance)


def test_one_point():
    point = torch.tensor([[1.0, 0]])
    model = GP(point, torch.ones(1), NTKernel(1, weight_variance=2, bias_variance=0))
    for rate, t in [(1.0, 1.0), (0.1, 10.0)]:
        result = GradientFlow(model, learning_rate=rate, noise=0.0)(point, t)
        assert_moments(result, [1 - math.exp(-2)], torch.tensor([[math.exp(-4)]]))
    end = GradientFlow(model, noise=0.0)(torch.tensor([[0.0, 1]]), math.inf)
    assert (end.mean.item(), end.variance.item()) == pytest.approx((0.159155, 0.924009), abs=1e-6)


@pytest.mark.parametrize("t", [1e8, 1e16, math.inf])
def test_repeated_rows_without_noise(t):
    model = GP(torch.tensor([[1.0, 0], [1, 0], [0, 1]]), torch.tensor([1.0, 3, 0]), NTKernel(weight_variance=2))
    result = GradientFlow(model, noise=0.0)(torch.tensor([[1, 0], [0.6, 0.8]]), t)
    assert result.mean.tolist() == pytest.approx([2, 0.7246], abs=5e-5)
    assert result.covariance_matrix.diagonal().tolist() == pytest.approx([0, 0.1597], abs=5e-5)


@both_modes
def test_no_variance_is_negative_and_samples_interpolate(train):
    model = small_model(n=40)
    result = GradientFlow(model, train, noise=0.0)(model.train_inputs[0], math.inf)
    for variance in (result.lazy_covariance_matrix.diagonal(), result.covariance_matrix.diagonal()):
        assert 0 <= variance.min() <= variance.max() < 1e-10
    assert_matches(result.sample(), model.train_targets, 1e-5)


@varied_kernels
def test_readout_ends_at_the_posterior_and_starts_at_the_prior(build):
    model, test = small_model(ScaleKernel(build())), torch.randn(3, 3)
    flow, kernel = GradientFlow(model, "readout"), model.covar_module.base_kernel
    if isinstance(kernel, NTKernel):
        model = GP(*model.train_inputs, model.train_targets, ScaleKernel(NNGPKernel(**build.keywords)), noise=0.1)
    start = flow(test, 0)
    assert not start.mean.any()
    assert_matches(start.covariance_matrix, dense(model.covar_module, test).detach())
    if not build.keywords.get("residual"):
        assert_moments(flow(test, math.inf), *posterior_by_cholesky(model, test))


@both_modes
@pytest.mark.parametrize("depth", [2, math.inf])
@pytest.mark.parametrize("activation", ["relu", "tanh", torch.nn.functional.softplus])
def test_skips_and_injection(train, depth, activation):
    settings = {"activation": activation, "residual": 0.5, "input_variance": 0.3, "weight_variance": 0.5}
    prior, below = (NNGPKernel(each, bias_variance=0.1, **settings) for each in (depth, depth - 1))
    tangent = NTKernel(depth, bias_variance=0.1, **settings)
    if train == "readout":

        def tangent(x1, x2):
            return dense(prior, x1, x2) - 0.25 * dense(below, x1, x2)

    model, test = small_model(prior), torch.randn(3, 3)
    data = (*model.train_inputs, model.train_targets, test)
    expected = by_matrix_functions(
        tangent, prior, model.likelihood.noise, *data, lambda rate: torch.matrix_exp(-5 * rate)
    )
    assert_moments(GradientFlow(model, train)(test, 5), *expected)


@both_modes
@pytest.mark.parametrize("steps", [1, 2, 7, 400])
def test_steps_near_the_stability_limit_with_fixed_noise(train, steps):
    noise = torch.rand(6) / 2 + 0.01
    model, test = small_model(noise=None, likelihood=FixedNoiseGaussianLikelihood(noise)), torch.randn(3, 3)
    flow = GradientFlow(model, train)
    tangent, (x,) = NTKernel() if train == "all" else NNGPKernel(), model.train_inputs
    assert flow.max_learning_rate == pytest.approx(
        12 / torch.linalg.eigvalsh(dense(tangent, x) + noise.diag())[-1].item()
    )

    rate = flow.learning_rate = 0.99 * flow.max_learning_rate
    expected = by_matrix_functions(
        tangent,
        NNGPKernel(),
        noise,
        x,
        model.train_targets,
        test,
        lambda g: (torch.eye(6) - rate * g).matrix_power(steps),
    )
    assert_moments(flow(test, steps=steps), *expected)
    flow.learning_rate = 1.01 * flow.max_learning_rate
    with pytest.raises(ValueError, match=f"largest stable rate here is {flow.max_learning_rate:.6g}"):
        flow(test, steps=steps)


class Moments(torch.nn.Module):
    def __init__(self, model, train, noise, discrete):
        super().__init__()
        self.model, self.flow, self.discrete = model, GradientFlow(model, train, 0.3, noise), discrete

    def forward(self, test, t):
        times = torch.cat([t, torch.tensor([0, 1e-9, math.inf])])
        result = self.flow(test, steps=3) if self.discrete else self.flow(test, times)
        return result.mean, result.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1), result.covariance_matrix


@both_modes
@pytest.mark.parametrize(
    ("rows", "noise"),
    [("random", None), ("identity", None), ("identity", 0.0), ("repeated", None), ("repeated", 0.0)],
)
@pytest.mark.parametrize("discrete", [False, True])
def test_gradcheck(train, rows, noise, discrete):
    x = {"random": torch.randn(4, 4), "identity": torch.eye(4), "repeated": torch.randn(2, 4).repeat(2, 1)}[rows]
    model = GP(x, torch.tensor([1.0, 2, 3, 5]), ScaleKernel(NTKernel(2, ard_num_dims=4)), 0.1, ConstantMean())
    module = Moments(model, train, noise, discrete)
    names, values = zip(*module.named_parameters(), strict=True)

    def moments(test, t, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), (test, t))

    inputs = [each.detach().clone().requires_grad_() for each in (torch.randn(2, 4), torch.tensor([1.0, 40]), *values)]
    assert torch.autograd.gradcheck(moments, inputs, atol=1e-7, rtol=1e-5)


def test_second_derivatives_raise():
    model = small_model(RBFKernel())
    mean = GradientFlow(model, "readout")(torch.randn(2, 3), 1.0).mean.sum()
    (first,) = torch.autograd.grad(mean, model.covar_module.raw_lengthscale, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        first.backward()


@pytest.fixture
def decompositions(monkeypatch):
    """The shapes of all matrices passed to ``eigh``."""
    shapes, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: (shapes.append(matrix.shape), eigh(matrix))[1])
    return shapes


@both_modes
@pytest.mark.parametrize("batched", ["targets", "noise and mean", "everything"])
def test_batches_are_their_members(train, batched, decompositions):
    batch, test = torch.Size([2]), torch.randn(5, 1, 4, 3)
    x, y = torch.randn(2, 6, 3), torch.randn(2, 6)
    noise, constant, bias = torch.tensor([[0.1, 0.3], [-1, 2], [0.2, 0.6]])
    if batched != "everything":
        x, bias = x[0], bias[0]
    if batched == "targets":
        noise, constant = noise[0], constant[0]

    def build(x, y, noise, constant, bias):
        mean, likelihood = ConstantMean(batch_shape=constant.shape), GaussianLikelihood(batch_shape=noise.shape)
        kernel = NTKernel(bias_variance=bias, batch_shape=bias.shape)
        return GP(x, y, kernel, noise[..., None], mean.initialize(constant=constant), likelihood)

    model = build(x, y, noise, constant, bias)
    result = GradientFlow(model, train)(test, torch.tensor(TIMES))
    assert result.batch_shape == (4, 5, 2)
    (gradient,) = torch.autograd.grad(result.mean.sum() + result.variance.sum(), model.covar_module.raw_lengthscale)
    assert decompositions == [(2, 6, 6) if batched == "everything" else (6, 6)]

    total = 0
    for i in range(2):
        member = build(x.expand(2, 6, 3)[i], y[i], *(each.expand(batch)[i] for each in (noise, constant, bias)))
        alone = GradientFlow(member, train)(test[:, 0], torch.tensor(TIMES))
        assert_matches(result.mean[:, :, i], alone.mean.detach())
        assert_matches(result.covariance_matrix[:, :, i], alone.covariance_matrix.detach())
        assert_matches(model.likelihood(result).variance[:, :, i], member.likelihood(alone).variance.detach())
        total += torch.autograd.grad(alone.mean.sum() + alone.variance.sum(), member.covar_module.raw_lengthscale)[0]
    assert_matches(gradient.sum(), total.sum(), 1e-10)


def test_any_kernel_mean_and_active_dims():
    kernel = ScaleKernel(MaternKernel(active_dims=(0, 2))) + DEKERKernel(active_dims=(1,))
    for each in (kernel, ScaleKernel(NNGPKernel(active_dims=(2, 0)))):
        model, test = small_model(each, mean=LinearMean(3)), torch.randn(4, 3)
        assert_moments(GradientFlow(model, "readout")(test, math.inf), *posterior_by_cholesky(model, test))


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.covar_module.initialize(lengthscale=2.0),
        lambda model: model.covar_module.raw_bias_variance.data.add_(1),
        lambda model: model.likelihood.initialize(noise=0.7),
        lambda model: model.train_inputs[0].data.mul_(2),
        lambda model: model.train_targets.data.mul_(2),
        lambda model: model.set_train_data(torch.randn(9, 3), torch.randn(9), strict=False),
        lambda model: setattr(model, "covar_module", NTKernel(5, bias_variance=0.1)),
    ],
)
def test_answers_belong_to_the_model_as_it_was_at_the_call(change, grad):
    model, test = small_model().eval(), torch.randn(3, 3)
    flow = GradientFlow(model)
    with torch.set_grad_enabled(grad):
        old, read_late = flow(test, 3.0), flow(test, 3.0)
        old = old.mean.detach(), old.covariance_matrix.detach()
        change(model)
        new = GradientFlow(model)(test, 3.0)
        assert not torch.allclose(new.mean, old[0])
        assert_moments(flow(test, 3.0), new.mean.detach(), new.covariance_matrix.detach(), 1e-14)
        assert_moments(read_late, *old, 1e-14)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, t, x, noise: t.mul_(1000),
        lambda model, t, x, noise: x.mul_(2),
        lambda model, t, x, noise: noise.mul_(9),
        lambda model, t, x, noise: [each.initialize(lengthscale=5.0) for each in model.covar_module.kernels],
    ],
)
def test_a_variance_that_is_read_late_is_that_of_the_call(change):
    model, t, x, noise = small_model(NNGPKernel() + RBFKernel()), torch.tensor(1.0), torch.randn(3, 3), torch.rand(6)
    with torch.no_grad():
        early, late = (GradientFlow(model, "readout", noise=noise)(x, t) for _ in range(2))
        expected = early.mean, early.covariance_matrix
        change(model, t, x, noise)
        assert_moments(late, *expected, 1e-14)


class WithFeatures(GP):
    def forward(self, x):
        return super().forward(self.features(x))


@pytest.mark.parametrize(
    "features", [partial(torch.nn.BatchNorm1d, 3), partial(ScaleToBounds, -1, 1), torch.nn.Dropout]
)
def test_a_model_in_training_mode_is_read_as_in_eval_mode_and_left_alone(features):
    model, test = WithFeatures(torch.randn(6, 3), torch.randn(6), NNGPKernel(), noise=0.1), 3 * torch.randn(4, 3)
    model.features = features()
    model(*model.train_inputs)
    state, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model).eval()(test)
    actual = GradientFlow(model, "readout")(test, math.inf)
    assert_moments(actual, expected.mean.detach(), expected.covariance_matrix.detach())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in (model, model.features, model.covar_module, model.likelihood))


def test_any_kernel_can_describe_its_own_training():
    class Described(RBFKernel):
        def _prior_kernel(self):
            return self

        def _tangent_kernel(self, train):
            return MaternKernel()

    model, test = small_model(Described()), torch.randn(3, 3)
    data = model.likelihood.noise, *model.train_inputs, model.train_targets, test
    expected = by_matrix_functions(MaternKernel(), RBFKernel(), *data, lambda matrix: torch.matrix_exp(-3 * matrix))
    assert_moments(GradientFlow(model)(test, 3.0), *expected)


def test_a_botorch_model_takes_raw_inputs_in_either_mode():
    x, y, test = 50 * torch.rand(8, 2), torch.randn(8, 1), 50 * torch.rand(3, 2)
    model = SingleTaskGP(x, y, covar_module=NNGPKernel(), input_transform=Normalize(2), outcome_transform=None)
    posterior, fitted = model.posterior(test).distribution, model.posterior(x)
    loss = ((fitted.mean - y).square() + fitted.variance).mean().detach() / 2
    for training in (False, True):
        flow = GradientFlow(model.train(training), "readout")
        assert_moments(flow(test, math.inf), posterior.mean.detach(), posterior.covariance_matrix.detach())
        assert_matches(flow.train_loss(math.inf), loss, 1e-9)


def test_one_decomposition_serves_every_call(decompositions):
    model, test = small_model(), torch.randn(3, 3)
    flow = GradientFlow(model, learning_rate=0.1)
    for _ in range(2):
        flow(test, torch.tensor(TIMES)).variance.sum().backward()
    model.eval()
    flow.train_loss(steps=4)
    flow.stopping_time(test, torch.randn(3))
    assert len(decompositions) == 1


def test_variances_need_no_test_by_test_matrix():
    model, test = small_model(NTKernel(1), n=200), torch.randn(50_000, 3)
    flow = GradientFlow(model)
    with torch.no_grad(), LargestTensor() as largest:
        variance = model.likelihood(flow(test, 10.0)).variance
    assert largest.size < 50_000 * 200 / 2
    assert_matches(variance[::5000], model.likelihood(flow(test[::5000], 10.0)).covariance_matrix.diagonal().detach())


def test_the_result_is_an_ordinary_distribution():
    model, y = small_model(), torch.randn(3)
    result = GradientFlow(model)(torch.randn(3, 3), torch.tensor(TIMES))
    mean, covariance = result.mean.detach(), result.covariance_matrix.detach()
    plain = partial(torch.distributions.MultivariateNormal, mean)
    assert_matches(result.log_prob(y), plain(covariance).log_prob(y))
    assert_matches(model.likelihood(result).log_prob(y), plain(covariance + 0.1 * torch.eye(3)).log_prob(y))
    assert_moments(result[2], mean[2], covariance[2])
    assert_moments(result[..., :2] * 2, 2 * mean[:, :2], 4 * covariance[:, :2, :2])

    draws = 20_000
    whitened = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance), (result.sample(torch.Size([draws])) - mean).permute(1, 2, 0), upper=False
    )
    assert (whitened @ whitened.mT / draws - torch.eye(3)).abs().max() < 5 * math.sqrt(2 / draws)


def test_losses():
    model, test, y = small_model(), torch.randn(4, 3), torch.randn(4)
    flow, times, draws = GradientFlow(model, noise=0.0), torch.tensor(TIMES), 20_000
    losses = (flow(test, times).sample(torch.Size([draws])) - y).square().mean(-1) / 2
    assert ((flow.test_loss(test, y, times) - losses.mean(0)).abs() < 5 * losses.std(0) / math.sqrt(draws)).all()

    (x,), targets = model.train_inputs, model.train_targets
    left = torch.matrix_exp(-2 * dense(model.covar_module, x) / 6)
    expected = ((left @ targets).square().sum() + (left @ dense(NNGPKernel(), x) @ left).trace()) / 12
    assert_matches(flow.train_loss(2), expected.detach())
    assert flow.train_loss(math.inf) < 1e-12


@pytest.mark.parametrize("discrete", [False, True])
def test_stopping_time_beats_a_fine_grid(discrete):
    x = torch.randn(120, 2)
    y = x[:, 0].sin() + 0.5 * torch.randn(120)
    model = GP(x[:60], y[:60], NTKernel(), noise=0.25)
    flow, name = GradientFlow(model, learning_rate=0.2, noise=0.0), "steps" if discrete else "t"

    def score(amounts):
        predictive = model.likelihood(flow(x[60:], **{name: amounts}))
        return torch.distributions.Normal(predictive.mean, predictive.stddev).log_prob(y[60:]).sum(-1)

    best, grid = flow.stopping_time(x[60:], y[60:], discrete=discrete), torch.logspace(0, 7, 300).round()
    assert 0 < best < 1e5
    assert score(best) >= score(grid).max() - 1e-9
    assert flow.stopping_time(x[:60], y[:60], noise=0.01, discrete=discrete) == math.inf


def test_a_float32_model_is_accurate():
    x, test = torch.randn(150, 2).float(), torch.randn(5, 2).float()
    model = GP(x, x.sum(-1).sin(), NTKernel(2, "erf", bias_variance=20.0), noise=2e-4)
    model.covar_module._exact_values.clear()
    single = GradientFlow(model)(test, math.inf)
    assert single.mean.dtype == single.variance.dtype == torch.float32
    double = GradientFlow(model.double())(test.double(), math.inf)
    assert_moments(single, double.mean.detach(), double.covariance_matrix.detach(), 1e-5)


def test_intervals_on_wine_are_calibrated(uci):
    x, y, test, y_test = uci("wine")
    model = GP(x[:400], y[:400], ScaleKernel(NNGPKernel()), mean=ConstantMean())
    fit(model, progress=False)
    model.set_train_data(x, y, strict=False)
    with torch.no_grad():
        predictive = model.likelihood(GradientFlow(model)(test, math.inf))
    assert 0.9 <= ((predictive.mean - y_test).abs() < 1.96 * predictive.stddev).double().mean() <= 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: GradientFlow(model)(torch.randn(2, 3), -100), "t cannot be negative.*t=-100"),
        (lambda model: GradientFlow(model)(torch.randn(2, 3), math.nan), "t=nan"),
        (lambda model: GradientFlow(model)(torch.randn(2, 3), torch.ones(2, 2)), "1-D"),
        (lambda model: GradientFlow(model)(torch.randn(2, 3)), "either t"),
        (lambda model: GradientFlow(model)(torch.randn(2, 3), 1, steps=1), "either t"),
        (lambda model: GradientFlow(model)(torch.randn(2, 3), steps=1.5), "whole numbers"),
        (lambda model: GradientFlow(model)(torch.randn(2, 4), 1), "trained on 3 features"),
        (lambda model: GradientFlow(model)(torch.full((2, 3), math.nan), 1), "x must be finite"),
        (lambda model: GradientFlow(model).test_loss(torch.randn(2, 3), torch.randn(2, 1), 1), r"y has shape \(2, 1\)"),
        (lambda model: GradientFlow(model, "last"), "train='last'.*'readout'"),
        (lambda model: GradientFlow(model, learning_rate=0), "learning_rate=0"),
        (lambda model: GradientFlow(model, noise=-1.0), "noise=-1"),
        (lambda model: GradientFlow(model, noise=torch.ones(4)), "each of 6 points"),
        (lambda model: GradientFlow(GP(torch.randn(6, 3), torch.randn(6, 1), NTKernel())), r"\(6, 1\).*squeeze"),
        (lambda model: GradientFlow(GP(torch.randn(2, 3), torch.full((2,), math.inf), NTKernel())), "train_targets"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call(small_model())


def test_unsupported_models():
    class Multitask(GP):
        def forward(self, x):
            return gpytorch.distributions.MultitaskMultivariateNormal(x[:, :2], self.covar_module(x))

    with pytest.raises(TypeError, match=r"must be a gpytorch\.models\.ExactGP"):
        GradientFlow(NTKernel())
    with pytest.raises(TypeError, match=r"DEKERKernel\. Use train='readout'"):
        GradientFlow(small_model(DEKERKernel()))
    with pytest.raises(TypeError, match=r"\(outputs, n\)"):
        GradientFlow(Multitask(torch.randn(4, 3), torch.randn(4, 2), MultitaskKernel(NTKernel(), 2)))
