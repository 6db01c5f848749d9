"""The windows of torch's convolutions and poolings, as a map for each dimension of positions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..axis import AxisMap
from .places import PADDING

# A pooling is tried on inputs of at most this many numbers at a time.
_PROBE_SIZE = 2**22

Sizes = int | Sequence[int]


def convolution_maps(
    grid: Sequence[int], taps: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[AxisMap]:
    def along(axis: int) -> AxisMap:
        span = _on_axis(dilation, axis) * (taps[axis] - 1)
        if isinstance(padding, str):
            margins = (span // 2, span - span // 2) if padding == "same" else (0, 0)
        else:
            margins = (_on_axis(padding, axis),) * 2
        padded = torch.nn.functional.pad(torch.arange(grid[axis], device="cpu"), margins, value=PADDING)
        return _taps(grid[axis], padded.unfold(0, span + 1, _on_axis(stride, axis))[:, :: _on_axis(dilation, axis)])

    return [*map(along, range(len(grid)))]


def transposed_maps(
    grid: Sequence[int], taps: Sequence[int], stride: Sizes, padding: Sizes, output_padding: Sizes, dilation: Sizes
) -> list[AxisMap]:
    """Tap t sends source position s to ``s·stride + t·dilation - padding``."""

    def along(axis: int) -> AxisMap:
        step, margin, extra, gap = (_on_axis(each, axis) for each in (stride, padding, output_padding, dilation))
        targets = torch.arange((grid[axis] - 1) * step + (taps[axis] - 1) * gap + 1 - 2 * margin + extra, device="cpu")
        starts = targets.unsqueeze(-1) + margin - gap * torch.arange(taps[axis], device="cpu")
        is_source = (starts % step == 0) & (starts >= 0) & (starts < grid[axis] * step)
        return _taps(grid[axis], torch.where(is_source, starts // step, PADDING))

    return [*map(along, range(len(grid)))]


def pooling_maps(pool: Callable[[Tensor], Tensor], grid: Sequence[int]) -> list[AxisMap]:
    """Found by trying the function out, which covers all its options for borders and divisors."""
    # Probing one axis lights whole lines, so its weights come out multiplied by the sum of each other axis's first
    # window. With each axis after the first, the sum of the whole first window is a surplus factor once more.
    surplus = pool(torch.ones(1, 1, *grid, dtype=torch.float64, device="cpu")).flatten()[0].item()
    return [_pooling_along(axis, pool, grid, surplus if axis else 1.0) for axis in range(len(grid))]


def matrix_map(matrix: Tensor) -> AxisMap:
    """From a sparse ``targets x sources`` matrix."""
    target, source = (matrix := matrix.coalesce()).indices()
    place = torch.arange(len(target), device="cpu") - torch.searchsorted(target, target)
    windows = source.new_zeros(len(matrix), int(place.max()) + 1).index_put_((target, place), source)
    weights = torch.zeros_like(windows, dtype=torch.float64).index_put_((target, place), matrix.values())
    return AxisMap.of(matrix.size(1), windows, weights, pools=True)


def _taps(size: int, windows: Tensor) -> AxisMap:
    return AxisMap.of(size, windows.clamp_min(0), (windows != PADDING).double() / windows.size(1) ** 0.5, pools=False)


def _pooling_along(axis: int, pool: Callable[[Tensor], Tensor], grid: Sequence[int], divisor: float) -> AxisMap:
    positions, parts = torch.arange(grid[axis], device="cpu"), []
    others = [size for each, size in enumerate(grid) if each != axis]
    for lit in positions.split(max(1, _PROBE_SIZE // torch.Size(grid).numel())):
        lines = (lit.unsqueeze(-1) == positions).double().expand(1, *others, -1, -1).movedim((-2, -1), (0, 2 + axis))
        response = pool(lines).movedim(2 + axis, 1)
        parts.append(response.flatten(2)[..., 0].T.to_sparse())
    return matrix_map(torch.cat(parts, dim=1) / divisor)


def _on_axis(sizes: Sizes, axis: int) -> int:
    return sizes if isinstance(sizes, int) else sizes[0 if len(sizes) == 1 else axis]
