"""An activation from any elementwise torch function: a known one if it matches, or else its Hermite series."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._numerics.pair import GaussianPair, safe_sqrt
from .._support.autograd import value_and_slope
from .._support.component import built_in, resolve
from .._support.reporting import warn_numerical
from ._base import Activation, Integrals
from ._closed_forms import NAMED, closed_form_of
from ._quadrature import hermite_rule

_Function = Callable[[Tensor], Tensor]
ActivationLike = str | Activation | Callable[[Tensor], Tensor]


@built_in
class Elementwise(Activation):
    r"""Any elementwise torch function, with its derivative from autograd.

    With :math:`a_n(s)` for the Hermite coefficients of :math:`z \mapsto \phi(sz)`, and the same for φ′:

    .. math::

        E[\phi(u)\phi(v)] = \sum_n a_n(s_1)\,a_n(s_2) \cos^n\theta

    What the first ``terms`` coefficients leave of φ's even and odd parts goes into one more term each. The kernel is
    therefore positive semi-definite and exact on its diagonal. It warns when :meth:`error` exceeds ``tolerance``.

    :param function: For example ``torch.nn.functional.softplus``. To pickle the kernel, avoid a lambda.
    :param terms: Length of the series, an even number from 2 to 160. The cost grows in proportion.
    :param tolerance: The relative error in a moment that is accepted without a warning.

    Example::

        kernel = NTKernel(activation=Elementwise(torch.nn.functional.silu))
    """

    function: _Function
    terms: int = 64
    tolerance: float = 1e-3

    # The series is a longer chain than ``torch.compile`` can take.
    _compile_effort = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.terms, int) or self.terms % 2 or not 2 <= self.terms <= 160:
            raise ValueError(f"terms must be an even integer from 2 to 160; got {self.terms!r}.")
        if not self.tolerance > 0:
            raise ValueError(f"tolerance must be positive, such as 1e-3; got {self.tolerance!r}.")
        if isinstance(self.function, torch.nn.Module) and list(self.function.parameters()):
            raise ValueError(
                f"function={self.function!r} has parameters, which a kernel cannot learn. Pass a fixed function."
            )
        z = torch.linspace(-6, 6, 25, dtype=torch.float64, device="cpu")
        values = self(z) if callable(self.function) else None
        if not (
            isinstance(values, Tensor)
            and values.shape == z.shape
            and values.isfinite().all()
            and torch.allclose(values[:7], self(z[:7]))
        ):
            raise ValueError(
                f"function={self.function!r} must act on each element of a tensor alone and be finite on the whole "
                "real line, as torch.nn.functional.softplus does."
            )

    @property
    def _cost(self) -> int:  # type: ignore[override]
        return self.terms // 4 + 2

    def __call__(self, z: Tensor) -> Tensor:
        # The copy protects the caller from modules built with inplace=True.
        return self.function(z.clone())

    def product(self, pair: GaussianPair) -> Tensor:
        left, right = pair._integrals
        return self._sum(self, pair, left and left.series, right and right.series)

    def derivative_product(self, pair: GaussianPair) -> Tensor:
        left, right = pair._integrals
        return self._sum(self._derivative, pair, left and left.derivative_series, right and right.derivative_series)

    @torch.no_grad()
    def error(self, variance: Tensor | float) -> Tensor:
        """Estimate the worst error of either moment at this variance, relative to its value at correlation 1.

        It is the part of the moment beyond the series, which bounds the truncation error, plus the change that a
        finer quadrature rule makes.
        """
        device = variance.device if isinstance(variance, Tensor) else None
        std = torch.as_tensor(variance, dtype=torch.float64, device=device).detach().sqrt()
        errors = []
        for function in (self, self._derivative):
            coefficients, finer = (self._coefficients(function, std, nodes).square() for nodes in (128, 181))
            unresolved = coefficients[..., -2:].sum(-1) + (coefficients - finer).abs().sum(-1)
            errors.append(unresolved / coefficients.sum(-1))
        return torch.maximum(*errors)

    def _integrate(self, std: Tensor, *, derivative: bool) -> Integrals:
        derivative_series = self._coefficients(self._derivative, std[..., 0]) if derivative else None
        return Integrals(series=self._coefficients(self, std[..., 0]), derivative_series=derivative_series)

    def _derivative(self, z: Tensor) -> Tensor:
        if torch.jit.is_tracing():
            raise RuntimeError(
                f"torch.jit.trace cannot record the derivative of {self!r}, which autograd gives. Trace an NNGPKernel, "
                "or use an activation with a closed form, such as 'gelu'."
            )
        return value_and_slope(self, z)[1]

    def _coefficients(self, function: _Function, std: Tensor, nodes_per_side: int = 128) -> Tensor:
        """``terms`` Hermite coefficients, then the norms of the even and the odd remainder, in the last dimension."""
        nodes, projection = hermite_rule(std, self.terms, nodes_per_side)
        values = function(std.unsqueeze(-1) * nodes)
        coefficients = values @ projection
        below, above = values.chunk(2, dim=-1)
        parts = torch.stack([above + below, above - below], dim=-2)
        energies = parts.square() @ projection[:nodes_per_side, 0] / 2
        remainders = energies - coefficients.square().unflatten(-1, (-1, 2)).sum(-2)
        # A remainder at rounding level is noise, which the square root's derivative would magnify.
        noise = 64 * torch.finfo(std.dtype).eps * energies.sum(-1, keepdim=True)
        return torch.cat([coefficients, safe_sqrt(torch.where(remainders > noise, remainders, 0.0))], dim=-1)

    def _sum(self, function: _Function, pair: GaussianPair, left: Tensor | None, right: Tensor | None) -> Tensor:
        """The series, from the coefficients that :meth:`_integrate` has given, if the pair has them."""
        if left is None or right is None:
            ones = self._coefficients(function, pair.std1).unbind(-1)
            twos = ones if pair.std2 is pair.std1 else self._coefficients(function, pair.std2).unbind(-1)
        else:
            ones, twos = left.split(1, dim=-1), right.contiguous().split(1, dim=-2)
        total = torch.zeros_like(pair.correlation)
        for one, two in zip(ones[::-1], twos[::-1], strict=True):
            total = torch.addcmul(total * pair.correlation, one, two)
        return total

    def _check_range(self, stds: Sequence[Tensor]) -> None:
        if torch.jit.is_tracing():
            return
        variances = torch.cat([std.detach().flatten() for std in stds]).square().sort().values
        # The error is smooth in the variance, so a few order statistics stand for all rows and layers.
        variances = variances[torch.linspace(0, len(variances) - 1, 9, device=variances.device).round().long()]
        error, worst = self.error(variances).max(0)
        if error > self.tolerance:
            remedy = "Standardise the inputs, lower the variances, or raise terms or tolerance."
            if not isinstance(self.function, Activation) and (closed_form := closed_form_of(self)) is not None:
                remedy = f"Use the closed form, activation={closed_form.spelling}."
            warn_numerical(
                f"{self!r} is accurate only to about {float(error):.0e} at a pre-activation variance of about "
                f"{float(variances[worst]):.0e}. {remedy}"
            )


def as_activation(activation: ActivationLike) -> Activation:
    if not callable(activation) or isinstance(activation, Activation | type):
        return resolve("activation", activation, Activation, NAMED)
    series = Elementwise(activation)
    if (closed_form := closed_form_of(series)) is None:
        return series
    # A state_dict of format 1 may describe the function as a series, and has to load all the same.
    object.__setattr__(closed_form.activation, "_in_place_of", repr(series))
    return closed_form.activation
