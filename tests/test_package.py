"""What importing the package gives, and how its parts import each other."""

import ast
import importlib.metadata
import re
import subprocess
import sys

from .support import ROOT

PACKAGE = ROOT / "gp_deker"


def floors():
    """The first column of the table in docs/development.md, from the top floor down."""
    layout = (ROOT / "docs" / "development.md").read_text().split("## Layout")[1].split("\n## ")[0]
    return [re.findall(r"`(\w+)/?`", row.split("|")[1]) for row in re.findall(r"^\| `.*", layout, flags=re.MULTILINE)]


def imported_parts(path):
    """The top-level modules and folders of the package that a file imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = [*(package[: len(package) - level + 1] if level else ()), *filter(None, [module])]
            names = (".".join([*start, alias.name]).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "gp_deker")


def test_every_part_stands_on_one_floor():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert sorted(part for floor in floors() for part in floor) == sorted(parts)


def test_imports_run_down():
    depth = {part: level for level, floor in enumerate(floors()) for part in floor}
    pairs = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
    }
    assert ("kernels", "_engine") in pairs
    assert [(own, other) for own, other in pairs if own != other and depth[other] <= depth[own]] == []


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
