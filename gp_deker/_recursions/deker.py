"""The deep equilibrium kernel's recursion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data_maps import DataMap
from ..families import Family
from .fixed_point import Solution, solve_variance
from .geometry import Separation, embed
from .interface import RowTerms, Runner, Stage, Tensors
from .layered import LastStage, LayeredRecursion, first_layer_runner, run_layers
from .pair import GaussianPair, safe_sqrt


@dataclass(frozen=True)
class _DataVersine:
    """The stage from the inputs' ``(versine, [coversine])`` to the data's. Row terms: ``(norm, rms, v², m)``."""

    data_map: DataMap

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        (norm1, rms1, variance, mean), (norm2, rms2, _, _) = left, right
        return (self.data_map._versine(GaussianPair(norm1, norm2, *state), rms1, rms2, variance, mean),)


@dataclass(frozen=True)
class _Update:
    """The stage for one update of ``(versine, data versine, [coversine])``. Row terms: ``(std, *family terms)``."""

    family: Family

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        versine, data_versine, *coversine = state
        pair = GaussianPair(left[0], right[0], versine, *coversine)
        return (self.family._versine(pair, data_versine, left[1:], right[1:]),)


@dataclass(frozen=True)
class DEKERRecursion(LayeredRecursion):
    """The layer terms are the data map's, then each update's."""

    family: Family
    data_map: DataMap
    depth: int | float
    biased: bool

    @property
    def cost(self) -> int:
        updates = 3 if self.depth == math.inf else int(self.depth)
        return 1 + updates * self.family._cost

    @property
    def compile_effort(self) -> float:
        return self.family._compile_effort

    @property
    def homogeneous(self) -> bool:
        return self.family._homogeneous and self.data_map._homogeneous

    def solve_rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> tuple[RowTerms, Solution | None]:
        embedding = embed(x, hyperparameters["lengthscale"].reciprocal(), hyperparameters.get("bias_variance"))
        norm, zero = embedding.norm, x.new_zeros(())
        variance, mean = (hyperparameters.get(name, zero).expand_as(norm) for name in ("data_variance", "data_mean"))

        def data_moments(norm: Tensor) -> tuple[Tensor, Tensor]:
            square = self.data_map.product(GaussianPair.identical(norm), variance, mean)
            return square, self.data_map.mean(norm, variance, mean)

        data_square, data_mean = data_moments(norm)
        data_rms = safe_sqrt(data_square)

        def gradient_square(std: Tensor) -> Tensor:
            return self.family._gradient_product(GaussianPair.identical(std), data_square, data_mean, data_mean)

        def advance(std: Tensor) -> tuple[Tensor, Tensors]:
            rms = safe_sqrt(gradient_square(std))
            terms = (std, *self.family._row_terms(std, data_rms, data_mean, rms))
            return rms / hyperparameters["regularization"], terms

        solution = None
        if self.depth == math.inf:
            scale = hyperparameters["regularization"].square()
            solution = solve_variance(lambda value: gradient_square(safe_sqrt(value)) / scale, data_square / scale)
            std = safe_sqrt(solution.value)
            updates = [advance(std)[1]]
        else:
            std, updates = norm, []
            for _ in range(int(self.depth)):
                std, terms = advance(std)
                updates.append(terms)
        self.family._check_range([terms[0] for terms in updates])

        final: Tensors = (std,)
        if not self.biased:
            origin = torch.zeros_like(norm)
            square, average = data_moments(origin)
            first_update = self.family._gradient_product(GaussianPair.identical(origin), square, average, average)
            final += (((embedding.offset > 0) & ((first_update == 0) | (self.depth == 0))).to(x.dtype),)
        return (tuple(embedding), (), final, (norm, data_rms, variance, mean), *updates), solution

    def equation(self, separation: Separation, left: RowTerms, right: RowTerms, run: Runner) -> tuple[Stage, Tensor]:
        stage = _DataVersine(self.data_map)
        return _Update(self.family), first_layer_runner(separation, run)(stage, separation.state, left[0], right[0])[0]

    def _last_stage(
        self, separation: Separation, others: Tensors, left: RowTerms, right: RowTerms, run: Runner
    ) -> LastStage:
        if self.depth == math.inf:
            return LastStage(None, (self.solve_entries(separation, left, right, run).value,), True, run)
        update, data_versine = self.equation(separation, left, right, run)
        state, run = run_layers(update, separation, left[1:-1], right[1:-1], run, constants=(data_versine,))
        return LastStage(update, state, True, run)
