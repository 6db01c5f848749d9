"""The part of GPyTorch's contract that concerns evaluation, shared by all kernels."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.utils.errors import NanError
from torch import Tensor

from .._engine import dense
from .._engine.derivatives import batch_shape_of
from .._engine.matrix_free import MatrixFreeOperator, OperatorPlan
from .._engine.policy import Evaluation, choose_runner, is_too_large_to_store
from .._network.preprocessing import Preprocessing
from .._numerics.sphere import Sphere
from .._numerics.stages import EAGER
from .._recursions.inspection import FixedPointReport, inspect_fixed_point
from .._recursions.positions.recursion import AnyRecursion, SpatialRecursion
from .._recursions.recursion import Recursion
from .._support.autograd import refuse_forward_mode
from .._support.checks import check_choice, is_finite
from .._support.memory import require_memory
from .._support.precision import full_precision
from ._deferred_error import DeferredError
from ._hyperparameter import Hyperparameter
from ._input_checks import (
    active_columns,
    check_inputs,
    check_paired,
    check_whole_rows,
    interchangeable,
    warn_if_collapsed,
    warn_if_uncentred,
    without_collapse,
)
from ._parameters import ParameterizedKernel
from ._prediction import ExactPredictionStrategy, check_missing_targets_are_left_out

# About this many numbers are kept for each row in each layer.
_NUMBERS_FOR_A_ROW = 4
#: How far inside a contraction bound the default constraints stay, as a fraction that float32 can resolve.
SOLVABLE_MARGIN = 1e-4


class UnsolvableError(NanError, ValueError):
    """The hyperparameters have no fixed point. BoTorch's fits survive a ``NanError`` and try elsewhere."""


