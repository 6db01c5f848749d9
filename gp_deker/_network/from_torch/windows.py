"""The windows of torch's convolutions and poolings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..axis import AxisMap, Maps
from .places import PADDING

# A pooling is tried on inputs of at most this many numbers at a time.
_PROBE_SIZE = 2**22

Sizes = int | Sequence[int]


def convolution_maps(
    grid: Sequence[int], taps: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> Maps:
    """``grid`` and ``taps`` have one entry for a sequence, and two for an image."""

    def along(axis: int) -> AxisMap:
        span = _on_axis(dilation, axis) * (taps[axis] - 1)
        if isinstance(padding, str):
            margins = (span // 2, span - span // 2) if padding == "same" else (0, 0)
        else:
            margins = (_on_axis(padding, axis),) * 2
        padded = torch.nn.functional.pad(torch.arange(grid[axis], device="cpu"), margins, value=PADDING)
        windows = padded.unfold(0, span + 1, _on_axis(stride, axis))[:, :: _on_axis(dilation, axis)]
        weights = (windows != PADDING).double() / taps[axis] ** 0.5
        return AxisMap.of(grid[axis], windows.clamp_min(0), weights, pools=False)

    return (along(-2) if len(grid) == 2 else AxisMap.identity(1)), along(-1)


def pooling_maps(pool: Callable[[Tensor], Tensor], grid: Sequence[int]) -> Maps:
    """Found by trying the function out, which covers all its options for borders and divisors."""
    if len(grid) == 1:
        return AxisMap.identity(1), _pooling_along(0, pool, grid, 1.0)
    # Probing one axis lights whole lines, so its weights come out multiplied by the sum of the other axis's first
    # window. Both axes together then have the sum of the first two-dimensional window as a surplus factor.
    surplus = pool(torch.ones(1, 1, *grid, dtype=torch.float64, device="cpu"))[0, 0, 0, 0].item()
    return _pooling_along(0, pool, grid, 1.0), _pooling_along(1, pool, grid, surplus)


def _pooling_along(axis: int, pool: Callable[[Tensor], Tensor], grid: Sequence[int], divisor: float) -> AxisMap:
    positions, parts = torch.arange(grid[axis], device="cpu"), []
    others = [size for each, size in enumerate(grid) if each != axis]
    for lit in positions.split(max(1, _PROBE_SIZE // torch.Size(grid).numel())):
        lines = (lit.unsqueeze(-1) == positions).double().expand(1, *others, -1, -1).movedim((-2, -1), (0, 2 + axis))
        response = pool(lines).movedim(2 + axis, 1)
        parts.append(response.flatten(2)[..., 0].T.to_sparse())
    matrix = torch.cat(parts, dim=1).coalesce()
    target, source = matrix.indices()
    place = torch.arange(len(target), device="cpu") - torch.searchsorted(target, target)
    windows = source.new_zeros(len(matrix), int(place.max()) + 1).index_put_((target, place), source)
    weights = torch.zeros_like(windows, dtype=torch.float64).index_put_((target, place), matrix.values() / divisor)
    return AxisMap.of(grid[axis], windows, weights, pools=True)


def _on_axis(sizes: Sizes, axis: int) -> int:
    return sizes if isinstance(sizes, int) else sizes[0 if len(sizes) == 1 else axis]
