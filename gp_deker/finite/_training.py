"""Full-batch gradient descent on finite networks."""

from collections.abc import Iterator, Sequence

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from tqdm.auto import trange

from .._checks import Train, check_count, check_number, is_finite
from .._memory import require_memory
from ._description import check_data, check_rows
from ._network import Network


def gradient_descent(
    network: Network,
    x: Tensor,
    y: Tensor,
    steps: Sequence[int] | Tensor,
    *,
    learning_rate: float = 1.0,
    train: Train = "all",
) -> Iterator[int]:
    """Train the network in place on ``Σ(f - y)²/(2n)``, pausing after each of the given numbers of steps.

    Example::

        outputs = [network(x_test).detach() for _ in gradient_descent(network, x, y, [0, 10, 100])]
    """
    check_data(x, y)
    learning_rate = check_number("learning_rate", learning_rate, allow_zero=False)
    pauses = [check_count("steps", each, 0) for each in (steps.tolist() if isinstance(steps, Tensor) else steps)]
    if not pauses or pauses != sorted(pauses):
        raise ValueError(f"steps must list step counts in increasing order; got steps={pauses}.")
    return _descend(network, list(network._trained(train).values()), x, y, pauses, learning_rate)


def _descend(
    network: Network, weights: list[Tensor], x: Tensor, y: Tensor, pauses: list[int], learning_rate: float
) -> Iterator[int]:
    for start, pause in zip([0, *pauses], pauses, strict=False):
        for _ in range(start, pause):
            with torch.inference_mode(False), torch.enable_grad():
                gradients = torch.autograd.grad((network(x) - y).square().mean() / 2, weights)
            with torch.no_grad():
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.sub_(gradient, alpha=learning_rate)
        if not is_finite(network(x)):
            raise FloatingPointError(
                f"Gradient descent diverged within {pause} steps at learning_rate={learning_rate:g}. Stay below "
                "GradientFlow(model).max_learning_rate."
            )
        yield pause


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
    train: Train = "all",
    depth: int | None = None,
    generator: torch.Generator | None = None,
    progress: bool = True,
) -> Tensor:
    """Train independent networks, one at a time, and give their test outputs: ``len(steps) x members x m``.

    As the width grows, their mean and covariance tend to ``GradientFlow(model, train, learning_rate, noise=0.0)``
    at the same ``steps``, for a model with zero mean. The other arguments are those of :class:`Network` and
    :func:`gradient_descent`.
    """
    check_data(x, y)
    check_rows("x_test", x_test)
    outputs = []
    members = check_count("members", members)
    needed = 2 * len(steps) * members * len(x_test) * x_test.element_size()
    require_memory(needed, x_test.device, f"An ensemble of {members} members", "Lower members.")
    for _ in trange(members, desc="ensemble", disable=not progress):
        network = Network(kernel, x.size(-1), width, depth=depth, generator=generator)
        descent = gradient_descent(network, x, y, steps, learning_rate=learning_rate, train=train)
        with torch.no_grad():
            outputs.append(torch.stack([network(x_test) for _ in descent]))
    return torch.stack(outputs, dim=1)
