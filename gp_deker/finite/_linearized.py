"""A network's first-order expansion in its weights, trained in closed form."""

import copy
from functools import cached_property

import torch
from torch import Tensor

from .._checks import Train, check_number
from .._flow.schedule import Amount, Schedule
from .._flow.spectrum import Spectrum
from ._description import check_data, check_rows
from ._empirical import JacobianFactors, jacobian_factors, jacobian_product
from ._network import Network


class LinearizedNetwork:
    """``f₀(x) + J(x)·Δθ`` around a copy of the network as it is now, trained on ``Σ(f - y)²/(2n)``.

    With ``Θ = J·Jᵀ`` on the training rows and ``r = Θ⁻¹(I - exp(-η·t·Θ/n))(f₀(X) - y)``, the weights move by
    ``-Jᵀr`` and the output by ``-Θ(x, X)·r``. ``t`` and ``steps`` are as for :class:`~gp_deker.GradientFlow`.
    """

    def __init__(
        self, network: Network, x: Tensor, y: Tensor, *, learning_rate: float = 1.0, train: Train = "all"
    ) -> None:
        check_data(x, y)
        self._network, self._x, self._train = copy.deepcopy(network).requires_grad_(False), x.detach().clone(), train
        self._learning_rate = check_number("learning_rate", learning_rate, allow_zero=False)
        values, vectors = torch.linalg.eigh(jacobian_product(self._factors, self._factors))
        self._spectrum = Spectrum(values.unsqueeze(0), vectors)
        self._error = (self._network(self._x) - y.detach().to(vectors)).unsqueeze(0) @ vectors

    def __call__(self, x: Tensor, t: Amount | None = None, *, steps: Amount | None = None) -> Tensor:
        """The outputs at ``x``."""
        check_rows("x", x)
        tangent = jacobian_product(self._factors, jacobian_factors(self._network, x, self._train))
        return self._network(x) - self._coefficients(t, steps) @ tangent

    def weight_change(self, t: Amount | None = None, *, steps: Amount | None = None) -> dict[str, Tensor]:
        """How far each trained parameter of the network has moved, by name."""
        _, pullback, *_ = torch.func.vjp(
            lambda weights: torch.func.functional_call(self._network, weights, self._x),
            self._network._trained(self._train),
        )
        coefficients = self._coefficients(t, steps)
        return (pullback if coefficients.dim() == 1 else torch.func.vmap(pullback))(-coefficients)[0]

    @cached_property
    def _factors(self) -> JacobianFactors:
        return jacobian_factors(self._network, self._x, self._train)

    def _coefficients(self, t: Amount | None, steps: Amount | None) -> Tensor:
        values, vectors = self._spectrum.values, self._spectrum.vectors
        schedule = Schedule.parse(t, steps, self._learning_rate, vectors, lambda: float(values.max()))
        coefficients = self._spectrum.respond(self._error, schedule).to(self._error) @ vectors.mT
        return coefficients[0] if schedule.scalar else coefficients
