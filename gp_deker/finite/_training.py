"""Full-batch gradient descent on finite networks."""

from collections.abc import Iterator, Sequence

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from tqdm.auto import trange

from .._support.checks import Train, check_count, check_momentum, check_number, is_finite
from .._support.memory import require_memory
from .._support.module_copies import tensors_of
from ._inputs import check_rows
from ._modules import check_inputs, linearize, matched_targets, trained_names
from ._network import Network


def gradient_descent(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    steps: Sequence[int] | Tensor,
    *,
    learning_rate: float = 1.0,
    momentum: float = 0.0,
    train: Train = "all",
) -> Iterator[int]:
    """Train the network in place on ``Σ(f - y)²/(2n)``, pausing after each of the given numbers of steps.

    :param network: A :class:`Network`, or any module, in the mode that it is in. The sum covers all its outputs.
    :param x: The n training inputs.
    :param y: Their targets.
    :param steps: The numbers of steps, in rising order.
    :param learning_rate: η.
    :param momentum: As in ``torch.optim.SGD``.
    :param train: ``"all"`` for all layers, or ``"readout"`` for the last.

    Example::

        network = Network(NTKernel(depth=2), in_features=3, width=64)
        descent = gradient_descent(network, x_train, y_train, [0, 10, 100], learning_rate=0.1)
        outputs = [network(x_test).detach() for _ in descent]
    """
    check_inputs(network, "x", x)
    names = trained_names(network, train, x)
    y = matched_targets(linearize(network, names)(x), y)
    learning_rate, momentum = check_number("learning_rate", learning_rate, allow_zero=False), check_momentum(momentum)
    pauses = [check_count("steps", each, 0) for each in (steps.tolist() if isinstance(steps, Tensor) else steps)]
    if not pauses or pauses != sorted(pauses):
        raise ValueError(f"steps must list step counts in increasing order; got steps={pauses}.")

    def descend(weights: list[Tensor]) -> Iterator[int]:
        velocities = [torch.zeros_like(weight) for weight in weights]
        for start, pause in zip([0, *pauses], pauses, strict=False):
            for _ in range(start, pause):
                with torch.inference_mode(False), torch.enable_grad():
                    loss = (network(x.clone()) - y).square().sum() / (2 * len(x))
                    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                with torch.no_grad():
                    velocities = [new.add(old, alpha=momentum) for new, old in zip(gradients, velocities, strict=True)]
                    for weight, velocity in zip(weights, velocities, strict=True):
                        weight.sub_(velocity, alpha=learning_rate)
            if not is_finite(linearize(network, names)(x)):
                raise FloatingPointError(
                    f"Gradient descent diverged within {pause} steps at learning_rate={learning_rate:g}. Stay below "
                    "GradientFlow(model).max_learning_rate."
                )
            yield pause

    tensors = tensors_of(network)
    return descend([tensors[name] for name in names])


@torch.inference_mode(False)
def train_ensemble(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    x_test: Tensor,
    steps: Sequence[int] | Tensor,
    *,
    width: int,
    members: int,
    learning_rate: float = 1.0,
    momentum: float = 0.0,
    train: Train = "all",
    depth: int | None = None,
    generator: torch.Generator | None = None,
    progress: bool = True,
) -> Tensor:
    """Train independent networks, one at a time, and give their test outputs: ``len(steps) x members x m``.

    As the width grows, their mean and covariance tend to ``GradientFlow(model, train, learning_rate, noise=0.0)``
    at the same ``steps``, for a model with zero mean.

    :param kernel: Describes the networks, as for :class:`Network`.
    :param x: The n training inputs.
    :param y: Their targets.
    :param x_test: The m test inputs.
    :param steps: The numbers of steps, in rising order.
    :param width: Units in each hidden layer.
    :param members: The number of networks.
    :param learning_rate: η.
    :param momentum: As in ``torch.optim.SGD``.
    :param train: ``"all"`` for all layers, or ``"readout"`` for the last.
    :param depth: Hidden layers, in place of the kernel's. Required if that is infinite.
    :param generator: The source of the initial weights.
    :param progress: Whether to show a progress bar.

    Example::

        outputs = train_ensemble(NTKernel(), x_train, y_train, x_test, [0, 20], width=64, members=3, learning_rate=0.1)
    """
    check_rows("x", x)
    check_rows("x_test", x_test)
    outputs = []
    members = check_count("members", members)
    needed = 2 * len(steps) * members * len(x_test) * x_test.element_size()
    require_memory(needed, x_test.device, f"An ensemble of {members} members", "Lower members.")
    for _ in trange(members, desc="ensemble", disable=not progress):
        network = Network(kernel, x.size(-1), width, depth=depth, generator=generator)
        descent = gradient_descent(network, x, y, steps, learning_rate=learning_rate, momentum=momentum, train=train)
        with torch.no_grad():
            outputs.append(torch.stack([network(x_test) for _ in descent]))
    return torch.stack(outputs, dim=1)
