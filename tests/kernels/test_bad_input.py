import math

import gpytorch
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import NormalPrior
from linear_operator.utils.errors import NanError

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations

from ..support import GP, dense, main_kernels


@pytest.mark.parametrize(
    ("kind", "keywords", "error", "message"),
    [
        *((NTKernel, {"depth": bad}, ValueError, "non-negative integer.*depth=") for bad in (-1, 2.5, "3", True, None)),
        (DEKERKernel, {"depth": math.nan}, ValueError, "depth=nan"),
        (NNGPKernel, {"ard_num_dim": 3}, TypeError, "ard_num_dim=3. Did you mean 'ard_num_dims'"),
        (DEKERKernel, {"weight_variance": 1}, TypeError, "weight_variance.*choices.*'regularization'"),
        (NNGPKernel, {"activation": "rleu"}, ValueError, "activation='rleu'. Did you mean 'relu'.*'erf'"),
        (NNGPKernel, {"activation": activations.Erf}, TypeError, r"instance: Erf\(\)"),
        (NNGPKernel, {"activation": torch.nn.ELU}, TypeError, r"instance: ELU\(\)"),
        (DEKERKernel, {"family": "poisson"}, ValueError, "family='poisson'.*'bernoulli'"),
        (DEKERKernel, {"data_map": "arcos"}, ValueError, "data_map='arcos'. Did you mean 'arccos'"),
        (NTKernel, {"evaluation": "fast"}, ValueError, "evaluation='fast'.*'eager'"),
        (NTKernel, {"weight_variance": 0}, ValueError, "positive.*weight_variance=0"),
        (NTKernel, {"bias_variance": -1}, ValueError, "positive.*bias_variance=-1"),
        (NTKernel, {"lengthscale": math.inf}, ValueError, "finite.*lengthscale=inf"),
        (NTKernel, {"lengthscale": "long"}, TypeError, "lengthscale='long'"),
        (NTKernel, {"lengthscale": torch.ones(3)}, ValueError, "ard_num_dims"),
        (NTKernel, {"residual": math.nan}, ValueError, "residual=nan"),
        (NTKernel, {"ard_num_dims": 0}, ValueError, "ard_num_dims=0"),
        (NTKernel, {"ard_num_dims": 3, "active_dims": (0, 1)}, ValueError, "use ard_num_dims=2"),
        (NTKernel, {"weight_variance_prior": 1.0}, TypeError, "gpytorch.priors"),
        (NTKernel, {"bias_variance": 0, "bias_variance_prior": NormalPrior(0, 1)}, ValueError, "has no bias_variance"),
        (DEKERKernel, {"data_map": "linear", "data_mean": 1}, ValueError, "has no mean"),
    ],
)
def test_constructor(kind, keywords, error, message):
    with pytest.raises(error, match=message):
        kind(**keywords)


@pytest.mark.parametrize(
    ("kind", "name", "meant"),
    [
        (NNGPKernel, "weight_var", "weight_variance"),
        (NTKernel, "bias_var", "bias_variance"),
        (NTKernel, "W_std", "weight_variance"),
        (NNGPKernel, "length_scale", "lengthscale"),
        (DEKERKernel, "regularisation", "regularization"),
    ],
)
def test_setting_a_misspelt_hyperparameter(kind, name, meant):
    kernel = kind()
    with pytest.raises(AttributeError, match=f"Did you mean '{meant}'"):
        setattr(kernel, name, 10.0)
    kernel.epoch, kernel.initial_lengthscale = 3, 0.5
    assert (kernel.epoch, kernel.initial_lengthscale) == (3, 0.5)


def test_the_structure_is_read_only():
    with pytest.raises(AttributeError):
        NTKernel().depth = 5


@main_kernels
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, ScaleKernel, lambda kernel: kernel * RBFKernel()])
def test_non_finite_data(build, bad, wrap):
    kernel, good, x = wrap(build()), torch.randn(3, 2), torch.randn(3, 2)
    x[2, 1] = bad
    with pytest.raises(ValueError, match=rf"x2 must be finite.*{bad} at index \(2, 1\)"):
        dense(kernel, good, x)
    with pytest.raises(ValueError, match="x1 must be finite"):
        kernel(x, diag=True)


def test_mismatched_shapes():
    with pytest.raises(ValueError, match="x1 has 2 features and x2 has 3"):
        NTKernel()(torch.randn(3, 2), torch.randn(3, 3))
    with pytest.raises(ValueError, match="ard_num_dims=3, but its inputs have 1"):
        dense(ScaleKernel(NTKernel(ard_num_dims=3)), torch.randn(3, 1))
    with pytest.raises(ValueError, match=r"active_dims=\[0, 4\]"):
        NTKernel(active_dims=(0, 4))(torch.randn(3, 2))
    with pytest.raises(ValueError, match="3 rows and x2 has 4"):
        NTKernel()(torch.randn(3, 2), torch.randn(4, 2), diag=True)
    with pytest.raises(TypeError, match="x1 must be a tensor; got ndarray"):
        NTKernel()(torch.randn(3, 2).numpy())


@pytest.mark.parametrize(
    "kernel", [lambda: NNGPKernel(60, weight_variance=20), lambda: DEKERKernel(60, regularization=0.1)]
)
def test_overflow_is_reported(kernel):
    with pytest.raises(NanError, match=r"overflowed torch\.float32 at depth=60.*float64"):
        dense(kernel().float(), torch.randn(3, 2, dtype=torch.float32))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda **keywords: NTKernel(**keywords),
        lambda **keywords: ScaleKernel(NTKernel(**keywords)),
        lambda **keywords: ScaleKernel(NTKernel(), **keywords),
        lambda **keywords: ScaleKernel(NTKernel(batch_shape=(2,), **keywords), batch_shape=torch.Size([2])),
        lambda **keywords: ScaleKernel(NTKernel() + RBFKernel(), **keywords),
    ],
)
def test_an_error_does_not_cost_the_active_dims(wrap):
    kernel, x = wrap(active_dims=(0, 2)), torch.randn(5, 3)
    before = dense(kernel, x)
    with pytest.raises(NanError, match="overflowed"):
        dense(kernel, x * 1e200)
    with pytest.raises(ValueError, match="finite"):
        dense(kernel, x * math.nan)
    assert torch.equal(dense(kernel, x), before)


@pytest.mark.parametrize("lazy", [True, False])
def test_a_model_survives_a_bad_prediction(lazy):
    x = torch.randn(5, 3)
    model = GP(x, torch.randn(5), ScaleKernel(NTKernel(active_dims=(0, 2)))).eval()
    with gpytorch.settings.lazily_evaluate_kernels(lazy):
        before = model(x + 1).mean
        with pytest.raises(ValueError, match="finite"):
            model(x * math.nan)
        assert torch.equal(model(x + 1).mean, before)
