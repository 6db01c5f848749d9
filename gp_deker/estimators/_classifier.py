"""Calibrated classification of a table's rows, or of images."""

from functools import cached_property, partial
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
from .._solvers.ridge import FunctionSpace, space_of
from .._support.checks import check_choice, check_count
from .._support.lazy_kernels import diagonal, evaluate
from .._support.precision import full_precision
from .._support.reporting import NO_BARS
from ..kernels._explicit_features import Reader
from ..kernels._fixed_side import FixedSide
from ._architectures import Architecture, kernel_named
from ._base import check_device, fitting, named_relevances
from ._class_features import ClassPlan, ClassRoute, fit_features, route_for
from ._class_inputs import Inputs, Preparation, as_array, is_convolutional, read_inputs, select, takes_columns
from ._class_model import ClassModel, LabelledRows
from ._encoding import TableEncoding
from ._features import features_of
from ._hyperparameters import KernelFit, Settings, draw_subset
from ._kernels import DEFAULT_KERNELS, KernelLike, build_kernels, detail_for, kernels_for, relevances
from ._labels import read_classes, read_labels
from ._memory import Memory, digests_of
from ._routes import check_subset, set_matrix_free
from ._rows import DistinctRows, Measurements, Noise, Observed
from ._table import Array, Places, read_groups, read_weights

# Each chunk of test rows computes the training rows' own terms again.
_ROWS_IN_A_CHUNK = 2048
# Labels that follow a rule exactly would send the noise to zero, and the kernel's fit would chase that alone.
_LEAST_NOISE = 0.01


