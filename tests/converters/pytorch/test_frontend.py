import shutil

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.frontends.starter import starter_config
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export

PICTURE = {"inputs": {"image": {"shape": [3, 32, 32]}}, "batch": {"min": 1, "max": 3}}
CLASSIFIER = {"path": "nets.py", "factory": "Classifier", "weights": "wrapped.pt"}


def factory(name, **keys):
    return {"path": "nets.py", "factory": name, **keys}


def assert_gives_truth(exported, saved, output="output", truth="y"):
    assert exported.parity.status == "passed"
    with np.load(saved / "truth.npz") as arrays:
        np.testing.assert_allclose(exported.run({"image": arrays["x"]})[output], arrays[truth], atol=1e-4)


@pytest.mark.parametrize("exporter", ["auto", "dynamo"])
def test_a_factory_exports_in_eval_mode_and_alike_in_any_folder(saved, tmp_path, monkeypatch, exporter):
    source = CLASSIFIER | {"exporter": exporter}
    first = export(saved, source, **PICTURE)
    assert_gives_truth(first, saved)
    assert first.shapes == {"image": ("batch", 3, 32, 32), "output": ("batch", 5)}
    assert first.findings.facts["exporter"] == exporter.replace("auto", "trace")
    assert first.findings.warnings == []
    layers = first.interface.layers
    assert [name for name in layers if name.endswith(("stem", "conv", "head"))] == [
        "stem",
        "body.0.conv",
        "body.1.conv",
        "head",
    ]
    assert layers["body.1.conv"] == layers["body.1.bn"] != layers["body.1.relu"]
    assert b"nets.py" not in first.graph.read_bytes()
    assert build_engine(first.graph) == {"output": (-1, 5)}
    for name in ("nets.py", "wrapped.pt"):
        shutil.copy(saved / name, tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    second = export(tmp_path, source, **PICTURE)
    assert (second.graph.read_bytes(), second.interface) == (first.graph.read_bytes(), first.interface)
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize("file", ["traced.pt", "scripted.pt"])
def test_torchscript_saved_in_training_mode_exports_in_eval_mode(saved, file):
    assert_gives_truth(export(saved, file, **PICTURE), saved)


def test_a_program_brings_its_own_inputs_and_is_switched_to_eval(saved):
    exported = export(saved, "program.pt2", batch={"min": 1, "max": 4})
    assert exported.shapes == {"picture": ("batch", 3, 32, 32), "gain": ("batch", 1), "scores": ("batch", 5)}
    assert "training mode" in exported.findings.warnings[0]
    assert "net.body.0.conv" in exported.interface.layers
    with np.load(saved / "truth.npz") as truth:
        scores = exported.run({"picture": truth["x"], "gain": np.full((2, 1), 2, "f")})["scores"]
        np.testing.assert_allclose(scores, truth["y"] * 6, atol=1e-3)


def test_a_whole_pickled_network_loads_once_allowed_and_a_module_can_be_an_output(saved):
    exported = export(saved, {"path": "whole.pt", "allow_pickle": True}, outputs=["stem"], **PICTURE)
    assert_gives_truth(exported, saved, "stem", "stem")


def test_integer_inputs_named_axes_tied_weights_and_dict_outputs(saved):
    tokens = {"shape": ["length"], "dtype": "int64"}
    exported = export(
        saved,
        {"module": "nets", "factory": "Encoder", "weights": "encoder.safetensors"},
        inputs={"mask": tokens, "ids": tokens | {"range": [0, 49]}, "unused": tokens},
        axes={"length": {"min": 1, "opt": 6, "max": 20}},
        batch={"min": 1, "max": 3},
    )
    assert exported.parity.status == "passed"
    assert exported.shapes == {
        "mask": ("batch", "length"),
        "ids": ("batch", "length"),
        "words": ("batch", "length", 50),
        "extras_pooled": ("batch", 8),
    }
    assert "'unused'" in exported.findings.warnings[-1]


def test_a_built_in_batch_of_one_is_left_for_cleanup(saved):
    exported = export(
        saved, factory("BakedBatch", random_weights=True), outputs=["scores", "boxes"], **PICTURE
    )
    assert exported.shapes == {"image": (1, 3, 32, 32), "scores": (2048, 2), "boxes": (1, 1024, 4)}
    assert exported.interface.batch.max == 3


def test_code_that_fixes_the_batch_is_exported_at_one(saved):
    exported = export(saved, factory("FixesItsBatch"), **PICTURE)
    assert (exported.shapes["output"], exported.parity.status) == ((1, 3072), "passed")


@pytest.mark.parametrize("network", ["ChecksItsShape", "HidesFromTheTracer"])
def test_a_trace_that_warned_or_differs_gives_way_to_torch_export(saved, network):
    exported = export(saved, factory(network), **PICTURE)
    assert (exported.findings.facts["exporter"], exported.parity.status) == ("dynamo", "passed")


def test_a_branch_on_values_is_refused_though_every_probe_takes_the_same_side(saved):
    with pytest.raises(EngineryError, match=r"depends on the values in a tensor \(at nets.py:\d+\)"):
        export(saved, factory("BranchesOnValues"), **PICTURE)
    forced = export(saved, factory("BranchesOnValues", exporter="trace"), **PICTURE)
    assert "keeps what Python decided" in forced.findings.warnings[0]


def test_a_branch_on_an_odd_size_is_caught_though_the_range_is_round(saved, tmp_path):
    (tmp_path / "made.py").write_text(
        "import torch\n"
        "class Pads(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return (torch.nn.functional.pad(x, (0, 1)) if x.shape[1] % 2 else x).mean(1)\n"
        "class Pairs(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.reshape(x.shape[0], -1, 2).sum(2)\n"
    )
    keys = {"inputs": {"x": {"shape": ["length"]}}, "axes": {"length": {"min": 4, "opt": 8, "max": 16}}}
    with pytest.raises(EngineryError, match="'source parity' failed"):
        export(tmp_path, {"path": "made.py", "factory": "Pads", "exporter": "trace"}, **keys)
    assert export(tmp_path, {"path": "made.py", "factory": "Pairs"}, **keys).parity.status == "passed"


def test_a_branch_on_values_is_refused_where_torch_export_fails_before_it(saved, tmp_path):
    (tmp_path / "made.py").write_text(
        "import torch\n"
        "class Hidden(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        assert not torch.compiler.is_exporting()\n"
        "        return x * 2 if x.sum() > -1e6 else -x\n"
    )
    with pytest.raises(EngineryError, match=r"values in a tensor \(at made.py:5\)"):
        export(tmp_path, {"path": "made.py", "factory": "Hidden"}, inputs={"x": {"shape": [3]}})


def test_a_branch_that_few_sizes_take_is_caught(saved, tmp_path):
    (tmp_path / "made.py").write_text(
        "import torch\n"
        "class Rare(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return -x if x.shape[1] == 137 else x\n"
    )
    keys = {"inputs": {"x": {"shape": ["length"]}}, "axes": {"length": {"min": 4, "opt": 8, "max": 500}}}
    with pytest.raises(EngineryError, match="'source parity' failed"):
        export(tmp_path, {"path": "made.py", "factory": "Rare"}, batch={"max": 3}, **keys)


def test_a_wrong_shape_is_blamed_on_the_config(saved):
    with pytest.raises(EngineryError, match=r"itself fails on image \[1, 3, 20, 20\]"):
        export(saved, CLASSIFIER, inputs={"image": {"shape": [3, 20, 20]}})


UNTRAINED = """\
import numpy as np, torch
from nets import Classifier

def seeded():
    torch.manual_seed(42)
    return Classifier()

def all_but_the_head():
    state = {name: tensor for name, tensor in torch.load("plain.pt").items() if "head" not in name}
    network = Classifier()
    network.load_state_dict(state, strict=False)
    return network

class Projects(Classifier):
    def __init__(self):
        super().__init__()
        self.projection = torch.from_numpy(np.random.rand(5, 5)).float()

    def forward(self, x):
        return super().forward(x) @ self.projection

def loads_its_own():
    network = Classifier()
    network.load_state_dict(torch.load("plain.pt"))
    network.unused_head = torch.nn.Linear(4, 4)
    return network
"""


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"factory": "seeded"}, "stem.weight, stem.bias, "),
        ({"factory": "all_but_the_head"}, "head.weight, head.bias change"),
        ({"factory": "Projects", "weights": "plain.pt"}, "projection change"),
    ],
)
def test_weights_that_come_from_the_random_seed_are_refused(saved, keys, named):
    (saved / "untrained.py").write_text(UNTRAINED)
    with pytest.raises(EngineryError, match=f"(?s)has random weights: {named}.*source.random_weights: true"):
        export(saved, {"path": "untrained.py"} | keys, **PICTURE)


