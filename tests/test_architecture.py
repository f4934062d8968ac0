import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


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
