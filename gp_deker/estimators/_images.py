"""Arrays of images in either layout, and the two ways to scale them that treat all positions alike."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.fft import dctn, idctn
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted
from typing_extensions import Self

from .._saved import Saved, saved_as
from .._support.checks import check_number
from .._support.threads import GLOBAL_STATE_LOCK
from ._standardizer import Standardizer
from ._table import Array

# Grey, with or without transparency, or colour.
_MOST_CHANNELS = 4


def read_images(images: Any, dtype: Any = np.float64) -> Array:
    with GLOBAL_STATE_LOCK:
        return check_array(images, dtype=dtype, allow_nd=True, input_name="X")


def are_images(inputs: Any) -> bool:
    """Whether each input has more than one dimension. A table, however ragged, has not."""
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
    return len(getattr(inputs, "shape", ())) > 2 or np.asarray(first, dtype=object).ndim > 1


@saved_as("image layout")
@dataclass(frozen=True)
class ImageLayout:
    """The shape of one of a user's images, and the shape that torch takes it in, with the channels first."""

    given: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def guessed(cls, given: tuple[int, ...]) -> "ImageLayout":
        if len(given) == 2:
            return cls(given, (1, *given))
        if len(given) != 3 or (given[0] <= _MOST_CHANNELS) == (given[2] <= _MOST_CHANNELS):
            raise ValueError(
                f"Cannot tell where the channels are in inputs of shape {given}. Pass n x height x width images with "
                f"up to {_MOST_CHANNELS} channels first or last, or use a kernel from from_module, which has a shape."
            )
        return cls(given, given if given[0] <= _MOST_CHANNELS else (given[2], *given[:2]))

    @classmethod
    def of(cls, given: tuple[int, ...], shape: tuple[int, ...]) -> "ImageLayout":
        """For a kernel that takes this shape."""
        without_ones = [tuple(size for size in each if size > 1) for each in (given, shape)]
        is_flattened = 1 in (len(given), len(shape)) and math.prod(given) == math.prod(shape)
        if not (is_flattened or given == (*shape[1:], shape[0]) or without_ones[0] == without_ones[1]):
            raise ValueError(
                f"X holds inputs of shape {given}, but the kernel has input_shape={shape}. Pass that shape, or the "
                "same with the channels last, or each input flattened to a row."
            )
        return cls(given, shape)

    @property
    def _has_channels_last(self) -> bool:
        return self.given != self.shape and self.given == (*self.shape[1:], self.shape[0])

    def for_torch(self, images: Array) -> Array:
        if images.shape[1:] != self.given:
            raise ValueError(
                f"X holds inputs of shape {images.shape[1:]}, but those in fit had the shape {self.given}."
            )
        return np.moveaxis(images, -1, 1) if self._has_channels_last else images.reshape(-1, *self.shape)

    def as_given(self, images: Array) -> Array:
        return np.moveaxis(images, 1, -1) if self._has_channels_last else images.reshape(-1, *self.given)


@saved_as("channel scaling")
@dataclass(frozen=True)
class ChannelStandardizer:
    """One centre and one scale for each channel, since a convolution compares one position with another."""

    #: ``None`` takes all numbers for one channel.
    axis: int | None
    columns: Standardizer

    @classmethod
    def of(cls, images: Array, axis: int | None) -> "ChannelStandardizer":
        pixels = (
            images.reshape(-1, 1) if axis is None else np.moveaxis(images, axis, -1).reshape(-1, images.shape[axis])
        )
        return cls(axis, Standardizer.of(pixels))

    def __call__(self, images: Array) -> Array:
        axis = -1 if self.axis is None else self.axis
        return np.moveaxis(self.columns(np.moveaxis(images, axis, -1)), -1, axis)


class ImageWhitener(TransformerMixin, Saved, BaseEstimator):
    """Standardises each image, and then evens out the training images' power over frequencies and channels.

    It is ZCA whitening with one small covariance matrix for each frequency of the cosine transform. Unlike the pixels'
    whole covariance, those can be estimated from a hundred images. Images are ``n x height x width``, with up to four
    channels after the first dimension or at the end, and keep their layout.

    :param regularization: What is added to the power at each frequency, as a fraction of the mean power.

    Example::

        images = torch.rand(100, 8, 8, 3).numpy()
        whitener = ImageWhitener().fit(images[:80])
        whitened = whitener.transform(images[80:])
    """

    def __init__(self, regularization: float = 0.1) -> None:
        self.regularization = regularization

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Measure the power of the images ``X``. ``y`` is ignored."""
        images = read_images(X)
        return self._fit(images, ImageLayout.guessed(images.shape[1:]))

    def _fit(self, images: Array, layout: ImageLayout) -> Self:
        regularization = check_number("regularization", self.regularization, allow_zero=False)
        spectra = _spectra(layout.for_torch(images))
        power, directions = np.linalg.eigh(np.einsum("nchw,ndhw->hwcd", spectra, spectra) / len(images))
        gain = (power.clip(0) + regularization * (power.mean() or 1.0)) ** -0.5
        self._layout, self.filter_ = layout, directions * gain[..., None, :] @ directions.swapaxes(-1, -2)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Whiten images ``X`` of the shape that :meth:`fit` saw."""
        check_is_fitted(self)
        spectra = _spectra(self._layout.for_torch(read_images(X)))
        return self._layout.as_given(
            idctn(np.einsum("hwcd,ndhw->nchw", self.filter_, spectra), axes=(2, 3), norm="ortho")
        )


def _spectra(images: Array) -> Array:
    """Of each image with the mean 0 and the variance 1. A blank one becomes 0."""
    pixels = images.reshape(len(images), -1).T
    return dctn(Standardizer.of(pixels)(pixels).T.reshape(images.shape), axes=(2, 3), norm="ortho")
