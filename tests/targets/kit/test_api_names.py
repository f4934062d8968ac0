"""Holds the builder to the TensorRT names that each release has, and to Python 3.6.

benchmarks/tensorrt_api.py writes the table from NVIDIA's bindings and headers.
"""

import ast
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from targets.kit.script import files
from tests.targets.kit.api_names import names_used
from tests.targets.kit.graphs import classic, make_kit

TABLE = json.loads(Path(__file__).with_name("tensorrt_api.json").read_text())
RELEASES = TABLE["Builder"].split()


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_exists_in_the_release(release):
    assert names_used(release) == {name for name, releases in TABLE.items() if release in releases.split()}


def test_every_name_exists_in_the_installed_rtx():
    trt = pytest.importorskip("tensorrt_rtx")
    names = names_used("rtx")
    assert "IBuilderConfig.set_compute_capability" in names
    for name in names:
        functools.reduce(getattr, name.split("."), trt)


def test_the_reader_follows_the_version_gates():
    assert {"Builder.build_engine", "IBuilderConfig.max_workspace_size"} <= names_used("7.0")
    assert not {"Builder.build_engine", "BuilderFlag.FP16", "IInt8EntropyCalibrator2"} & names_used("11.0")


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return make_kit(tmp_path_factory.mktemp("old"), classic("7.2"))


def test_the_builder_is_python_36_and_imports_only_numpy(kit):
    for path in kit.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 6))))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
        allowed = sys.stdlib_module_names - {"dataclasses", "__future__"} | {"numpy", f"{files.SCRIPT}.main"}
        assert imported <= allowed, path.name


@pytest.fixture
def python():
    candidates = [os.environ.get("ENGINERY_PYTHON36"), *Path.home().glob(".pyenv/versions/3.6*/bin/python")]
    found = filter(None, [*candidates, shutil.which("python3.6")])
    python = next((p for p in found if not subprocess.run([p, "-V"], capture_output=True).returncode), None)
    if not python:
        pytest.skip("needs Python 3.6: set ENGINERY_PYTHON36, or put python3.6 on PATH")
    return python


def test_the_builder_runs_under_python_36(kit, python):
    compile_all = "import sys; [compile(open(p, 'rb').read(), p, 'exec') for p in sys.argv[1:]]"
    subprocess.run([python, "-c", compile_all, *kit.rglob("*.py")], check=True)
    ran = subprocess.run([python, kit / "build.py"], capture_output=True, text=True, env={"LANG": "C"})
    assert ran.returncode == 1
    assert "cannot import tensorrt" in files.read_json(kit / "result/failure.json")["cause"]


COMPARE = """
import numpy as np
from builder.predictor import engine
from builder.predictor.agreement import compare_engine
from builder.predictor.outputs import DETECTION_OUTPUTS, Limits, Rows

table = np.float32([[[0.1, 0.1, 0.4, 0.4, 0.9 - row / 20, row] for row in range(10)]])
def outputs(rows):
    four = rows[..., :4], rows[..., 4], rows[..., 5], np.float32([[10]])
    return [({"y": rows}, None, []), (dict(zip(DETECTION_OUTPUTS, four)), 0.3, []),
            ({"y": rows, "count": four[3]}, None, [Rows({"y": (1, 10, 6)}, "count")])]
for given in (table, table / 2):
    for (wanted, *rest), (got, *_) in zip(outputs(table), outputs(given)):
        print(compare_engine([(wanted, got)], Limits(40, 0.99, 0.95, 0.9, 0.01), *rest).status)
"""


def test_the_kit_compares_tensors_detections_and_rows_under_python_36(kit, python):
    if subprocess.run([python, "-c", "import numpy"], capture_output=True).returncode:
        pytest.skip("needs NumPy in that Python 3.6")
    ran = subprocess.run([python, "-Bc", COMPARE], cwd=kit, capture_output=True, text=True, env={"LANG": "C"})
    assert ran.stdout.split() == ["passed"] * 3 + ["failed"] * 3, ran.stderr
