"""What was saved at commits 9935424 and a5916a1 loads, and gives the values that it gave there."""

import copy
import io
import json
import lzma
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from botorch.sampling.pathwise import gen_kernel_features

from gp_deker import DEKERKernel, NTKernel, _saved
from gp_deker._solvers.posterior import CholeskyPosterior
from gp_deker.activations import LeakyReLU

from ..support import OLDER_GPYTORCH, ROOT, assert_matches, dense
from . import drawn_cases, later_cases, table_cases
from .cases import TEST, as_arrays
from .later_cases import MODULES

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning", "ignore:Elementwise.*accurate only"
)
FOLDER = Path(__file__).parent
CASES = later_cases.CASES | drawn_cases.CASES | table_cases.CASES
FILES = {
    "first": "objects_format_1",
    "second": "objects_a5916a1",
    "format 2": "regressors_format_2",
    "misread": "misread_a5916a1",
    "format 4": "objects_format_4",
    "tables": "estimators_format_4",
}
SAVED = {
    (release, name): entry
    for release, file in FILES.items()
    for name, entry in pickle.loads(lzma.decompress((FOLDER / f"{file}.pickle.xz").read_bytes())).items()
}
WITH_REPEATS, NEW_ROWS = ("regressor, repeats", "regressor, matrix-free", "regressor, sparse"), [0, 1, 2, 3, 5]


def assert_as_saved(release, name, loaded):
    case = CASES[name]
    for actual, expected in zip(as_arrays(case.read(loaded)), SAVED[release, name]["values"], strict=True):
        if release != "second" and name.startswith("regressor") and len(actual) == len(TEST):
            # What is predicted at a training row that has repeats is no longer the same.
            rows = np.ix_(*[NEW_ROWS if name in WITH_REPEATS else range(len(TEST))] * actual.ndim)
            actual, expected = actual[rows], expected[rows]
        if name == "model, inducing points" and actual.ndim == 2 and OLDER_GPYTORCH:
            # GPyTorch itself then had other covariances between test points.
            actual, expected = actual.diagonal(), expected.diagonal()
        assert_matches(torch.tensor(actual), expected, case.tolerance)


class NotingNames(pickle.Unpickler):
    """Notes the package's classes and functions that a pickle names."""

    def __init__(self, saved):
        super().__init__(io.BytesIO(saved))
        self.names = set()

    def find_class(self, module, name):
        self.names |= {f"{module}.{name}"} if module.startswith("gp_deker") else set()
        return super().find_class(module, name)


def private_names(saved):
    (unpickler := NotingNames(saved)).load()
    return {name for name in unpickler.names if "._" in name}


@pytest.mark.parametrize(("release", "name"), SAVED)
def test_a_pickle_loads_and_can_be_saved_again(release, name):
    assert_as_saved(release, name, pickle.loads(SAVED[release, name]["pickle"]))
    again = pickle.dumps(pickle.loads(SAVED[release, name]["pickle"]))
    assert_as_saved(release, name, pickle.loads(again))
    if not ("operator" in name or name.startswith(("model, matrix-free", "features"))):
        assert private_names(again) <= {"gp_deker._saved.load"}


@pytest.mark.parametrize(("release", "name"), [key for key, entry in SAVED.items() if entry["state_dict"] is not None])
def test_a_state_dict_loads(release, name):
    module, state = CASES[name].build(), SAVED[release, name]["state_dict"]
    if OLDER_GPYTORCH:
        # It has other names for the buffers of its own priors.
        state = {key.replace("_buffered_", "_transformed_"): value for key, value in state.items()}
    module.load_state_dict(state)
    assert_as_saved(release, name, module)


@pytest.mark.parametrize("name", CASES)
def test_a_new_pickle_names_nothing_private_but_the_loader(name):
    case = CASES[name]
    case.use(built := case.build())
    saved = pickle.dumps(built)
    # BoTorch's wrapper of random features exists only once BoTorch is imported.
    assert private_names(saved) - {"gp_deker.botorch._KernelFeatures"} <= {"gp_deker._saved.load"}
    for actual, expected in zip(*(as_arrays(case.read(each)) for each in (pickle.loads(saved), built)), strict=True):
        assert_matches(torch.tensor(actual), expected, case.tolerance)


