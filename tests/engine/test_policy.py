"""The choice between the eager and the compiled path."""

import math
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations, fit
from gp_deker._engine import policy
from gp_deker._engine.jit.program import Program
from gp_deker._numerics.stages import EAGER

from ..estimators.support import quick, table
from ..support import GP, ROOT, assert_matches, dense, gradients

ON_A_GPU = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32)


def compiles(kernel, entries, features=9, like=None):
    like = torch.ones(1) if like is None else like
    return policy.choose_runner(kernel.evaluation, kernel._recursion, entries, features, like) is not EAGER


@pytest.fixture
def loop_runs(monkeypatch):
    """The shape of the entries in each run of a generated loop."""
    shapes, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, *args: shapes.append(args[1].shape) or run(self, *args))
    return shapes


def test_auto_builds_loops_once_the_work_has_added_up():
    kernel = NNGPKernel()
    assert not any(compiles(kernel, 50) for _ in range(2000))
    choices = [compiles(kernel, 300**2 // 2) for _ in range(200)]
    assert choices == sorted(choices)
    assert 20 < choices.index(True) < 150
    assert compiles(kernel, 100)
    assert not compiles(kernel, 50)
    assert not compiles(kernel, 3000**2, features=3072)
    assert not compiles(NTKernel(), 300**2)
    assert compiles(NTKernel(), 3000**2)
    assert compiles(DEKERKernel(), 300**2 // 2, like=torch.ones(1, requires_grad=True))
    assert not compiles(NNGPKernel(evaluation="eager"), 30_000**2)


def test_auto_on_a_gpu_waits_for_far_more_work():
    kernel = NNGPKernel()
    assert not any(compiles(kernel, 100**2, like=ON_A_GPU) for _ in range(2000))
    choices = [compiles(kernel, 10_000**2, like=ON_A_GPU) for _ in range(100)]
    assert choices == sorted(choices)
    assert 20 < choices.index(True) < 80
    assert not compiles(kernel, 100, like=ON_A_GPU)
    assert not compiles(NNGPKernel(3, "tanh"), 30_000**2, like=ON_A_GPU)
    assert not compiles(NNGPKernel(3, torch.cos, evaluation="compiled"), 3000**2, like=ON_A_GPU)


@pytest.mark.parametrize(("rows", "uses_loops"), [(30, False), (300, True)])
def test_a_fit_goes_by_its_size_and_so_repeats_itself(rows, uses_loops, loop_runs):
    x, noise = torch.randn(rows, 2), 0.1 * torch.randn(rows)

    def fitted():
        model = GP(x, x[:, 0].sin() + x[:, 1].abs() + noise, ScaleKernel(NNGPKernel()))
        fit(model, progress=False)
        return torch.cat([each.flatten() for each in model.parameters()])

    first = fitted()
    assert (loop_runs.count((1, rows, rows, 1)) > 20) == uses_loops
    dense(NNGPKernel(evaluation="compiled"), x)
    assert torch.equal(fitted(), first)


@pytest.mark.parametrize("route", ["exact", "matrix_free"])
def test_the_regressor_repeats_itself_whatever_came_before(route):
    x, y = table(40)

    def predictions():
        return quick(kernel=NNGPKernel(1), route=route).fit(x, y).predict(x[:9] + 1, return_std=True)

    first = predictions()
    dense(NNGPKernel(1, evaluation="compiled"), torch.randn(20, 2))
    np.testing.assert_array_equal(predictions(), first)


def test_anomaly_detection_gets_eager_operations(loop_runs):
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        dense(NTKernel(evaluation="compiled"), torch.randn(20, 2)).sum().backward()
    assert not loop_runs


@dataclass(frozen=True, repr=False)
class Branching(activations.Erf):
    def product(self, pair):
        assert pair.std1.sum() >= 0
        return super().product(pair)


@dataclass(frozen=True, repr=False)
class WithGamma(activations.Erf):
    def product(self, pair):
        return super().product(pair) * (2 + pair.correlation).lgamma().exp()


@pytest.mark.parametrize(("activation", "cause"), [(Branching(), "branches on a"), (WithGamma(), "uses aten.lgamma")])
@pytest.mark.parametrize("shape", ["matrix", "diagonal", "product"])
def test_a_formula_without_a_loop_runs_eagerly_or_raises(activation, cause, shape, monkeypatch):
    x = torch.randn(120, 2, requires_grad=True)

    def results(evaluation):
        kernel = NTKernel(4, activation, evaluation=evaluation, matrix_free=shape == "product")
        values = kernel(x, diag=True) if shape == "diagonal" else kernel(x).evaluate_kernel() @ torch.ones(120)
        return values, *gradients(values, x)

    expected = results("eager")
    monkeypatch.setitem(policy._WORK_THAT_REPAYS_COMPILING, "cpu", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for ours, theirs in zip(results("auto"), expected, strict=True):
                assert_matches(ours, theirs.detach())
    (message,) = (str(warning.message) for warning in caught)
    assert "carries on eagerly" in message
    assert cause in message
    with pytest.raises(RuntimeError, match=f"evaluation='compiled' failed.*{cause}"):
        results("compiled")


def test_loops_need_no_compiler_and_write_no_file(tmp_path):
    script = """
import sys, torch
from gp_deker import NNGPKernel
x, kernel = torch.randn(300, 2), NNGPKernel(evaluation="compiled")
values = kernel(x).to_dense()
values.sum().backward()
torch.testing.assert_close(values, NNGPKernel(evaluation="eager")(x).to_dense())
assert "torch._dynamo" not in sys.modules
"""
    environment = os.environ | dict.fromkeys(["PATH", "HOME", "TMPDIR", "CXX"], str(tmp_path))
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.iterdir())


def test_a_missing_private_name_does_not_stop_auto(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    x, arguments = torch.randn(500, 2), (math.inf, activations.LeakyReLU(0.123))
    with pytest.warns(RuntimeWarning, match="carries on eagerly.*TorchDispatchMode"):
        values = dense(NNGPKernel(*arguments), x)
    assert_matches(values, dense(NNGPKernel(*arguments, evaluation="eager"), x).detach())
