"""The NNGP and NTK recursions of a fully connected network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from ..activations import Activation
from .fixed_point import Solution, solve_variance
from .geometry import Separation, embed
from .interface import RowTerms, Runner, Stage, Tensors
from .layered import LastStage, LayeredRecursion, run_layers
from .pair import GaussianPair, safe_sqrt

#: ``"readout"`` is the tangent kernel of the last layer's parameters alone.
Output = Literal["nngp", "ntk", "readout"]


@dataclass(frozen=True)
class _Layer:
    """The stage for one layer, on the state ``(versine, [source versine], [tangent], [coversine])``.

    A pre-activation is a sum of independent parts: the activated layer below, a source (bias and injected input),
    and a skip connection. Row terms are ``(std, activated rms, *shares)``, where a share is a part's standard
    deviation over the sum's; a homogeneous activation needs the shares alone. The tangent
    is the NTK over ``std1 * std2``.
    """

    activation: Activation
    injected: bool
    skip: bool
    output: Output

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        versine, *rest = state
        source_versine = rest.pop(0) if self.injected else None
        tangent = rest.pop(0) if self.output == "ntk" else None
        if self.activation._homogeneous:
            ones = (versine.new_ones(()),) * 2
            left, right = ones + left, ones + right
        (std1, rms1, *shares1), (std2, rms2, *shares2) = left, right
        pair = GaussianPair(std1, std2, versine, *rest)

        # As a sum of non-negative terms, the new versine keeps its relative accuracy when it is tiny.
        mismatch = reduce(torch.add, [(one - two).square() for one, two in zip(shares1, shares2, strict=True)])
        weight = shares1[0] * shares2[0]
        new_versine = torch.add(weight * self.activation._versine(pair, rms1, rms2), mismatch, alpha=0.5)
        if source_versine is not None:
            new_versine = new_versine + shares1[1] * shares2[1] * source_versine
        if self.skip:
            skip_weight = shares1[-1] * shares2[-1]
            new_versine = new_versine + skip_weight * versine
        if self.output == "nngp":
            return (new_versine,)

        new_tangent = 1 - new_versine
        if self.skip:
            new_tangent = new_tangent - skip_weight * pair.correlation
        if tangent is not None:
            gain = weight * self.activation._correlation_slope(pair, rms1, rms2)
            new_tangent = torch.addcmul(new_tangent, gain + skip_weight if self.skip else gain, tangent)
        return new_versine, new_tangent


@dataclass(frozen=True)
class _EquilibriumTangent:
    """The stage that solves the layer's tangent update, which is affine, at the fixed-point versine."""

    layer: _Layer

    def __call__(self, state: Tensors, left: Tensors, right: Tensors) -> Tensors:
        zeros = torch.zeros_like(state[0])
        _, intercept = self.layer((*state, zeros), left, right)
        _, at_one = self.layer((*state, zeros + 1), left, right)
        return (intercept / (1 - (at_one - intercept)),)


@dataclass(frozen=True)
class NetworkRecursion(LayeredRecursion):
    """The embeddings are the first layer and the injected input. The fixed point needs the latter alone."""

    activation: Activation
    depth: int | float
    residual: float
    biased: bool
    injected: bool
    output: Output

    @property
    def cost(self) -> int:
        layers = 6 if self.depth == math.inf else max(1, int(self.depth))
        return layers * self.activation._cost

    @property
    def compile_effort(self) -> float:
        return self.activation._compile_effort

    @property
    def homogeneous(self) -> bool:
        return self.activation._homogeneous

    @property
    def entries_are_covariances(self) -> bool:
        return self.output == "nngp"

    @property
    def amplifies_rounding(self) -> bool:
        # A piecewise linear layer's correlation map has a slope of at most 1. Only the NTK reads the angle itself.
        return not self.homogeneous or self.output == "ntk" or self.depth == math.inf

    def solve_rows(self, x: Tensor, hyperparameters: Mapping[str, Tensor]) -> tuple[RowTerms, Solution | None]:
        bias_variance = hyperparameters.get("bias_variance")
        inverse_scale = hyperparameters["lengthscale"].reciprocal() / math.sqrt(x.size(-1))
        weight_std = safe_sqrt(hyperparameters["weight_variance"])

        source: Tensors = ()
        source_std: Tensors = ()
        if self.injected:
            source = embed(x, safe_sqrt(hyperparameters["input_variance"]) * inverse_scale, bias_variance)
            source_std = (source.norm,)
        first = source if self.depth == math.inf else embed(x, weight_std * inverse_scale, bias_variance)
        _, _, offset, std, _ = first
        if self.biased and not self.injected:
            source_std = (offset,)

        def advance(std: Tensor) -> tuple[Tensor, Tensors]:
            rms = self.activation._rms(std)
            parts = (weight_std * rms, *source_std, *([self.residual * std] if self.residual else []))
            new_std = reduce(torch.hypot, parts)
            if not source_std:
                new_std = new_std.clamp_min(math.sqrt(torch.finfo(x.dtype).tiny))
            inverse = new_std.reciprocal()
            return new_std, (std, rms, *(part * inverse for part in parts))

        solution = None
        if self.depth == math.inf:
            solution = solve_variance(lambda variance: advance(safe_sqrt(variance))[0].square(), std.square())
            std = safe_sqrt(solution.value)
            layers = [advance(std)[1]]
            source = ()
        else:
            layers = []
            for _ in range(int(self.depth)):
                std, terms = advance(std)
                layers.append(terms)
        self.activation._check_range([terms[0] for terms in layers])
        if self.homogeneous:
            layers = [terms[2:] for terms in layers]

        final: Tensors = (std,)
        if not self.biased:
            keeps_zero = self.depth == 0 or self.activation._vanishes_at_zero
            final += ((offset > 0).to(x.dtype) * float(keeps_zero),)
        return (tuple(first), tuple(source), final, *layers), solution

    def equation(self, separation: Separation, left: RowTerms, right: RowTerms, run: Runner) -> tuple[Stage, Tensor]:
        return self._layer("nngp"), separation.versine

    def _last_stage(
        self, separation: Separation, others: Tensors, left: RowTerms, right: RowTerms, run: Runner
    ) -> LastStage:
        layer, is_nngp = self._layer(self.output), self.output == "nngp"
        if self.depth == math.inf:
            versine = self.solve_entries(separation, left, right, run).value
            if is_nngp:
                return LastStage(None, (versine,), True, run)
            stage = _EquilibriumTangent(layer) if self.output == "ntk" else layer
            return LastStage(stage, (versine, separation.versine), False, run)

        tangent = (1 - separation.versine,) if self.output == "ntk" else ()
        hidden = layer if self.output == "ntk" else self._layer("nngp")
        state, run = run_layers(hidden, separation, left[:-1], right[:-1], run, constants=others, carried=tangent)
        return LastStage(layer, state, is_nngp, run)

    def _layer(self, output: Output) -> _Layer:
        return _Layer(self.activation, self.injected, self.residual != 0, output)
