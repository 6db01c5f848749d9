"""Conditioning each row on its nearest training rows alone (Vecchia's approximation), in time linear in the rows."""

from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from .._saved import saved_as
from .._support.lazy_kernels import active_part, evaluate, gram_matrices, lazy_matrix
from .._support.precision import full_precision
from .._support.reporting import Progress
from .lazy_covariance import chunks
from .left_out import LeftOut
from .posterior import Prediction, Spread

Points: TypeAlias = NDArray[np.float64]
Places: TypeAlias = NDArray[np.intp]

# A tree is quick in a few dimensions only, so it has the principal ones.
_DIMENSIONS = 12
# It may skip a row unless that is this much nearer than the farthest one found. So the very nearest are found.
_SLACK = 1.0
# Large groups are left out in this many folds, with a tree for each.
_FOLDS = 16
# The numbers in a batch of neighbourhoods.
_BATCH_ENTRIES = 2**21


@saved_as("neighbor search")
class NeighborSearch:
    """:param scales: The factor on each feature, such as its inverse lengthscale."""

    def __init__(self, x: Points, scales: Points) -> None:
        sample = x[:: len(x) // 2000 + 1] * scales
        axes = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_DIMENSIONS]
        self._projection = (axes * scales).T
        self._points = x @ self._projection

    def nearest(self, x: Points, count: int) -> Places:
        """``rows x count`` training rows, or all if there are fewer."""
        return _query(self._tree, x @ self._projection, count)

    def nearest_in_other_groups(self, rows: Places, groups: Places, count: int) -> Places:
        """The same for some training rows. Where the other groups have too few rows, the rest are of its own."""
        points, largest = self._points[rows], int(np.bincount(groups).max())
        if largest <= 2 * count:
            found = _query(self._tree, points, count + largest)
            is_own = groups[found] == groups[rows, None]
            return np.take_along_axis(found, is_own.argsort(axis=1, kind="stable")[:, :count], 1)
        folds, found = groups % _FOLDS, np.repeat(rows[:, None], count, 1)
        for fold in np.unique(folds[rows]):
            if len(others := np.flatnonzero(folds != fold)):
                near = _query(KDTree(self._points[others]), points[folds[rows] == fold], count)
                found[folds[rows] == fold, : near.shape[1]] = others[near]
        return found

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._points)


class Kriging(NamedTuple):
    """For each row: its weights on its neighbours' targets, and the function's variance that is left."""

    weights: Tensor
    variance: Tensor


@saved_as("neighbor posterior")
class NeighborPosterior:
    """Of a zero-mean GP. It takes no batches.

    :param noise: Each training row's variance.
    :param count: The neighbours of each row.
    :param jitter_tries: How often to add ever more jitter if a factorisation fails.
    """

    def __init__(
        self, kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor, search: NeighborSearch, count: int, jitter_tries: int
    ) -> None:
        self._kernel, self._x, self._y, self._noise = kernel, x, y, noise
        self._search, self._count, self._jitter_tries = search, count, jitter_tries

    def predict(self, x: Tensor, spread: Spread) -> Prediction:
        near = torch.tensor(self._search.nearest(x.cpu().numpy(), self._count), device=x.device)
        weights, variance = self._krige(x, near, torch.ones_like(near, dtype=torch.bool))
        mean = torch.linalg.vecdot(weights, self._y[near])
        if spread == "covariance":
            return Prediction(mean, self._error_covariance(x, near, weights))
        return Prediction(mean, variance if spread else None)

    def left_out(self, rows: Tensor, groups: Tensor) -> LeftOut:
        found = self._search.nearest_in_other_groups(rows.cpu().numpy(), groups.cpu().numpy(), self._count)
        near = torch.tensor(found, device=rows.device)
        weights, variance = self._krige(self._x[rows], near, groups[near] != groups[rows].unsqueeze(-1))
        return LeftOut(rows, self._y[rows] - torch.linalg.vecdot(weights, self._y[near]), variance + self._noise[rows])

    def _krige(self, x: Tensor, near: Tensor, is_used: Tensor) -> Kriging:
        """:param is_used: Whether each neighbour counts."""
        parts, progress = [], Progress()
        size = max(1, _BATCH_ENTRIES // (near.size(1) * (near.size(1) + x.size(1))))
        with full_precision(x.device), progress.counting(len(x), True, "row", "neighbours"):
            for own, others, used in zip(x.split(size), near.split(size), is_used.split(size), strict=True):
                rows = torch.cat([self._x[others], own.unsqueeze(1)], 1)
                matrix = gram_matrices(self._kernel, active_part(self._kernel, rows))
                among, cross = matrix[:, :-1, :-1], matrix[:, :-1, -1:] * used.unsqueeze(-1)
                if not used.all():
                    among = among * (used.unsqueeze(1) & used.unsqueeze(2))
                among.diagonal(dim1=1, dim2=2).add_(self._noise[others])
                weights = torch.cholesky_solve(cross, psd_safe_cholesky(among, max_tries=self._jitter_tries))
                parts.append(Kriging(weights[..., 0], (matrix[:, -1, -1] - (weights * cross).sum((1, 2))).clamp_min(0)))
                progress.advance(len(own))
        return Kriging(*map(torch.cat, zip(*parts, strict=True)))

    def _error_covariance(self, x: Tensor, near: Tensor, weights: Tensor) -> Tensor:
        """Each error is a linear map of the function and the noise, so this is exact under the GP, and valid."""
        used, places = near.unique(return_inverse=True)
        rows, noise = torch.cat([self._x[used], x]), torch.cat([self._noise[used], x.new_zeros(len(x))])
        maps = torch.cat([x.new_zeros(len(x), len(used)).scatter_(1, places, -weights), torch.eye(len(x)).to(x)], 1)
        sparse, covariance = maps.to_sparse(), x.new_zeros(len(x), len(x))
        with full_precision(x.device):
            for chunk in chunks(len(rows), len(rows)):
                matrix = evaluate(lazy_matrix(self._kernel, rows, rows[chunk])).to_dense()
                moved = sparse @ matrix + maps[:, chunk] * noise[chunk]
                covariance += maps[:, chunk].to_sparse() @ moved.T
        return (covariance + covariance.T) / 2


def _query(tree: KDTree, points: Points, count: int) -> Places:
    ranks = np.arange(min(count, tree.n)) + 1
    return tree.query(points, ranks, eps=_SLACK, workers=torch.get_num_threads())[1]
