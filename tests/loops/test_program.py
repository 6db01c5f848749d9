"""Whole programs against torch. A wrong index here would corrupt memory, so all arrays lie between guards."""

import functools
import math
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gp_deker._engine.jit import code, running
from gp_deker._engine.jit import program as program_module
from gp_deker._engine.jit.assembly import Signature
from gp_deker._engine.jit.program import Program
from gp_deker._engine.jit.routines import Slots

from ..support import ROOT, threads

# Sizes on both sides of the vectors' and the strips' ends.
SIZES = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 200, 257])
GUARD = 70


def formula(product, equal, left, right):
    return (product * left * right).tanh() + equal * (left + right)


def entries(run, row, column):
    vectors = row[0][:, 1:], column[0][:, 1:]
    return [run.inline(formula, run.dot(*vectors), run.equal(*vectors), row[1], column[1])]


def by_torch(row, row_factor, column, column_factor):
    one, two = row[..., 1:], column[..., 1:]
    equal = (one.unsqueeze(-2) == two.unsqueeze(-3)).all(-1)
    return formula(one @ two.mT, equal, row_factor, column_factor.mT).unsqueeze(-1)


@functools.cache
def built(dtype, symmetric, pullback):
    return Program(entries, Signature(Slots(dtype), (4, 1), (4, 1), symmetric, pullback, registers=1), cost=10**4)


def between_guards(shape, dtype, order, step):
    """A tensor of NaN with its dimensions in any order and perhaps gaps, and the buffer of NaN that it lies in."""
    buffer = torch.full([2 * GUARD + math.prod(shape) * step], math.nan, dtype=dtype)
    order = [each for each in order if each < len(shape)]
    inner = buffer[GUARD:-GUARD:step].view([shape[each] for each in order])
    return inner.permute([order.index(each) for each in range(len(shape))]), buffer


@settings(max_examples=150)
@given(st.data(), st.sampled_from([torch.float32, torch.float64]), st.integers(0, 3), SIZES, SIZES, st.booleans())
def test_any_shapes_strides_and_threads(data, dtype, batch, n, m, symmetric):
    def anywhere(*shape):
        return between_guards(shape, dtype, data.draw(st.permutations(range(4))), data.draw(st.integers(1, 3)))

    def filled(*shape):
        # Few distinct values make many rows equal. An expanded tensor has strides of 0.
        tensor = anywhere(*shape)[0].copy_(torch.randint(-1, 2, shape) * 0.7)
        return tensor[:1].expand(shape) if data.draw(st.booleans()) else tensor

    m = n if symmetric else m
    inputs = [filled(batch, size, width) for size in ([n] if symmetric else [n, m]) for width in (4, 1)]
    (result, buffer), cotangent = anywhere(batch, n, m, 1), filled(batch, n, m, 1)
    with threads(data.draw(st.integers(1, 5))):
        built(dtype, symmetric, False).run(inputs, result)
        outcome = built(dtype, symmetric, True).run(inputs, cotangent)

    leaves = [each.double().clone().requires_grad_() for each in inputs]
    expected = by_torch(*leaves * (1 + symmetric))
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=10 * eps)
    assert int((~buffer.isnan()).sum()) == result.numel()
    for ours, exact in zip(outcome.gradients, torch.autograd.grad(expected, leaves, cotangent.double()), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=10 * eps * (n + m))


def test_work_in_many_calls(monkeypatch):
    monkeypatch.setattr(program_module, "WORK_IN_A_CALL", 1)
    inputs, result = [torch.randn(3, 300, width) for width in (4, 1)], torch.empty(3, 300, 300, 1)
    with threads(2):
        built(torch.float64, True, False).run(inputs, result)
    torch.testing.assert_close(result, by_torch(*inputs * 2))


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[:, 1:], lambda x: x[..., 1:], lambda x: x[:1], lambda x: x.float(), lambda x: x.to("meta")],
)
def test_a_wrong_input_is_refused(spoil):
    inputs = [spoil(torch.zeros(2, 5, 4)), torch.zeros(2, 5, 1)]
    with pytest.raises(ValueError, match="The loops need"):
        built(torch.float64, True, False).run(inputs, torch.empty(2, 5, 5, 1))


class Halving(NamedTuple):
    value: torch.Tensor
    moving: torch.Tensor


def halve(state, left, right):
    value = torch.where(state.value > 1, state.value / 2, state.value)
    return Halving(value, (value > 1).to(value.dtype))


def halvings(run, row, column):
    start = run.inline(torch.mul, row[0], column[0])
    return [run.repeat(halve, Halving(start, start), None, None, limit=5).state.value]


def test_entries_that_do_not_settle_are_deferred_until_they_are_too_many():
    program = Program(halvings, Signature(Slots(torch.float64), (1,), (1,), False, False, registers=1), cost=10**4)
    row, column, result = 6 * torch.rand(2, 90, 1), 6 * torch.rand(2, 150, 1), torch.empty(2, 90, 150, 1)
    product = row * column.mT
    with threads(2):
        deferred = program.run([row, column], result).deferred
    assert sorted(deferred.tolist()) == (product > 32).nonzero().tolist() != []
    settled = product / 2 ** product.log2().ceil().clamp_min(0)
    assert torch.equal(result[..., 0][product <= 32], settled[product <= 32])
    assert program.run([10 * row, column], result) is None


@pytest.mark.parametrize("register_bytes", sorted({16, 32, 64} - {code._register_bytes()}))
def test_the_vector_sizes_of_other_processors(register_bytes):
    script = f"""
import tests.conftest, torch
from gp_deker._engine.jit import code
from tests.loops import test_program
code._register_bytes = lambda: {register_bytes}
torch.set_default_dtype(torch.float64)
test_program.test_any_shapes_strides_and_threads()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_python_threads_can_run_the_loops(monkeypatch):
    monkeypatch.setattr(running, "_launcher", lambda: running._through_python)
    monkeypatch.setattr(program_module, "WORK_IN_A_CALL", 10**7)
    inputs, result = [torch.randn(3, 300, width) for width in (4, 1)], torch.empty(3, 300, 300, 1)
    with threads(3):
        built(torch.float64, True, False).run(inputs, result)
    torch.testing.assert_close(result, by_torch(*inputs * 2))


# Linux 6.3 and later can forbid a process to make executable memory, as systemd's MemoryDenyWriteExecute does.
SANDBOX = "import ctypes, sys; (sys.platform == 'linux' and not ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)) or exit(77)"
OLD_LLVMLITE = "import llvmlite; llvmlite.__version__ = '0.43.0'"


@pytest.mark.parametrize(("preamble", "cause"), [(SANDBOX, "executable memory"), (OLD_LLVMLITE, "llvmlite 0.44")])
def test_where_nothing_can_be_compiled_the_kernel_runs_eagerly_and_says_why(preamble, cause):
    script = f"""
{preamble}
import torch, gp_deker
x = torch.randn(6000, 2)
gram = gp_deker.NTKernel(4)(x).to_dense()[:50, :50]
torch.testing.assert_close(gram, gp_deker.NTKernel(4, evaluation="eager")(x[:50]).to_dense())
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this system cannot forbid executable memory")
    assert result.returncode == 0, result.stderr
    assert cause in result.stderr
