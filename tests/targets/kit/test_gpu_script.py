"""The script for GPU owners, rehearsed on the fake TensorRT."""

import json
import subprocess

from tests.conftest import ROOT
from tests.targets.kit.boards import FakeBoard
from tests.targets.kit.graphs import classic, make_kit


def test_it_runs_only_the_chosen_kits_and_times_a_rebuild(tmp_path):
    for name in ("resnet50/server-int8", "resnet50/server-fp32", "ssdlite/server-fp32"):
        make_kit(tmp_path / "out" / name, classic("8.5"))
    script = [FakeBoard(tmp_path).python, ROOT / "benchmarks/gpu_kits.py", "run", tmp_path, "--only"]

    assert subprocess.call([*script, "ssdlite"]) == 0
    assert subprocess.call([*script, "resnet"]) == 1
    timed = subprocess.run([*script, "resnet50/server-int8"], capture_output=True, text=True, check=False)
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["ssdlite/server-fp32", "resnet50/server-int8"]
    rebuilt = results["resnet50/server-int8"]
    assert rebuilt["engine"]["measured"]["timing_cache_used"]
    ratio = rebuilt["cold_seconds"] / rebuilt["engine"]["measured"]["seconds"]
    assert "| passed |" in timed.stdout and f": {ratio:.1f}x |" in timed.stdout
