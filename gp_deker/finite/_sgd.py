"""The finite features whose inner products tend to a DEKER."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._support.checks import check_count, check_finite, is_finite
from .._support.memory import require_memory
from ..kernels import DEKERKernel
from ._inputs import InputScaling, check_rows, finite_depth, unwrap


@torch.no_grad()
def sgd_features(
    kernel: Kernel,
    x: Tensor,
    data_size: int,
    feature_size: int,
    *,
    steps: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The ``n x feature_size`` features that stochastic gradient descent infers for the rows of ``x``.

    Their inner products tend to the kernel as d and m/d grow. All rows share one draw of the data map and of each
    step's matrix, so features from different calls cannot be compared.

    :param kernel: An unbatched :class:`~gp_deker.DEKERKernel`, bare or scaled.
    :param x: ``n x D`` inputs.
    :param data_size: d, the length of each row's data.
    :param feature_size: m.
    :param steps: The number of updates, in place of the kernel's depth. Required if that is infinite.
    :param generator: The source of randomness, on the kernel's device.

    Example::

        features = sgd_features(DEKERKernel(), x_test, data_size=100, feature_size=1000)
    """
    base, output_std = unwrap(kernel, DEKERKernel, "a DEKERKernel")
    check_rows("x", x)
    steps = finite_depth(base.depth, "steps", steps, "updates")
    x = InputScaling(kernel, base, x.size(-1))(x)
    if base.bias_variance > 0:
        x = torch.cat([x, base.bias_variance.sqrt().expand(len(x), 1)], dim=-1)
    data_size = check_count("data_size", data_size)
    feature_size = check_count("feature_size", feature_size, minimum=x.size(-1))
    numbers = 2 * data_size * (feature_size if steps else x.size(-1)) + 4 * len(x) * (data_size + feature_size)
    what = f"SGD with data_size={data_size} and feature_size={feature_size} on {len(x)} rows"
    require_memory(numbers * x.element_size(), x.device, what, "Lower either size.")

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=x.dtype, device=x.device)

    data = base.data_map.sample(x, data_size, base.data_variance.squeeze(), base.data_mean.squeeze(), normal)
    features = torch.nn.functional.pad(x, (0, feature_size - x.size(-1)))
    for _ in range(steps):
        basis = normal(data_size, feature_size)
        natural = features @ basis.mT
        gradient = data * base.family.rho(natural) - base.family.sigma(natural)
        # At the step size √(d/m)/λ, weight decay erases the old features exactly.
        features = gradient @ basis / (base.regularization * math.sqrt(data_size * feature_size))
    if not is_finite(features):
        raise FloatingPointError(
            f"SGD diverged within {steps} steps. Raise the regularization, or feature_size relative to data_size."
        )
    return output_std * features


def sgd_gram(
    kernel: Kernel,
    x: Tensor,
    data_size: int,
    feature_size: int,
    *,
    steps: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The Gram matrix of :func:`sgd_features`. It takes the same arguments.

    Example::

        gram = sgd_gram(DEKERKernel(), x_test, data_size=100, feature_size=1000)
    """
    features = sgd_features(kernel, x, data_size, feature_size, steps=steps, generator=generator)
    what = f"The Gram matrix of {len(x)} rows"
    require_memory(len(x) ** 2 * features.element_size(), features.device, what, "Use sgd_features, or fewer rows.")
    return features @ features.mT


def centered_kernel_alignment(gram1: Tensor, gram2: Tensor) -> Tensor:
    """The cosine between two Gram matrices after their features are centred. 1 is a perfect match.

    :param gram1: ``... x n x n``.
    :param gram2: Of the same inputs. Batch dimensions broadcast.

    Example::

        alignment = centered_kernel_alignment(NNGPKernel()(x_test).to_dense(), NTKernel()(x_test).to_dense())
    """
    if gram1.dim() < 2 or gram1.shape[-2:] != gram2.shape[-2:] or gram1.size(-1) != gram1.size(-2):
        raise ValueError(f"gram1 and gram2 must both be n x n; got {tuple(gram1.shape)} and {tuple(gram2.shape)}.")
    return (_centered_unit("gram1", gram1) * _centered_unit("gram2", gram2)).sum((-2, -1))


def _centered_unit(name: str, gram: Tensor) -> Tensor:
    check_finite(name, gram)
    centered = gram - gram.mean(-1, keepdim=True)
    centered = centered - centered.mean(-2, keepdim=True)
    norm = torch.linalg.matrix_norm(centered, keepdim=True)
    if (norm <= 8 * torch.finfo(gram.dtype).eps * torch.linalg.matrix_norm(gram, keepdim=True)).any():
        raise ValueError(f"{name} is constant, so it has no alignment. Use at least two rows that differ.")
    return centered / norm
