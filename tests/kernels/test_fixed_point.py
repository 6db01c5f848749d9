import math

import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval, Positive
from linear_operator.utils.errors import NanError
from linear_operator.utils.warnings import NumericalWarning

from gp_deker import DEKERKernel, NNGPKernel, NTKernel

from ..support import assert_matches, dense, every_fixed_point, gradients


@every_fixed_point
def test_report(build):
    report = build().inspect_fixed_point(torch.randn(20, 3))
    assert 1 <= report.iterations <= 10
    assert report.residual < 1e-14
    assert 0 < report.contraction_rate < 1


@every_fixed_point
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("raw", [-40.0, 40.0])
@pytest.mark.filterwarnings("ignore:Elementwise")
def test_no_raw_value_leaves_the_solvable_range(build, raw, dtype):
    kernel, x = build().to(dtype), torch.randn(6, 3, dtype=dtype)
    name = "regularization" if isinstance(kernel, DEKERKernel) else "weight_variance"
    # The erf family has no bound to press against: its variance just grows as the regularization vanishes.
    unbounded = build.keywords.get("family") == "erf"
    getattr(kernel, f"raw_{name}").data.fill_(max(raw, -4.0) if unbounded else raw)
    gram = dense(kernel, x)
    assert all(gradient.isfinite().all() for gradient in gradients(gram, list(kernel.parameters())))
    assert kernel.inspect_fixed_point(x).residual < 200 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("kernel", "jumps"),
    [
        (lambda: DEKERKernel(math.inf), True),
        (lambda: DEKERKernel(math.inf, "erf", regularization=0.2), True),
        (lambda: DEKERKernel(math.inf, "erf", regularization=2), False),
        (lambda: DEKERKernel(math.inf, "bernoulli"), False),
        (lambda: NTKernel(math.inf), False),
    ],
)
def test_the_reported_jump_is_the_limit_from_beside_the_diagonal(kernel, jumps):
    kernel, x = kernel(), torch.tensor([[0.5, 1.0]])
    gram = dense(kernel, x, torch.cat([x, x + 1e-10]))
    jump = kernel.inspect_fixed_point(x).jump
    assert jump == pytest.approx(1 - (gram[0, 1] / gram[0, 0]).item(), abs=1e-8)
    assert jump > 0.01 if jumps else jump == 0


@pytest.mark.parametrize("regularization", [0.05, 0.227, 0.3, 0.4, 2])
def test_a_zero_row_neither_slows_the_solve_nor_counts_as_a_jump(regularization):
    kernel = DEKERKernel(math.inf, "erf", regularization=regularization, bias_variance=0)
    x = torch.tensor([[0.0, 0], [0.1, 0.05]])
    report = kernel.inspect_fixed_point(x)
    assert report.iterations < 30
    assert report.jump == kernel.inspect_fixed_point(x[1:]).jump
    assert dense(kernel, x)[0].tolist() == [0, 0]


def test_the_reported_rate_of_a_linear_family():
    report = DEKERKernel(math.inf, "linear", regularization=1.25).inspect_fixed_point(torch.randn(3, 2))
    assert report.contraction_rate == pytest.approx(1 / 1.25**2)


@pytest.mark.parametrize("gap", [1e-4, 1e-8, 1e-13])
def test_the_equilibrium_ntk_resolves_its_cusp(gap):
    x = torch.tensor([[0.4, -1.0], [0.4 + gap, -1.0]])
    settings = {"weight_variance": 1.0, "input_variance": 0.5, "bias_variance": 0.1}
    assert_matches(dense(NTKernel(math.inf, **settings), x), dense(NTKernel(120, **settings), x).detach(), 1e-14)


def test_an_unconverged_solve_warns(monkeypatch):
    monkeypatch.setattr("gp_deker._numerics.fixed_point.MAX_ITERATIONS", 2)
    with pytest.warns(NumericalWarning, match="did not converge"):
        dense(DEKERKernel(math.inf), torch.randn(3, 2))


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (DEKERKernel, {"regularization": 0.7}, r"regularization=0\.7.*regularization > 0\.707107"),
        (DEKERKernel, {"family": "linear", "regularization": 1}, "regularization > 1"),
        (DEKERKernel, {"family": "bernoulli", "regularization": 0.2}, r"regularization > 0\.25"),
        (DEKERKernel, {"regularization_constraint": Interval(0.1, 0.5)}, r"regularization > 0\.707107"),
        (DEKERKernel, {"data_map": "zero"}, "ignores the inputs"),
        (DEKERKernel, {"data_map": "linear", "data_variance": 0}, "ignores the inputs"),
        (NNGPKernel, {"input_variance": 0}, "input_variance > 0"),
        (NNGPKernel, {"weight_variance": 2}, "weight_variance < 2,"),
        (NTKernel, {"weight_variance": 1.6, "residual": 0.5}, r"weight_variance < 1\.5,"),
        (NTKernel, {"weight_variance": 0.8, "activation": "erf"}, r"weight_variance < 0\.785398"),
        (NTKernel, {"residual": 1}, "residual < 1"),
    ],
)
def test_no_fixed_point_is_refused_with_the_bound(kind, keywords, message):
    with pytest.raises(ValueError, match=message):
        kind(math.inf, **keywords)


def test_a_users_constraint_is_narrowed_only_if_it_must_be():
    inside = GreaterThan(2.0)
    assert DEKERKernel(math.inf, regularization_constraint=inside).raw_regularization_constraint is inside
    narrowed = NTKernel(math.inf, weight_variance_constraint=Interval(0.5, 9, initial_value=1.25))
    assert [float(bound) for bound in narrowed.raw_weight_variance_constraint] == pytest.approx([0.5, 2], rel=1e-3)
    assert narrowed.weight_variance.item() == pytest.approx(1.25)


def test_a_replaced_constraint_cannot_hide_divergence():
    kernel = DEKERKernel(math.inf)
    kernel.register_constraint("raw_regularization", Positive())
    kernel.regularization = 0.5
    with pytest.raises(NanError, match=r"regularization > 0\.707107"):
        dense(kernel, torch.randn(3, 2))


def test_only_a_fixed_point_can_be_inspected():
    with pytest.raises(ValueError, match="depth=3"):
        NTKernel().inspect_fixed_point(torch.randn(3, 2))
