"""A layer of random weights: a ``Linear``, a convolution or an embedding."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.angles import Embedding, embed
from .._saved import saved_as
from .axis import Maps, identity_maps, window_in_words, windows_of
from .junctions import Sum, SumTerms, add_stds
from .layer import Hyperparameters, Layer, PairState, RowState
from .norms import Affine
from .operation import Operation, Role

_ONE_POSITION = identity_maps((1, 1))


@saved_as("weights")
@dataclass(frozen=True)
class Weights(Operation, Layer):
    """``√(w/fan_in)·W·h + √b·β + √(g/D)·U·x``, where the bias and the injected input are optional."""

    #: Whether there is a b, and a g.
    biased: bool = False
    injected: bool = False
    #: Each place in a window has the weight ``1/√places``, or 0 in the padding.
    maps: Maps = _ONE_POSITION

    #: Whether the tangent kernel is that of a module's real layer, in the standard parameterisation.
    is_standard: bool = False
    #: Of that layer. A parameter trains if it requires a gradient.
    fan_in: int = 0
    has_bias: bool = True
    trains_weight: bool = True
    trains_bias: bool = True

    #: How that layer was drawn. A distribution is only noted where it matters, in a first layer with few inputs.
    bias_mean: float = 0.0
    has_uniform_weight: bool = False
    has_uniform_bias: bool = False

    #: From its role in one kernel.
    column: int = 0
    trained: bool = False

    is_linear, drawn = True, ("bias_mean", "has_uniform_weight", "has_uniform_bias")

    @property
    def is_homogeneous(self) -> bool:
        return not self.shifts

    @property
    def shifts(self) -> bool:
        return bool(self.bias_mean)

    @property
    def is_frozen(self) -> bool:
        return self.is_standard and not (self.trains_weight or self.trains_bias)

    def __str__(self) -> str:
        window, has_positions = window_in_words(self.maps), any(each.targets > 1 for each in self.maps)
        settings = [window] if has_positions or window != "1x1" else []
        settings += [] if self.has_bias else ["bias=False"]
        if self.is_standard:
            settings.append(f"fan_in={self.fan_in}" if self.trains_weight else "frozen weight")
            settings += ["frozen bias"] if self.has_bias and not self.trains_bias else []
        settings += ["uniform weight"] * self.has_uniform_weight + ["uniform bias"] * self.has_uniform_bias
        settings += [f"bias mean={self.bias_mean:.6g}"] * self.shifts
        return f"{'Conv' if has_positions else 'Linear'}({', '.join(settings)})"

    def finite(self, units: Tensor) -> Tensor:
        """What the weights are applied to, scaled so that its squares add up to its mean square."""
        windows = units if self.maps == _ONE_POSITION else windows_of(units, self.maps).flatten(3)
        return windows / math.sqrt(units.size(-1))

    def layers(self, role: Role) -> list[Layer]:
        # Without what only describes the real layer, more layers are equal, and so share their compiled code.
        own = Weights(self.biased, self.injected, column=role.column, trained=role.trains and not self.is_standard)
        tangent = StandardTangent(role.column, self.biased, self.fan_in * self.trains_weight, self.trains_bias)
        return [own, *[tangent] * (role.trains and self.is_standard), *[Affine(shift=self.bias_mean)] * self.shifts]

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, SumTerms | None]:
        stds = hyperparameters.columns(self.column, 1).stds
        state = state._replace(mean=None).scaled(stds["weight_variance"])
        if state.loadings is not None:
            bias = torch.zeros_like(state.std) + (stds["bias_variance"] if self.biased else 0.0)
            state = state._replace(loadings=torch.cat([state.loadings, bias], dim=-1))
        if not (self.biased or self.injected):
            # Later layers divide by it, also after it has underflowed.
            return state._replace(std=state.std.clamp_min(math.sqrt(torch.finfo(state.std.dtype).tiny))), None
        added = state.source_std if self.injected else stds["bias_variance"]
        assert added is not None
        std, terms = add_stds(state.std, added)
        return (state.never_zero() if self.biased else state)._replace(std=std), terms

    def pairs(self, state: PairState, left: SumTerms | None, right: SumTerms | None) -> PairState:
        if left is not None and right is not None:
            source = PairState(state.source_versine) if self.injected and state.source_versine is not None else None
            state = Sum().pairs(state, source, left, right)
        # The layer's own weights add its covariance to the tangent kernel.
        return _with_more_tangent(state, 1 - state.versine) if self.trained else state


@dataclass(frozen=True)
class FirstWeights:
    """Weights that read a whole row, times a factor. Their covariance is an inner product, which keeps small angles.

    :param weight_variance: The name of their variance.
    :param injected: Whether later layers read the input again, with weights of variance ``input_variance``.
    :param is_read_again: Whether they do so through :class:`ReadInput`.
    """

    weight_variance: str
    biased: bool
    injected: bool
    trained: bool
    factor: float = 1.0
    is_read_again: bool = False

    def embed(
        self, x: Tensor, lengthscale: Tensor, hyperparameters: Hyperparameters
    ) -> tuple[Embedding, Embedding | None]:
        stds, scale = hyperparameters.columns(0, 1).stds, self.factor / math.sqrt(x.size(-1)) / lengthscale

        def through(weight_variance: str) -> Embedding:
            return embed(x, stds[weight_variance] * scale, stds["bias_variance"] if self.biased else None)

        if self.is_read_again:
            return through(self.weight_variance), embed(x, 1 / math.sqrt(x.size(-1)) / lengthscale, None)
        return through(self.weight_variance), through("input_variance") if self.injected else None


@dataclass(frozen=True)
class ReadInput(Layer):
    """Goes back to the network's inputs, from any later state."""

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, None]:
        assert state.source_std is not None
        return RowState(state.source_std, state.stays_zero, state.source_std), None

    def pairs(self, state: PairState, left: None, right: None) -> PairState:
        assert state.source_versine is not None
        return state._replace(versine=state.source_versine, coversine=None, tangent=None)


class StandardTerms(NamedTuple):
    gain: Tensor
    #: The constant part over the row's std, and one over that std.
    constant: Tensor | None = None
    inverse_std: Tensor | None = None


@dataclass(frozen=True)
class StandardTangent(Layer):
    """What the weights before it add to the tangent kernel in the standard parameterisation.

    With their covariance K, this is ``fan_in·(K - b)/w``, and 1 for a bias.

    :param fan_in: 0 if the weights are frozen.
    """

    column: int
    biased: bool
    fan_in: int
    trains_bias: bool

    def rows(self, state: RowState, hyperparameters: Hyperparameters) -> tuple[RowState, StandardTerms]:
        own = hyperparameters.columns(self.column, 1).values
        gain = (self.fan_in / own["weight_variance"]).expand_as(state.std)
        if not (self.trains_bias or self.biased):
            return state, StandardTerms(gain)
        constant = float(self.trains_bias) - gain * (own["bias_variance"] if self.biased else 0.0)
        inverse = state.std.reciprocal()
        return state.never_zero(), StandardTerms(gain, constant * inverse, inverse)

    def pairs(self, state: PairState, left: StandardTerms, right: StandardTerms) -> PairState:
        own = left.gain * (1 - state.versine)
        if left.constant is not None and right.inverse_std is not None:
            own = torch.addcmul(own, left.constant, right.inverse_std)
        return _with_more_tangent(state, own)


def _with_more_tangent(state: PairState, own: Tensor) -> PairState:
    return state._replace(tangent=own if state.tangent is None else own + state.tangent)
