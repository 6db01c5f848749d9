"""The compiled path and the choice between it and the eager one."""

import math
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass

import mpmath
import pytest
import torch
from torch._dynamo.utils import counters

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations
from gp_deker._engine import compiled, policy
from gp_deker._engine.arctangent import atan2

from ..kernels.test_reference import KINDS, tolerance_for
from ..support import ROOT, assert_matches, dense, gradients, kernel_for, reference_cases, use_small_tiles

# These tests share compiled stages, so they belong in one process.
pytestmark = pytest.mark.xdist_group("compiled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_arctangent_against_mpmath(dtype):
    angles = torch.cat([torch.linspace(-3.1, 3.1, 500), torch.logspace(-30, 0, 200), torch.arange(9) * math.pi / 8])
    y, x = (3 * angles.sin()).to(dtype), (3 * angles.cos()).to(dtype)
    with mpmath.workdps(40):
        for ours, *point in zip(atan2(y, x).tolist(), y.tolist(), x.tolist(), strict=True):
            assert abs(ours - mpmath.atan2(*point)) <= 2 * torch.finfo(dtype).eps * abs(ours)
    assert atan2(torch.zeros(2, dtype=dtype), torch.tensor([0, -1], dtype=dtype)).tolist() == pytest.approx(
        [0, math.pi]
    )


def compiled_in_tests(case):
    """Compiling takes seconds for each structure, so only GP_DEKER_COMPILE_ALL=1 takes on all of them."""
    if os.environ.get("GP_DEKER_COMPILE_ALL"):
        return True
    if case.get("kernel") == "ntk":
        return case["bias_variance"] > 0 and case["depth"] > 1
    return case.get("data_map") == "arccos" and case.get("family") == "relu" and float(case["depth"]) > 2


@pytest.mark.parametrize(
    "case",
    [each for each in reference_cases("near_coincident") + reference_cases("deker") if compiled_in_tests(*each.values)],
)
def test_compiled_gram_matrices_match_the_reference(case):
    kernel = kernel_for(case, KINDS[case.get("kernel", "deker")], evaluation="compiled")
    x, expected = torch.tensor(case["x"]), torch.tensor(case["gram"])
    assert_matches(dense(kernel, x), expected, tolerance_for(case))
    # Opposite rows send the first layer down the eager path, so the others are also taken alone.
    assert_matches(dense(kernel, x[:3]), expected[:3, :3], tolerance_for(case))


@pytest.mark.parametrize(
    "case",
    [
        each
        for each in reference_cases("network") + reference_cases("architectures")
        if compiled_in_tests(*each.values) or each.id in ("gelu-depth8", "tanh-depth3")
    ],
)
def test_compiled_networks_match_the_reference(case):
    values = dense(
        kernel_for(case, NTKernel, evaluation="compiled"), torch.tensor(case["x1"]), torch.tensor(case["x2"])
    )
    assert_matches(values, case["ntk"], tolerance_for(case))


@pytest.mark.parametrize(
    ("kind", "depth", "dtype"),
    [
        (NNGPKernel, 3, torch.float64),
        (NNGPKernel, 1, torch.float32),
        (NTKernel, 10, torch.float64),
        (DEKERKernel, math.inf, torch.float64),
    ],
)
def test_compiled_gradients_and_no_recompiling(kind, depth, dtype, monkeypatch):
    use_small_tiles(monkeypatch, 100)

    def compare(n, m, batch, depth):
        x1, x2 = (torch.randn(*batch, rows, 3, dtype=dtype) for rows in (n, m))
        x2[..., 0, :] = x1[..., 0, :]
        kernel = kind(depth, batch_shape=batch, bias_variance=torch.rand(batch) + 0.1).to(dtype)
        results = []
        for kernel.evaluation in ("compiled", "eager"):
            inputs = [x1.requires_grad_(), x2.requires_grad_(), *kernel.parameters()]
            parts = [dense(kernel, x1, x2), dense(kernel, x1), kernel(x2, diag=True)]
            values = torch.cat([part.flatten() for part in parts])
            results.append((values, *gradients(values, inputs)))
        for ours, expected in zip(*results, strict=True):
            assert_matches(ours, expected.detach(), 500 * torch.finfo(dtype).eps)

    compare(9, 7, (), depth)
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 0
    for n, m, batch in [(1, 1, ()), (23, 23, ()), (1, 17, (5,)), (4, 1, (2, 3)), (2, 2, (2,))]:
        compare(n, m, batch, depth + 3 * (depth > 3))
    assert counters["stats"]["unique_graphs"] == graphs


def test_auto_compiles_once_the_work_has_added_up(monkeypatch):
    monkeypatch.setattr(policy, "_EAGER_WORK", [])

    def compiles(*arguments):
        return isinstance(policy.choose_runner(*arguments, torch.ones(1)), compiled.CompiledRunner)

    recursion = NNGPKernel()._recursion()
    assert not any(compiles("auto", recursion, 100**2) for _ in range(50_000))
    choices = [compiles("auto", recursion, 3000**2 // 2) for _ in range(100)]
    assert choices == sorted(choices)
    assert 20 < choices.index(True) < 80
    assert not compiles("auto", recursion, 100)
    assert not compiles("auto", NTKernel()._recursion(), 3000**2)
    assert compiles("auto", NTKernel()._recursion(), 30_000**2)
    assert not compiles("eager", recursion, 30_000**2)
    assert not compiles("auto", NNGPKernel(3, "tanh")._recursion(), 3000**2)
    assert not compiles("compiled", NNGPKernel(3, torch.cos)._recursion(), 3000**2)


@dataclass(frozen=True, repr=False)
class Branching(activations.Erf):
    def product(self, pair):
        assert (pair.std1 >= 0).all()
        return super().product(pair)


def test_a_stage_that_does_not_compile_runs_eagerly_under_auto(monkeypatch):
    monkeypatch.setattr(policy, "_EAGER_WORK", [])
    monkeypatch.setattr(compiled, "_STAGES", [])
    kernel, x = NTKernel(4, Branching()), torch.randn(5, 2, requires_grad=True)
    expected = dense(kernel, x)
    expected_gradients = gradients(expected, x)
    monkeypatch.setattr(policy, "_WORK_THAT_REPAYS_COMPILING", {"cpu": 0})
    monkeypatch.setattr(policy, "_SMALLEST_COMPILED_CALL", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            values = dense(kernel, x)
            assert_matches(values, expected.detach())
            torch.testing.assert_close(gradients(values, x), expected_gradients)
    assert sum("carries on eagerly" in str(warning.message) for warning in caught) == 1


def test_without_a_compiler(tmp_path):
    script = """
import sys, pytest, torch
from gp_deker import NNGPKernel
from gp_deker._engine import policy
x = torch.randn(300, 2)
expected = NNGPKernel()(x).to_dense()
assert "torch._inductor.compile_fx" not in sys.modules
policy._WORK_THAT_REPAYS_COMPILING["cpu"] = 0
with pytest.warns(RuntimeWarning, match="carries on eagerly"):
    torch.testing.assert_close(NNGPKernel()(x).to_dense(), expected)
with pytest.raises(RuntimeError, match="evaluation='compiled' failed.*C.. compiler"):
    NNGPKernel(evaluation="compiled")(x).to_dense()
"""
    environment = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_overwriting_a_fixed_point_matrix_leaves_its_gradient_right(monkeypatch):
    use_small_tiles(monkeypatch, 9)
    kernel, x = DEKERKernel(math.inf), torch.randn(6, 2, requires_grad=True)
    expected = gradients(50 * kernel.forward(x, x), x)
    torch.testing.assert_close(gradients(kernel.forward(x, x).mul_(50), x), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", [NNGPKernel, NTKernel, DEKERKernel])
def test_triton_agrees_with_the_cpu(kind):
    x = torch.randn(50, 3).repeat(2, 1).requires_grad_()
    on_cpu, on_gpu = dense(kind(), x), dense(kind(evaluation="compiled").cuda(), x.cuda()).cpu()
    torch.testing.assert_close((on_gpu, gradients(on_gpu, x)), (on_cpu, gradients(on_cpu, x)))


def test_a_missing_private_name_does_not_stop_auto():
    script = """
import pytest, torch, torch._dynamo.decorators
del torch._dynamo.decorators.mark_unbacked
from gp_deker import NNGPKernel
from gp_deker._engine import policy
x = torch.randn(300, 2)
expected = NNGPKernel()(x).to_dense()
policy._WORK_THAT_REPAYS_COMPILING["cpu"] = 0
with pytest.warns(RuntimeWarning, match="carries on eagerly.*mark_unbacked"):
    torch.testing.assert_close(NNGPKernel()(x).to_dense(), expected)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
