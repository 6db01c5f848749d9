"""The two kernels of an infinitely wide, fully connected network."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._checks import Train, check_kernel_depth, check_number
from .._engine.policy import Evaluation
from .._modules.description import Parameterization
from .._positions.recursion import AnyRecursion
from .._recursions.network import Architecture
from ..activations import Activation
from ..activations._named import ActivationLike, as_activation
from ._base import SOLVABLE_MARGIN, RecursiveKernel, UnsolvableError
from ._hyperparameter import Hyperparameter, Value
from ._layer_variances import LayerValues
from ._starting_values import critical_weight_variance, default_bias_variance


class NetworkKernel(RecursiveKernel):
    """What :class:`NNGPKernel` and :class:`NTKernel` share: the description of the network.

    It is a :class:`~gp_deker.kernels._training.TrainableKernel`.
    """

    weight_variance = Hyperparameter()
    bias_variance = Hyperparameter(removable=True)
    input_variance = Hyperparameter(removable=True)

    _name: ClassVar[str]
    # The layers whose tangent kernel this is, or None for the NNGP.
    _train: Train | None

    def __init__(
        self,
        depth: int | float = 3,
        activation: ActivationLike = "relu",
        *,
        residual: float = 0.0,
        weight_variance: Value | None = None,
        bias_variance: Value | None = None,
        input_variance: Value | None = None,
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
        depth, activation = check_kernel_depth(depth), as_activation(activation)
        residual = check_number("residual", residual, allow_zero=True)
        self._depth, self._activation, self._residual = depth, activation, residual
        self.evaluation, self.matrix_free, self._constant_variance = evaluation, matrix_free, bool(constant_variance)

        defaults = {"lengthscale": 1.0, "bias_variance": default_bias_variance(activation, depth)}
        solvable = {}
        if depth == math.inf:
            self._check_equilibrium_exists(input_variance)
            self._max_weight_variance = (1 - residual**2) / activation._gain
            solvable["weight_variance"] = (0.0, self._max_weight_variance * (1 - SOLVABLE_MARGIN))
            defaults |= {"weight_variance": 0.75 * self._max_weight_variance, "input_variance": 0.5}
        else:
            defaults["weight_variance"] = 1.0
            if weight_variance is None and depth > 0:
                defaults["weight_variance"] = critical_weight_variance(activation, int(depth), residual)
            configured = any(priors_and_constraints.get(f"input_variance_{key}") for key in ("prior", "constraint"))
            if depth > 0 and (input_variance is not None or configured):
                defaults["input_variance"] = 0.5

        values = {
            "lengthscale": lengthscale,
            "origin": origin,
            "weight_variance": weight_variance,
            "bias_variance": bias_variance,
            "input_variance": input_variance,
        }
        super().__init__(values, defaults, solvable, priors_and_constraints, ard_num_dims, batch_shape, active_dims)

    @classmethod
    def from_module(
        cls,
        module: torch.nn.Module,
        input_shape: Sequence[int] | int,
        *,
        weight_variance: LayerValues | None = None,
        bias_variance: LayerValues | None = None,
        parameterization: Parameterization = "standard",
        **options: Any,
    ) -> "NetworkKernel":
        """The kernel of a torch module whose hidden layers are infinitely wide. It keeps no reference to the module.

        :param module: Made of ``Linear``, ``Conv1d``, ``Conv2d``, average pooling, ``LayerNorm``, elementwise
            activations, reshapes and sums of branches. Anything else is refused by name.
        :param input_shape: Of one input, without the batch dimension. A row is one input, flattened.
        :param weight_variance: The start of ``fan_in`` times the weights' variance. One number is one parameter for
            all layers, and a list has one for each ``Linear`` and convolution, in the order in which they run. By
            default each layer's is estimated from its weights.
        :param bias_variance: The same for the biases. A list has 0 for a layer without one.
        :param parameterization: ``"standard"`` gives the tangent kernel that ``torch.optim.SGD`` sees in the module
            as it stands. ``"ntk"`` gives that of standard normal weights, which does not depend on the widths.
        :param options: ``progress=False`` hides the bar of a long matrix. ``ard_num_dims`` is the number of channels
            or of features. ``lengthscale``, ``origin``, ``batch_shape``, ``active_dims``, ``evaluation``,
            ``matrix_free``, priors and constraints are as in the constructor.
        :return: A kernel that also has the properties ``input_shape``, ``parameterization`` and ``progress``.

        Example::

            from torch import nn

            net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
            kernel = NTKernel.from_module(net, (3, 6, 6))
            gram = kernel(torch.randn(2, 3, 6, 6).flatten(1)).to_dense()
        """
        # Those classes derive from this one.
        from ._module import ModuleNNGPKernel, ModuleNTKernel

        options |= {"weight_variance": weight_variance, "bias_variance": bias_variance}
        kind = ModuleNNGPKernel if cls._train is None else ModuleNTKernel
        return kind(module, input_shape, parameterization=parameterization, **options)

    @property
    def activation(self) -> Activation:
        """The network's nonlinearity."""
        return self._activation

    @property
    def residual(self) -> float:
        """The weight of the skip connection around each layer."""
        return self._residual

    @property
    def _is_homogeneous(self) -> bool:
        return self.activation._homogeneous and not self.constant_variance

    def _sphere_radius(self, features: int) -> float:
        return math.sqrt(features)

    def _recursion(self) -> AnyRecursion:
        biased, injected = "bias_variance" in self._learnable, "input_variance" in self._learnable
        return Architecture(self.activation, self.depth, self.residual, biased, injected, self._train).recursion()

    def _prior_kernel(self) -> Self:
        return self._of_same_network(None)

    def _tangent_kernel(self, train: Train) -> Self | None:
        # The last layer's weights account for the whole prior, unless a skip connection passes them by.
        return None if train == "readout" and not self.residual else self._of_same_network(train)

    def _of_same_network(self, train: Train | None) -> Self:
        other = copy.copy(self)
        other.__dict__ = {**vars(self), "_train": train}
        return other

    def _activations(self) -> list[Activation]:
        return [self.activation]

    def _structure(self) -> dict[str, str]:
        return {
            "kernel": self._name,
            "depth": str(self.depth),
            "activation": repr(self.activation),
            "residual": str(self.residual),
            **self._lift_structure(),
        }

    def _check_equilibrium_exists(self, input_variance: Value | None) -> None:
        if type(self).input_variance.is_removed_by(input_variance):
            raise ValueError(
                f"depth=math.inf needs input_variance > 0; got input_variance={input_variance}. Without input "
                "injection the fixed point forgets the inputs. Leave input_variance out, or use a finite depth."
            )
        if self.residual >= 1:
            raise ValueError(
                f"depth=math.inf needs residual < 1; got residual={self.residual}. Lower it, or use a finite depth."
            )

    def _range_note(self, name: str) -> str:
        if name != "weight_variance" or self.depth != math.inf:
            return ""
        return (
            f" At depth=math.inf with activation={self.activation} and residual={self.residual}, a fixed point is "
            f"certain only for weight_variance < {self._max_weight_variance:.6g}, where residual² + "
            f"{self.activation._gain:.4g}·weight_variance < 1. Lower it, or use a finite depth."
        )

    def _check_solvable(self, hyperparameters: Mapping[str, Tensor]) -> None:
        if (largest := hyperparameters["weight_variance"].max().item()) >= self._max_weight_variance:
            raise UnsolvableError(f"Got weight_variance={largest:.6g}.{self._range_note('weight_variance')}")


