"""From a classifier's table or images to the rows that its kernel takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpytorch.kernels import Kernel
from sklearn.base import BaseEstimator

from ..kernels import EmpiricalNTKernel
from ..kernels._module import ModuleKernel
from ._images import ChannelStandardizer, ImageWhitener, Layout, are_images, read_images
from ._table import Array, Standardizer, is_wide, read_features


def read_inputs(estimator: BaseEstimator, inputs: Any, *, reset: bool) -> Array:
    if not are_images(inputs):
        return read_features(estimator, inputs, reset=reset)
    images = read_images(inputs)
    if reset:
        vars(estimator).pop("feature_names_in_", None)
        estimator.n_features_in_ = math.prod(images.shape[1:])
    return images


def is_convolutional(kernel: Kernel) -> bool:
    """Whether any part of it reads positions."""
    parts = (part for part in kernel.modules() if isinstance(part, ModuleKernel))
    return any(node.grid != (1, 1) for part in parts for node in part._description.nodes)


@dataclass(frozen=True)
class Preparation:
    layout: Layout
    #: ``None`` leaves the inputs as they are.
    scaling: Callable[[Array], Array] | None

    @classmethod
    def whitening(cls, images: Array) -> "Preparation":
        layout = Layout.guessed(images.shape[1:])
        return cls(layout, ImageWhitener()._fit(layout.for_torch(images), Layout(layout.shape, layout.shape)).transform)

    @classmethod
    def for_kernel(cls, kernel: Kernel, x: Array) -> "Preparation":
        given = x.shape[1:]
        for part in kernel.modules():
            if isinstance(part, EmpiricalNTKernel):
                # A network has to get its inputs as they were when it was trained.
                return cls(Layout.of(given, part.input_shape or (math.prod(given),)), None)
            if isinstance(part, ModuleKernel) and part.active_dims is None and (x.ndim > 2 or is_convolutional(part)):
                layout = Layout.of(given, part.input_shape)
                axis = 1 + part._description.channel_axis if len(layout.shape) > 1 else None
                return cls(layout, ChannelStandardizer.of(layout.for_torch(x), axis))
        if x.ndim > 2 or is_convolutional(kernel):
            return cls(Layout(given, given), ChannelStandardizer.of(x, None))
        # Around their mean the rows sum to zero. In a wide table each label would then follow from the others.
        return cls(Layout(given, given), Standardizer.of(x, by_median=is_wide(*x.shape)))

    def __call__(self, x: Array) -> Array:
        x = self.layout.for_torch(x)
        return (x if self.scaling is None else self.scaling(x)).reshape(len(x), -1)
