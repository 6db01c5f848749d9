"""A fully connected network as a sequence of layers."""

import math
from dataclasses import dataclass

from .._checks import Train
from ..activations import Activation
from .equilibrium import Equilibrium, SettledTangent
from .network_layers import Activate, Dense, Input, NetworkLayer, Residual, Serial
from .recursion import Recursion


@dataclass(frozen=True)
class Architecture:
    """The structure that ``NNGPKernel``, ``NTKernel`` and ``finite.Network`` share.

    :param train: The layers whose tangent kernel is wanted, or ``None`` for the NNGP.
    """

    activation: Activation
    depth: int | float
    residual: float
    biased: bool
    injected: bool
    train: Train | None = None

    @property
    def input(self) -> Input:
        if self.depth == math.inf:
            # The fixed point forgets the first layer, so the injected input takes its place.
            return Input("input_variance", self.biased, injected=False, trained=False)
        trained = self.train == "all" or (self.train == "readout" and self.depth == 0)
        return Input("weight_variance", self.biased, self.injected, trained)

    def layers(self, magnify: bool = False) -> tuple[NetworkLayer, ...]:
        """Those after the first, at a finite depth."""
        hidden, last = self._layer(self.train == "all", magnify), self._layer(self.train is not None, magnify)
        return (hidden,) * (int(self.depth) - 1) + (last,) if self.depth else ()

    def recursion(self) -> Recursion:
        homogeneous = self.activation._homogeneous
        layers: tuple[NetworkLayer, ...] = ()
        close_layers = equilibrium = None
        if self.depth == math.inf:
            trained = self._layer(trained=True)
            tangent = {None: None, "readout": trained, "all": SettledTangent(trained)}[self.train]
            equilibrium = Equilibrium(self._layer(trained=False), tangent, cost=6 * trained.cost)
        else:
            layers, close_layers = self.layers(), None if homogeneous else self.layers(magnify=True)
        return Recursion(
            self.input,
            layers,
            equilibrium,
            homogeneous=homogeneous,
            # A piecewise linear layer never amplifies an error in the correlation. Only the NTK reads the angle itself.
            needs_exact_angles=not homogeneous or self.train == "all" or self.depth == math.inf,
            close_layers=close_layers,
            compile_effort=self.activation._compile_effort,
        )

    def _layer(self, trained: bool, magnify: bool = False) -> NetworkLayer:
        activate = Activate(self.activation, self.train == "all", magnify)
        layer = Serial((activate, Dense(self.biased, self.injected, trained)))
        return Residual(layer, self.residual) if self.residual else layer
