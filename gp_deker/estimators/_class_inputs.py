"""From a classifier's table or images to the rows that its kernel takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gpytorch.kernels import Kernel
from sklearn.base import BaseEstimator

from .._saved import saved_as
from .._support.memory import rows_at_a_time
from ..kernels._finite_width import FiniteWidthKernel
from ..kernels._network import NetworkKernel
from ._cells import as_numbers
from ._images import ChannelStandardizer, ImageLayout, ImageWhitener, are_images, read_images
from ._table import Array, Column, read_table

#: Images, or a table's columns.
Inputs: TypeAlias = Array | list[Column]

# Enough images to measure their scale or their spectrum.
_SAMPLE_SIZE = 4096


def read_inputs(estimator: BaseEstimator, inputs: Any, *, reset: bool) -> Inputs:
    if not are_images(inputs):
        return read_table(estimator, inputs, reset=reset)
    # As floats, a set of bytes would take eight times the memory.
    images = read_images(inputs, "numeric")
    if reset:
        vars(estimator).pop("feature_names_in_", None)
        estimator.n_features_in_ = math.prod(images.shape[1:])
    return images


def select(inputs: Inputs, rows: np.ndarray) -> Inputs:
    if rows.all():
        return inputs
    return [column.select(rows) for column in inputs] if isinstance(inputs, list) else inputs[rows]


def as_array(inputs: Inputs) -> Array:
    """A table's cells as they are, for a kernel that takes them as pixels or as a network's inputs."""
    if not isinstance(inputs, list):
        return inputs
    return read_images(np.column_stack([as_numbers(column, "number") for column in inputs]))


def takes_columns(kernel: Kernel) -> bool:
    """Whether a table is encoded and standardised for it."""
    return not (is_convolutional(kernel) or any(map(_runs_users_code, kernel.modules())))


def is_convolutional(kernel: Kernel) -> bool:
    """Whether any part of it reads positions."""
    return any(isinstance(part, NetworkKernel) and part._description.has_positions for part in kernel.modules())


def _runs_users_code(part: object) -> bool:
    """Such a kernel has to get its inputs as the module would: they may be tokens, or the module may be trained."""
    return isinstance(part, FiniteWidthKernel) or (isinstance(part, NetworkKernel) and part._preprocessing is not None)


@saved_as("preparation")
@dataclass(frozen=True)
class Preparation:
    layout: ImageLayout
    #: ``None`` leaves the inputs as they are.
    scaling: Callable[[Array], Array] | None

    @classmethod
    def whitening(cls, images: Array) -> "Preparation":
        layout, images = ImageLayout.guessed(images.shape[1:]), _sample(images)
        return cls(
            layout, ImageWhitener()._fit(layout.for_torch(images), ImageLayout(layout.shape, layout.shape)).transform
        )

    @classmethod
    def for_kernel(cls, kernel: Kernel, x: Array) -> "Preparation":
        given, x = x.shape[1:], _sample(x)
        for part in kernel.modules():
            if _runs_users_code(part):
                return cls(ImageLayout.of(given, part.input_shape or (math.prod(given),)), None)
            if isinstance(part, NetworkKernel) and part.input_shape is not None and part.active_dims is None:
                layout = ImageLayout.of(given, part.input_shape)
                axis = 1 + part._description.channel_axis if len(layout.shape) > 1 else None
                return cls(layout, ChannelStandardizer.of(layout.for_torch(x), axis))
        return cls(ImageLayout(given, given), ChannelStandardizer.of(x, None))

    def __call__(self, inputs: Array) -> Array:
        x = self.layout.for_torch(inputs.astype(float))
        return (x if self.scaling is None else self.scaling(x)).reshape(len(x), -1)


def _sample(images: Array) -> Array:
    return images[:: math.ceil(len(images) / rows_at_a_time(_SAMPLE_SIZE, images[0].size))].astype(float)
