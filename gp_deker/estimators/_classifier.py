"""Calibrated classification of a table's rows, or of images."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted, check_random_state
from torch import Tensor
from typing_extensions import Self

from .._engine.policy import BY_SIZE_ALONE
from .._saved import Saved
from .._support.checks import check_choice, check_count
from .._support.lazy_kernels import diagonal, evaluate, lazy_matrix
from .._support.memory import require_memory
from .._support.precision import full_precision
from .._support.reporting import NO_BARS
from ..kernels import NTKernel
from ._architectures import ARCHITECTURES, default_architecture, kernel_named
from ._base import check_device, forget_fit, keeping_earlier_fit
from ._class_inputs import Inputs, Preparation, as_array, is_convolutional, read_inputs, takes_columns
from ._encoding import Encoding
from ._fitter import Fitter
from ._kernels import KernelLike, build_kernels, go_by_position
from ._labels import read_classes, read_labels
from ._model import OneHotGP
from ._one_hot import OneHotRegression, one_hot
from ._routes import check_subset, set_matrix_free
from ._table import Array

# Each chunk of test rows computes the training rows' own terms again.
_ROWS_IN_A_CHUNK = 2048
# In deciding whether the rows can support a lengthscale for each column, this many labels count as one numeric target.
_LABELS_FOR_A_NUMBER = 5


class InfiniteWidthClassifier(ClassifierMixin, Saved, BaseEstimator):
    """Gaussian process regression on one-hot labels, with probabilities calibrated by leave-one-out predictions.

    All classes share one kernel matrix and one eigendecomposition. ``X`` is a table, or an array of images with
    their channels first or last.

    :param kernel: A GPyTorch kernel, or a class or function that makes one from ``ard_num_dims``. It is copied.
        ``"patches"`` and the ten times slower ``"myrtle5"`` are convolutional NNGPs of whitened images. By default
        an NTK for a table, ``"myrtle5"`` for images of up to 16 x 16 pixels, and ``"patches"`` for larger ones.
    :param fit_kernel: Whether to fit the kernel's hyperparameters by marginal likelihood. ``"auto"`` does unless the
        kernel is convolutional, whose matrix is then computed once.
    :param subset_size: Hyperparameters are fitted on at most this many rows. Predictions use all.
    :param max_iter: The most iterations of that fit.
    :param device: Where torch computes. Inputs and results are NumPy arrays regardless.
    :param progress: Whether to show progress bars.
    :param random_state: Draws the subset.

    :ivar classes_: The labels, in the order of :meth:`predict_proba`'s columns.
    :ivar kernel_: The kernel that was used.
    :ivar left_out_proba_: Each training row's probabilities from all the other rows. They estimate the accuracy.
    :ivar n_iter_: The iterations of the kernel's fit.

    Example::

        from sklearn.datasets import load_digits

        digits = load_digits()
        classifier = InfiniteWidthClassifier().fit(digits.images[:50], digits.target[:50])
        probabilities = classifier.predict_proba(digits.images[50:60])
    """

    def __init__(
        self,
        kernel: KernelLike | Literal["patches", "myrtle5"] | None = None,
        *,
        fit_kernel: bool | Literal["auto"] = "auto",
        subset_size: int = 1000,
        max_iter: int = 200,
        device: str | torch.device = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kernel = kernel
        self.fit_kernel = fit_kernel
        self.subset_size = subset_size
        self.max_iter = max_iter
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the classifier. If that fails, an earlier fit is kept.

        :param X: A table, or an array of images.
        :param y: Labels of any one type.
        """
        with keeping_earlier_fit(self), torch.inference_mode(False), BY_SIZE_ALONE.on(), NO_BARS.on(not self.progress):
            forget_fit(self)
            inputs = read_inputs(self, X, reset=True)
            self.classes_, labels = read_classes(y)
            check_consistent_length(inputs[0].cells if isinstance(inputs, list) else inputs, labels)
            self._fit(inputs, torch.tensor(labels, device=check_device(self.device)))
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The most probable label of each row or image in ``X``."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probabilities for ``X``, as ``rows x classes``."""
        return np.exp(self.predict_log_proba(X))

    @torch.no_grad()
    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithms of :meth:`predict_proba`."""
        check_is_fitted(self)
        rows, parts = self._rows.new_tensor(self._prepare(read_inputs(self, X, reset=False))), []
        with BY_SIZE_ALONE.on(), NO_BARS.on(not self.progress), full_precision(rows.device):
            for chunk in rows.split(_ROWS_IN_A_CHUNK):
                prior_variance = diagonal(lazy_matrix(self.kernel_, chunk, chunk))
                parts.append(self._regression.log_probabilities(self._matrix(chunk), prior_variance))
        return np.concatenate(parts)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of the labels ``y`` that are predicted from ``X``, with each row's ``sample_weight`` if given."""
        check_is_fitted(self)
        return super().score(X, read_labels(y, self.classes_), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _fit(self, inputs: Inputs, labels: Tensor) -> None:
        if not isinstance(self.fit_kernel, bool | np.bool_) and self.fit_kernel != "auto":
            raise ValueError(f"Unknown fit_kernel={self.fit_kernel!r}. Choose from True, False or 'auto'.")
        subset_size, max_iter = check_count("subset_size", self.subset_size), check_count("max_iter", self.max_iter)
        rows = len(labels)
        require_memory(40 * rows**2, labels.device, f"Classifying with {rows} rows", "Fit on a sample of them.")
        kernel, self._preparation = self._choose_kernel(inputs, min(subset_size, rows) // _LABELS_FOR_A_NUMBER)
        is_fitted = not is_convolutional(kernel) if self.fit_kernel == "auto" else self.fit_kernel
        dtype = kernel.dtype if is_convolutional(kernel) and not is_fitted else torch.float64
        self.kernel_, self.n_iter_ = kernel.to(labels.device, dtype), 0
        self._rows = torch.tensor(self._prepare(inputs), dtype=dtype, device=labels.device)
        set_matrix_free(kernel, False)
        if is_fitted:
            subset = np.sort(check_random_state(self.random_state).permutation(rows)[:subset_size])
            check_subset([kernel], len(subset), labels.device)
            model = OneHotGP(kernel, self._rows[subset], one_hot(labels)[subset].T)
            preparation = self._preparation
            sources = preparation.sources if isinstance(preparation, Encoding) else np.arange(self._rows.size(-1))
            self.n_iter_ = Fitter(max_iter, self.progress, labels.device, sources, self.kernel is not None).run(model)
        kernel.eval()
        with torch.no_grad(), full_precision(labels.device):
            self._regression = OneHotRegression(self._matrix(self._rows), labels)
        self.left_out_proba_ = np.exp(self._regression.left_out)

    def _choose_kernel(self, inputs: Inputs, rows: int) -> tuple[Kernel, Encoding | Preparation]:
        is_table = isinstance(inputs, list)
        choice = partial(NTKernel, depth=2) if self.kernel is None and is_table else self.kernel
        if isinstance(choice, list | tuple):
            raise TypeError("kernel is a list, but all classes share one kernel. Pass one, or their sum.")
        if choice is not None and not isinstance(choice, str):
            (kernel,) = build_kernels(choice, rows, np.arange(self.n_features_in_))
            if not (isinstance(inputs, list) and takes_columns(kernel)):
                return kernel, Preparation.for_kernel(kernel, as_array(inputs))
            encoding = Encoding.of(inputs, by_position=go_by_position(choice, len(inputs)))
            return build_kernels(choice, rows, encoding.sources)[0], encoding
        if choice is not None:
            check_choice("kernel", choice, ARCHITECTURES, ", or a GPyTorch kernel")
        if isinstance(inputs, list):
            raise ValueError(f"kernel={choice!r} needs images. Pass X.reshape(-1, height, width), with any channels.")
        preparation = Preparation.whitening(inputs)
        shape = preparation.layout.shape
        return ScaleKernel(kernel_named(choice or default_architecture(shape), shape)).float(), preparation

    def _prepare(self, inputs: Inputs) -> Array:
        if not isinstance(self._preparation, Encoding):
            return self._preparation(inputs)
        if not isinstance(inputs, list):
            raise ValueError(f"X has {inputs.ndim} dimensions, but the classifier was fitted on a table. Pass a table.")
        return self._preparation(inputs)

    def _matrix(self, rows: Tensor) -> Tensor:
        """Between these rows and the training rows."""
        return evaluate(lazy_matrix(self.kernel_, rows, self._rows)).to_dense()