class InfiniteWidthClassifier(ClassifierMixin, Saved, BaseEstimator):
    """Gaussian process classification, with probabilities calibrated by leave-one-out predictions.

    All classes share one kernel. ``X`` is a table, or an array of images with their channels first or last.

    :param kernel: A GPyTorch kernel, or a class or function that makes one from ``ard_num_dims``. It is copied.
        ``"ckn"``, ``"myrtle5"`` and ``"patches"`` are convolutional NNGPs of whitened images. By default an NNGP for a
        table, and ``"ckn"`` for images.
    :param fit_kernel: Whether to fit the kernel's hyperparameters by marginal likelihood. ``"auto"`` does unless the
        kernel is convolutional, whose matrix is then computed once.
    :param route: ``"exact"``, or ``"features"`` for time linear in the rows. ``"auto"`` goes by size.
    :param rank: The number of those features. By default 4096 for a convolutional kernel, and otherwise 1024.
    :param subset_size: Hyperparameters are fitted on at most this many rows. Predictions use all.
    :param max_iter: The most iterations of that fit.
    :param device: Where torch computes. Inputs and results are NumPy arrays regardless.
    :param progress: Whether to show progress bars.
    :param random_state: Draws the subset, and the features' landmarks.

    :ivar classes_: The labels, in the order of :meth:`predict_proba`'s columns.
    :ivar route_: The route taken.
    :ivar kernel_: The kernel that was used.
    :ivar left_out_proba_: Each training row's probabilities without its group or copies. They estimate the accuracy.
    :ivar relevances_: For a table, each column's fraction of the inverse lengthscales, by name.
    :ivar n_iter_: The iterations of the kernel's fit.

    Example::

        from sklearn.datasets import load_digits

        digits = load_digits()
        classifier = InfiniteWidthClassifier().fit(digits.images[:50], digits.target[:50])
        probabilities = classifier.predict_proba(digits.images[50:60])
    """

    def __init__(
        self,
        kernel: KernelLike | Architecture | None = None,
        *,
        fit_kernel: bool | Literal["auto"] = "auto",
        route: ClassRoute = "auto",
        rank: int | None = None,
        subset_size: int = 3000,
        max_iter: int = 200,
        device: str | torch.device = "cpu",
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kernel = kernel
        self.fit_kernel = fit_kernel
        self.route = route
        self.rank = rank
        self.subset_size = subset_size
        self.max_iter = max_iter
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the classifier. If that fails, an earlier fit is kept.

        :param X: A table, or an array of images.
        :param y: Labels of any one type.
        :param sample_weight: A row of weight w counts as w copies of it would.
        :param groups: For each row, a name such as its patient's. Predictions are then for new groups.
        """
        with fitting(self):
            inputs, labels = read_inputs(self, X, reset=True), read_labels(y)
            check_consistent_length(inputs[0].cells if isinstance(inputs, list) else inputs, labels)
            kept = (weights := read_weights(sample_weight, len(labels))) > 0
            self.classes_, numbers = read_classes(labels[kept])
            with full_precision(check_device(self.device)):
                left_out = self._fit(select(inputs, kept), numbers, weights[kept], read_groups(groups, kept))
            self.left_out_proba_ = np.empty((len(labels), len(self.classes_)))
            self.left_out_proba_[kept] = np.exp(left_out)
            if not kept.all():
                self.left_out_proba_[~kept] = np.exp(self._predict(select(inputs, ~kept)))
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The most probable label of each row or image in ``X``."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probabilities for ``X``, as ``rows x classes``."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """The logarithms of :meth:`predict_proba`."""
        check_is_fitted(self)
        return self._predict(read_inputs(self, X, reset=False))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of the labels ``y`` that are predicted from ``X``, with each row's ``sample_weight`` if given."""
        check_is_fitted(self)
        return super().score(X, read_labels(y, self.classes_), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _fit(self, inputs: Inputs, labels: Places, weights: Array, groups: Places | None) -> Array:
        """Returns the left-out log probabilities."""
        if not isinstance(self.fit_kernel, bool | np.bool_) and self.fit_kernel != "auto":
            raise ValueError(f"Unknown fit_kernel={self.fit_kernel!r}. Choose from True, False or 'auto'.")
        for name in ("subset_size", "max_iter"):
            check_count(name, getattr(self, name))
        device, random = check_device(self.device), check_random_state(self.random_state)
        route = route_for(self.route, self.kernel, inputs, device)
        kernel, self._preparation = self._choose_kernel(inputs, labels)
        is_fitted = not is_convolutional(kernel) if self.fit_kernel == "auto" else self.fit_kernel

        digests = digests_of(cells := self._read(inputs))
        if encoding := self._encoding:
            x, even = self._features(cells), encoding.even_features
        else:
            # Images are only told apart, which their digests do in less room.
            x, even = np.unique(digests, return_inverse=True)[1][:, None].astype(float), None
        measured = Measurements.of(x, Observed(labels.astype(float), weights, np.zeros(len(labels)), groups), even)
        of_table, one_hot = measured.rows[measured.of_table], np.eye(len(self.classes_))[measured.y.astype(int)]
        first, frequencies = np.unique(of_table, return_index=True)[1], np.average(one_hot, 0, measured.weights)
        rows = measured.merged((one_hot - frequencies) / np.sqrt(np.mean(frequencies * (1 - frequencies))))
        self.route_, rank = plan = ClassPlan.of(route, self.rank, kernel, len(first), device)
        keeps_dtype = is_convolutional(kernel) and not (is_fitted or plan.needs_float64)
        self.kernel_ = kernel.to(device, kernel.dtype if keeps_dtype else torch.float64)

        self.n_iter_, read = 0, partial(self._batch, cells, first)
        noise = self._fit_kernel(rows, read, random) if is_fitted else Noise(own=1.0, shared=0.0)
        if encoding:
            self.relevances_ = named_relevances(self, encoding, relevances(kernel, x.shape[1]))
        set_matrix_free(kernel.eval(), False)
        labelled = measured.merged(one_hot).y, noise.total / rows.noises(noise), rows.groups, frequencies
        examples = LabelledRows(*(torch.tensor(each, device=device) for each in labelled))
        with torch.no_grad():
            if self.route_ == "exact":
                self._cells, self._keeps_features = cells[first], False
                gram = self._covariances(self._rows, with_prior=False).cross
                self._model = ClassModel(FunctionSpace(evaluate(gram).to_dense()), examples)
            else:
                self._map, features = fit_features(kernel, read, examples, random.permutation(len(first)), rank)
                self._model = ClassModel(space_of(features), examples)
        distinct, left_out = [digests[each] for each in first], self._model.left_out
        self._memory = Memory.of(measured, distinct, np.exp(left_out)) if groups is None else None
        return left_out[of_table]

    def _fit_kernel(self, rows: DistinctRows, read: Reader, random: np.random.RandomState) -> Noise:
        subset = np.sort(draw_subset(rows.groups, self.subset_size, random))
        check_subset([self.kernel_], len(subset), device := self.kernel_.raw_outputscale.device)
        sample = rows.select(subset)._replace(x=read(torch.from_numpy(subset)).cpu().numpy())
        parts = self._encoding.part_of_each_feature if self._encoding else np.arange(sample.x.shape[1])
        model = KernelFit(self.kernel_, Settings(self.max_iter, self.progress, device, parts, _LEAST_NOISE))
        model.fit(sample, np.arange(len(subset)))
        self.n_iter_ = model.iterations
        return model.noise

    @property
    def _encoding(self) -> TableEncoding | None:
        return self._preparation if isinstance(self._preparation, TableEncoding) else None

    @torch.no_grad()
    def _predict(self, inputs: Inputs) -> Array:
        cells, parts = self._read(inputs), []
        read = partial(self._batch, cells, np.arange(len(cells)))
        with BY_SIZE_ALONE.on(), NO_BARS.on(not self.progress), full_precision(self.kernel_.raw_outputscale.device):
            for places in torch.arange(len(cells), device="cpu").split(_ROWS_IN_A_CHUNK):
                if self.route_ == "exact":
                    lazy, prior = self._covariances(read(places), with_prior=True)
                    cross, prior_variance = evaluate(lazy).to_dense(), diagonal(prior)
                else:
                    prior_variance = (cross := self._map(read, places).double()).square().sum(1)
                parts.append(self._model.log_probabilities(cross, prior_variance))
        predicted = np.concatenate(parts)
        return predicted if self._memory is None else self._memory.recall(cells, predicted)

    @cached_property
    def _rows(self) -> Tensor:
        """The training rows' features, which take many times the room of their cells."""
        features = self._cells if self._keeps_features else self._features(self._cells)
        return self.kernel_.raw_outputscale.new_tensor(features)

    @cached_property
    def _covariances(self) -> FixedSide:
        return FixedSide(self.kernel_, self._rows)

    def _batch(self, cells: Array, rows: Places, places: Tensor) -> Tensor:
        return self.kernel_.raw_outputscale.new_tensor(self._features(cells[rows[places.numpy()]]))

    def _features(self, cells: Array) -> Array:
        preparation = self._preparation
        return features_of(preparation.parts, cells) if isinstance(preparation, TableEncoding) else preparation(cells)

    def _choose_kernel(self, inputs: Inputs, labels: Places) -> tuple[Kernel, TableEncoding | Preparation]:
        default: Any = DEFAULT_KERNELS[0] if isinstance(inputs, list) else "ckn"
        choice = default if self.kernel is None else self.kernel
        if isinstance(choice, list | tuple):
            raise TypeError("kernel is a list, but all classes share one kernel. Pass one, or their sum.")
        if not isinstance(choice, str):
            (kernel,) = build_kernels(choice, None)
            if not (isinstance(inputs, list) and takes_columns(kernel)):
                return kernel, Preparation.for_kernel(kernel, as_array(inputs))
            encoding = TableEncoding.of(inputs, detail_for(choice, len(inputs)), labels)
            return kernels_for(choice, encoding)[0], encoding
        check_choice("kernel", choice, Architecture, ", or a GPyTorch kernel")
        if isinstance(inputs, list):
            raise ValueError(f"kernel={choice!r} needs images. Pass X.reshape(-1, height, width), with any channels.")
        preparation = Preparation.whitening(inputs)
        return ScaleKernel(kernel_named(choice, preparation.layout.shape)).float(), preparation

    def _read(self, inputs: Inputs) -> Array:
        if not isinstance(self._preparation, TableEncoding):
            return as_array(inputs)
        if not isinstance(inputs, list):
            raise ValueError(f"X has {inputs.ndim} dimensions, but the classifier was fitted on a table. Pass a table.")
        return self._preparation.cells(inputs)
