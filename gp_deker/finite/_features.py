"""Random features: the outputs of a finite model, whose inner products are close to the kernel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._saved import saved_as
from .._support.autograd import outside_inference_mode
from .._support.checks import check_count
from .._support.memory import require_memory
from ..kernels import DEKERKernel
from ..kernels._base import RecursiveKernel
from ..kernels._network import NetworkKernel
from ._matrices import Matrix, run_network

# The layers that stand in for a fixed point leave this much of their distance from it.
_UNSETTLED = 0.005
_MAX_LAYERS = 50


@saved_as("random features")
class RandomFeatures(torch.nn.Module):
    """``count`` features of a fully connected kernel, at its present hyperparameters whenever they are computed.

    An NNGP's are a network's outputs, and an NTK's are their change along one random direction of all the weights. A
    DEKER's are the likelihood's gradient after the last update. Each row's features have exactly its variance.

    :param in_features: The number of columns of the inputs. It is not read if the kernel has ``active_dims``.
    """

    def __init__(self, kernel: RecursiveKernel, in_features: int, count: int) -> None:
        super().__init__()
        if isinstance(kernel, NetworkKernel) and kernel.input_shape is not None:
            raise NotImplementedError(
                "A kernel from from_module has no random features. Sample from the posterior at fixed points."
            )
        self.kernel, self.count = kernel, check_count("The number of features", count)
        in_features = in_features if kernel.active_dims is None else len(kernel.active_dims)
        self._depth = _finite_depth(kernel, in_features)
        needed = 2 * (self._depth + 1) * self.count * (self.count + in_features) * kernel.dtype.itemsize
        require_memory(needed, kernel.device, f"{count} random features", "Ask for fewer.")

        # A pass over no rows shows each matrix's shape.
        shapes, like = [], kernel.raw_lengthscale

        def note_shape(*shape: int) -> Tensor:
            shapes.append(shape)
            return like.new_empty(shape)

        self._unscaled(like.new_empty(0, in_features), note_shape)
        self.draws = torch.nn.ParameterList(_even_normal(shape, like) for shape in shapes).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        """``x`` has only the kernel's active columns."""
        draws = iter(self.draws)
        features = self._unscaled(x, lambda *shape: next(draws))
        limits = torch.finfo(features.dtype)
        # A finite model's largest error is in its overall size, and the kernel's own diagonal removes it.
        variance = self.kernel.forward(x, x, diag=True).clamp_min(limits.tiny).unsqueeze(-1)
        return features * (variance.sqrt() / features.norm(dim=-1, keepdim=True).clamp_min(limits.tiny**0.25))

    def _unscaled(self, x: Tensor, normal: Callable[..., Tensor]) -> Tensor:
        rows, _, values = self.kernel._prepare(x, x)
        sphere, lengthscale = self.kernel._sphere, values["lengthscale"]
        rows = rows / lengthscale if sphere is None else sphere(rows, lengthscale)[0]
        if isinstance(self.kernel, DEKERKernel):
            return _deker_features(self.kernel, rows, values, self._depth, self.count, normal)
        assert isinstance(self.kernel, NetworkKernel)
        return _network_features(self.kernel, rows, values, self._depth, self.count, normal)


def _network_features(
    kernel: NetworkKernel,
    rows: Tensor,
    values: dict[str, Tensor],
    depth: int,
    count: int,
    normal: Callable[..., Tensor],
) -> Tensor:
    description = kernel._fully_connected(depth)
    variances = [values.get(f"{name}_variance") for name in ("weight", "bias", "input")]
    matrices = [Matrix.of(layer, *variances) for layer in description.weights.values()]

    def outputs(step: Tensor | None) -> Tensor:
        def multiply(layer: int, inputs: Tensor) -> Tensor:
            units = inputs @ normal(inputs.size(-1), count)
            return units if step is None else units + step * (inputs @ normal(inputs.size(-1), count))

        return run_network(description, matrices, rows, multiply)

    if kernel._train is None:
        return outputs(None)
    with outside_inference_mode():
        return torch.func.jvp(outputs, (rows.new_zeros(()),), (rows.new_ones(()),))[1]


def _deker_features(
    kernel: DEKERKernel, rows: Tensor, values: dict[str, Tensor], depth: int, count: int, normal: Callable[..., Tensor]
) -> Tensor:
    features = rows
    if "bias_variance" in values:
        features = torch.cat([rows, values["bias_variance"].sqrt() * torch.ones_like(rows[..., :1])], dim=-1)
    if not depth:
        return features @ normal(features.size(-1), count)
    variance, mean = (values.get(name, rows.new_zeros(())) for name in ("data_variance", "data_mean"))
    data = kernel.data_map.sample(features, count, variance, mean, normal)
    for _ in range(depth):
        natural = features @ normal(features.size(-1), count)
        gradient = data * kernel.family.rho(natural) - kernel.family.sigma(natural)
        features = gradient / (values["regularization"] * math.sqrt(count))
    return features


def _even_normal(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Nearly standard normal entries. A matrix is orthogonal, so that multiplying by it adds no sampling error."""
    draws = like.new_empty(shape)
    return torch.nn.init.orthogonal_(draws, math.sqrt(max(shape))) if len(shape) == 2 else draws.normal_()


@torch.no_grad()
def _finite_depth(kernel: RecursiveKernel, features: int) -> int:
    if kernel.depth != math.inf:
        return int(kernel.depth)
    # Rows from a tenth of a lengthscale to three away from the origin stand for the inputs.
    sizes = torch.logspace(-1, 0.5, 8, dtype=kernel.dtype, device=kernel.device).unsqueeze(-1)
    rows = kernel.origin + kernel.lengthscale * sizes * torch.randn(
        8, features, dtype=kernel.dtype, device=kernel.device
    )
    report = kernel._inspect(rows, rows)
    if report.jump:
        raise NotImplementedError(
            f"This {type(kernel).__name__} jumps at x = x′, so its samples hold white noise and it has no random "
            "features. Use a finite depth, or a family without a jump."
        )
    if report.contraction_rate**_MAX_LAYERS > _UNSETTLED:
        raise NotImplementedError(
            f"This {type(kernel).__name__} needs over {_MAX_LAYERS} layers to settle, which is too many for random "
            "features. Use a finite depth."
        )
    return 1 + math.ceil(math.log(_UNSETTLED) / math.log(max(report.contraction_rate, _UNSETTLED)))
