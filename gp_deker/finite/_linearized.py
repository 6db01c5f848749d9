"""A network's first-order expansion in its weights, trained in closed form."""

from functools import cached_property

import torch
from torch import Tensor, nn

from .._flow.schedule import Amount, Descent, Schedule
from .._flow.spectrum import Spectrum
from .._jacobians.linearization import Linearization
from .._jacobians.products import tangent_kernel
from .._saved import Saved
from .._support.autograd import outside_inference_mode
from .._support.checks import Train, check_momentum, check_number
from .._support.module_copies import copy_of, in_place_of
from ._modules import check_inputs, linearize, matched_targets, trained_names


class LinearizedNetwork(Saved):
    """``f₀(x) + J(x)·Δθ`` around a copy of the network as it is now, trained on ``Σ(f - y)²/(2n)``.

    With ``Θ = J·Jᵀ`` on the training rows and ``r = Θ⁻¹(I - exp(-η·t·Θ/n))(f₀(X) - y)``, the weights move by
    ``-Jᵀr`` and the output by ``-Θ(x, X)·r``. ``t``, ``steps`` and ``momentum`` are as for
    :class:`~gp_deker.GradientFlow`.

    :param network: A :class:`Network`, or any module, which is read in eval mode. Several outputs are trained
        together, on the sum of their losses, so Θ has a row for each output of each input.
    :param x: The n training inputs.
    :param y: Their targets.
    :param learning_rate: η.
    :param momentum: As in ``torch.optim.SGD``.
    :param train: ``"all"`` for all layers, or ``"readout"`` for the last.

    Example::

        network = Network(NTKernel(depth=2), in_features=3, width=64)
        outputs = LinearizedNetwork(network, x_train, y_train, learning_rate=0.1)(x_test, steps=50)
    """

    # The default also serves those that were pickled without it.
    _momentum = 0.0

    def __init__(
        self,
        network: nn.Module,
        x: Tensor,
        y: Tensor,
        *,
        learning_rate: float = 1.0,
        momentum: float = 0.0,
        train: Train = "all",
    ) -> None:
        check_inputs(network, "x", x)
        self._network = copy_of(network, lambda each: in_place_of(each, each.detach().clone()))
        self._x, self._train = x.detach().clone(), train
        self._learning_rate = check_number("learning_rate", learning_rate, allow_zero=False)
        self._momentum = check_momentum(momentum)
        outputs = self._linearization(self._x)
        error = outputs - matched_targets(outputs, y.detach()).to(outputs)
        values, vectors = torch.linalg.eigh(self._tangent(self._x))
        self._spectrum, self._error = Spectrum(values.unsqueeze(0), vectors), error.reshape(1, -1) @ vectors

    def __call__(self, x: Tensor, t: Amount | None = None, *, steps: Amount | None = None) -> Tensor:
        """The outputs at ``x``, at time ``t`` or after ``steps``."""
        check_inputs(self._network, "x", x)
        outputs = self._linearization(x)
        return outputs - (self._coefficients(t, steps) @ self._tangent(x)).unflatten(-1, outputs.shape)

    @outside_inference_mode()
    def weight_change(self, t: Amount | None = None, *, steps: Amount | None = None) -> dict[str, Tensor]:
        """How far each trained parameter of the network has moved at time ``t`` or after ``steps``, by name."""
        linearization = self._linearization
        _, pullback, *_ = torch.func.vjp(
            lambda weights: linearization(self._x, weights).flatten(), linearization.trained_tensors
        )
        coefficients = self._coefficients(t, steps)
        return (pullback if coefficients.dim() == 1 else torch.func.vmap(pullback))(-coefficients)[0]

    @cached_property
    def _linearization(self) -> Linearization:
        return linearize(self._network, trained_names(self._network, self._train, self._x))

    def _tangent(self, x: Tensor) -> Tensor:
        return tangent_kernel(self._linearization, self._x, x, across_outputs=True).flatten(2).flatten(0, 1)

    def _coefficients(self, t: Amount | None, steps: Amount | None) -> Tensor:
        values, vectors = self._spectrum.values, self._spectrum.vectors
        descent = Descent(self._learning_rate, self._momentum, len(self._x))
        schedule = Schedule.parse(t, steps, descent, vectors.device, lambda: float(values.max()))
        coefficients = self._spectrum.respond(self._error, schedule).to(self._error) @ vectors.mT
        return coefficients[0] if schedule.scalar else coefficients
