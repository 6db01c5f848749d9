"""``origin``, ``constant_variance``, and lengthscales that have collapsed."""

import pickle
from functools import partial

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.priors import NormalPrior
from linear_operator.utils.warnings import NumericalWarning
from torch import nn

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, finite, fit

from ..support import GP, assert_matches, dense, gradients, main_kernels

POINT = torch.tensor([2000.0, -3.0], dtype=torch.float64)


def of_module(**options):
    torch.manual_seed(1)
    return NTKernel.from_module(
        nn.Sequential(nn.Conv1d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1)), (1, 2), **options
    )


@pytest.mark.parametrize("build", [NNGPKernel, partial(NTKernel, matrix_free=True), DEKERKernel, of_module])
def test_the_origin_is_subtracted_and_learnable(build):
    x, kernel = (POINT + torch.randn(5, 2)).requires_grad_(), build(origin=POINT)
    expected = dense(build(), x - POINT)
    assert_matches(dense(kernel, x), expected.detach())
    assert_matches(gradients(dense(kernel, x), kernel.raw_origin)[0], -gradients(expected, x)[0].sum(0, keepdim=True))


def test_origins_in_a_batch_with_a_prior_and_saved():
    build = partial(NNGPKernel, batch_shape=torch.Size([2]), active_dims=(0, 2), origin_prior=NormalPrior(0.0, 1.0))
    kernel, x = build(origin=torch.stack([POINT, 0 * POINT])[:, None]), torch.randn(4, 3)
    assert_matches(
        dense(kernel, x), torch.stack([dense(NNGPKernel(), x[:, ::2] - each) for each in (POINT, 0)]).detach()
    )
    assert [name for name, *_ in kernel.named_priors()] == ["origin_prior"]
    other = build(origin=POINT)
    other.load_state_dict(kernel.state_dict())
    for loaded in (other, pickle.loads(pickle.dumps(kernel))):
        assert torch.equal(dense(loaded, x), dense(kernel, x))


def test_bad_origins():
    with pytest.raises(ValueError, match="origin has 2 entries, but the kernel sees 3"):
        NNGPKernel(origin=POINT)(torch.randn(4, 3))
    with pytest.raises(ValueError, match="origin must be finite"):
        NNGPKernel(origin=POINT * torch.nan)
    with pytest.raises(ValueError, match="built without"):
        NNGPKernel().origin = 1.0


@pytest.mark.parametrize(("offset", "unit"), [(2000, 10), (1.7e9, 1e7), (1e-3, 1e-6)])
def test_raw_units_need_one_keyword(offset, unit):
    x, test = torch.linspace(-2, 2, 40)[:, None], torch.linspace(-1.9, 1.9, 30)[:, None]
    y, raw = (x[:, 0] - 0.7).abs() + 0.02 * torch.randn(40), offset + unit * x
    model = GP(raw, y, ScaleKernel(NNGPKernel(1, origin=raw.mean(0))), mean=ConstantMean())
    fit(model, progress=False)
    assert (model(offset + unit * test).mean - (test[:, 0] - 0.7).abs()).abs().max() < 0.06
    # The network's kinks are densest at its origin.
    assert (model.covar_module.base_kernel.origin.item() - offset) / unit == pytest.approx(0.7, abs=0.2)


@pytest.mark.usefixtures("float32")
def test_the_warning_for_uncentred_inputs_names_its_remedy():
    x = 2000 + torch.randn(10, 1)
    with pytest.warns(NumericalWarning, match=r"origin=x\.mean\(0\)"):
        dense(NNGPKernel(), x)
    assert GP(x, torch.randn(10), NNGPKernel(origin=x.mean(0))).eval()(x + 1).mean.isfinite().all()


@main_kernels
def test_the_variance_is_constant_on_the_sphere(build):
    x = torch.randn(6, 2) * torch.logspace(-3, 3, 6)[:, None]
    kernel = build(constant_variance=True, lengthscale=0.7, origin=0.2)
    gram = dense(kernel, x).detach()
    assert_matches(gram.diagonal(), gram[0, 0].expand(6))
    z = (x - 0.2) / (0.7 * 2**0.5)
    square = z.square().sum(-1, keepdim=True)
    unit_rows = torch.cat([2 * z, square - 1], dim=-1) / (square + 1)
    assert_matches(gram, dense(build(), unit_rows * (1 if isinstance(kernel, DEKERKernel) else 3**0.5)).detach(), 1e-10)
    with pytest.raises(RuntimeError, match="constant_variance=True"):
        build(origin=0.2).load_state_dict(kernel.state_dict())


def test_a_finite_network_has_the_origin_and_the_sphere():
    kernel, x = NNGPKernel(1, origin=POINT, constant_variance=True), POINT + torch.randn(5, 2)
    # Each entry is a mean over the units, whose terms vary by less than three times the diagonal.
    assert_matches(finite.empirical_nngp(finite.Network(kernel, 2, 40_000), x), dense(kernel, x).detach(), 3 * 3 / 200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "build",
    [
        NTKernel,
        partial(NNGPKernel, activation="erf"),
        partial(NTKernel, activation="gelu"),
        partial(DEKERKernel, family="erf", data_map="rbf"),
        partial(NNGPKernel, constant_variance=True),
    ],
)
@pytest.mark.parametrize("share_of_the_range", [0.49, 2])
def test_a_collapsed_lengthscale_warns_and_keeps_finite_gradients(build, dtype, share_of_the_range):
    kernel, x = build(ard_num_dims=2).to(dtype), (torch.rand(6, 2, dtype=dtype) - 0.5).requires_grad_()
    kernel.raw_lengthscale.data[0, 0] = share_of_the_range * torch.tensor(torch.finfo(dtype).tiny).log()
    with pytest.warns(NumericalWarning, match="collapsed"):
        gram = dense(kernel, x)
    assert all(each.isfinite().all() for each in gradients(gram, [x, *kernel.parameters()]))


def test_a_model_warns_of_collapse_long_before_gradients_overflow():
    x = torch.randn(6, 1)
    model = GP(x, x[:, 0], NNGPKernel(activation="erf", lengthscale=1e-12)).eval()
    with pytest.warns(NumericalWarning, match="collapsed to about 1e-12"):
        model(x + 1)


def test_inputs_in_a_tiny_unit_are_no_collapse():
    x = torch.randn(4, 2)
    expected = dense(NNGPKernel(activation="erf"), x).detach()
    assert_matches(dense(NNGPKernel(activation="erf", lengthscale=1e-60), 1e-60 * x), expected)
