"""A model's parameters as one vector in which an optimiser's steps do not depend on the data's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gpytorch import Module
from gpytorch.constraints import Interval
from numpy.typing import NDArray
from torch import Tensor

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class _Coordinate:
    """A positive parameter by the logarithm of its value, any other by its raw value in ``unit``."""

    parameter: torch.nn.Parameter
    constraint: Interval | None
    unit: Tensor | float
    #: Entries along the last dimension with the same number, from 0 on, are one coordinate.
    ties: Tensor | None

    @cached_property
    def logarithmic(self) -> bool:
        return self.constraint is not None and bool((self.constraint.lower_bound >= 0).all())

    def read(self) -> Tensor:
        raw = self.parameter.detach().double()
        return self.free(
            self.constraint.transform(raw).log() if self.constraint and self.logarithmic else raw / self.unit
        )

    def free(self, values: Tensor) -> Tensor:
        """The largest of each set of tied values."""
        if self.ties is None:
            return values
        result = values.new_empty(*values.shape[:-1], int(self.ties.max()) + 1)
        return result.scatter_reduce(-1, self.ties.expand_as(values), values, "amax", include_self=False)

    def raw(self, position: Tensor) -> Tensor:
        position = position if self.ties is None else position[..., self.ties]
        if self.constraint and self.logarithmic:
            return self.constraint.inverse_transform(position.exp())
        return position * self.unit

    def bounds(self) -> tuple[Tensor, Tensor]:
        everywhere = torch.full_like(self.parameter, math.inf, dtype=torch.float64)
        if self.constraint is None or (self.constraint.enforced and not self.logarithmic):
            return -everywhere, everywhere
        lower, upper = (bound.double().expand_as(everywhere) for bound in self.constraint)
        if not self.logarithmic:
            return lower / self.unit, upper / self.unit
        # On an enforced bound the raw value would be infinite.
        limits = torch.finfo(self.parameter.dtype)
        margin = max(1e-9, 8 * limits.eps)
        return lower.clamp_min(math.sqrt(limits.tiny)).log() + margin, upper.log() - margin


class Coordinates:
    """All of a model's parameters that require a gradient.

    :param ties: For some parameters, a number for each entry. Entries with the same number are kept equal.
    """

    def __init__(self, model: Module, units: Mapping[Tensor, Tensor | float], ties: Mapping[Tensor, Tensor]) -> None:
        self._parts = [
            _Coordinate(parameter, constraint, units.get(parameter, 1.0), ties.get(parameter))
            for _, parameter, constraint in model.named_parameters_and_constraints()
            if parameter.requires_grad
        ]
        self.parameters = [part.parameter for part in self._parts]
        bounds = [[part.free(side) for side in part.bounds()] for part in self._parts]
        self._like = [lower for lower, _ in bounds]
        self.lower, self.upper = (_flatten([pair[side] for pair in bounds]) for side in (0, 1))

    def read(self) -> Vector:
        """Where the model stands, moved inside the bounds."""
        return _flatten([part.read() for part in self._parts]).clip(self.lower, self.upper)

    def write(self, position: Vector) -> None:
        with torch.no_grad():
            for part, piece in zip(self._parts, self._split(position), strict=True):
                part.parameter.copy_(part.raw(piece))

    def gradient(self, objective: Tensor, position: Vector) -> Vector:
        """The gradient at ``position``, which is where the model stood when ``objective`` was computed."""
        of_raws = torch.autograd.grad(objective, self.parameters, materialize_grads=True)
        pieces = [piece.requires_grad_() for piece in self._split(position)]
        raws = [part.raw(piece) for part, piece in zip(self._parts, pieces, strict=True)]
        return _flatten(list(torch.autograd.grad(raws, pieces, [each.double() for each in of_raws])))

    def _split(self, position: Vector) -> list[Tensor]:
        pieces = torch.tensor(position, device="cpu").split([each.numel() for each in self._like])
        return [piece.view(each.shape).to(each.device) for piece, each in zip(pieces, self._like, strict=True)]


def _flatten(tensors: list[Tensor]) -> Vector:
    return np.concatenate([np.empty(0), *(tensor.detach().cpu().numpy().ravel() for tensor in tensors)])
