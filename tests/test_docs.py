"""The manual's examples and the tutorials run."""

import importlib
import re

import numpy as np
import pytest
from matplotlib import pyplot

from .support import ROOT

PUBLIC_MODULES = [
    "activations",
    "botorch",
    "data_maps",
    "distributed",
    "estimators",
    "families",
    "finite",
    "metrics",
    "plotting",
]


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), flags=re.MULTILINE | re.DOTALL)


PAGES = [path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if examples(path)]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples(page):
    """Each page continues the README's first example."""
    namespace = {"__name__": __name__}
    for code in dict.fromkeys([examples(ROOT / "README.md")[0], *examples(page)]):
        exec(compile(code, str(page), "exec"), namespace)
    pyplot.close("all")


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
        "ensemble_dynamics",
        "linearization",
        "finite_deker",
        "kernel_gallery",
        "large_data",
        "own_network",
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


@pytest.mark.parametrize("name", ["", *PUBLIC_MODULES])
def test_the_reference_lists_every_public_name(name):
    module, page = importlib.import_module(f"gp_deker.{name}".rstrip(".")), (ROOT / "docs" / "api.md").read_text()
    assert [each for each in module.__all__ if not re.search(rf"[`.]{each}\b", page)] == []