class NNGPKernel(NetworkKernel):
    r"""The covariance of a randomly initialised, infinitely wide network: its neural network Gaussian process.

    Neal (1996) found the limit for one hidden layer, and this is the recursion as in Lee et al. With inputs divided by
    the lengthscale, D features, and :math:`(u, v) \sim N(0, K)`:

    .. math::

        K_1 &= w\,x \cdot x'/D + b \\
        K_{l+1} &= a^2 K_l + w\,E[\phi(u)\phi(v)] + b + g\,x \cdot x'/D

    :param depth: The number of hidden layers. 0 is a linear model, and ``math.inf`` solves for the fixed point.
    :param activation: φ: ``"relu"``, ``"leaky_relu"``, ``"abs"``, ``"identity"``, ``"erf"``, ``"gelu"``, ``"sin"``,
        ``"tanh"``, ``"sigmoid"``, an object from :mod:`gp_deker.activations`, or an elementwise torch function.
        A function that equals one of the named ones gets its closed form.
    :param residual: a, the fixed weight of a skip connection around each layer.
    :param weight_variance: The start of w. By default the network starts at the edge of chaos for its depth.
    :param bias_variance: The start of b. 0 removes the bias.
    :param input_variance: The start of g, which feeds the input to every layer. Absent by default at finite depth.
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

        kernel = NNGPKernel(depth=3, ard_num_dims=3)
        gram = kernel(x_train).to_dense()
        model = Model(kernel).double()
    """

    _name, _train = "NNGP", None


class NTKernel(NetworkKernel):
    r"""The neural tangent kernel of the network that :class:`NNGPKernel` describes. It takes the same arguments.

    The recursion is from Jacot et al. (2018).

    .. math::

        \Theta_1 &= K_1 \\
        \Theta_{l+1} &= K_{l+1} - a^2 K_l + (a^2 + w\,E[\phi'(u)\phi'(v)])\,\Theta_l

    A GP with this covariance is not a trained network's distribution; :class:`~gp_deker.GradientFlow` gives that.

    Example::

        model = Model(NTKernel(depth=3, activation="gelu")).double()
    """

    _name, _train = "NTK", "all"
