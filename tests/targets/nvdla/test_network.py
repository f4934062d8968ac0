"""The files are held against what NVDLA's parser reads. NVDLA_COMPILER names a real one to run too."""

import json
import os
import subprocess

import numpy as np
import pytest

from converters.caffe.conversion import convert
from converters.caffe.definition import read_definition
from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.files import save_graph
from converters.precision.record import Plan
from converters.settings.cleanup import CleanSettings
from converters.settings.source import ExportSettings
from targets.nvdla.table import table_entry
from tests.converters.caffe.face_network import face_prototxt
from tests.converters.caffe.networks import SOURCE, data, layer, write_network
from tests.converters.exports import export
from tests.targets.graphs import graph, platform
from tests.targets.test_prepare import in_low_precision

SIDES = {f"{key}_{side}" for key in ("kernel", "stride", "pad") for side in "hw"}
WINDOW = SIDES | {"num_output", "bias_term", "dilation"}
READ = {
    "Input": {"shape"},
    "Convolution": WINDOW,
    "Deconvolution": WINDOW,
    "InnerProduct": {"num_output", "bias_term"},
    "Pooling": SIDES | {"pool"},
    "Scale": {"bias_term"},
    "Eltwise": {"operation"},
    **dict.fromkeys(("ReLU", "Concat", "Softmax"), frozenset()),
}


def conv(top, channels=32, more="kernel_size: 1", bottom="data", kind="Convolution"):
    return layer(kind, f"convolution_param {{ num_output: {channels} {more} }}", bottom, top)


def after(kind, settings="", bottom="a"):
    return data(1, 3, 10, 10) + conv("a") + conv("b") + conv("c", 5) + layer(kind, settings, bottom)


def pool(settings):
    return after("Pooling", f"pooling_param {{ {settings} }}")


def for_nvdla(folder, source, **settings):
    exported = export(folder, source, **settings).graph
    clean_model(exported, CleanSettings(), folder)
    out, _, findings = in_low_precision(
        folder, folder / "clean.onnx", platform(board="nvdla"), "int8", exported, samples=3
    )
    assert [check.status for check in findings.checks] == ["passed"]
    return out / "nvdla"


def assert_the_compiler_reads(folder):
    table = json.loads((folder / "calibration.json").read_text())
    layers = read_definition(folder / "network.prototxt").layers
    scales = {each.tops[0]: table[each.name]["scale"] for each in layers}
    for each in layers:
        blocks = [field.message for field in each.body.fields if field.name.endswith("_param")]
        assert {field.name for block in blocks for field in block.fields} <= READ[each.type]
        assert len(each.bottoms) == {"Input": 0, "Eltwise": 2}.get(each.type, 1) or each.type == "Concat"
        ends = each.bottoms + (each.tops if each.type in ("Pooling", "ReLU", "Concat") else ())
        assert len({scales[blob] for blob in ends}) <= 1, f"{each} cannot rescale"
    if compiler := os.environ.get("NVDLA_COMPILER"):
        options = (folder / "network.prototxt").read_text().splitlines()[0].split("nvdla_compiler")[1].split()
        for target in ("nv_full", "nv_small"):
            subprocess.run([compiler, *options, "--configtarget", target], cwd=folder, check=True)
            (folder / "fast-math.nvdla").unlink()


def assert_computes_the_same(folder, original):
    files = {"path": folder / "network.prototxt", "weights": folder / "network.caffemodel"}
    written = convert(ExportSettings(source=files)).imported.model
    shape = (1, *written.graph.inputs[0].shape[1:])
    feeds = {written.graph.inputs[0].name: np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)}
    wanted, got = (sorted(Session(each).run(feeds).items()) for each in (original, written))
    for (_, one), (_, other) in zip(wanted, got, strict=True):
        np.testing.assert_allclose(other.ravel(), one.ravel(), atol=1e-4 * np.abs(one).max())


