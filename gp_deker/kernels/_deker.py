"""The deep equilibrium kernel."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import data_maps, families
from .._engine.policy import Evaluation
from .._numerics.sphere import Sphere
from .._recursions.deker import deker_recursion
from .._recursions.recursion import Recursion
from .._support.checks import check_kernel_depth
from .._support.component import resolve
from ..activations import Activation
from ._base import SOLVABLE_MARGIN, RecursiveKernel, UnsolvableError
from ._hyperparameter import Hyperparameter, Value


class DEKERKernel(RecursiveKernel):
    r"""The deep equilibrium kernel of Tsuchida and Ong (2023): the inner product of features that SGD infers.

    A data map turns each input into data with mean μ and second moment C, and features explain those data through
    an exponential family with functions ρ and σ. With inputs divided by the lengthscale, √b appended to them as
    one more coordinate, and :math:`(u, v) \sim N(0, \Psi)`:

    .. math::

        \Psi_0 &= x \cdot x' \\
        \lambda^2 \Psi_{t+1} &= C\,E[\rho(u)\rho(v)] - \mu(x) E[\rho(u)\sigma(v)] - \mu(x') E[\sigma(u)\rho(v)]
            + E[\sigma(u)\sigma(v)]

    The ``"relu"`` family gets rougher with depth, and at the fixed point jumps at x = x′ as if it held noise. That
    suits noisy regression, but not Bayesian optimisation, and inducing points should start beside the data rows.

    :param depth: The number of updates, or ``math.inf`` for the fixed point.
    :param family: ``"relu"``, ``"linear"``, ``"erf"``, ``"bernoulli"``, an object from :mod:`gp_deker.families`, or
        one from :mod:`gp_deker.activations` for its canonical link.
    :param data_map: ``"arccos"``, ``"linear"``, ``"rbf"``, ``"erf"``, ``"zero"``, or an object from
        :mod:`gp_deker.data_maps`.
    :param regularization: The start of λ.
    :param data_variance: The start of the data map's variance. 0 removes it.
    :param data_mean: The start of the ``"arccos"`` or ``"rbf"`` map's mean, of either sign. 0 removes it.
    :param bias_variance: The start of b. 0 removes the bias.
    :param lengthscale: The start of the lengthscale, by default 1.
    :param origin: The start of a point that is subtracted from the inputs, such as ``x.mean(0)``. Absent by default.
    :param constant_variance: Whether to lift the scaled inputs to a sphere, so that the prior variance is constant.
    :param ard_num_dims: The number of features, to give each a lengthscale of its own.
    :param batch_shape: The shape of a batch of kernels with separate hyperparameters.
    :param active_dims: The columns to use.
    :param evaluation: ``"auto"``, ``"eager"`` or ``"compiled"``.
    :param matrix_free: Whether to recompute the matrix for every product and never store it. ``None`` goes by size.
    :param priors_and_constraints: ``<name>_prior`` and ``<name>_constraint`` for any learnable name.

    Example::

        model = Model(DEKERKernel(depth=2, family="erf", ard_num_dims=3)).double()
    """

    regularization = Hyperparameter()
    data_variance = Hyperparameter(removable=True)
    data_mean = Hyperparameter(removable=True, signed=True)
    bias_variance = Hyperparameter(removable=True)

    _SPHERE = Sphere(is_averaged=False)

    def __init__(
        self,
        depth: int | float = 2,
        family: str | families.Family | Activation = "relu",
        data_map: str | data_maps.DataMap = "arccos",
        *,
        regularization: Value | None = None,
        data_variance: Value | None = None,
        data_mean: Value | None = None,
        bias_variance: Value | None = None,
        lengthscale: Value | None = None,
        origin: Value | None = None,
        constant_variance: bool = False,
        ard_num_dims: int | None = None,
        batch_shape: torch.Size | None = None,
        active_dims: tuple[int, ...] | None = None,
        evaluation: Evaluation = "auto",
        matrix_free: bool | None = None,
        **priors_and_constraints: Any,
    ) -> None:
        if isinstance(family, Activation):
            family = families.CanonicalLink(family)
        self._depth = check_kernel_depth(depth)
        self._family = resolve("family", family, families.Family, families._NAMED)
        self._data_map = resolve("data_map", data_map, data_maps.DataMap, data_maps._NAMED)
        self._min_regularization = self._family.min_regularization
        self.evaluation, self.matrix_free, self._constant_variance = evaluation, matrix_free, bool(constant_variance)

        used = self._data_map.hyperparameters
        if "data_mean" not in used and data_mean is not None and not type(self).data_mean.is_removed_by(data_mean):
            raise ValueError(
                f"data_map={self._data_map} has no mean, but data_mean={data_mean} was given. Leave it out, or use "
                "the 'arccos' or 'rbf' map."
            )
        defaults = {"lengthscale": 1.0, "bias_variance": 1.0}
        if self._depth > 0:
            defaults["regularization"] = max(1.0, round(math.sqrt(2) * self._min_regularization, 2))
            defaults |= {name: start for name, start in (("data_variance", 1.0), ("data_mean", 0.5)) if name in used}
        solvable = {}
        if self._depth == math.inf:
            solvable["regularization"] = (self._min_regularization * (1 + SOLVABLE_MARGIN), math.inf)

        values = {
            "lengthscale": lengthscale,
            "origin": origin,
            "regularization": regularization,
            "data_variance": data_variance,
            "data_mean": data_mean,
            "bias_variance": bias_variance,
        }
        super().__init__(values, defaults, solvable, priors_and_constraints, ard_num_dims, batch_shape, active_dims)

        has_variance, has_mean = "data_variance" in self._learnable, "data_mean" in self._learnable
        if self._depth == math.inf and self._data_map._is_zero(has_variance, has_mean):
            raise ValueError(
                f"depth=math.inf needs data, but data_map={self._data_map} with data_variance={data_variance} and "
                f"data_mean={data_mean} is zero everywhere, so the fixed point ignores the inputs. Use a finite "
                "depth, or another data map with data_variance > 0."
            )

    @property
    def family(self) -> families.Family:
        """The exponential family."""
        return self._family

    @property
    def data_map(self) -> data_maps.DataMap:
        """The map from inputs to data."""
        return self._data_map

    @property
    def _is_homogeneous(self) -> bool:
        return self.family._homogeneous and self.data_map._homogeneous and not self.constant_variance

    @cached_property
    def _recursion(self) -> Recursion:
        return deker_recursion(self.family, self.data_map, self.depth, "bias_variance" in self._learnable, self._sphere)

    def _structure(self) -> dict[str, str]:
        return {
            "kernel": "DEKER",
            "depth": str(self.depth),
            "family": repr(self.family),
            "data_map": repr(self.data_map),
            **self._lift_structure(),
        }

    def _activations(self) -> list[Activation]:
        return [self.family.activation] if isinstance(self.family, families.CanonicalLink) else []

    def _range_note(self, name: str) -> str:
        if name != "regularization" or self.depth != math.inf:
            return ""
        return (
            f" At depth=math.inf, family={self.family} has a fixed point for regularization > "
            f"{self._min_regularization:.6g}. Raise it, or use a finite depth."
        )

    def _check_solvable(self, hyperparameters: Mapping[str, Tensor]) -> None:
        if (smallest := hyperparameters["regularization"].min().item()) <= self._min_regularization:
            raise UnsolvableError(f"Got regularization={smallest:.6g}.{self._range_note('regularization')}")
