"""What importing the package gives, and how its parts import each other."""

import ast
import graphlib
import importlib.metadata
import re
import subprocess
import sys
from collections import Counter

from .support import ROOT

PACKAGE = ROOT / "gp_deker"
MANUAL = (ROOT / "docs" / "development.md").read_text()
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def parts_in_order():
    """The first column of the table in docs/development.md."""
    layout = MANUAL.split("## Layout")[1].split("\n## ")[0]
    return re.findall(r"`(\w+)/?`", " ".join(re.findall(r"^\| (`.*?) \|", layout, flags=re.MULTILINE)))


def part_of(module):
    return SOURCES[module].relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_by(module):
    """The package's modules that one imports, also inside functions and for type checking."""
    package = SOURCES[module].relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, source = getattr(node, "level", 0), getattr(node, "module", None)
            start = [*(package[: len(package) - level + 1] if level else ()), *filter(None, [source])]
            names = (".".join([*start, alias.name]) for alias in node.names)
            yield from {name if name in SOURCES else name.rpartition(".")[0] for name in names} & SOURCES.keys()


def test_the_layout_names_every_part_once():
    assert sorted(parts_in_order()) == sorted(set(map(part_of, SOURCES)))


def test_imports_run_down():
    place = parts_in_order().index
    pairs = {(part_of(module), part_of(other)) for module in SOURCES for other in imported_by(module)}
    assert ("kernels", "_engine") in pairs
    assert [(own, other) for own, other in pairs if place(other) < place(own)] == []


def test_no_imports_go_round_in_a_circle():
    order = list(graphlib.TopologicalSorter({module: set(imported_by(module)) for module in SOURCES}).static_order())
    assert order.index("gp_deker._network.layer") < order.index("gp_deker._network.weights")


def test_only_public_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in SOURCES.values()]
    counts = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert {name for name, count in counts.items() if count > 1} == {"Erf", "Linear", "ReLU"}


def test_a_plain_import_gives_the_version_and_every_module():
    script = """
import sys, gp_deker
assert "matplotlib" not in sys.modules and "botorch" not in sys.modules
for name in "activations botorch data_maps distributed estimators families finite metrics plotting".split():
    assert getattr(gp_deker, name).__all__
assert not hasattr(gp_deker, "nothing")
print(gp_deker.__version__)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == importlib.metadata.version("gp_deker"), result.stderr


def test_the_oldest_versions_that_are_tested_are_the_floors():
    floors = re.findall(r"^    (\S+)>=(\S+)", (ROOT / "setup.cfg").read_text(), flags=re.MULTILINE)
    assert re.findall(r"(\S+)==(\S+)", (ROOT / ".ci" / "oldest.txt").read_text()) == [*floors, ("llvmlite", "0.44")]
