import copy
import math
import warnings

import gpytorch
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import InducingPointKernel, MaternKernel, MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, MultitaskMean
from gpytorch.priors import GammaPrior, UniformPrior
from linear_operator.utils.errors import NanError, NotPSDError
from sklearn.exceptions import ConvergenceWarning

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, fit
from gp_deker._fitting.likelihood import evidence

from ..support import GP, OnMps, WithoutFloat64, assert_matches, main_kernels

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def curve(n=40):
    x = torch.randn(n, 2)
    return x, (2 * x[:, 0]).sin() + x[:, 1].abs() + 0.1 * torch.randn(n)


def rmse(model, x, y):
    return (model(x).mean - y).square().mean().sqrt().item()


def stock_total(model):
    model.train()
    with gpytorch.settings.fast_computations(False, False, False):
        output = model(*model.train_inputs)
        per_point = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)(output, model.train_targets)
    return per_point.sum() * output.event_shape.numel()


class MultitaskGP(GP):
    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def model_of_kind(kind):
    x, y = curve()
    both, batch, shared = torch.stack([y, y.cos()]), torch.Size([2]), GaussianLikelihood()
    kernel = NTKernel(2, weight_variance_prior=GammaPrior(4, 2)) if "prior" in kind else NNGPKernel(2)
    return {
        "priors": lambda: GP(x, y, ScaleKernel(kernel), mean=ConstantMean()),
        "batch": lambda: GP(x, both, NNGPKernel(batch_shape=batch), likelihood=GaussianLikelihood(batch_shape=batch)),
        "shared kernel": lambda: GP(x, both, kernel),
        "shared prior": lambda: GP(x, both, kernel),
        "fixed noise": lambda: GP(x, y, kernel, likelihood=FixedNoiseGaussianLikelihood(torch.rand(40) / 50 + 0.01)),
        "sum": lambda: GP(x, y, ScaleKernel(RBFKernel(active_dims=(0,))) + ScaleKernel(DEKERKernel(active_dims=(1,)))),
        "inducing": lambda: GP(
            x, y, InducingPointKernel(ScaleKernel(RBFKernel()), x[:6].clone(), shared), likelihood=shared
        ),
        "multitask": lambda: MultitaskGP(
            x,
            both.T,
            MultitaskKernel(kernel, 2),
            None,
            MultitaskMean(ConstantMean(), 2),
            MultitaskGaussianLikelihood(2),
        ),
    }[kind]()


