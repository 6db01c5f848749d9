"""What every kernel must satisfy on awkward rows, however it is evaluated."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ..support import assert_matches, dense, every_kernel, gradients, main_kernels, use_small_tiles, varied_kernels


@st.composite
def awkward_rows(draw):
    """Rows with repeats, near repeats, multiples, opposites and zeros among them, in random order."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    x = torch.randn(5, draw(st.integers(1, 4)), generator=generator) * draw(st.sampled_from([0.05, 0.5, 1.0]))
    nudge = draw(st.sampled_from([1e-3, 1e-6, 1e-10, 1e-15])) * torch.randn(x[:2].shape, generator=generator)
    x = torch.cat([x, x[:2], x[:2] * (1 + nudge), 2 * x[:1], -x[:2], 0 * x[:2], -0.0 * x[:1]])
    return x[torch.randperm(len(x), generator=generator)]


def awkward(dtype=torch.float64):
    x = torch.randn(4, 3, dtype=dtype)
    return torch.cat([x, x[:2], x[:1] + 1e-9, 2 * x[:1], -x[:2], 0 * x[:2]])


@every_kernel
@given(x=awkward_rows())
def test_symmetric_and_positive_semidefinite(build, x):
    with torch.no_grad():
        gram = dense(build(), x)
    assert_matches(gram, gram.T, 1e-13)
    assert torch.linalg.eigvalsh(gram)[0] >= -1e-12 * gram.max()


@varied_kernels
@settings(max_examples=3)
@given(x=awkward_rows())
def test_an_entry_is_the_same_in_any_tile_slice_or_batch(build, x):
    kernel = build()
    gram = dense(kernel, x).detach()
    with torch.no_grad():
        assert_matches(kernel(x, diag=True), gram.diagonal(), 1e-13)
        assert_matches(kernel(x, x.flip(0), diag=True), gram.flip(1).diagonal(), 1e-11)
        assert_matches(kernel(x)[3:, :7].to_dense(), gram[3:, :7], 1e-11)
        assert_matches(dense(kernel, x.unsqueeze(1), x).squeeze(1), gram, 1e-11)
        with pytest.MonkeyPatch.context() as patch:
            use_small_tiles(patch, 40)
            assert_matches(dense(kernel, x), gram, 1e-11)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_are_finite_on_awkward_rows(build, dtype):
    kernel, x = build(ard_num_dims=3).to(dtype), awkward(dtype).requires_grad_()
    gram = dense(kernel, x)
    assert gram.dtype == dtype
    assert all(gradient.isfinite().all() for gradient in gradients(gram, [x, *kernel.parameters()]))


@every_kernel
def test_float32_agrees_with_float64(build):
    x = awkward(torch.float32)
    with torch.no_grad():
        assert_matches(dense(build().float(), x), dense(build(), x.double()), 2e-5)


@main_kernels
@pytest.mark.parametrize("entries", [1, 7, 50, 200])
@pytest.mark.parametrize("form", ["gram", "cross", "paired", "broadcast"])
def test_tiles_change_neither_values_nor_gradients(build, monkeypatch, entries, form):
    kernel = build(ard_num_dims=2, batch_shape=(2,), lengthscale=torch.rand(2, 1, 2) + 0.5)
    x = torch.randn(3, 2)
    x1, x2 = torch.cat([x, x[:1]]).requires_grad_(), torch.cat([x[1:], torch.randn(2, 2)]).requires_grad_()
    evaluate = {
        "gram": lambda: dense(kernel, torch.cat([x1, x2])[: 4 + (entries > 1) * 4]),
        "cross": lambda: dense(kernel, x1, x2[:3]),
        "paired": lambda: kernel(x1, x2, diag=True),
        "broadcast": lambda: dense(kernel, x1.view(4, 1, 1, 2), x2),
    }[form]
    inputs = [x1, x2, *kernel.parameters()]
    whole = evaluate()
    use_small_tiles(monkeypatch, entries)
    tiled = evaluate()
    torch.testing.assert_close(tiled, whole, rtol=1e-12, atol=1e-13)
    torch.testing.assert_close(gradients(tiled, inputs), gradients(whole, inputs), rtol=1e-10, atol=1e-12)


@main_kernels
def test_many_near_pairs_are_taken_in_chunks(build, monkeypatch):
    kernel, x = build(), (torch.randn(1, 3) + 1e-5 * torch.randn(9, 3)).requires_grad_()
    inputs = [x, *kernel.parameters()]
    whole = dense(kernel, x)
    monkeypatch.setattr("gp_deker._numerics.angles._NEAR_PAIR_BUDGET", 40)
    chunked = dense(kernel, x)
    assert_matches(chunked, whole.detach())
    torch.testing.assert_close(gradients(chunked, inputs), gradients(whole, inputs))
