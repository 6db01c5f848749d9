"""The two kernels of a user's torch module, with its hidden layers infinitely wide."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from .._caches import are_equal
from .._checks import Train, check_count, check_module, check_shape
from .._component import list_choices
from .._engine.policy import Evaluation
from .._modules.description import Description, Parameterization
from .._modules.listing import checksum_of_positions, list_layers
from .._modules.lowering import Limit
from .._modules.reader import read_module
from .._positions.recursion import AnyRecursion
from ..activations import Activation
from ._base import RecursiveKernel
from ._hyperparameter import Value
from ._input_checks import check_row_length, check_whole_rows
from ._layer_variances import BiasVariances, LayerValues, starting_variances
from ._network import NetworkKernel, NNGPKernel, NTKernel
from ._parameters import in_words


class ModuleKernel(NetworkKernel):
    """What :meth:`NetworkKernel.from_module` builds."""

    bias_variance = BiasVariances(removable=True)

    # The default serves kernels that were pickled without it.
    _tangent_refusals: Mapping[Train, str] = MappingProxyType({})

    def __init__(
        self,
        module: nn.Module,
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
    ) -> None:
        if parameterization not in (choices := get_args(Parameterization)):
            raise ValueError(
                f"Unknown parameterization={parameterization!r}. {list_choices(parameterization, choices)}."
            )
        reading = read_module(check_module(module), check_shape("input_shape", input_shape))
        self._description, self._parameterization = reading.description, parameterization
        self._depth, self._tangent_refusals = len(reading.parameters) - 1, reading.tangent_refusals
        self.evaluation, self.matrix_free, self._progress = evaluation, matrix_free, progress
        _check_columns(reading.description, ard_num_dims, active_dims)

        start = starting_variances(reading, weight_variance, bias_variance)
        self._biased, self._lists_biases = start.biased, start.lists_biases
        values = {"lengthscale": lengthscale, "weight_variance": start.weight, "bias_variance": start.bias}
        widths = {"weight_variance": start.weight.size(-1), "bias_variance": start.bias.size(-1)}
        # GPyTorch would hold the rows to the number of lengthscales, which may be that of the channels.
        RecursiveKernel.__init__(
            self,
            values | {"origin": origin},
            dict.fromkeys(values, 1.0),
            {},
            priors_and_constraints,
            None,
            batch_shape,
            active_dims,
            widths={"lengthscale": ard_num_dims or 1, **widths},
        )
        self.ard_num_dims = ard_num_dims if ard_num_dims == reading.description.features else None
        weight = reading.parameters[0].weight
        self.to(weight.device, torch.float64 if weight.dtype == torch.float64 else None)
        self._check_size(self._recursion(), *[self.raw_lengthscale.new_empty(0, 0)] * 2)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one input. A row is one input, flattened."""
        return self._description.input_shape

    @property
    def activation(self) -> Activation:
        """The module's nonlinearity. The attribute is absent unless it has just one kind."""
        activations = self._activations()
        if not (activations and all(are_equal(each, activations[0]) for each in activations)):
            raise AttributeError("activation")
        return activations[0]

    @property
    def residual(self) -> float:
        """Absent, since a module's skip connections have no common weight. Printing the kernel lists them."""
        raise AttributeError("residual")

    @property
    def parameterization(self) -> Parameterization:
        return self._parameterization

    @property
    def progress(self) -> bool:
        """Whether a matrix that takes more than a few seconds shows a bar. It can be changed at any time."""
        return self._progress

    @progress.setter
    def progress(self, value: bool) -> None:
        self._progress = value

    @property
    def _is_homogeneous(self) -> bool:
        return self._description.is_homogeneous

    def _recursion(self) -> AnyRecursion:
        if self._train is not None and (refusal := self._tangent_refusals.get(self._train)):
            raise ValueError(refusal)
        limit = Limit(self._description, self.parameterization, self._biased, self._train)
        if self._train is not None and not limit.trains_anything:
            raise ValueError(
                "The tangent kernel is zero, since the layers that would train are frozen. Call "
                "module.requires_grad_() before from_module, or use parameterization='ntk'."
            )
        return limit.recursion(bool(self.progress))

    def _tangent_kernel(self, train: Train) -> "ModuleKernel | None":
        is_prior = train == "readout" and self.parameterization == "ntk" and self._description.ends_in_readout
        return None if is_prior else self._of_same_network(train)

    def _hyperparameters(self) -> dict[str, Tensor]:
        """With a lengthscale for each feature, and each variance for each layer of weights."""
        values = {name: getattr(self, name) for name in self._learnable if name.endswith("_variance")}
        variances = {name: each.expand(*each.shape[:-1], len(self._biased)) for name, each in values.items()}
        origin = {"origin": self.origin} if "origin" in self._learnable else {}
        return {"lengthscale": self._feature_lengthscale, **origin, **variances}

    @property
    def _feature_lengthscale(self) -> Tensor:
        lengthscale, description = self.lengthscale, self._description
        if lengthscale.size(-1) in (1, description.features):
            return lengthscale
        channels = torch.arange(lengthscale.size(-1), device=lengthscale.device)
        channels = channels.view(-1, *[1] * (len(self.input_shape) - description.channel_axis - 1))
        return lengthscale.index_select(-1, channels.expand(self.input_shape).flatten())

    def _check_inputs(self, x1: Tensor, x2: Tensor) -> None:
        check_row_length(x1, x2, self.input_shape)
        super()._check_inputs(x1, x2)

    def _evaluate(self, x1: Tensor, x2: Tensor, diag: bool, last_dim_is_batch: bool) -> Any:
        check_whole_rows(last_dim_is_batch)
        return super()._evaluate(x1, x2, diag, last_dim_is_batch)

    def _activations(self) -> list[Activation]:
        return self._description.activations

    def _structure(self) -> dict[str, str]:
        return {
            **self._settings(),
            "layers": f"[{', '.join(list_layers(self._description, self.parameterization))}]",
            "biased": str([int(each) for each in self._biased]),
            "positions": checksum_of_positions(self._description),
        }

    def _settings(self) -> dict[str, str]:
        return {"kernel": self._name, "input_shape": str(self.input_shape), "parameterization": self.parameterization}

    def extra_repr(self) -> str:
        layers = zip(list_layers(self._description, self.parameterization), self._description.nodes, strict=True)
        lines = [
            f"{place}: {line}" + (f"  # {node.name}" if node.name else "") for place, (line, node) in enumerate(layers)
        ]
        return "\n".join([in_words(self._settings()), self._values_in_words(), *lines])


class ModuleNNGPKernel(ModuleKernel, NNGPKernel):
    """The result of :meth:`NNGPKernel.from_module`."""


class ModuleNTKernel(ModuleKernel, NTKernel):
    """The result of :meth:`NTKernel.from_module`."""


def _check_columns(description: Description, ard_num_dims: int | None, active_dims: tuple[int, ...] | None) -> None:
    shape, channels = description.input_shape, description.input_shape[description.channel_axis]
    if ard_num_dims is not None and check_count("ard_num_dims", ard_num_dims) not in (channels, description.features):
        raise ValueError(
            f"ard_num_dims={ard_num_dims} does not match input_shape={shape}. Use {channels} for a lengthscale for "
            f"each channel, or {description.features} for one for each feature."
        )
    if active_dims is not None and (active := torch.as_tensor(active_dims).numel()) != description.features:
        raise ValueError(f"active_dims selects {active} columns, but input_shape={shape} needs {description.features}.")
