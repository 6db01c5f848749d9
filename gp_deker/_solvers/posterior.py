"""Conditioning a zero-mean GP on its training rows: by Cholesky, by conjugate gradients, or through inducing rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import AddedDiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._engine.columns import Columns
from .._saved import saved_as
from .._support.lazy_kernels import diagonal, evaluate
from .._support.precision import full_precision
from .._support.settings import SolverOptions
from .conjugate_gradients import ConjugateGradients
from .lazy_covariance import chunks
from .left_out import LeftOut, leave_out, leave_out_by_factor, leave_out_by_features
from .low_rank import pivoted_cholesky

Spread = Literal["variance", "covariance"] | None

#: For the estimators. A fit can end with its noise at rounding level, and should still give its predictions.
JITTER_TRIES = 8
# Each leave-one-out variance costs conjugate gradients a solve.
_SAMPLED_ROWS = 256


class Prediction(NamedTuple):
    """Means, with variances or a covariance matrix if one was asked for."""

    mean: Tensor
    spread: Tensor | None


class Explained(NamedTuple):
    """Two ``... x k x m`` matrices. The data take the symmetric part of ``leftᵀ·right`` off the prior covariance."""

    left: Tensor
    right: Tensor


class Posterior(ABC):
    """Predicts from the covariances between test rows and its *centres*: the training rows, or the inducing rows.

    Gradients reach the training covariance if it has a graph. A pickle leaves out any n x n factorisation, which is
    made again when a variance is next asked for.
    """

    def predict(
        self, cross: LinearOperator, prior: LinearOperator | None, spread: Spread, options: SolverOptions
    ) -> Prediction:
        """One pass over ``cross``, the test x centres covariance, which is evaluated a chunk of test rows at a time.

        :param prior: The test rows' prior covariance. The means do not need it.
        """
        with full_precision(cross.device):
            weights = self.weights(options).unsqueeze(-2)
            means, variances, explained = [], [], []
            for rows in chunks(cross.size(-2), cross.batch_shape.numel() * cross.size(-1)):
                columns = evaluate(cross[..., rows, :]).to_dense().mT
                means.append((weights @ columns.to(weights.dtype)).squeeze(-2))
                if spread == "variance":
                    variances.append(torch.linalg.vecdot(*self._explain(columns, options), dim=-2))
                elif spread == "covariance":
                    explained.append(self._explain(columns, options))
            mean = torch.cat(means, dim=-1)
            if spread is None or prior is None:
                return Prediction(mean, None)
            if spread == "variance":
                return Prediction(mean, diagonal(prior) - torch.cat(variances, dim=-1))
            left, right = (torch.cat(side, dim=-1) for side in zip(*explained, strict=True))
            covariance = evaluate(prior).to_dense() - left.mT @ right
        return Prediction(mean, (covariance + covariance.mT) / 2)

    @abstractmethod
    def weights(self, options: SolverOptions) -> Tensor:
        """The mean is the cross covariance times these."""

    @abstractmethod
    def _explain(self, columns: Tensor, options: SolverOptions) -> Explained:
        """From the ``... x centres x m`` covariance with some test rows."""


@saved_as("exact posterior")
class CholeskyPosterior(Posterior):
    """:param covariance: That of the training targets, noise included. It may be unevaluated.
    :param residual: The targets less the prior mean.
    :param jitter_tries: How often to add ever more jitter if the factorisation fails. By default GPyTorch's setting.
    """

    def __init__(self, covariance: LinearOperator, residual: Tensor, jitter_tries: int | None = None) -> None:
        self._covariance, self._jitter_tries = covariance, jitter_tries
        self._weights = self._with_factor(torch.cholesky_solve, residual.unsqueeze(-1)).squeeze(-1)

    def weights(self, options: SolverOptions) -> Tensor:
        return self._weights

    def left_out(self, groups: Tensor) -> LeftOut:
        """:param groups: A number from 0 for each row. There are no batches."""
        return leave_out_by_factor(groups, self._weights, self._factor)

    def _explain(self, columns: Tensor, options: SolverOptions) -> Explained:
        whitened = self._with_factor(lambda rhs, root: torch.linalg.solve_triangular(root, rhs, upper=False), columns)
        return Explained(whitened, whitened)

    def _with_factor(self, solve: Callable[[Tensor, Tensor], Tensor], rhs: Tensor) -> Tensor:
        """``solve(rhs, factor)``. Broadcasting would copy the factor for each of BoTorch's thousands of candidates."""
        factor = self._factor
        columns = Columns(factor.shape[:-2], rhs.shape[:-2])
        solved = solve(columns.fold(rhs.to(factor.dtype)), factor.reshape(-1, *factor.shape[-2:]))
        return columns.unfold(solved, rhs.size(-1))

    @cached_property
    def _factor(self) -> Tensor:
        return psd_safe_cholesky(_lower_triangle(self._covariance), max_tries=self._jitter_tries)


