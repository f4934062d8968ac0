"""The check, beside NVIDIA's own parser and builder."""

import json
import subprocess
import sys

import pytest

from benchmarks.check_agreement import first_error
from converters.graph.files import save_graph
from targets.explain.diagnose import explain
from tests.conftest import ROOT
from tests.targets.check.cases import BATCH, cases
from tests.targets.graphs import platform

# The builder lets this one through, but the engine could only ever run at batch 1.
BUILDS_BUT_CANNOT_RUN = {"concat_bakes_batch"}


def verdicts_of(folder, batches):
    pytest.importorskip("tensorrt_rtx")
    (folder / "cases.json").write_text(json.dumps(batches))
    job = [ROOT / "benchmarks" / "build_verdicts.py", folder, folder / "verdicts.json"]
    subprocess.run([sys.executable, *job, "--module", "tensorrt_rtx", "--workers", "1"], check=True)
    return json.loads((folder / "verdicts.json").read_text())


def test_the_check_and_explain_agree_with_tensorrt_rtx(tmp_path):
    graphs = cases()
    for name, model in graphs.items():
        save_graph(model, tmp_path / f"{name}.onnx")
    verdicts = verdicts_of(tmp_path, dict.fromkeys(graphs, BATCH))
    refused = {name for name in graphs if not verdicts[name]["built"]}
    blocked = {name for name in graphs if first_error(tmp_path / f"{name}.onnx", platform("rtx"), BATCH)}
    assert blocked == refused | BUILDS_BUT_CANNOT_RUN
    assert 30 < len(refused) < len(graphs) - 30

    expected = {
        "unknown_operator": "operator",
        "non_max_suppression": "operator",
        "topk_over_limit": "topk",
        "reshape_bakes_batch": "baked-batch",
        "uint8_inside": "uint8",
        "loop_grows_its_state": "loop-state",
        "loop_without_count": "loop-state",
        "if_other_ranks": "branches",
        "pool_dilated": "pooling",
        "resize_antialias": "resize",
        "quantized_offset": "quantization",
        "convolution_wrong_channels": "channels",
        "reduce_by_input": "needs-constant",
    }
    told = {name: [each.name for each in explain("\n".join(verdicts[name]["log"]))] for name in expected}
    assert told == {name: [diagnosis] for name, diagnosis in expected.items()}
    blamed = {each.name for name in refused for each in explain("\n".join(verdicts[name]["log"]))}
    assert not blamed & {"driver", "out-of-memory", "workspace"}


def test_real_exports_pass(corpus, tmp_path):
    for path in (corpus / "onnx").glob("*.onnx"):
        (tmp_path / path.name).symlink_to(path)
    verdicts = verdicts_of(tmp_path, {path.stem: 1 for path in tmp_path.iterdir()})
    assert [verdict["built"] for verdict in verdicts.values()] == [True, True]
    assert [first_error(tmp_path / f"{name}.onnx", platform("rtx"), 1) for name in verdicts] == [None, None]
