"""The classifier on tables and on images, and the whitening of images."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, unfold

from gp_deker import DEKERKernel, EmpiricalNTKernel, NNGPKernel, NTKernel
from gp_deker._recursions.positions.recursion import SpatialRecursion
from gp_deker._solvers.ridge import FunctionSpace, WeightSpace, space_of
from gp_deker.activations import GaussianPair
from gp_deker.activations._exponential import NormalizedExp
from gp_deker.estimators import ImageWhitener, InfiniteWidthClassifier, _class_model
from gp_deker.estimators._architectures import kernel_named

from ..modules.support import SHAPE, mlp, pooling_net
from ..support import LargestTensor, dense

pytestmark = pytest.mark.usefixtures("float32")


def blobs(n=60):
    labels = np.arange(n) % 3
    return np.random.default_rng(0).normal(size=(n, 2)) + 4 * np.eye(3, 2)[labels], labels


def bars(n=24, shape=(6, 6, 3)):
    """Channels last. One class has a bright row somewhere in its noise, and the other a bright column."""
    rng, labels = np.random.default_rng(0), np.arange(n) % 2
    images = rng.integers(0, 30, (n, *shape), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image.swapaxes(0, label)[rng.integers(shape[label])] += 200
    return images, labels


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([InfiniteWidthClassifier(max_iter=3)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_scikit_learns_check_of_column_names():
    check_dataframe_column_names_consistency("InfiniteWidthClassifier", InfiniteWidthClassifier(fit_kernel=False))


def examples_of(labels, groups):
    shares = torch.eye(int(labels.max()) + 1).double()[labels]
    return _class_model.LabelledRows(shares, 0.5 + torch.rand(len(labels)).double(), groups, shares.mean(0))


def test_the_blend_is_the_best_one():
    labels, priors = torch.arange(200) % 3, np.array([*_class_model._FACTOR_STDS, *[_class_model._OFFSET_STD] * 3])
    examples = examples_of(labels, torch.arange(200))
    scores = examples.shares.unsqueeze(-1) + torch.randn(200, 3, 2).double()

    def loss(point):
        fit = log_softmax(scores.numpy() @ point[:2] + point[2:], axis=1)[np.arange(200), labels]
        start = np.r_[0, 1, np.log(examples.frequencies.numpy())]
        return np.square((point - start) / priors).sum() / 2 - examples.weights.numpy() @ fit

    expected = minimize(loss, np.zeros(5), method="Powell", tol=1e-12).x
    np.testing.assert_allclose(torch.cat(_class_model._blend(scores, examples)), expected, atol=1e-3)


def spaces(x):
    """Both for one kernel, with its matrix as they scale it."""
    gram = dense(NTKernel().double(), x).detach()
    correlations = gram / (gram.diag().outer(gram.diag())).sqrt()
    return (FunctionSpace(gram), WeightSpace(torch.linalg.cholesky(gram))), correlations / (1 - correlations.mean())


@pytest.mark.parametrize("space", [0, 1], ids=["function space", "weight space"])
def test_left_out_scores_are_those_of_a_fit_without_the_group(space):
    (x, labels), groups = map(torch.tensor, blobs(15)), torch.arange(15) // 2
    (both, gram), examples = spaces(x), examples_of(labels, groups)
    targets = examples.shares - examples.frequencies
    for noise, solution in zip(
        _class_model._NOISES[:3], _class_model._regressions(both[space], examples), strict=False
    ):
        noisy = gram + (noise / examples.weights).diag()
        for row in range(15):
            others = groups != groups[row]
            expected = torch.linalg.solve(noisy[others][:, others], gram[others, row]) @ targets[others]
            np.testing.assert_allclose(solution.left_out[row], expected, atol=1e-7)


def test_more_features_than_rows_predict_as_in_weight_space():
    features, new, labels = torch.randn(12, 30) + 1, torch.randn(5, 30).double(), torch.arange(12) % 3
    examples = examples_of(labels, torch.arange(12) // 2)
    models = [_class_model.ClassModel(kind(features), examples) for kind in (space_of, WeightSpace)]
    np.testing.assert_allclose(*(each.log_probabilities(new, new.square().sum(1)) for each in models), atol=1e-5)


def test_the_logistic_fit_is_the_mode_of_its_posterior():
    x, labels = map(torch.tensor, blobs(30))
    ((space, _), gram), examples = spaces(x / 4), examples_of(labels // 2, torch.arange(30))
    solution = list(itertools.islice(_class_model._logistic_fits(space, examples), 2))[-1]
    root = np.linalg.cholesky(_class_model._LOGIT_VARIANCES[1] * gram.numpy())

    def loss(whitened):
        logits = root @ whitened + np.log(1 / 2)
        return whitened @ whitened / 2 + examples.weights.numpy() @ np.logaddexp(
            0, np.where(labels // 2, -1, 1) * logits
        )

    np.testing.assert_allclose(gram @ solution.coefficients[:, 0], root @ minimize(loss, np.zeros(30)).x, atol=0.02)


def test_probabilities_approach_the_true_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 2))
    truth = expit(2 * np.sin(2 * x[:, 0]) + x[:, 1])
    classifier = InfiniteWidthClassifier(subset_size=300).fit(x[:1000], (rng.random(1600) < truth)[:1000])
    assert classifier.classes_.tolist() == [False, True]
    assert np.abs(classifier.predict_proba(x[1000:])[:, 1] - truth[1000:]).mean() < 0.05


@pytest.mark.parametrize("shape", [(64,), (8, 8)])
def test_confidence_matches_accuracy_on_digits(shape):
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels.reshape(-1, *shape), labels, train_size=300, random_state=0)
    classifier = InfiniteWidthClassifier().fit(x, y)
    probabilities = classifier.predict_proba(x_test)
    accuracy = np.mean(classifier.classes_[probabilities.argmax(1)] == y_test)
    assert accuracy > 0.94
    assert abs(probabilities.max(1).mean() - accuracy) < 0.03


@pytest.mark.parametrize(
    "kernel", [None, NNGPKernel, DEKERKernel(depth=float("inf")), RBFKernel(), NTKernel(matrix_free=True)]
)
def test_any_kernel_string_labels_and_a_class_with_one_example(kernel):
    x, labels = blobs()
    x, names = np.vstack([x, [-9, -9]]), np.array(["a", "b", "c", "rare"])[[*labels, 3]]
    classifier = InfiniteWidthClassifier(kernel).fit(pd.DataFrame(x, columns=["u", "v"]), pd.Categorical(names))
    new = pd.DataFrame([[4, 0], [0, 4], [0, 0], [-9, -9]], columns=["u", "v"])
    *common, last = classifier.predict(new)
    assert common == ["a", "b", "c"]
    assert last == "rare" or kernel is not None
    # A nearly linear kernel cannot single that example out, but any makes its class far likelier there.
    assert classifier.predict_proba(new)[3, 3] > 5 / len(x)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(classifier)).predict_proba(new), classifier.predict_proba(new)
    )


@pytest.mark.parametrize("x", [np.eye(3), np.ones((3, 2)), np.zeros((3, 5, 5))], ids=["distinct", "equal", "blank"])
def test_one_example_of_each_class_gives_finite_probabilities(x):
    probabilities = InfiniteWidthClassifier().fit(x, ["a", "b", "c"]).predict_proba(x)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (probabilities.diagonal() > 0.33).all()


@pytest.mark.parametrize("kernel", [None, "patches"])
def test_images_give_the_same_result_in_any_layout(kernel):
    (images, labels), state = bars(shape=(7, 6, 3)), torch.get_rng_state()
    results = []
    for x in (images, images.transpose(0, 3, 1, 2) / 255, images.tolist(), torch.tensor(images)):
        classifier = InfiniteWidthClassifier(kernel).fit(x[:16], labels[:16])
        results.append(pickle.loads(pickle.dumps(classifier)).predict_proba(x[16:]))
        np.testing.assert_allclose(results[-1], results[0], atol=1e-3)
    assert (results[0].argmax(1) == labels[16:]).all()
    assert torch.equal(state, torch.get_rng_state())


def test_the_kernel_networks_nonlinearity_has_its_stated_moment():
    one, two = torch.special.ndtri(torch.quasirandom.SobolEngine(2).draw(2**20).double()[1:].T)
    activation, pair = NormalizedExp(), GaussianPair(*torch.tensor([3.0, 0.5, 1.0 - 0.28]))
    sampled = (activation(3 * one) * activation(0.5 * (0.28 * one + 0.96 * two))).mean()
    assert sampled.item() == pytest.approx(activation.product(pair).item(), rel=0.02)


def test_the_default_kernel_for_images_against_features_of_every_patch():
    h = x = torch.randn(3, 2, 12, 10)
    for _ in range(3):
        patches = unfold(h.double(), 3, padding=1).mT.flatten(0, 1) * (2 / 9 / h.size(1)) ** 0.5
        lengths = patches.norm(dim=1).outer(patches.norm(dim=1))
        root = torch.linalg.cholesky(lengths * (2 * (patches @ patches.T / lengths - 1)).exp())
        h = root.view(3, *h.shape[2:], -1).movedim(-1, 1) * len(root) ** 0.5
        h = avg_pool2d(h, 4, 2, padding=1, ceil_mode=True)
    features = adaptive_avg_pool2d(h, 2).flatten(1)
    expected = 2 * features @ features.T / features.size(1)
    torch.testing.assert_close(
        dense(kernel_named("ckn", x.shape[1:]), x.flatten(1)), expected.float(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("shape", [(1, 200), (96, 130)])
def test_large_images_keep_their_finest_texture(shape):
    labels, noise = np.arange(60) % 2, np.random.default_rng(0).normal(size=(60, *shape))
    images = noise + (2 * labels - 1)[:, None, None] * np.roll(noise, 1, 2)
    assert InfiniteWidthClassifier().fit(images[:30], labels[:30]).score(images[30:], labels[30:]) > 0.9


def test_a_convolutional_kernel_is_computed_once_on_standardised_channels(monkeypatch):
    calls, rows = [], SpatialRecursion.rows
    monkeypatch.setattr(SpatialRecursion, "rows", lambda self, x, values: [calls.append(x), rows(self, x, values)][1])
    (images, labels), kernel = bars(shape=(4, 4, 2)), NNGPKernel.from_module(pooling_net(), SHAPE)
    images = images.transpose(0, 3, 1, 2)
    expected = (images - images.mean((0, 2, 3), keepdims=True)) / images.std((0, 2, 3), keepdims=True)
    for x in (images, images.transpose(0, 2, 3, 1), images.reshape(24, -1)):
        assert InfiniteWidthClassifier(kernel).fit(x, labels).n_iter_ == 0
        np.testing.assert_allclose(calls.pop(), expected.reshape(24, -1), atol=1e-6)
        assert not calls
    assert InfiniteWidthClassifier(kernel, fit_kernel=True).fit(images, labels).n_iter_ > 0


def test_a_trained_network_gets_its_inputs_unchanged():
    images, labels = bars(shape=SHAPE)
    classifier = InfiniteWidthClassifier(EmpiricalNTKernel(mlp(), SHAPE)).fit(images / 255, labels)
    np.testing.assert_array_equal(classifier._rows, images.reshape(24, -1) / 255)


def test_bad_input_is_named_and_keeps_the_earlier_fit():
    (x, y), (images, labels) = blobs(12), bars(12)
    classifier = InfiniteWidthClassifier(fit_kernel=False).fit(x, y)
    before, of_images = classifier.predict_proba(x), InfiniteWidthClassifier().fit(images, labels)
    convolutional = InfiniteWidthClassifier(NNGPKernel.from_module(pooling_net(), SHAPE))
    for message, call in [
        ("Column 1 of X holds 'red'", lambda: classifier.predict([[0.5, "red"]])),
        ("Column 1 of X holds inf", lambda: classifier.fit(abs(x) * [1, np.inf], y)),
        ("missing.*row 11", lambda: classifier.fit(x, ["a", "b"] * 5 + ["a", None])),
        ("missing.*row 11", lambda: classifier.fit(x, pd.array(["a", "b"] * 5 + ["a", None], dtype="string"))),
        ("mixes text and numbers", lambda: classifier.fit(x, np.array(["a", 1] * 6, dtype=object))),
        ("one class", lambda: classifier.fit(x, np.zeros(12))),
        ("continuous", lambda: classifier.fit(x, x[:, 0])),
        ("NaN", lambda: classifier.fit(images * np.nan, labels)),
        ("where the channels are", lambda: classifier.fit(np.zeros((12, 3, 8, 3)), labels)),
        ("needs images", lambda: InfiniteWidthClassifier("patches").fit(x, y)),
        ("Did you mean 'myrtle5'", lambda: InfiniteWidthClassifier("Myrtle-5").fit(images, labels)),
        ("fit_kernel", lambda: InfiniteWidthClassifier(fit_kernel="no").fit(x, y)),
        ("one kernel", lambda: InfiniteWidthClassifier([NNGPKernel, NTKernel]).fit(x, y)),
        (r"\(6, 6, 3\).*input_shape=\(2, 4, 4\)", lambda: convolutional.fit(images, labels)),
        (r"\(5, 6, 3\).*in fit.*\(6, 6, 3\)", lambda: of_images.predict(images[:, :5])),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    np.testing.assert_array_equal(classifier.predict_proba(x), before)


def test_whitening_evens_out_the_spectrum_of_new_images():
    rng = np.random.default_rng(0)
    images = gaussian_filter(rng.normal(size=(3000, 8, 8, 2)), (0, 0.7, 0.7, 0)) @ [[1, 0.8], [0, 0.6]]
    whitener = ImageWhitener(regularization=1e-6).fit(images[:2000])
    white = whitener.transform(images[2000:])
    # Each image's own mean is removed, which empties one direction of the lowest frequency.
    spectra = dctn(white, axes=(1, 2), norm="ortho").reshape(1000, 64, 2)[:, 1:]
    np.testing.assert_allclose(np.einsum("nfc,nfd->fcd", spectra, spectra) / 1000, [np.eye(2)] * 63, atol=0.22)
    np.testing.assert_allclose(whitener.transform(5 * images[2000:2001] + 3), white[:1], atol=1e-9)
    assert not whitener.transform(np.full((1, 8, 8, 2), 7)).any()


def test_the_whitener_in_a_pipeline_with_ones_own_network():
    (images, labels), kernel = (
        bars(60, (8, 8, 2)),
        NNGPKernel.from_module(pooling_net(), (2, 8, 8), weight_variance=2),
    )
    pipeline = make_pipeline(ImageWhitener(), InfiniteWidthClassifier(kernel)).fit(images[:40], labels[:40])
    assert pipeline.score(images[40:], labels[40:]) == 1


@pytest.mark.parametrize("labels", [np.arange(5000), np.arange(5000).astype(str), np.arange(5000) / 7])
def test_a_label_for_each_row_points_to_the_regressor(labels):
    with pytest.raises(ValueError, match=r"5000 different values.*InfiniteWidthRegressor"):
        InfiniteWidthClassifier().fit(blobs(5000)[0], labels)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_many_classes_share_one_matrix():
    with LargestTensor() as largest:
        InfiniteWidthClassifier(max_iter=2).fit(blobs(200)[0], np.arange(200) // 2)
    assert largest.size < 10 * 200**2