def test_a_module_that_was_misread_has_other_values_until_its_state_is_loaded():
    kernel, saved = CASES["misread ntk"].build(), SAVED["misread", "misread ntk"]
    kernel.load_state_dict({key: t for key, t in saved["state_dict"].items() if key != "_extra_state"}, strict=False)
    assert dense(kernel, TEST).max() > 2 * saved["values"][0].max()


def test_the_files_hold_every_class_that_can_be_saved():
    laplace = lzma.decompress((FOLDER / "laplace_format_4.pickle.xz").read_bytes())
    pickles = [laplace, *(entry["pickle"] for entry in SAVED.values())]
    kinds = {type(each) for saved in pickles for each in objects_in(pickle.loads(saved))}
    assert set(_saved.KINDS.values()) - kinds == set()


def objects_in(value):
    found = []

    class Noting(pickle.Pickler):
        def reducer_override(self, each):
            found.append(each)
            return NotImplemented

    Noting(io.BytesIO()).dump(value)
    return found


def test_the_features_of_a_tangent_kernel_can_be_pickled():
    features = gen_kernel_features(NTKernel(2), 3, 8)
    assert torch.equal(pickle.loads(pickle.dumps(features))(TEST), features(TEST))


@pytest.mark.parametrize("build", [NTKernel, MODULES["positions"]])
def test_a_later_format_is_refused(build, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_saved, "FORMAT", 99)
        saved = pickle.dumps(build())
    with pytest.raises(RuntimeError, match=r"format 99.*Upgrade"):
        pickle.loads(saved)


@pytest.mark.parametrize("release", ["first", "second"])
@torch.no_grad()
def test_training_a_saved_sparse_regressor_ends_at_the_exact_mean(release):
    regressor = pickle.loads(SAVED[release, "regressor, sparse"]["pickle"])
    model, test = regressor.model_, regressor.standardize(TEST.numpy())
    (x,), kernel, constant = model.train_inputs, model.covar_module.base_kernel, model.mean_module.constant
    noisy = dense(kernel, x) + model.likelihood.training_noise.diag()
    mean = constant + kernel(test, x).to_dense() @ torch.linalg.solve(noisy, model.train_targets - constant)
    expected = regressor.y_mean_ + regressor.y_scale_ * mean.numpy()
    np.testing.assert_allclose(regressor.predict(TEST.numpy(), t=math.inf), expected, atol=1e-9)


def test_a_pickle_loads_before_the_package_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).route_)"
    saved = SAVED["first", "regressor, sparse"]["pickle"]
    result = subprocess.run([sys.executable, "-c", script], input=saved, capture_output=True, cwd=ROOT)
    assert result.stdout.split() == [b"sparse"], result.stderr


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("ntk", lambda: NTKernel(2, LeakyReLU(0.2), residual=0.5, input_variance=1, ard_num_dims=2)),
        ("deker", lambda: DEKERKernel(math.inf, "bernoulli", "rbf")),
    ],
)
def test_a_state_dict_loads_from_json(name, build):
    saved = json.loads((FOLDER / "state_format_1.json").read_text())[name]
    kernel = build()
    kernel.load_state_dict({key: torch.tensor(value) for key, value in saved["state"].items()})
    assert_matches(dense(kernel, torch.tensor(saved["x"])), saved["gram"])


def test_regressors_of_an_earlier_commit_load():
    regressors, x, expected = pickle.loads((FOLDER / "regressors_format_1.pickle").read_bytes())
    assert [regressor.route_ for regressor in regressors] == ["exact", "matrix_free", "sparse"]
    # The saved matrix-free deviations are up to 3e-5 off the exact ones, which therefore take their place.
    exact = copy.deepcopy(regressors[1])
    for member in exact._ensemble.members:
        member.kernel.base_kernel.matrix_free, (rows,) = False, member.model.train_inputs
        with torch.no_grad():
            marginal = member.model.likelihood(member.model.forward(rows), rows)
            member._posterior = CholeskyPosterior(
                marginal.lazy_covariance_matrix, member.model.train_targets - marginal.mean
            )
    expected[1] = expected[1][0], exact.predict(x, return_std=True)[1]
    for regressor, moments in zip(regressors, expected, strict=True):
        # The last row is a training row, which the first regressor saw twice.
        rows = slice(-1 if regressor is regressors[0] else None)
        np.testing.assert_allclose(regressor.predict(x[rows], return_std=True), np.array(moments)[:, rows], rtol=1e-5)