@saved_as("iterative posterior")
class IterativePosterior(Posterior):
    """By conjugate gradients. The arguments are those of :class:`CholeskyPosterior`, with diagonal noise."""

    _solver: ConjugateGradients | None = None
    _weights: Tensor | None = None
    _CACHES = ("_solver",)

    def __init__(self, covariance: LinearOperator, residual: Tensor) -> None:
        self._covariance, self._residual = covariance, residual

    def weights(self, options: SolverOptions) -> Tensor:
        if self._weights is not None:
            return self._weights
        solved = self._solver_for(options).solve_targets(self._residual.unsqueeze(-1))
        # An unconverged solve is not kept, so the next call tries again, and warns again if it fails.
        if solved.converged:
            self._weights = solved.solution.squeeze(-1)
        return solved.solution.squeeze(-1)

    def left_out(self, groups: Tensor, options: SolverOptions) -> LeftOut:
        """Of some groups, drawn at random."""
        sizes, noise = groups.bincount(), diagonal(self._covariance.linear_ops[1])
        order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0), device="cpu").to(groups.device)
        drawn = order[sizes[order].cumsum(0) - sizes[order] < _SAMPLED_ROWS]

        def precisions(members: Tensor) -> Tensor:
            # Scaled to the noise, a unit vector needs the accuracy that a kernel column does.
            units = (torch.nn.functional.one_hot(members, len(noise)) * noise).flatten(0, 1).mT
            left, right = (each.unflatten(1, members.shape) / noise[members] for each in self._explain(units, options))
            return torch.einsum("ngi,ngj->gij", left, right)

        rows = torch.isin(groups, drawn).nonzero().squeeze(1)
        return leave_out(rows, groups, self.weights(options), precisions, len(noise))

    def _explain(self, columns: Tensor, options: SolverOptions) -> Explained:
        solved = self._solver_for(options).solve_kernel_columns(columns)
        # With the residual added, the product is stationary in the solution. Its error is then of second order, and
        # its gradient needs no further solve.
        return Explained(columns + solved.residual, solved.solution)

    def _solver_for(self, options: SolverOptions) -> ConjugateGradients:
        if (solver := self._solver) is None or solver.options != options:
            solver = self._solver = ConjugateGradients(evaluate(self._covariance), options)
        return solver


@saved_as("sparse posterior")
class InducingPosterior(Posterior):
    """Through inducing rows, with the variance that they miss added to the noise (FITC). It takes no batches.

    That is what GPyTorch's ``InducingPointKernel`` predicts with.

    :param inducing: How many of the training rows to draw, by pivoted Cholesky.
    :param groups: Those of :meth:`CholeskyPosterior.left_out`.
    """

    def __init__(self, covariance: LinearOperator, residual: Tensor, inducing: int, groups: Tensor) -> None:
        signal, noise = covariance.linear_ops
        #: The positions of the inducing rows among the training rows.
        factor, leftover, self.pivots = pivoted_cholesky(signal, min(inducing, len(residual)))
        self._inducing_root, deviation = factor[self.pivots].tril(), (diagonal(noise) + leftover).sqrt()
        factor, residual = factor.div_(deviation.unsqueeze(-1)), residual / deviation
        precision = factor.mT @ factor
        precision.diagonal().add_(1)
        self._precision_root = psd_safe_cholesky(precision)

        coefficients = torch.cholesky_solve(factor.mT @ residual.unsqueeze(-1), self._precision_root)
        self._weights = torch.linalg.solve_triangular(self._inducing_root.mT, coefficients, upper=True).squeeze(-1)

        # The n x m factor is too large to keep, so what leaving out needs from it is taken now.
        solved = (residual - factor @ coefficients.squeeze(-1)) / deviation
        self.left_out = leave_out_by_features(groups, solved, deviation, factor.__getitem__, self._precision_root)

    def weights(self, options: SolverOptions) -> Tensor:
        return self._weights

    def _explain(self, columns: Tensor, options: SolverOptions) -> Explained:
        features = torch.linalg.solve_triangular(self._inducing_root, columns, upper=False)
        return Explained(features, features - torch.cholesky_solve(features, self._precision_root))


def _lower_triangle(covariance: LinearOperator) -> Tensor:
    """At least that much of the matrix, in strips: some kernels hold several copies of what they are asked for."""
    strips = chunks(covariance.size(-1), covariance.size(-1))
    if type(covariance) is not AddedDiagLinearOperator:
        return evaluate(covariance).to_dense()
    # Asked for its dense form, the noise would cache that n x n matrix, and pass it on to a pickle.
    signal, noise = covariance.linear_ops
    noise = diagonal(noise)
    if len(strips) == 1 or torch.is_grad_enabled():
        return evaluate(signal).to_dense() + noise.diag_embed()
    matrix = noise.new_zeros(covariance.shape)
    for strip in strips:
        matrix[..., strip.start :, strip] = evaluate(signal[..., strip.start :, strip]).to_dense()
    matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
    return matrix
