"""``make_covar_module``, and the random features behind BoTorch's sample paths."""

import math
import pickle
from functools import partial

import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths, gen_kernel_features
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch import nn

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker.botorch import make_covar_module

from ..support import assert_matches, dense

KINDS = [NNGPKernel, NTKernel, DEKERKernel]
BOX = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def hill(x):
    return -(x[..., :2] - torch.tensor([0.3, 0.7])).square().sum(-1, keepdim=True)


def fitted(x, y, kernel):
    model = SingleTaskGP(x, y, covar_module=kernel)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": {"maxiter": 30}})
    return model


@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize("d", [1, 1000])
def test_the_prior_has_unit_variance_and_reaches_across_the_cube_at_any_dimension(kind, d):
    x = torch.cat([torch.rand(20, d), torch.zeros(1, d), torch.full((1, d), 0.5)])
    gram = dense(make_covar_module(d, kind), x).detach()
    assert_matches(gram.diagonal(), torch.ones(len(x)), 1e-10)
    assert 0.05 < gram[:-2, -1].mean() < 0.9


def test_near_the_centre_the_default_starts_as_botorchs_does():
    x = 0.5 + 0.05 * torch.randn(8, 6)
    theirs = SingleTaskGP(x, hill(x)).covar_module
    assert_matches(dense(make_covar_module(6), x), dense(theirs, x).detach(), 0.01)


def test_a_batch_of_outputs_finds_each_ones_columns():
    x = torch.rand(25, 4)
    kernel = make_covar_module(4, batch_shape=torch.Size([2]), active_dims=[0, 1, 3])
    model = fitted(x, (4 * x[:, [0, 3]]).sin(), kernel)
    assert kernel.base_kernel.lengthscale.argmin(-1).flatten().tolist() == [0, 2]
    test = torch.rand(10, 4)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert (each.posterior(test).mean - (4 * test[:, [0, 3]]).sin()).abs().max() < 0.1
    assert (draw_matheron_paths(model, torch.Size([3]))(test) - (4 * test[:, [0, 3]]).sin().T).abs().max() < 0.4


def test_a_step_function_does_not_collapse_the_lengthscales():
    x = torch.rand(20, 3)
    kernel = make_covar_module(3, partial(NNGPKernel, activation="erf"))
    fitted(x, (x[:, :1] > 0.5).double(), kernel)
    assert kernel.base_kernel.lengthscale.min() > 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "d must be"), ((2, RBFKernel), "must be the class"), ((2, NNGPKernel()), "the class")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_covar_module(*arguments)


@pytest.mark.parametrize(
    "build",
    [
        *KINDS,
        partial(NNGPKernel, 0),
        partial(NTKernel, 2, "erf", residual=0.5, input_variance=0.3, origin=1.0),
        partial(NTKernel, 1, nn.functional.softplus, bias_variance=0, active_dims=(0, 2)),
        partial(NNGPKernel, math.inf, weight_variance=0.8),
        partial(DEKERKernel, 1, "erf", "rbf", constant_variance=True, batch_shape=torch.Size([2])),
        partial(DEKERKernel, math.inf, "bernoulli", "erf"),
    ],
)
def test_features_have_the_kernel_as_their_mean_product(build):
    kernel, x = build(), torch.randn(6, 3)
    features = torch.stack([gen_kernel_features(kernel, 3, 256)(x) for _ in range(16)]).detach()
    assert features.shape == (16, *kernel.batch_shape, 6, 256)
    gram, products = dense(kernel, x).detach(), features @ features.mT
    scale = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    errors = (products - gram) / (scale[..., None] * scale[..., None, :])
    assert errors.diagonal(dim1=-2, dim2=-1).abs().max() < 1e-10
    # Independent Gaussian features would err by 1/√256 a draw. The mean has no room for a bias of that size.
    assert errors.std(0).max() < 0.15
    assert (errors.mean(0).abs() < 4 * errors.std(0) / 16**0.5 + 0.01).all()


def test_kernels_without_features_say_so():
    with pytest.raises(NotImplementedError, match=r"jumps.*no random features"):
        gen_kernel_features(ScaleKernel(DEKERKernel(math.inf)), 2, 64)
    with pytest.raises(NotImplementedError, match="from_module has no random features"):
        gen_kernel_features(NNGPKernel.from_module(nn.Linear(2, 1), 2), 2, 64)


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_paths_have_the_posteriors_moments(kind):
    x, test = torch.rand(10, 2), torch.rand(20, 2)
    model = SingleTaskGP(x, hill(x), covar_module=make_covar_module(2, kind)).eval()
    with torch.no_grad():
        values, posterior = draw_matheron_paths(model, torch.Size([2000]))(test), model.posterior(test)
    mean, std = posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    assert ((values.mean(0) - mean) / std).abs().max() < 4 / 2000**0.5
    # The manual's feature error, beside a sampling error of 1.6%. Beside a training row, few steps of a rough kernel's
    # features lie between the two, and there the manual gives only a median.
    errors = (values.std(0) / std - 1).abs()
    assert (errors.median() if kind in (NTKernel, DEKERKernel) else errors.square().mean().sqrt()) < 0.1


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_paths_can_be_optimised(kind):
    x = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(100, dtype=torch.float64)
    model = fitted(x, hill(x), make_covar_module(2) if kind is None else ScaleKernel(kind(2, origin=0.5)))
    options = {"num_restarts": 1, "raw_samples": 128}
    thompson, _ = optimize_acqf(
        PathwiseThompsonSampling(model), BOX, 1, **options, options={"maxiter": 5}, retry_on_optimization_warning=False
    )
    optima, _ = get_optimal_samples(model, BOX, 1, **options)
    # A twentieth of the hill's height, where a random point is on average a quarter down.
    assert hill(torch.cat([thompson, optima])).min() > -0.05


@pytest.mark.parametrize("outputs", [1, 2])
def test_it_makes_the_continuous_kernels_of_a_mixed_model(outputs):
    x = torch.cat([torch.rand(40, 2), torch.randint(2, (40, 1))], dim=1)
    y = (hill(x) + x[:, 2:]) * torch.tensor([1.0, -2.0])[:outputs]
    model = MixedSingleTaskGP(x[:30], y[:30], cat_dims=[2], cont_kernel_factory=make_covar_module)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": {"maxiter": 30}})
    assert (model.posterior(x[30:]).mean - y[30:]).abs().max() < 0.1


@pytest.mark.parametrize("columns", [(0, 2), (2, 1, 0)])
def test_paths_pick_the_active_columns_once_after_a_move_to_another_device(columns):
    kernel, x = ScaleKernel(NNGPKernel(1, ard_num_dims=len(columns), active_dims=columns)), torch.randn(5, 3)
    kernel.base_kernel.lengthscale = torch.arange(1.0, 1 + len(columns))
    # Such a move gives each kernel a copy of the buffer that they had shared.
    kernel.active_dims = kernel.active_dims.clone()
    features = torch.stack([gen_kernel_features(kernel, 3, 256)(x) for _ in range(16)])
    assert_matches((features @ features.mT).mean(0), dense(kernel, x).detach(), 0.05)