REPAIRED = {
    "ceil_mode and Reshape": face_prototxt(),
    "coeff": after("Eltwise", "eltwise_param { coeff: 1 coeff: -0.17 }", "a b"),
    "three terms": after("Eltwise", "", "a b a"),
    "unaligned concat": after("Concat", "", "c data a c"),
    "concat of a concat": after("Concat", "", "a b")
    + conv("g", bottom="out")
    + layer("Concat", "", "out g", "j")
    + conv("h", bottom="j"),
    "power with a shift": after("Power", "power_param { scale: 2 shift: 1 }"),
    "scale without a bias": after("Scale", "scale_param { bias_term: false }"),
    "transposed weights": after("InnerProduct", "inner_product_param { num_output: 4 transpose: true }", "c"),
    "scale on its own": pool("pool: MAX kernel_size: 2")
    + layer("BatchNorm", "", "out", "n")
    + layer("Scale", "scale_param { bias_term: true }", "n", "s"),
    "scale of a shared blob": after("Scale", "scale_param { bias_term: true }")
    + layer("Eltwise", "", "a out", "e"),
    "scale after a deconvolution": after("ReLU")
    + conv("g", 8, "kernel_size: 2 stride: 2", "out", "Deconvolution")
    + layer("Scale", "scale_param { bias_term: true }", "g", "s"),
    "groups": after("ReLU") + conv("g", 8, "kernel_size: 3 group: 4", "out"),
    "lists of sizes": after("ReLU") + conv("g", 8, "kernel_size: [1, 3] pad: [0, 1] stride: [2, 1]", "out"),
    "dilation": after("ReLU") + conv("g", 8, "kernel_size: 3 dilation: 2 pad: 2", "out"),
    "deconvolution": after("ReLU")
    + conv("g", 32, "kernel_size: 2 stride: 2 group: 2", "out", "Deconvolution"),
    "rounding up": pool("pool: MAX kernel_size: 3 stride: 2"),
    "rounding down": pool("pool: AVE kernel_size: 3 stride: 2 pad: 1 ceil_mode: false"),
    "padded average": pool("pool: AVE kernel_size: 3 pad: 1"),
    "classifier": after("InnerProduct", "inner_product_param { num_output: 4 }", "c")
    + layer("Softmax", "", "out", "prob"),
}


@pytest.mark.parametrize("name", REPAIRED)
def test_what_the_parser_would_misread_or_reject_is_written_in_a_form_that_it_reads(tmp_path, name):
    write_network(tmp_path, REPAIRED[name])
    folder = for_nvdla(tmp_path, SOURCE)
    assert_the_compiler_reads(folder)
    assert_computes_the_same(folder, tmp_path / "clean.onnx")


def test_a_concat_s_bottoms_start_on_whole_atoms(tmp_path):
    write_network(tmp_path, REPAIRED["unaligned concat"])
    layers = read_definition(for_nvdla(tmp_path, SOURCE) / "network.prototxt").layers
    channels = {each.tops[0]: each.body.block("convolution_param").text("num_output") for each in layers}
    (concat,) = (each for each in layers if each.type == "Concat")
    assert [channels[bottom] for bottom in concat.bottoms] == ["32", "32", "32", "5"]


def test_a_model_of_another_framework_is_written_as_caffe_with_the_ranges_that_were_measured(tmp_path):
    text = """(float[1,3,8,8] x) => (float[1,4] y) {
        c = Conv <auto_pad = "SAME_UPPER"> (x, k)  r = Relu (c)  p = GlobalAveragePool (r)
        f = Flatten (p)  y = MatMul (f, m) }"""
    save_graph(graph(text, k=(8, 3, 3, 3), m=(8, 4)), tmp_path / "m.onnx")
    folder = for_nvdla(tmp_path, {"path": "m.onnx"})
    assert_the_compiler_reads(folder)
    assert_computes_the_same(folder, tmp_path / "m.onnx")
    table, ranges = json.loads((folder / "calibration.json").read_text()), Plan.load(tmp_path / "plan").ranges
    for each in read_definition(folder / "network.prototxt").layers:
        assert table[each.name] == table_entry(ranges[each.tops[0]])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (after("ReLU", "relu_param { negative_slope: 0.1 }"), "'out' .* ignores a ReLU's negative_slope"),
        (after("PReLU"), "no PReLU"),
        (after("Sigmoid"), "no Sigmoid in INT8"),
        (after("LRN"), "no LRN in INT8"),
        (after("ELU"), "no such layer"),
        (after("Softmax"), "only one vector"),
        (after("Eltwise", "eltwise_param { operation: PROD }", "a b"), "only add"),
        (after("Concat", "concat_param { axis: 2 }", "a b"), "only channels"),
        (
            after("InnerProduct", "inner_product_param { num_output: 4 axis: 2 }"),
            "mixes the samples|whole sample",
        ),
        (
            after("Reshape", "reshape_param { shape { dim: [0, 8, 20, 20] } }") + conv("g", bottom="out"),
            "Reshape",
        ),
        (pool("pool: AVE global_pooling: true"), "up to 8"),
        (pool("pool: AVE kernel_size: 3 stride: 2"), "past the edge"),
        (after("ReLU") + conv("g", 8, "kernel_size: 4 stride: 2 pad: 1", "out", "Deconvolution"), "padding"),
    ],
)
def test_what_has_no_such_form_is_refused(tmp_path, text, said):
    write_network(tmp_path, text)
    with pytest.raises(EngineryError, match=said):
        for_nvdla(tmp_path, SOURCE)


def test_an_output_that_a_layer_reads_is_refused(tmp_path):
    write_network(tmp_path, after("ReLU"))
    with pytest.raises(EngineryError, match="only results that no layer reads"):
        for_nvdla(tmp_path, SOURCE, outputs=["a", "out"])
