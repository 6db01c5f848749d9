"""The manual's examples, the docstrings' and the tutorials run."""

import importlib
import inspect
import re
import textwrap

import numpy as np
import pytest
import torch
from matplotlib import pyplot

from gp_deker import NNGPKernel

from .support import ROOT

MODULES = re.findall(r"^   (gp_deker\S*)$", (ROOT / "docs" / "api.rst").read_text(), flags=re.MULTILINE)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
PUBLIC |= {f"gp_deker.{name}": getattr(NNGPKernel, name) for name in ("from_module", "inspect_fixed_point")}


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), flags=re.MULTILINE | re.DOTALL)


FIRST = examples(ROOT / "README.md")[0]
PAGES = [path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if examples(path)]


@pytest.fixture(scope="module")
def fitted_once():
    return {}


@pytest.fixture
def first_example(fitted_once):
    """The names that the README's first example leaves, with a model of their own."""
    if not fitted_once:
        exec(FIRST, fitted_once)
    model = fitted_once["Model"](NNGPKernel(ard_num_dims=3)).double()
    model.load_state_dict(fitted_once["model"].state_dict())
    torch.manual_seed(0)
    yield fitted_once | {"__name__": __name__, "model": model.eval()}
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples(page, first_example):
    for code in examples(page):
        if code != FIRST:
            exec(compile(code, str(page), "exec"), first_example)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, first_example):
    _, example = inspect.cleandoc(PUBLIC[name].__doc__).split("Example::")
    assert name.rpartition(".")[2] in example
    module = importlib.import_module(name.rpartition(".")[0])
    exec(textwrap.dedent(example), first_example | {each: getattr(module, each) for each in module.__all__})


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_its_arguments(name):
    public, text = PUBLIC[name], PUBLIC[name].__doc__
    if other := re.search(r":(?:class|func):`(\w+)`.*It takes the same arguments", text):
        text = PUBLIC[f"{name.rpartition('.')[0]}.{other[1]}"].__doc__
    parameters = set(re.findall(r":param (\w+):", text))
    if "The other arguments are as in the constructor" in text:
        parameters |= set(inspect.signature(public).parameters) & set(inspect.signature(public.__self__).parameters)
    if inspect.isclass(public):
        public = public.__init__ if inspect.isfunction(public.__init__) else lambda: None
    assert parameters == set(inspect.signature(public).parameters) - {"self"}


def test_the_reference_has_every_public_module():
    names = {path.stem for path in (ROOT / "gp_deker").iterdir() if path.name[0] != "_" and path.suffix in ("", ".py")}
    # The kernels are exported at the top.
    assert set(MODULES) == {"gp_deker", *(f"gp_deker.{name}" for name in names - {"kernels"})}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), flags=re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {anchor}"


@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        "ensemble_dynamics",
        "linearization",
        "finite_deker",
        "kernel_gallery",
        "large_data",
        "own_network",
        "fourier_features",
        "error_bars",
        "few_images",
    ],
)
def test_tutorials_draw_a_picture(name, run_tutorial):
    assert set(run_tutorial(name)) == {True}


@pytest.mark.parametrize("name", ["ensemble_dynamics", "linearization", "finite_deker"])
def test_tutorials_take_a_users_data(name, run_tutorial, tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (30, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "own.npz", x=images, y=np.array(["cat", "dog"] * 15))
    assert set(run_tutorial(name, "--data", tmp_path / "own.npz")) == {True}
    np.savez(tmp_path / "wrong.npz", inputs=images)
    with pytest.raises(SystemExit, match=r"numpy\.savez"):
        run_tutorial(name, "--data", tmp_path / "wrong.npz")


def test_a_tutorial_picks_two_of_many_classes(run_tutorial, tmp_path):
    path, images = tmp_path / "own.npz", np.random.default_rng(0).integers(0, 255, (60, 4, 4, 3), dtype=np.uint8)
    np.savez(path, x_train=images, y_train=np.arange(60) % 3)
    assert set(run_tutorial("linearization", "--data", path, "--classes", 0, 2)) == {True}
    with pytest.raises(SystemExit, match="--classes"):
        run_tutorial("linearization", "--data", path)
