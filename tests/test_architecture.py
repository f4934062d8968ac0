import ast
from pathlib import Path

import pytest

from pipelines.plan import code

ROOT = Path(__file__).parent.parent
PACKAGES = ("converters", "targets", "pipelines")


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("converters", {"targets", "pipelines", "luigi", "tests", "benchmarks"}),
        ("targets", {"pipelines", "luigi", "tests", "benchmarks", "pickle", "torch", "tensorflow"}),
        ("pipelines", {"tests", "benchmarks", "pickle", "torch", "tensorflow"}),
    ],
)
def test_imports_go_one_way(package, forbidden):
    files = [path for path in (ROOT / package).rglob("*.py") if path.parent.name != "example"]
    assert files
    found = {(path.name, name) for path in files for name in imported(path) if name in forbidden}
    # Nothing stored is a pickle. One run's own processes pass theirs through a private temporary folder.
    assert not found - {("parts.py", "pickle")}


def test_the_code_hash_finds_every_import_that_python_would():
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
        wanted = {alias.name.rpartition(".")[2] for node in imports for alias in node.names}
        found = code._imported(path.read_text(encoding="utf-8"), path.parent.relative_to(ROOT).as_posix())
        assert wanted <= {name.rpartition(".")[2] for name in found}, path
