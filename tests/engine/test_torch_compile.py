"""The compiled path of an accelerator. Without one, torch.compile builds the same stages for the CPU."""

import math
import shutil
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from gp_deker import DEKERKernel, NNGPKernel, NTKernel
from gp_deker._engine import compiled, policy
from gp_deker._support.caches import EqualityCache

from ..support import assert_matches, dense, gradients, use_small_tiles

pytestmark = pytest.mark.xdist_group("torch.compile")
recent_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch stays eager on a GPU")


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(policy, "LoopRunner", lambda loops, on_failure: compiled.CompiledRunner(on_failure))
    # A GPU has no use for the CPU's vector instructions, which take long to probe and to compile.
    monkeypatch.setitem(compiled._OPTIONS, "cpp.vec_isa_ok", False)


@recent_torch
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_gradients_and_no_recompiling(monkeypatch):
    use_small_tiles(monkeypatch, 100)

    def compare(n, m, batch):
        x1, x2 = (torch.randn(*batch, rows, 3) for rows in (n, m))
        x2[..., 0, :] = x1[..., 0, :]
        kernel = NTKernel(1, batch_shape=batch, bias_variance=torch.rand(batch) + 0.1)
        results = []
        for kernel.evaluation in ("compiled", "eager"):
            inputs = [x1.requires_grad_(), x2.requires_grad_(), *kernel.parameters()]
            parts = [dense(kernel, x1, x2), dense(kernel, x1), kernel(x2, diag=True)]
            values = torch.cat([part.flatten() for part in parts])
            results.append((values, *gradients(values, inputs)))
        for ours, expected in zip(*results, strict=True):
            assert_matches(ours, expected.detach(), 500 * torch.finfo(torch.float64).eps)

    compare(9, 7, ())
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 0
    for n, m, batch in [(1, 1, ()), (23, 23, ()), (1, 17, (5,)), (4, 1, (2, 3)), (2, 2, (2,))]:
        compare(n, m, batch)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_old_torch_or_a_missing_private_name_does_not_stop_auto(monkeypatch):
    monkeypatch.delattr("torch._dynamo.decorators.mark_unbacked")
    monkeypatch.setattr(compiled, "_STAGES", EqualityCache(size=10))
    x = torch.randn(1000, 2)
    cause = "needs torch 2.13" if torch.__version__ < "2.13" else "mark_unbacked"
    with pytest.warns(RuntimeWarning, match=f"carries on eagerly.*{cause}"):
        assert_matches(dense(NNGPKernel(), x), dense(NNGPKernel(evaluation="eager"), x).detach())


@recent_torch
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", [NNGPKernel, partial(NTKernel, 10), DEKERKernel, partial(DEKERKernel, math.inf)])
def test_triton_agrees_with_the_cpu(kind):
    x = torch.randn(50, 3).repeat(2, 1).requires_grad_()
    on_cpu, on_gpu = dense(kind(), x), dense(kind(evaluation="compiled").cuda(), x.cuda()).cpu()
    torch.testing.assert_close((on_gpu, gradients(on_gpu, x)), (on_cpu, gradients(on_cpu, x)))
