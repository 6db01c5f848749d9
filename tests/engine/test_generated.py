"""Kernels on generated loops, against the eager path. ``test_reference.py`` holds both to independent values."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_operator.utils.warnings import NumericalWarning
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

from gp_deker import DEKERKernel, NNGPKernel, NTKernel, activations
from gp_deker._engine.jit import code, program
from gp_deker._engine.jit import tiling as generated_tiles
from gp_deker._numerics import fixed_point
from gp_deker._recursions.recursion import Recursion

from ..support import (
    assert_matches,
    dense,
    every_kernel,
    gradients,
    main_kernels,
    shares_loops,
    threads,
    use_small_tiles,
)

pytestmark = shares_loops


def assert_same_as_eager(kernel, compute, *inputs, tolerance=1e-12):
    """Values, and gradients in the inputs and the hyperparameters."""
    results, inputs = [], [each.detach().requires_grad_() for each in inputs]
    for kernel.evaluation in ("compiled", "eager"):
        values = compute(kernel, *inputs)
        weights = torch.arange(values.numel(), dtype=values.dtype).sin().view(values.shape)
        slopes = torch.autograd.grad(values, [*inputs, *kernel.parameters()], weights, materialize_grads=True)
        results.append((values.flatten(), torch.cat([each.flatten() for each in slopes])))
    for ours, expected in zip(*results, strict=True):
        assert ours.shape == expected.shape
        if expected.numel():
            assert_matches(ours, expected.detach(), tolerance)


def with_copies(rows, features=3):
    x = torch.randn(rows, features)
    x[3], x[-1] = x[0], x[1]
    return x


@every_kernel
def test_every_kernel_with_no_eager_entry(build, monkeypatch):
    kernel, x, entries = build(), with_copies(70, features=5), Recursion.entries

    def only_if_eager(*arguments):
        assert kernel.evaluation == "eager"
        return entries(*arguments)

    monkeypatch.setattr(Recursion, "entries", only_if_eager)
    assert_same_as_eager(kernel, dense, x, tolerance=1e-11)


@main_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.usefixtures("float32")
def test_both_dtypes_under_torchs_default(build, dtype):
    x, tolerance = with_copies(140, features=5).to(dtype), 500 * torch.finfo(dtype).eps
    assert_same_as_eager(build(ard_num_dims=5).to(dtype), dense, x, tolerance=tolerance)


SIZES = st.sampled_from([0, 1, 1, 2, 7, 16, 17, 63, 65, 130])


@pytest.mark.parametrize("kind", [NNGPKernel, partial(NTKernel, 2, input_variance=0.3), partial(DEKERKernel, math.inf)])
@settings(max_examples=50)
@given(st.data(), SIZES, SIZES, st.sampled_from([3, 70]), st.sampled_from(["gram", "cross", "diagonal", "product"]))
def test_any_shapes_strides_and_threads(kind, data, n, m, features, shape):
    def rows(count):
        batch = data.draw(st.sampled_from([(), (1,), (2,), (3, 1), (3, 2)]))
        # Sliced, transposed or expanded.
        whole = torch.randn(*batch, 2 * count, 2 * features)
        views = [whole[..., :count, :features], whole[..., ::2, ::2], whole.mT.contiguous().mT[..., :count, :features]]
        return data.draw(st.sampled_from([*views, whole[(0,) * len(batch)][:count, :features].expand(*batch, -1, -1)]))

    torch.manual_seed(0)
    batch_shape = data.draw(st.sampled_from([(), (), (2,)]))
    kernel = kind(ard_num_dims=features, batch_shape=batch_shape, matrix_free=shape == "product")
    kernel.lengthscale = 1 + torch.rand(*batch_shape, 1, features)
    compute = {
        "gram": lambda kernel, x1, x2: kernel.forward(x1, x1),
        "cross": lambda kernel, x1, x2: kernel.forward(x1, x2),
        "diagonal": lambda kernel, x1, x2: kernel.forward(x1, x2, diag=True),
        "product": lambda kernel, x1, x2: kernel.forward(x1, x2) @ torch.arange(2.0 * m).cos().view(m, 2),
    }[shape]
    with threads(data.draw(st.integers(1, 3))):
        assert_same_as_eager(kernel, compute, rows(n), rows(n if shape == "diagonal" else m), tolerance=1e-11)


@pytest.mark.parametrize("kind", [NTKernel, DEKERKernel, partial(DEKERKernel, math.inf), partial(NNGPKernel, 2, "erf")])
@pytest.mark.parametrize(("features", "chunk"), [(1, 10_000), (3, 300)], ids=["too many close pairs", "a few"])
def test_close_parallel_opposite_and_zero_rows(kind, features, chunk, monkeypatch):
    monkeypatch.setattr(generated_tiles, "_GATHERED_NUMBERS", chunk)
    use_small_tiles(monkeypatch, 3000)
    x = torch.randn(2, 90, features)
    x[0, 80], x[1, 70], x[1, 3], x[0, 5], x[1, 9] = x[0, 1] + 1e-5, 2 * x[1, 2], -x[1, 66], 0, x[1, 8]
    kernel, vectors = kind(bias_variance=0), torch.randn(90, 50)

    def every_shape(kernel, x):
        parts = [
            dense(kernel, x),
            dense(kernel, x, x[:, :60]),
            dense(kernel, x[:, :60], x),
            dense(kernel, x[:, 1:2], x),
        ]
        kernel.matrix_free = True
        for columns in (2, 50):
            parts += [kernel(rows, x).evaluate_kernel() @ vectors[:, :columns] for rows in (x, x[:, :60])]
        kernel.matrix_free = False
        return torch.cat([each.flatten() for each in parts])

    assert_same_as_eager(kernel, every_shape, x, tolerance=1e-9)


@pytest.mark.parametrize("kind", [NTKernel, DEKERKernel])
def test_a_deeper_kernel_builds_nothing_new(kind):
    x = with_copies(20)
    assert_same_as_eager(kind(8), dense, x)
    before = code._compile.cache_info()
    assert_same_as_eager(kind(60), dense, x, tolerance=1e-10)
    after = code._compile.cache_info()
    assert after.currsize == before.currsize
    # Only the state after the input layer is written again, forward and backward.
    assert after.hits - before.hits <= 2


def test_inputs_that_torch_stores_negated():
    x = torch.randn(20, 3, dtype=torch.complex128).conj().imag
    assert x.is_neg()
    assert_matches(dense(NTKernel(evaluation="compiled"), x), dense(NTKernel(evaluation="eager"), x).detach())


def test_last_dim_is_batch():
    def compute(kernel, x):
        return kernel.forward(x, x, last_dim_is_batch=True)

    assert_same_as_eager(NTKernel(ard_num_dims=3), compute, torch.randn(20, 3), tolerance=1e-10)


@pytest.mark.parametrize("limit", [2, 4])
def test_an_unconverged_solve_warns(limit, monkeypatch):
    monkeypatch.setattr(fixed_point, "MAX_ITERATIONS", limit)
    # The slope makes it a recursion for which no loop has been built with another limit.
    kernel = DEKERKernel(math.inf, activations.LeakyReLU(0.1 * limit), regularization=0.8, evaluation="compiled")
    with pytest.warns(NumericalWarning, match="did not converge"):
        dense(kernel, torch.randn(30, 2))


def test_overwriting_a_fixed_point_matrix_leaves_its_gradient_right(monkeypatch):
    use_small_tiles(monkeypatch, 9)
    kernel, x = DEKERKernel(math.inf), torch.randn(6, 2, requires_grad=True)
    expected = gradients(50 * kernel.forward(x, x), x)
    for kernel.evaluation in ("eager", "compiled"):
        torch.testing.assert_close(gradients(kernel.forward(x, x).mul_(50), x), expected)


@pytest.mark.parametrize("shape", ["matrix", "diagonal"])
def test_under_torchs_modes(shape):
    # The first build happens inside a mode, since no other test has this slope.
    kernel, x = NTKernel(math.inf, activations.LeakyReLU(0.4321), evaluation="eager"), torch.randn(4, 3)

    def function(x):
        return kernel.forward(x, x.flip(0), diag=shape == "diagonal")

    values, slopes = function(x).detach(), jacobian(function, x)
    kernel.evaluation = "compiled"
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_matches(function(x), values)
    for actual in (
        torch.func.jacrev(function)(x),
        jacobian(function, x, vectorize=True),
        jacobian(partial(checkpoint, function, use_reentrant=False), x),
    ):
        assert_matches(actual, slopes)
    curvature = partial(torch.autograd.functional.hessian, lambda rows: function(rows).square().sum(), x)
    compiled, kernel.evaluation = curvature(), "eager"
    assert_matches(compiled, curvature())


def gram_and_gradient(slope, count=1):
    kernel = NTKernel(2, activations.LeakyReLU(slope), evaluation="compiled").double()
    x = torch.randn(200, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    torch.set_num_threads(count)
    values = dense(kernel, x)
    return torch.cat([values.detach().flatten(), gradients(values, x)[0].flatten()]).numpy()


def test_threads_that_build_and_run_at_once():
    slopes = [0.31, 0.32] * 6
    with threads(2), ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(partial(gram_and_gradient, count=2), slopes))
        for ours, slope in zip(actual, slopes, strict=True):
            assert_matches(torch.tensor(ours), gram_and_gradient(slope))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_use_and_build_loops(method):
    with threads(2):
        known = gram_and_gradient(0.33, count=2)
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            actual = list(pool.map(gram_and_gradient, [0.33, 0.34], timeout=120))
        for ours, expected in zip(actual, [known, gram_and_gradient(0.34)], strict=True):
            assert_matches(torch.tensor(ours), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_long_matrix_and_harms_nothing(monkeypatch, request):
    kernel, x = NTKernel(40, evaluation="compiled"), torch.randn(2000, 3)
    expected = dense(kernel, x[:50]).detach()
    calls, job = [], program.Job

    def interrupt_the_first_call(*fields):
        if (new := job(*fields)).rows == len(x) and not calls:
            threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        calls.extend([new] * (new.rows == len(x)))
        return new

    monkeypatch.setattr(program, "Job", interrupt_the_first_call)
    # A shell starts a job in the background with this signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    with threads(1), pytest.raises(KeyboardInterrupt):
        dense(kernel, x)
    assert not calls or calls[-1].last_task < len(x) / 64 / 2
    assert torch.equal(dense(kernel, x[:50]), expected)
