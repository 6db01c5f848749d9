"""The classifier's route for many rows: explicit features of its kernel, a batch at a time."""

import math
from typing import Any, Literal, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._engine.products import Ranks, Task
from .._saved import saved_as
from .._solvers.ridge import space_of
from .._support.checks import check_choice, check_count
from .._support.lazy_kernels import unscaled
from .._support.memory import require_memory, total_bytes
from .._support.reporting import Progress
from ..kernels._explicit_features import LandmarkFeatures, LayeredFeatures, Reader, has_layered_features
from ._class_inputs import Inputs
from ._class_model import ClassModel, LabelledRows
from ._table import Places, least_distinct_rows

ClassRoute = Literal["auto", "exact", "features"]

# Up to this many rows, or this many numbers in images, the exact route takes minutes and not hours.
_MOST_EXACT_ROWS, _MOST_EXACT_PIXELS = 8000, 2**23
# The default network's features of an image take about as long as this many pairs of numbers in its exact kernel.
_FEW_PAIRS = 2**22
_EXACT_BYTES = 40
_LAYERED_RANK, _LANDMARK_RANK = 4096, 1024
# Few features get large coefficients, which would magnify float32's rounding. Up to this many are cheap in float64.
_FEW_FEATURES = 2048
# This many images decide whether mirror images help: they must take this share off the left-out loss.
_TRIED, _LEAST_GAIN = 2000, 0.01


class ClassPlan(NamedTuple):
    route: ClassRoute
    rank: int

    @property
    def needs_float64(self) -> bool:
        return self.route == "features" and self.rank <= _FEW_FEATURES

    @classmethod
    def of(cls, route: ClassRoute, rank: int | None, kernel: Kernel, rows: int, device: torch.device) -> "ClassPlan":
        """Resolve ``"auto"``, and refuse what cannot fit in memory."""
        check_choice("route", route, ClassRoute)
        is_layered, exact = has_layered_features(kernel), _EXACT_BYTES * rows**2
        rank = (_LAYERED_RANK if is_layered else _LANDMARK_RANK) if rank is None else check_count("rank", rank)
        if route == "auto":
            is_small = not is_layered or rows * math.prod(unscaled(kernel).base.input_shape) <= _MOST_EXACT_PIXELS
            route = (
                "exact" if is_small and rows <= _MOST_EXACT_ROWS and exact <= total_bytes(device) / 2 else "features"
            )
        if route == "exact":
            _require_exact_memory(rows, device)
        else:
            kept = rank if is_layered else min(rank, rows)
            require_memory(4 * rows * kept + 48 * kept**2, device, f"{kept} features of {rows} rows", "Lower the rank.")
        return cls(route, rank)


def route_for(route: ClassRoute, kernel: Any, inputs: Inputs, device: torch.device) -> ClassRoute:
    """What is known before the inputs are read."""
    if not isinstance(inputs, list):
        is_default = route == "auto" and kernel in (None, "ckn")
        return "features" if is_default and inputs.size * inputs[0].size > _FEW_PAIRS else route
    if route == "exact":
        # A refusal need not wait for the encoding.
        _require_exact_memory(least_distinct_rows(inputs), device)
    return route


def _require_exact_memory(rows: int, device: torch.device) -> None:
    require_memory(_EXACT_BYTES * rows**2, device, f"Classifying with {rows} rows", "Use route='features'.")


@saved_as("class features")
class ClassFeatures(NamedTuple):
    of_rows: LandmarkFeatures | LayeredFeatures
    #: If an image's features are added to its mirror image's: the place of each number in that.
    mirror: Tensor | None = None

    def __call__(self, read: Reader, places: Tensor, wanted: Tensor | None = None) -> Tensor:
        """In float32, which halves the memory and is more precise than the features are.

        :param wanted: Positions in ``places``. The features of the others are left at 0.
        """
        ranks, progress, first = Ranks.current, Progress(), self._of_batch(read(places[:1]))
        features = first.new_zeros(len(places), first.size(1))
        batches = (torch.arange(len(places), device="cpu") if wanted is None else wanted).split(self.of_rows.batch_size)
        batches = batches if ranks is None else batches[ranks.rank :: ranks.count]
        with progress.counting(len(batches), True, "batch", "features"):
            for batch in filter(len, batches):
                features[batch] = self._of_batch(read(places[batch]))
                progress.advance(1)
        return features if ranks is None else ranks.add_up(Task.FEATURES, features, [first], [places.double()])

    def _of_batch(self, rows: Tensor) -> Tensor:
        features = self.of_rows(rows)
        return (features if self.mirror is None else features + self.of_rows(rows[:, self.mirror])).float()


def fit_features(
    kernel: Kernel, read: Reader, examples: LabelledRows, shuffled: Places, rank: int
) -> tuple[ClassFeatures, Tensor]:
    """The map, and the examples' features.

    :param shuffled: The examples' places, at random.
    """
    order, places = torch.from_numpy(shuffled), torch.arange(len(shuffled), device="cpu")
    if not has_layered_features(kernel):
        return (chosen := ClassFeatures(LandmarkFeatures(kernel, read(order[:rank])))), chosen(read, places)
    chosen, mirror = ClassFeatures(LayeredFeatures(kernel, read, order, rank)), _mirror(unscaled(kernel).base)
    if mirror is None:
        return chosen, chosen(read, places)
    tried = order[:_TRIED]
    features = chosen(read, tried)
    both = features + chosen(lambda each: read(each)[:, mirror], tried)
    with_mirror, without = (_left_out_loss(each, examples.select(tried)) for each in (both, features))
    # They double the time, and more images leave them less to add.
    if with_mirror < (1 - _LEAST_GAIN * (len(order) / len(tried)) ** 0.5) * without:
        chosen, features = chosen._replace(mirror=mirror), both
    return chosen, chosen(read, places, order[_TRIED:]).index_copy_(0, tried.to(features.device), features)


def _mirror(kernel: Any) -> Tensor | None:
    shape = kernel.input_shape
    if len(shape) != 3 or kernel.active_dims is not None:
        return None
    places = torch.arange(math.prod(shape), device=kernel.device).view(shape)
    return places.flip(-2 if kernel._description.channel_axis == 2 else -1).flatten()


def _left_out_loss(features: Tensor, examples: LabelledRows) -> float:
    left_out = ClassModel(space_of(features), examples).left_out
    return -float((examples.counts.cpu().numpy() * left_out).sum())
