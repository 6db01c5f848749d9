"""One declaration for a hyperparameter's raw parameter, property, constraint and prior."""

from typing import Any, overload

import torch
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor
from typing_extensions import Self

from .._saved import saved_as
from .._support.private_names import is_loading_samples

Value = float | Tensor


class OutOfBoundsError(ValueError, RuntimeError):
    """GPyTorch raises a ``RuntimeError`` with the same wording, on which BoTorch draws again from a prior."""


@saved_as("hyperparameter")
class Hyperparameter:
    """A learnable attribute of a kernel, stored as ``raw_<name>`` with shape ``batch_shape x 1 x width``.

    :param removable: Whether a starting value of 0 removes the term. A removed term reads as zero.
    :param signed: Whether the value may be negative.
    """

    def __init__(self, *, removable: bool = False, signed: bool = False) -> None:
        self.removable = removable
        self.signed = signed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.raw_name = f"raw_{name}"

    @overload
    def __get__(self, kernel: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, kernel: Kernel, owner: type | None = None) -> Tensor: ...
    def __get__(self, kernel: Kernel | None, owner: type | None = None) -> Self | Tensor:
        if kernel is None:
            return self
        return self._shown(kernel, self.learnable(kernel))

    def learnable(self, kernel: Kernel) -> Tensor:
        """The value in the shape of the raw parameter."""
        raw = getattr(kernel, self.raw_name, None)
        if raw is None:
            return kernel.raw_lengthscale.new_zeros(*kernel.batch_shape, 1, 1)
        constraint = self._constraint(kernel)
        return raw if constraint is None else constraint.transform(raw)

    def __set__(self, kernel: Kernel, value: Value) -> None:
        raw = getattr(kernel, self.raw_name, None)
        exact = self.as_tensor(self.name, value)
        if raw is None:
            if exact.any():
                raise ValueError(
                    f"Cannot set {self.name}={value}: this kernel was built without that term. Build one with a "
                    f"non-zero starting value for {self.name}."
                )
            return
        exact = self._learnable_part(kernel, exact)
        if not is_loading_samples(kernel):
            exact = self._shaped(exact, raw.shape)
        constraint = self._constraint(kernel)
        if not self._admits(constraint, exact.to(raw)):
            remedy = f" To remove the term, build the kernel with {self.name}=0." if self.removable else ""
            allowed = "finite" if self.signed else "finite and positive"
            raise OutOfBoundsError(
                f"The value is out of bounds of its current constraints: {self.name} must be "
                f"{allowed}{f', within {constraint}' if constraint else ''}; got "
                f"{self.name}={value}.{kernel._range_note(self.name)}{'' if exact.all() else remedy}"
            )
        new_raw = exact if constraint is None else _invert(constraint, exact.to(raw))
        kernel.initialize(**{self.raw_name: new_raw.to(raw)})
        rounded = new_raw.detach().to("cpu", raw.dtype, copy=True)
        kernel._exact_values[self.name] = (exact.detach().clone(), rounded)

    def register(
        self,
        kernel: Kernel,
        value: Value | None,
        default: float,
        constraint: Interval | None,
        prior: Prior | None,
        width: int | None = None,
    ) -> None:
        """Create the parameter and set its starting value: ``value``, or else the constraint's, or ``default``."""
        if width is not None or not hasattr(kernel, self.raw_name):
            kernel.register_parameter(
                self.raw_name, torch.nn.Parameter(torch.zeros(*kernel.batch_shape, 1, width or 1))
            )
        if constraint is None and not self.signed:
            constraint = Positive()
        if constraint is not None:
            kernel.register_constraint(self.raw_name, constraint)
        if value is None and (constraint is None or constraint.initial_value is None):
            value = default if self._admits(constraint, torch.tensor(default)) else _inside(constraint)
        if value is not None:
            self.__set__(kernel, value)
        if prior is not None:
            self.register_prior(kernel, prior)

    def register_prior(self, kernel: Kernel, prior: Prior) -> None:
        # Bound methods survive pickling, which lambdas and the string form do not.
        kernel.register_prior(f"{self.name}_prior", prior, self.learnable, self.__set__)

    def narrow(self, kernel: Kernel, constraint: Interval | None, lower: float, upper: float) -> Interval:
        """``constraint`` if it stays within the bounds, or else the part of it that does."""
        start = None
        if constraint is not None:
            if (constraint.lower_bound >= lower).all() and (constraint.upper_bound <= upper).all():
                return constraint
            lower = max(lower, float(constraint.lower_bound.max()))
            upper = min(upper, float(constraint.upper_bound.min()))
            if constraint.initial_value is not None:
                start = constraint.transform(constraint.initial_value)
        if lower >= upper or (start is not None and ((start <= lower) | (start >= upper)).any()):
            raise ValueError(
                f"{self.name}_constraint={constraint} or its initial value is out of range."
                + kernel._range_note(self.name)
            )
        if upper == torch.inf:
            return GreaterThan(lower, initial_value=start)
        return Interval(lower, upper, initial_value=start)

    def is_removed_by(self, value: Value | None) -> bool:
        return self.removable and value is not None and not self.as_tensor(self.name, value).any()

    def _constraint(self, kernel: Kernel) -> Interval | None:
        return getattr(kernel, f"{self.raw_name}_constraint", None)

    def _shown(self, kernel: Kernel, learnable: Tensor) -> Tensor:
        return learnable

    def _learnable_part(self, kernel: Kernel, value: Tensor) -> Tensor:
        """The inverse of :meth:`_shown`."""
        return value

    @staticmethod
    def as_tensor(name: str, value: Any) -> Tensor:
        try:
            # On the CPU, since some devices have no float64.
            return torch.as_tensor(
                value.cpu() if isinstance(value, Tensor) else value, dtype=torch.float64, device="cpu"
            )
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{name} must be a number or a tensor; got {name}={value!r}.") from None

    def _shaped(self, value: Tensor, shape: torch.Size) -> Tensor:
        if value.numel() == shape.numel():
            return value.reshape(shape)
        try:
            return value.expand(shape)
        except RuntimeError:
            raise ValueError(
                f"{self.name} has shape {tuple(shape)} and cannot take a value of shape {tuple(value.shape)}. Pass "
                "one number, or check ard_num_dims and batch_shape."
            ) from None

    def _admits(self, constraint: Interval | None, value: Tensor) -> bool:
        value = value.detach()
        valid = value.isfinite() if self.signed else value.isfinite() & (value > 0)
        if constraint is not None:
            lower, upper = (bound.to(value) for bound in constraint)
            # An enforced bound itself would need an infinite raw value.
            on_bound = (value == lower) | (value == upper)
            valid = valid & (lower <= value) & (value <= upper) & ~(on_bound & constraint.enforced)
        return bool(valid.all())


def _inside(constraint: Interval) -> Tensor:
    lower, upper = constraint.lower_bound.clamp_min(0), constraint.upper_bound
    return torch.where(upper.isfinite(), (lower + upper) / 2, 1.5 * lower)


def _invert(constraint: Interval, value: Tensor) -> Tensor:
    raw = constraint.inverse_transform(value)
    # Above 20 torch's softplus is the identity but GPyTorch's inverse is not; one correction closes the gap.
    correction = (raw - constraint.inverse_transform(constraint.transform(raw))).detach()
    return raw + correction.nan_to_num(0.0, 0.0, 0.0)


def learnable_value(kernel: Kernel, name: str) -> Tensor:
    return getattr(type(kernel), name).learnable(kernel)