class RecursiveKernel(ParameterizedKernel):
    """A kernel that hands a recursion and its hyperparameters to the engine."""

    # The inherited property is true for any kernel with a lengthscale, and grid kernels would believe it.
    is_stationary = False

    origin = Hyperparameter(signed=True)

    _SPHERE: ClassVar[Sphere]
    _depth: int | float
    # The defaults also serve kernels that were pickled without these.
    _matrix_free: bool | None = None
    _constant_variance = False
    # Looking at the same training inputs in every step would take a tenth of a small one.
    _training_shape: torch.Size | None = None
    _CACHES = ("_training_shape",)

    @property
    def depth(self) -> int | float:
        """The number of layers or updates, or ``math.inf`` for the fixed point."""
        return self._depth

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """Of one input of a module, which a row holds flattened. ``None`` takes rows of any length."""
        return None

    @property
    def constant_variance(self) -> bool:
        """Whether the inputs are lifted to a sphere, so that the prior variance is the same everywhere."""
        return self._constant_variance

    @property
    def evaluation(self) -> Evaluation:
        """How the matrix is computed. It can be changed at any time, and changes values by rounding at most."""
        return self._evaluation

    @evaluation.setter
    def evaluation(self, value: Evaluation) -> None:
        self._evaluation = check_choice("evaluation", value, Evaluation)

    @property
    def matrix_free(self) -> bool | None:
        """Whether the matrix is an operator that is never stored. ``None`` says so above an eighth of the memory."""
        return self._matrix_free

    @matrix_free.setter
    def matrix_free(self, value: bool | None) -> None:
        if value is not None and not isinstance(value, bool):
            raise ValueError(f"Unknown matrix_free={value!r}. Choose from True, False or None, which goes by size.")
        self._matrix_free = value

    @property
    def _recursion(self) -> AnyRecursion:
        raise NotImplementedError

    def _hyperparameters(self) -> dict[str, Tensor]:
        """As the recursion takes them."""
        return {
            name: getattr(self, "_feature_lengthscale" if name == "lengthscale" else name) for name in self._learnable
        }

    @property
    def _feature_lengthscale(self) -> Tensor:
        """What a row is divided by."""
        return self.lengthscale

    @property
    def _is_homogeneous(self) -> bool:
        """Whether scaling the inputs and the biases by c > 0 scales the output by c."""
        raise NotImplementedError

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return None

    @property
    def _sphere(self) -> Sphere | None:
        return self._SPHERE if self._constant_variance else None

    def _lift_structure(self) -> dict[str, str]:
        """Its part of the structure. States that were saved without it stay valid."""
        return {"constant_variance": "True"} if self.constant_variance else {}

    def _check_inputs(self, x1: Tensor, x2: Tensor) -> None:
        check_inputs(x1, x2, self.ard_num_dims, self.input_shape)
        if "origin" in self._learnable and (width := self.raw_origin.size(-1)) not in (1, x1.size(-1)):
            raise ValueError(
                f"origin has {width} entries, but the kernel sees {x1.size(-1)} features. Pass one number, or one for "
                "each active column."
            )

    def _check_solvable(self, hyperparameters: Mapping[str, Tensor]) -> None:
        """Raise :class:`UnsolvableError` unless there is a fixed point."""
        raise NotImplementedError

    def __call__(self, x1: Tensor, x2: Tensor | None = None, *args: Any, **params: Any) -> Tensor | LinearOperator:
        # `forward` checks all this too, since wrappers skip `__call__`. Here the error comes at the user's own line.
        if settings.lazily_evaluate_kernels.on():
            self._check_inputs(*self._active_columns(x1, x2))
        return super().__call__(x1, x2, *args, **params)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        try:
            check_missing_targets_are_left_out()
            return self._evaluate(x1, x2, diag, last_dim_is_batch)
        except Exception as error:
            if diag or settings.lazily_evaluate_kernels.on():
                raise
            batch_shape = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)
            anchor = x1.new_zeros(*batch_shape, *([x1.size(-1)] if last_dim_is_batch else []), 1, 1)
            return DeferredError(anchor, x1.size(-2), x2.size(-2), error)

    def prediction_strategy(
        self, train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
    ) -> ExactPredictionStrategy:
        x = train_prior_dist.lazy_covariance_matrix.x1
        if self._preprocessing is None:
            warn_if_uncentred(x - self.origin, self._feature_lengthscale)
        if not self._is_homogeneous:
            warn_if_collapsed(x, self._feature_lengthscale)
        return ExactPredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)

    def inspect_fixed_point(self, x1: Tensor, x2: Tensor | None = None) -> FixedPointReport:
        """Solve for ``kernel(x1, x2)`` at infinite depth and report how that went.

        All pairs are held in memory at once, so pass a sample of a large data set.

        :param x1: ``n x D`` inputs.
        :param x2: ``m x D`` inputs. By default ``x1``.
        :return: A record with the worst ``iterations``, ``residual``, ``contraction_rate`` and ``jump`` of any pair.

        Example::

            report = DEKERKernel(depth=float("inf")).inspect_fixed_point(x_test)
        """
        if self.depth != math.inf:
            raise ValueError(f"A kernel with depth={self.depth} solves for no fixed point. Use depth=math.inf.")
        return self._inspect(*self._active_columns(x1, x2))

    def _inspect(self, x1: Tensor, x2: Tensor) -> FixedPointReport:
        with torch.no_grad(), full_precision(self.raw_lengthscale.device):
            x1, x2, hyperparameters = self._prepare(x1, x2)
            if not (x1.numel() and x2.numel()):
                raise ValueError("There is no solve to inspect without rows. Pass at least one in x1 and in x2.")
            recursion = self._recursion
            assert isinstance(recursion, Recursion)
            return inspect_fixed_point(recursion, x1, x2, hyperparameters)

    def _evaluate(self, x1: Tensor, x2: Tensor, diag: bool, last_dim_is_batch: bool) -> Tensor | LinearOperator:
        check_whole_rows(last_dim_is_batch and self.input_shape is not None)
        x1, x2, hyperparameters = self._prepare(x1, x2)
        if diag:
            check_paired(x1, x2)
        if last_dim_is_batch:
            if self.constant_variance:
                raise ValueError("constant_variance=True mixes the features. Leave last_dim_is_batch=True out.")
            x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
            hyperparameters = _same_batch({name: each.mT.unsqueeze(-1) for name, each in hyperparameters.items()})
        if not (x1.numel() and x2.numel()):
            scaled = x1 / hyperparameters["lengthscale"]
            return (scaled * x2).sum(-1) if diag else scaled @ x2.mT

        is_training = x1 is x2 and self.training and not (diag or self.constant_variance or torch.jit.is_tracing())
        if is_training and x1.shape != self._training_shape:
            self._training_shape = x1.shape
            warn_if_uncentred(x1, hyperparameters["lengthscale"])
        self._check_size(x1, x2)
        result, bounds = self._compute(self._recursion, x1, x2, hyperparameters, diag)
        if not all(map(is_finite, bounds)):
            values = ", ".join(f"{name}={value.detach().max():.3g}" for name, value in hyperparameters.items())
            raise NanError(
                f"{type(self).__name__} overflowed {result.dtype} at depth={self.depth} with {values} and inputs up "
                f"to {max(x1.detach().abs().max(), x2.detach().abs().max()):.3g}. Standardise the inputs, lower the "
                "depth or the variances, or use float64."
            )
        return result

    def _compute(
        self, recursion: AnyRecursion, x1: Tensor, x2: Tensor, hyperparameters: dict[str, Tensor], diag: bool
    ) -> tuple[Tensor | LinearOperator, list[Tensor]]:
        """The result, and tensors that are finite if it is."""
        lengthscale = hyperparameters["lengthscale"]
        if torch.jit.is_tracing():
            return dense.between(recursion, x1, x2, hyperparameters, EAGER, diag=diag), []
        batch, rows, columns = batch_shape_of(x1, x2, lengthscale).numel(), x1.size(-2), x2.size(-2)
        if diag or not self._is_matrix_free(batch, rows, columns, x1):
            entries = batch * rows if diag else batch * rows * columns // (2 if x1 is x2 else 1)
            is_search = x1.requires_grad and torch.is_grad_enabled()
            run = choose_runner(self.evaluation, recursion, entries, x1.size(-1), lengthscale, is_search)
            result = dense.differentiable(recursion, x1, x2, hyperparameters, run, diag=diag)
            return result, [result]
        refuse_forward_mode(x1, x2, *hyperparameters.values())
        sides = [recursion.rows(x, hyperparameters) for x in ([x1] if x1 is x2 else [x1, x2])]
        with torch.no_grad():
            # No entry exceeds the largest variance.
            bounds = [dense.paired(recursion, side, side, EAGER) for side in sides]
        plan = OperatorPlan(self, x1[..., :1, :], hyperparameters)
        return MatrixFreeOperator.between(plan, sides[0], sides[-1]), bounds

    def _check_size(self, x1: Tensor, x2: Tensor) -> None:
        if not torch.jit.is_tracing():
            rows = max(x1.shape[:-1].numel(), x2.shape[:-1].numel())
            needed = rows * (1 if self.depth == math.inf else self.depth) * _NUMBERS_FOR_A_ROW * x1.element_size()
            require_memory(needed, x1.device, f"depth={self.depth} on {rows} rows", "Lower the depth.")
            if isinstance(recursion := self._recursion, SpatialRecursion):
                recursion.check_size(rows, x1)
        elif self.depth == math.inf:
            raise RuntimeError(
                "torch.jit.trace cannot record a kernel with depth=math.inf, whose number of iterations depends on "
                "the inputs. Use a finite depth."
            )

    def _is_matrix_free(self, batch: int, rows: int, columns: int, like: Tensor) -> bool:
        return is_too_large_to_store(batch, rows, columns, like) if self.matrix_free is None else self.matrix_free

    def _prepare(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Checked inputs and hyperparameters as the recursion takes them, all in the widest of their dtypes."""
        self._check_inputs(x1, x2)
        dtype = torch.promote_types(torch.promote_types(x1.dtype, x2.dtype), self.raw_lengthscale.dtype)
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The kernel cannot compute in {dtype}. Use real float32 or float64 data and parameters.")
        hyperparameters = {name: value.to(dtype) for name, value in self._hyperparameters().items()}
        if self.depth == math.inf:
            self._check_solvable(hyperparameters)
        # Loading Monte Carlo samples batches only the hyperparameters that have priors.
        hyperparameters = _same_batch(hyperparameters, self._batch_shape)
        sides = [x.to(dtype) for x in ([x1] if interchangeable(x1, x2) else [x1, x2])]
        origin, preprocess = hyperparameters.pop("origin", None), self._preprocessing
        if origin is not None and preprocess is None:
            sides = [x - origin for x in sides]
        lengthscale = without_collapse(hyperparameters["lengthscale"], sides[0], sides[-1], self._is_homogeneous)
        if preprocess is not None:
            sides = [preprocess(x, 0.0 if origin is None else origin, lengthscale) for x in sides]
            lengthscale = torch.ones_like(lengthscale[..., :1])
        return sides[0], sides[-1], hyperparameters | {"lengthscale": lengthscale}

    def _active_columns(self, x1: Tensor, x2: Tensor | None) -> tuple[Tensor, Tensor]:
        first = active_columns("x1", x1, self.active_dims)
        return first, first if x2 is None else active_columns("x2", x2, self.active_dims)


def own_kernels(module: torch.nn.Module) -> list[RecursiveKernel]:
    """This package's kernels, wherever they are in a module."""
    return [each for each in module.modules() if isinstance(each, RecursiveKernel)]


def _same_batch(hyperparameters: dict[str, Tensor], least: tuple[int, ...] = ()) -> dict[str, Tensor]:
    if not least and all(each.dim() == 2 for each in hyperparameters.values()):
        return hyperparameters
    shapes = {tuple(map(int, each.shape[:-2])) for each in hyperparameters.values()} | ({least} if least else set())
    return {name: each.expand(*torch.broadcast_shapes(*shapes), 1, -1) for name, each in hyperparameters.items()}
