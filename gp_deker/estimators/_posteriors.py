"""One fitted GP's posterior by each route, with its leave-one-out predictions.

GPyTorch's prediction has no leave-one-out, and keeps five or six n x n matrices where these keep one or none.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._solvers.conjugate_gradients import ConjugateGradients
from .._solvers.lazy_covariance import chunk_size
from .._solvers.low_rank import pivoted_cholesky

# Each leave-one-out variance costs the matrix-free route a solve.
_SAMPLED_ROWS = 256


class LeftOut(NamedTuple):
    """For some training rows, the error and the variance of predicting each one's target from all the others."""

    rows: Tensor
    error: Tensor
    variance: Tensor


class Posterior(ABC):
    """A zero-mean GP whose mean is ``kernel(x, centers)·weights``. Use it without gradients."""

    weights: Tensor
    left_out: LeftOut

    def __init__(self, kernel: Kernel, centers: Tensor, noise: Tensor) -> None:
        self._kernel, self.centers, self._noise = kernel, centers, noise

    def mean(self, x: Tensor) -> Tensor:
        return torch.cat([self.weights @ self._columns(chunk) for chunk in self._chunks(x)])

    def variance(self, x: Tensor) -> Tensor:
        parts = [torch.linalg.vecdot(*self._explained(self._columns(chunk)), dim=0) for chunk in self._chunks(x)]
        return (self._kernel(x, diag=True) - torch.cat(parts)).clamp_min(0)

    def covariance(self, x: Tensor) -> Tensor:
        parts = [self._explained(self._columns(chunk)) for chunk in self._chunks(x)]
        left, right = (torch.cat(side, dim=1) for side in zip(*parts, strict=True))
        result = self._kernel(x).to_dense() - left.mT @ right
        result.diagonal().clamp_min_(0)
        return (result + result.mT) / 2

    @abstractmethod
    def _explained(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """A and B such that the data take ``AᵀB`` off the prior covariance."""

    def _leave_out(self, rows: Tensor, solved_targets: Tensor, inverse_diagonal: Tensor) -> None:
        self.left_out = LeftOut(rows, solved_targets[rows] / inverse_diagonal, 1 / inverse_diagonal)

    def _columns(self, x: Tensor) -> Tensor:
        return self._kernel(self.centers, x).to_dense()

    def _chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        # Each chunk reads the whole factorisation, which few columns would not repay.
        return x.split(max(chunk_size(len(self.centers)), min(1024, 2**24 // len(self.centers))))

    def __getstate__(self) -> dict[str, Any]:
        # The factorisation is large, and is made again when a variance is next asked for.
        return {name: value for name, value in vars(self).items() if name != "_factorization"}


class ExactPosterior(Posterior):
    """By Cholesky."""

    def __init__(self, kernel: Kernel, x: Tensor, residual: Tensor, noise: Tensor) -> None:
        super().__init__(kernel, x, noise)
        self.weights = torch.cholesky_solve(residual.unsqueeze(-1), self._factorization).squeeze(-1)
        inverse_diagonal = torch.cholesky_inverse(self._factorization).diagonal()
        self._leave_out(torch.arange(len(x), device=x.device), self.weights, inverse_diagonal)

    @cached_property
    def _factorization(self) -> Tensor:
        # The lower triangle, strip by strip: other libraries' kernels hold several copies of what they are asked for.
        covariance, start = self.centers.new_zeros(len(self.centers), len(self.centers)), 0
        for strip in self._chunks(self.centers):
            rows = self.centers[start:]
            covariance[start:, start : start + len(strip)] = self._kernel(rows, strip).to_dense()
            start += len(strip)
        covariance.diagonal().add_(self._noise)
        return psd_safe_cholesky(covariance, max_tries=8)

    def _explained(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        whitened = torch.linalg.solve_triangular(self._factorization, columns, upper=False)
        return whitened, whitened


class MatrixFreePosterior(Posterior):
    """By conjugate gradients."""

    def __init__(self, kernel: Kernel, x: Tensor, residual: Tensor, noise: Tensor) -> None:
        super().__init__(kernel, x, noise)
        self.weights = self._factorization.solve_targets(residual.unsqueeze(-1)).squeeze(-1)
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")[:_SAMPLED_ROWS]
        rows, parts = rows.to(x.device), []
        for chunk in self._chunks(rows):
            # At the size of the noise, a unit vector needs the accuracy that a kernel column does.
            units = torch.nn.functional.one_hot(chunk, len(x)).mT * noise[chunk]
            parts.append(torch.linalg.vecdot(*self._explained(units), dim=0) / noise[chunk].square())
        self._leave_out(rows, self.weights, torch.cat(parts))

    @cached_property
    def _factorization(self) -> ConjugateGradients:
        return ConjugateGradients(self._kernel(self.centers).add_diagonal(self._noise))

    def _explained(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        return columns, self._factorization.solve_kernel_columns(columns)


class SparsePosterior(Posterior):
    """Through inducing rows, with the variance that they miss added to the noise (FITC).

    That is what GPyTorch's ``InducingPointKernel`` predicts with.
    """

    def __init__(self, kernel: Kernel, x: Tensor, residual: Tensor, noise: Tensor, inducing: int) -> None:
        factor, leftover, pivots = pivoted_cholesky(kernel(x), min(inducing, len(x)))
        super().__init__(kernel, x[pivots], noise)
        self._inducing_root, deviation = factor[pivots].tril(), (noise + leftover).sqrt()
        factor, residual = factor.div_(deviation.unsqueeze(-1)), residual / deviation
        precision = factor.mT @ factor
        precision.diagonal().add_(1)
        self._precision_root = psd_safe_cholesky(precision)

        coefficients = torch.cholesky_solve(factor.mT @ residual.unsqueeze(-1), self._precision_root)
        self.weights = torch.linalg.solve_triangular(self._inducing_root.mT, coefficients, upper=True).squeeze(-1)
        roots = (torch.linalg.solve_triangular(self._precision_root, f.mT, upper=False) for f in self._chunks(factor))
        leverage = torch.cat([root.square().sum(0) for root in roots])
        solved = (residual - factor @ coefficients.squeeze(-1)) / deviation
        inverse_diagonal = (1 - leverage).clamp_min(torch.finfo(x.dtype).eps) / deviation.square()
        self._leave_out(torch.arange(len(x), device=x.device), solved, inverse_diagonal)

    def _explained(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.linalg.solve_triangular(self._inducing_root, columns, upper=False)
        return features, features - torch.cholesky_solve(features, self._precision_root)
