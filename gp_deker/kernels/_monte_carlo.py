"""The kernels of any architecture, as a mean over random networks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor, nn
from typing_extensions import Self

from .._jacobians.linearization import some_rows
from .._network.from_torch.draws import fault_in
from .._support.autograd import sum_in_parts
from .._support.checks import Train, check_count, is_finite
from .._support.memory import require_memory
from .._support.precision import full_precision
from .._support.reporting import Progress
from ._finite_width import FiniteWidthKernel
from ._input_checks import active_columns, check_inputs
from ._one_sample import features, tangent
from ._random_networks import RandomNetworks

# Each network is built in Python, which takes a millisecond or more.
_MOST_SAMPLES = 10**6
# A Gram matrix is added up in bands of this many rows, each of which starts at the diagonal.
_BAND = 256


class MonteCarloKernel(FiniteWidthKernel):
    """The NNGP or the tangent kernel of any architecture at its real width, as a mean over freshly built networks.

    It serves where ``from_module`` has no limit, as for attention, recurrence and max pooling. The networks follow
    from the seed and run in eval mode, and several outputs share the mean of their kernels. It has no hyperparameters:
    put it in a ``ScaleKernel``. The latest Gram matrix is kept, so a fit computes it once.

    :param make_module: Builds a new, randomly initialised module at each call. The module takes a batch of inputs and
        returns one tensor, and the rows of a batch must not interact.
    :param input_shape: Of one input, which the kernel takes flattened to a row. By default the module gets the rows.
    :param samples: The number of networks. The error falls with its square root: see :meth:`standard_error`.
    :param tangent: Whether to take the tangent kernel, in the parameters that require gradients, and not the NNGP.
    :param seed: Of the networks. The caller's random state is left alone.
    :param active_dims: The columns to use.
    :param progress: Whether a matrix that takes more than a few seconds shows a bar. It can be changed at any time.

    Example::

        from torch import nn

        kernel = MonteCarloKernel(lambda: nn.Sequential(nn.Linear(3, 32), nn.PReLU(), nn.Linear(32, 1)), samples=16)
        gram, error = kernel(x_test).to_dense(), kernel.standard_error(x_test)
    """

    def __init__(
        self,
        make_module: Callable[[], nn.Module],
        input_shape: Sequence[int] | int | None = None,
        *,
        samples: int = 64,
        tangent: bool = False,
        seed: int = 0,
        active_dims: tuple[int, ...] | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(input_shape, active_dims)
        self._samples, self.progress = check_count("samples", samples), progress
        if self._samples > _MOST_SAMPLES:
            raise ValueError(f"samples must be at most {_MOST_SAMPLES:,}; got {samples:,}. Use fewer, wider networks.")
        if not isinstance(seed, Integral) or seed < 0:
            raise ValueError(f"seed must be a whole number of 0 or more; got seed={seed!r}.")
        self._networks: RandomNetworks = RandomNetworks(make_module, int(seed))
        # The layers whose tangent kernel this is, or None for the NNGP.
        self._train: Train | None = "all" if tangent else None

    @property
    def samples(self) -> int:
        """The number of networks."""
        return self._samples

    @property
    def tangent(self) -> bool:
        """Whether it is the tangent kernel."""
        return self._train is not None

    @property
    def seed(self) -> int:
        """Of the networks."""
        return self._networks.seed

    @torch.no_grad()
    def standard_error(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        """Of each entry of ``kernel(x1, x2)``, from its spread between the networks. It leaves out the width's effect.

        :param x1: ``n x D`` inputs.
        :param x2: ``m x D`` inputs. By default ``x1``.
        """
        x1 = active_columns("x1", x1, self.active_dims)
        x2 = x1 if x2 is None else active_columns("x2", x2, self.active_dims)
        check_inputs(x1, x2, None, self.input_shape)
        if self.samples < 2 or x1.dim() > 2 or x2.dim() > 2 or not (len(x1) and len(x2)):
            raise ValueError("A standard error needs samples=2 or more, and some rows with no batch dimension.")
        return self._computed(self._errors, x1, x2, False)

    def extra_repr(self) -> str:
        return f"input_shape={self.input_shape}, samples={self.samples}, tangent={self.tangent}, seed={self.seed}"

    def get_extra_state(self) -> Tensor:
        # BoTorch needs every entry of a state_dict to be a tensor.
        return torch.tensor([self.samples, self.tangent, self._networks.fingerprint], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        samples, is_tangent, fingerprint = state.tolist()
        if (samples, is_tangent) != (self.samples, self.tangent) or not self._networks.is_drawn_like(fingerprint):
            raise RuntimeError(
                f"The state was saved from a MonteCarloKernel with samples={samples:.0f} and tangent={bool(is_tangent)}"
                ", and this one has other networks. Build it with the same arguments, seed and default dtype."
            )

    @property
    def _module_dtype(self) -> torch.dtype:
        return self._networks.dtype

    def _prior_kernel(self) -> Self:
        return self._of_same_networks(None)

    def _tangent_kernel(self, train: Train) -> Self:
        return self._of_same_networks(train)

    def _of_same_networks(self, train: Train | None) -> Self:
        other = copy.copy(self)
        other._train = train
        return other

    def _entries(self, dtype: torch.dtype, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        if not (len(x1) and len(x2)):
            return self._zeros(dtype, x1, x2, diag)
        samples = partial(self._samples_of, dtype, self._readout(dtype, x1, x2), diag)

        def whole(one: Tensor, two: Tensor) -> Tensor:
            total = self._zeros(dtype, one, two, diag)
            for sample in samples():
                sample(one, two, total)
            return total.triu_().add_(total.triu(1).mT) if one is two and not diag else total

        total = sum_in_parts(whole, samples, x1, x2)
        if not is_finite(total):
            raise NanError(f"The module's outputs are not finite in {dtype}. Check its initialisation and its inputs.")
        return total / self.samples

    def _errors(self, dtype: torch.dtype, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        """Welford's updates keep two matrices, and lose no digits."""
        mean, squares = (self._zeros(dtype, x1, x2, diag) for _ in range(2))
        for count, sample in enumerate(self._samples_of(dtype, self._readout(dtype, x1, x2), diag), start=1):
            gap = sample(x1, x2) - mean
            squares += gap.square() * (1 - 1 / count)
            mean += gap / count
        return (squares / (self.samples * (self.samples - 1))).sqrt()

    def _zeros(self, dtype: torch.dtype, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        shape = torch.Size([len(x1)] if diag else [len(x1), len(x2)])
        what = f"A {len(x1)} x {len(x2)} sampled kernel"
        require_memory(4 * shape.numel() * dtype.itemsize, x1.device, what, "Pass fewer rows.")
        return torch.zeros(shape, dtype=dtype, device=x1.device)

    def _readout(self, dtype: torch.dtype, x1: Tensor, x2: Tensor) -> str | None:
        """For the NNGP, checks the first network, and names its last layer's matrix if that is drawn around zero."""
        if self.tangent:
            return None
        first = self._networks[0].network.to(dtype, x1.device)
        first.check_is_function_of_row(some_rows(x1, x2))
        drawn = (name for name in first.readout_names(x1.detach()) if name not in self._networks.fixed)
        matrices = (name for name in drawn if first.tensors[name].dim() == 2)
        return next((name for name in matrices if not fault_in(first.tensors[name].flatten())), None)

    def _samples_of(self, dtype: torch.dtype, readout: str | None, diag: bool) -> Iterator[Callable[..., Tensor]]:
        """For each network, :meth:`_sample` with only its last arguments left."""
        with (bar := Progress()).counting(self.samples, self.progress, unit="network"):
            # Built between two matrices, the networks that are kept would fragment the heap.
            for number in range(self.samples):
                bar.advance(0)
                if not self._networks.keeps(number):
                    break
            for number in range(self.samples):
                yield partial(self._sample, number, dtype, readout, diag)
                bar.advance(1)

    def _sample(
        self,
        number: int,
        dtype: torch.dtype,
        readout: str | None,
        diag: bool,
        x1: Tensor,
        x2: Tensor,
        total: Tensor | None = None,
    ) -> Tensor:
        """:param total: What to add it to in place. Of a Gram matrix, only the upper triangle is sure to be added."""
        network = (draw := self._networks[number]).network.to(dtype, x1.device)
        if self._train is not None:
            result = tangent(network, draw, self._train, x1, x2, diag)
            return result if total is None else total.add_(result)
        with full_precision(x1.device):
            left = features(network, readout, x1)
            right = left if x1 is x2 else features(network, readout, x2)
            if total is not None and not diag:
                for start in range(0, len(left), _BAND):
                    band, columns = slice(start, start + _BAND), slice(start if x1 is x2 else 0, None)
                    total[band, columns].addmm_(left[band], right[columns].mT)
                return total
            result = torch.linalg.vecdot(left, right) if diag else left @ right.mT
        return result if total is None else total.add_(result)
