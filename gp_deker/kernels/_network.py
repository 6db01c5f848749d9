"""What the two kernels of an infinitely wide network share, whether it is fully connected or a user's module."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from typing_extensions import Self

from .._engine.policy import Evaluation
from .._network.description import Description
from .._network.from_torch.reader import read_module
from .._network.from_torch.refusals import RefusalError, sampling_remedy
from .._network.preprocessing import Preprocessing
from .._numerics.sphere import Sphere
from .._recursions.lowering import recursion_of
from .._recursions.positions.recursion import AnyRecursion
from .._support.caches import are_equal
from .._support.checks import (
    Train,
    check_choice,
    check_count,
    check_kernel_depth,
    check_module,
    check_number,
    check_shape,
)
from ..activations import Activation
from ..activations._elementwise import ActivationLike, as_activation
from ._base import SOLVABLE_MARGIN, RecursiveKernel, UnsolvableError
from ._hyperparameter import Hyperparameter, Value
from ._layer_variances import BiasVariances, LayerValues, starting_variances, with_estimates
from ._parameters import in_words
from ._starting_values import critical_weight_variance, default_bias_variance

Parameterization = Literal["standard", "ntk"]


class NetworkKernel(RecursiveKernel):
    """It has a prior and a tangent kernel for :class:`~gp_deker.GradientFlow`."""

    weight_variance = Hyperparameter()
    bias_variance = BiasVariances(removable=True)
    input_variance = Hyperparameter(removable=True)

    #: Whether a matrix that takes more than a few seconds shows a bar. It can be changed at any time.
    progress = True

    _SPHERE = Sphere(is_averaged=True)
    _name: ClassVar[str]
    # The layers whose tangent kernel this is, or None for the NNGP.
    _train: Train | None
    # These come from a module. A fully connected network is described when it is first used.
    _module: Description | None = None
    _lists_biases = False
    _tangent_refusals: Mapping[Train, str] = MappingProxyType({})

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
        lengthscale: Value | None = None,
        origin: Value | None = None,
        ard_num_dims: int | None = None,
        batch_shape: torch.Size | None = None,
        active_dims: tuple[int, ...] | None = None,
        evaluation: Evaluation = "auto",
        matrix_free: bool | None = None,
        progress: bool = True,
        **priors_and_constraints: Any,
    ) -> Self:
        """The kernel of a torch module whose hidden layers are infinitely wide. It keeps no reference to the module.

        :param module: Made of the layers that have a limit, which the manual lists. Anything else is refused by name,
            and has a :class:`MonteCarloKernel`.
        :param input_shape: Of one input, without the batch dimension. A row is one input, flattened.
        :param weight_variance: The start of ``fan_in`` times the weights' variance. One number is one parameter for
            all layers, and a list has one for each layer of weights, in the order in which they run. By default
            each layer's is estimated from its weights, and a first layer with few inputs may be found to be uniform.
        :param bias_variance: The same for the biases. A list has 0 for a layer without one. By default a
            bias's mean is read too.
        :param parameterization: ``"standard"`` gives the tangent kernel that ``torch.optim.SGD`` sees in the module
            as it stands. ``"ntk"`` gives that of standard normal weights, which does not depend on the widths.
        :param ard_num_dims: The number of channels or of features.
        :param progress: Whether a long matrix shows a bar. The other arguments are as in the constructor.

        Example::

            from torch import nn

            net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
            kernel = NTKernel.from_module(net, (3, 6, 6))
            gram = kernel(torch.randn(2, 3, 6, 6).flatten(1)).to_dense()
        """
        check_choice("parameterization", parameterization, Parameterization)
        shape = check_shape("input_shape", input_shape)
        try:
            reading, self = read_module(check_module(module), shape), cls.__new__(cls)
            description, weight_variance, bias_variance = with_estimates(reading, weight_variance, bias_variance)
        except RefusalError as error:
            raise ValueError(f"{error}{sampling_remedy(shape, tangent=cls._train is not None)}") from error.__cause__
        _check_columns(shape, description.channel_axis, ard_num_dims, active_dims)
        start = starting_variances(description, weight_variance, bias_variance)
        self._module = description.parameterized(start.biased, is_standard=parameterization == "standard")
        self._depth, self._lists_biases = len(start.biased) - 1, start.lists_biases
        self._tangent_refusals = reading.tangent_refusals
        self.evaluation, self.matrix_free, self.progress = evaluation, matrix_free, progress

        values = {"lengthscale": lengthscale, "weight_variance": start.weight, "bias_variance": start.bias}
        widths = dict(zip(values, (ard_num_dims or 1, start.weight.size(-1), start.bias.size(-1)), strict=True))
        arguments = values | {"origin": origin}, dict.fromkeys(values, 1.0), dict[str, Any](), priors_and_constraints
        # GPyTorch would hold the rows to the number of lengthscales, which may be that of the channels.
        RecursiveKernel.__init__(self, *arguments, None, batch_shape, active_dims, widths)
        self.ard_num_dims = ard_num_dims if ard_num_dims == math.prod(shape) else None
        weight = reading.parameters[0].weight
        self.to(weight.device, torch.float64 if weight.dtype == torch.float64 else None)
        self._check_size(*[self.raw_lengthscale.new_empty(0, 0)] * 2)
        return self

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return None if self._module is None else self._module.input_shape

    @property
    def parameterization(self) -> Parameterization:
        """As in :meth:`from_module`. A fully connected network has ``"ntk"``."""
        return "standard" if any(each.is_standard for each in self._description.weights.values()) else "ntk"

    @property
    def activation(self) -> Activation:
        """The network's nonlinearity. The attribute is absent for a module that has several kinds, or none."""
        activations = self._activations()
        if not (activations and all(are_equal(each, activations[0]) for each in activations)):
            raise AttributeError("activation")
        return activations[0]

    @property
    def residual(self) -> float:
        """The weight of the skip connection around each layer. Absent for a module, whose sums are printed."""
        return self._residual

    @cached_property
    def _description(self) -> Description:
        return self._module or self._fully_connected(self.depth)

    def _fully_connected(self, depth: int | float) -> Description:
        biased, injected = "bias_variance" in self._learnable, "input_variance" in self._learnable
        return Description.fully_connected(self._activation, depth, self._residual, biased=biased, injected=injected)

    @property
    def _recursion(self) -> AnyRecursion:
        if self._train is not None and (refusal := self._tangent_refusals.get(self._train)):
            raise ValueError(refusal + sampling_remedy(self.input_shape or (), tangent=True))
        return recursion_of(self._description, self._train, bool(self.progress), self._sphere)

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return None if self._module is None else self._module.preprocessing

    @property
    def _is_homogeneous(self) -> bool:
        return self._description.is_homogeneous and not self.constant_variance

    @property
    def _feature_lengthscale(self) -> Tensor:
        lengthscale, shape = self.lengthscale, self.input_shape
        if shape is None or lengthscale.size(-1) in (1, math.prod(shape)):
            return lengthscale
        channels = torch.arange(lengthscale.size(-1), device=lengthscale.device)
        channels = channels.view(-1, *[1] * (len(shape) - self._description.channel_axis - 1))
        return lengthscale.index_select(-1, channels.expand(shape).flatten())

    def _prior_kernel(self) -> Self:
        return self._of_same_network(None)

    def _tangent_kernel(self, train: Train) -> Self | None:
        # Standard normal weights in the last layer account for the whole prior, unless a branch passes them by.
        is_prior = train == "readout" and self.parameterization == "ntk" and self._description.ends_in_readout
        return None if is_prior else self._of_same_network(train)

    def _of_same_network(self, train: Train | None) -> Self:
        other = copy.copy(self)
        other._train = train
        return other

    def _activations(self) -> list[Activation]:
        return [self._activation] if self._module is None else self._module.activations

    @property
    def _constructor(self) -> Callable[..., Any]:
        return type(self) if self._module is None else self.from_module

    def _settings(self) -> dict[str, str]:
        if self._module is not None:
            return {
                "kernel": self._name,
                "input_shape": str(self.input_shape),
                "parameterization": self.parameterization,
            }
        network = {name: repr(getattr(self, name)) for name in ("depth", "activation", "residual")}
        return {"kernel": self._name, **network, **self._lift_structure()}

    def _structure(self) -> dict[str, str]:
        if self._module is None:
            return self._settings()
        steps = self._module.preprocessing
        return self._settings() | {
            **({} if steps is None else {"preprocessing": f"[{steps}]", "constants": steps.checksum}),
            "layers": f"[{', '.join(self._module.with_drawn({}).lines())}]",
            "biased": str([int(each.biased) for each in self._module.weights.values()]),
            "positions": self._module.checksum_of_positions(),
        }

    @property
    def _drawn(self) -> dict[int, Any]:
        return {} if self._module is None else self._module.drawn

    def _load_drawn(self, drawn: dict[int, Any]) -> None:
        if self._module is not None:
            self._module = self._description = self._module.with_drawn(drawn)

    def extra_repr(self) -> str:
        layers = [] if self._module is None else list(zip(self._module.lines(), self._module.nodes, strict=True))
        lines = [f"{i}: {line}" + (f"  # {node.name}" if node.name else "") for i, (line, node) in enumerate(layers)]
        steps = [f"Preprocessing({self._preprocessing})"] * (self._preprocessing is not None)
        return "\n".join([in_words(self._settings()), self._values_in_words(), *steps, *lines])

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


def _check_columns(shape: tuple[int, ...], channel_axis: int, ard_num_dims: int | None, active_dims: Any) -> None:
    channels, features = shape[channel_axis], math.prod(shape)
    if ard_num_dims is not None and check_count("ard_num_dims", ard_num_dims) not in (channels, features):
        raise ValueError(
            f"ard_num_dims={ard_num_dims} does not match input_shape={shape}. Use {channels} for a lengthscale for "
            f"each channel, or {features} for one for each feature."
        )
    if active_dims is not None and (active := torch.as_tensor(active_dims).numel()) != features:
        raise ValueError(f"active_dims selects {active} columns, but input_shape={shape} needs {features}.")
