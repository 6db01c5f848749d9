import gc
import os
import runpy
import sys
from pathlib import Path

import gpytorch
import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from matplotlib import pyplot

from gp_deker._engine import policy

matplotlib.use("Agg")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=8, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker, and any process that it starts, keeps to one core."""
    if config.getoption("numprocesses"):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that imports have left, and run it less often."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)


@pytest.fixture(autouse=True)
def _no_earlier_work():
    """What ``evaluation="auto"`` chooses in a test does not depend on the tests before it."""
    for history in policy._HISTORIES.values():
        history.work, history.failed = 0.0, False


@pytest.fixture
def float32(_seeded_float64):
    """Torch's own default dtype, as a new user has it."""
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def default_solvers(monkeypatch):
    """As they are without BoTorch, which some test files import."""
    fast = gpytorch.settings.fast_computations
    for flag in (fast.log_prob, fast.solves):
        monkeypatch.setattr(flag, "_default", True)


@pytest.fixture
def iterative():
    """Small problems take the route of large ones."""
    with gpytorch.settings.max_cholesky_size(0):
        yield


@pytest.fixture
def uci():
    """Load ``(x_train, y_train, x_test, y_test)``: inputs standardised unless ``raw``, targets in their own units."""
    folder = Path(__file__).parents[2] / "shared" / "uci"
    if not folder.is_dir():
        pytest.skip("the UCI data are not in ../shared/uci")

    def load(name, split=0, raw=False):
        data = np.load(folder / f"{name}.npz")
        x, y = torch.tensor(data["x"], dtype=torch.float64), torch.tensor(data["y"], dtype=torch.float64)
        test = torch.zeros(len(y), dtype=torch.bool)
        test[torch.tensor(data["test_rows"][split].astype(np.int64))] = True
        if not raw:
            x = (x - x[~test].mean(0)) / x[~test].std(0)
        return x[~test], y[~test], x[test], y[test]

    return load


def shows_data(axes):
    """Whether any line, point, band, bar or image in the axes has finite values that differ."""
    arrays = [line.get_xydata() for line in axes.lines] + [image.get_array() for image in axes.images]
    arrays += [each.get_offsets() for each in axes.collections] + [each.get_verts() for each in axes.patches]
    arrays += [path.vertices for each in axes.collections if len(each.get_offsets()) < 2 for path in each.get_paths()]
    return any(len(np.unique(np.ma.masked_invalid(each).compressed())) > 2 for each in arrays)


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    """Run a tutorial, and tell for each of its picture's panels whether it shows data."""
    tutorials = Path(__file__).parents[1] / "tutorials"

    def run(name, *arguments):
        torch.set_default_dtype(torch.float32)
        picture = tmp_path / "picture.png"
        monkeypatch.syspath_prepend(tutorials)
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(picture), *map(str, arguments)])
        pyplot.close("all")
        runpy.run_path(str(tutorials / f"{name}.py"), run_name="__main__")
        assert picture.exists()
        return [shows_data(axes) for axes in pyplot.gcf().axes]

    yield run
    pyplot.close("all")