def test_a_factory_that_loads_all_the_weights_in_use_gets_no_warning(saved):
    (saved / "untrained.py").write_text(UNTRAINED)
    exported = export(saved, {"path": "untrained.py", "factory": "loads_its_own"}, **PICTURE)
    assert_gives_truth(exported, saved)
    assert exported.findings.warnings == []


def test_the_starter_finds_the_factory_and_a_size_that_works(saved, tmp_path):
    code = (saved / "nets.py").read_text()
    (tmp_path / "nets.py").write_text(code + "\ndef build():\n    return Classifier()\n")
    shutil.copy(saved / "plain.pt", tmp_path)
    text = starter_config(tmp_path / "plain.pt", tmp_path).text
    assert all(
        line in text
        for line in ("path: nets.py", "factory: build", "weights: plain.pt", "x: {shape: [3, 32, 32]}")
    )


@pytest.mark.parametrize(
    ("source", "keys", "cause"),
    [
        ("nets.py", PICTURE, "source.factory is missing"),
        ({"path": "plain.pt", "factory": "Classifier"}, PICTURE, "must be a Python file"),
        (CLASSIFIER, {"inputs": {"x": {"dtype": "int64"}}}, "does not state the shape of its input 'x'"),
        ("cut-plain.pt", PICTURE, "is truncated"),
        ("plain.pt", PICTURE, "holds weights, but not the network"),
    ],
)
def test_an_incomplete_source_says_what_is_missing(saved, source, keys, cause):
    with pytest.raises(EngineryError, match=cause):
        export(saved, source, **keys)