KINDS = ["priors", "batch", "shared kernel", "shared prior", "fixed noise", "sum", "inducing", "multitask"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_objective_and_its_gradient_are_gpytorchs(kind):
    model = model_of_kind(kind).train()
    ours, theirs = evidence(model).with_priors, stock_total(model)
    assert_matches(ours, theirs.detach(), 1e-10)
    gradients = (torch.autograd.grad(each, list(model.parameters())) for each in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_fit_ends_at_a_stationary_point_of_gpytorchs_objective(kind):
    model = model_of_kind(kind)
    before = stock_total(model)
    result = fit(model, progress=False)
    assert result.converged
    assert 0 < result.iterations <= 500
    assert not model.training
    assert not model.likelihood.training
    assert stock_total(model).item() == pytest.approx(result.log_marginal_likelihood, abs=1e-6)
    assert result.log_marginal_likelihood > before

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=20, line_search_fn="strong_wolfe")
    optimizer.step(lambda: (optimizer.zero_grad(), loss := -stock_total(model), loss.backward())[1])
    assert stock_total(model) < result.log_marginal_likelihood + 0.02


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
def test_yacht_from_the_defaults(uci, kind):
    x, y, *test = uci("yacht", split=3)
    model = GP(x, y, ScaleKernel(kind(ard_num_dims=6)), mean=ConstantMean())
    assert fit(model, progress=False).converged
    assert rmse(model, *test) < 1.5


@pytest.mark.parametrize("depth", [1, 3, 20])
def test_yacht_at_any_depth(uci, depth):
    x, y, *test = uci("yacht")
    model = GP(x, y, ScaleKernel(NNGPKernel(depth, ard_num_dims=6)), mean=ConstantMean())
    assert fit(model, progress=False).converged
    assert rmse(model, *test) < 1


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
def test_depth_50(kind):
    x, y = curve(100)
    model = GP(x[:60], y[:60], ScaleKernel(kind(50)), mean=ConstantMean())
    assert fit(model, progress=False).converged
    assert rmse(model, x[60:], y[60:]) < 0.75 * y.std()


@pytest.mark.parametrize(
    "build",
    [
        lambda: ScaleKernel(NNGPKernel(ard_num_dims=2)),
        lambda: ScaleKernel(NTKernel(2, "erf", ard_num_dims=2)),
        lambda: ScaleKernel(MaternKernel(ard_num_dims=2)),
        lambda: NTKernel(ard_num_dims=2),
        lambda: DEKERKernel(ard_num_dims=2),
    ],
)
def test_units_do_not_matter(build):
    x, y = curve()
    plain = GP(x, y, build(), mean=ConstantMean(), likelihood=GaussianLikelihood(noise_constraint=GreaterThan(1e-12)))
    raw = GP(x * torch.tensor([1e4, 1e-3]), 1e4 * y + 1e6, build(), mean=ConstantMean())
    expected = fit(plain, progress=False).log_marginal_likelihood - 40 * math.log(1e4)
    assert fit(raw, progress=False).log_marginal_likelihood == pytest.approx(expected, abs=0.1)


@main_kernels
def test_a_curve_on_positive_inputs(build):
    x = torch.linspace(0.1, 2, 60)
    model = GP(x[::2], (3 * x[::2]).sin(), ScaleKernel(build()), mean=ConstantMean())
    with warnings.catch_warnings():
        # On noise-free data a kernel with a nugget gains from shrinking it ever further, so max_iter may run out.
        warnings.filterwarnings("ignore", "fit stopped unconverged")
        fit(model, max_iter=60, progress=False)
    # The best straight line is off by 0.38.
    assert rmse(model, x[1:-1:2], (3 * x[1:-1:2]).sin()) < 0.15


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
def test_hartmann_is_not_called_noise(kind, seed):
    x = torch.rand(30, 6, generator=torch.Generator().manual_seed(seed))
    model = SingleTaskGP(x, Hartmann(6)(x).unsqueeze(-1), covar_module=ScaleKernel(kind(ard_num_dims=6)))
    fit(model, progress=False)
    assert model.likelihood.noise < 0.5


@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
@pytest.mark.filterwarnings("ignore::botorch.exceptions.OptimizationWarning")
def test_botorchs_own_fit_and_acquisition(kind):
    x = torch.rand(15, 2)
    y = -(x - 0.6).square().sum(-1, keepdim=True)
    model = SingleTaskGP(x, y, covar_module=ScaleKernel(kind(ard_num_dims=2)))
    with warnings.catch_warnings():
        # Without noise in the targets, the line search tries kernels so large that rounding exceeds the least noise.
        warnings.filterwarnings("ignore", "A not p.d., added jitter")
        # It may also try a lengthscale near 0. If the fit ended there, the acquisition would warn of it.
        warnings.filterwarnings("ignore", "A lengthscale has collapsed")
        fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition, bounds = LogExpectedImprovement(model, y.max()), torch.tensor([[0.0, 0], [1, 1]])
    # An older BoTorch would maximise the restarts' sum, and lose the best of them on the way.
    _, value = optimize_acqf(acquisition, bounds, q=1, num_restarts=4, raw_samples=64, options={"batch_limit": 1})
    assert value >= acquisition(torch.rand(200, 1, 2)).quantile(0.99)


def test_constraints_and_frozen_parameters_hold():
    kernel = NTKernel(
        bias_variance=0.3,
        lengthscale_constraint=Interval(40, 50),
        weight_variance_constraint=GreaterThan(3, transform=None),
    )
    kernel.raw_bias_variance.requires_grad_(False)
    assert fit(GP(*curve(), kernel), progress=False).converged
    assert kernel.bias_variance.item() == pytest.approx(0.3, rel=1e-14)
    assert 40 <= kernel.lengthscale <= 50
    assert kernel.weight_variance >= 3


def test_a_model_with_nothing_to_learn():
    model = GP(*curve(), NTKernel(), noise=0.01).requires_grad_(False)
    result = fit(model, progress=False)
    assert (result.converged, result.iterations) == (True, 0)
    assert result.log_marginal_likelihood == pytest.approx(stock_total(model).item())


def test_the_models_own_start_wins_where_it_is_better():
    x = torch.rand(40, 1)
    y = (40 * x[:, 0]).sin() + 0.05 * torch.randn(40)
    model = GP(x, y, gpytorch.kernels.CosineKernel().initialize(period_length=math.pi / 40), noise=0.0025)
    start = stock_total(model).item()
    assert fit(model, progress=False).log_marginal_likelihood >= start


def test_masked_targets():
    x, y = curve()
    expected = fit(GP(x[1:], y[1:], NTKernel(1, bias_variance=0)), progress=False).log_marginal_likelihood
    y[0] = math.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        result = fit(GP(x, y, NTKernel(1, bias_variance=0)), progress=False)
    assert result.log_marginal_likelihood == pytest.approx(expected, abs=0.01)


class Fragile(NNGPKernel):
    """Fails on the evaluations that ``fails`` picks, by count."""

    calls = 0

    def forward(self, *args, **kwargs):
        self.calls += 1
        if error := self.fails(self.calls):
            raise error
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("error", [NanError, NotPSDError])
def test_the_search_backs_off_from_failures(error):
    data, kernel = curve(), Fragile()
    kernel.fails = lambda calls: error() if calls in (4, 5, 9, 14) else None
    expected = fit(GP(*data, NNGPKernel()), progress=False).log_marginal_likelihood
    assert fit(GP(*data, kernel), progress=False).log_marginal_likelihood == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupt_keeps_the_best_parameters(error):
    (x, y), kernel = curve(), Fragile(active_dims=(0, 1))
    kernel.fails = lambda calls: error() if calls == 12 else None
    model = GP(torch.cat([x, x], dim=-1), y, ScaleKernel(kernel))
    before = stock_total(model)
    with pytest.raises(error):
        fit(model, progress=False)
    assert not model.training
    assert model.covar_module.active_dims.tolist() == [0, 1]
    assert stock_total(model) > before + 10


def test_a_model_that_cannot_be_evaluated_is_left_unchanged():
    kernel = NNGPKernel()
    kernel.register_prior("impossible", UniformPrior(50, 60), "weight_variance")
    model = GP(*curve(), kernel)
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(NotPSDError, match=r"left the model unchanged.*support of covar_module\.impossible"):
        fit(model, progress=False)
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


def test_stopping_early_and_collapsing_are_reported(capsys):
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        result = fit(GP(*curve(), NTKernel()), max_iter=2)
    assert (result.converged, result.iterations) == (False, 2)
    assert "log marginal likelihood" in capsys.readouterr().err
    with pytest.warns(ConvergenceWarning, match="collapsed to noise"):
        fit(GP(torch.randn(150, 2), torch.randn(150), ScaleKernel(NNGPKernel())), progress=False)
    assert not capsys.readouterr().err


def test_bad_input():
    x, y = curve()
    with pytest.raises(TypeError, match="ExactGP; got a NTKernel"):
        fit(NTKernel())
    with pytest.raises(ValueError, match="max_iter=0"):
        fit(GP(x, y, NTKernel()), max_iter=0)
    with pytest.raises(ValueError, match=r"train_targets has shape \(40, 1\)"):
        fit(GP(x, y.unsqueeze(-1), NTKernel()), progress=False)
    with pytest.raises(ValueError, match="train_targets must be finite"):
        fit(GP(x, y / 0, NTKernel()))
    with pytest.raises(ValueError, match="train_inputs must be finite"):
        fit(GP(x / 0, y, RBFKernel()))


@pytest.mark.parametrize("user", [fit, GradientFlow])
@pytest.mark.usefixtures("float32")
def test_a_device_without_float64_is_named(user):
    model = GP(*(each.as_subclass(OnMps) for each in curve()), NNGPKernel())
    with WithoutFloat64(), pytest.raises(TypeError, match=r"needs float64.*model\.cpu\(\)"):
        user(model)


def test_fit_in_inference_mode():
    model = model_of_kind("priors")
    expected = fit(copy.deepcopy(model), progress=False)
    with torch.inference_mode():
        assert fit(model, progress=False) == expected
        with pytest.raises(RuntimeError, match="made in inference mode"):
            fit(model_of_kind("priors"))


def test_targets_of_a_multitask_model_that_lists_task_after_task():
    class TaskAfterTask(GP):
        def forward(self, x):
            covariance = torch.block_diag(*(scale * self.covar_module(x).to_dense() for scale in (1, 3)))
            return gpytorch.distributions.MultitaskMultivariateNormal(0 * x, covariance, interleaved=False)

    x, y = curve(9)[0], torch.randn(9, 2)
    model = TaskAfterTask(x, y, NNGPKernel(), likelihood=MultitaskGaussianLikelihood(2))
    covariance = model.likelihood(model(x)).covariance_matrix
    expected = torch.distributions.MultivariateNormal(torch.zeros(18), covariance).log_prob(y.T.flatten())
    assert_matches(evidence(model).data, expected.detach())
