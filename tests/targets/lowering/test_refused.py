"""Operators and attributes that a release refuses, though plain operators express them exactly."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from converters.data.generated import probe
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.graph.interface import Interface
from converters.settings.shapes import Span
from targets.check.report import check_graph
from targets.settings.graph import GraphOptions
from tests.converters.cleanup.graphs import build_engine, clean, write_graph
from tests.targets.graphs import platform, prepared
from tests.targets.lowering.cases import loose, refused

SIDE = {"side": Span(min=5, opt=7, max=10)}


@pytest.mark.parametrize(
    ("name", "version"), [(name, each) for name, case in refused().items() for each in case[0]]
)
def test_what_the_check_refuses_is_lowered_and_computes_the_same(name, version, tmp_path):
    source, out, findings = prepared(tmp_path, refused()[name][1], version, SIDE)
    assert any(
        each.severity == "error" for each in check_graph(source, platform(version), GraphOptions(), "fp32")
    )
    assert [check.status for check in findings.checks] == ["passed", "passed"]
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    feeds = probe(Interface.beside(source), "opt", seed=7)
    assert (
        compare(name, [(Session(source).run(feeds), Session(out / "model.onnx").run(feeds))]).status
        == "passed"
    )


@pytest.mark.parametrize("name", ["unpool", "fold_overlapping", "scatter_add", "long_top_k", "roi_pool"])
def test_the_real_builder_takes_it(name, tmp_path):
    assert list(build_engine(prepared(tmp_path, refused()[name][1], "rtx")[1] / "model.onnx")) == ["y"]


@pytest.mark.parametrize(
    ("nodes", "opset", "constants"),
    [
        ("a = Expm1(x)  b = Log1p(a)  y = LogCumSumExp <axis=2> (b)", 29, {}),
        ("y = CumProd <reverse=1> (x, axis)", 26, {"axis": 3}),
        ("w = HammingWindow(size)  y = Mul(x, w)", 29, {"size": 8}),
        ("y = MeanVarianceNormalization <epsilon=0.5> (x)", 29, {}),
        (
            's = Slice(x, one, end, two)  y = SpaceToDepth <blocksize=2, mode="CRD"> (s)',
            28,
            {"one": [1], "end": [7], "two": [2]},
        ),
        (
            """b = Mul(x, many)  i = Cast <to=6> (b)  l = BitShift <direction="LEFT"> (i, by)
            r = BitShift <direction="RIGHT"> (l, by)  y = Cast <to=1> (r)""",
            28,
            {"many": np.float32(900), "by": np.int32([0, 1, 5, 22, 30, 31, 32, -1])},
        ),
        (
            "t = Squeeze(x, one)  y = GRU <hidden_size=3, layout=1> (t, w, r)",
            20,
            {"one": [1], "w": (1, 9, 8), "r": (1, 9, 3)},
        ),
    ],
)
def test_what_onnx_runtime_may_not_run_agrees_with_the_reference(nodes, opset, constants, tmp_path):
    model = loose(nodes, inputs=f"float[batch,{1 if 'GRU' in nodes else 4},7,8]", opset=opset, **constants)
    source, out, _ = prepared(tmp_path, model, "10.3")
    feeds = probe(Interface.beside(source), "max", seed=7)
    (wanted,) = ReferenceEvaluator(str(source)).run(None, feeds)
    np.testing.assert_allclose(Session(out / "model.onnx").run(feeds)["y"], wanted, rtol=1e-4, atol=1e-5)


def test_draws_follow_the_softmax_of_their_logits(tmp_path):
    model = loose("i = Multinomial <sample_size=20000> (x)  y = Cast <to=1> (i)", 2, "float[batch,3]")
    shares = np.float32([[0.1, 0.3, 0.6]])
    draws = Session(prepared(tmp_path, model, "10.3")[1] / "model.onnx").run({"x": np.log(shares)})["y"]
    np.testing.assert_allclose(np.bincount(draws[0].astype(int)) / draws.size, shares[0], atol=0.03)


def test_a_model_of_one_image_with_unpooling_and_folding_takes_a_batch(tmp_path):
    text = """(float[1,4,6,6] x) => (float[1,1,12,12] y) {
        p, i = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x)
        u = MaxUnpool <kernel_shape=[2,2], strides=[2,2]> (p, i, whole)  r = Reshape(u, rows)
        y = Col2Im <strides=[2,2]> (r, image, block) }"""
    given = {"whole": [1, 4, 6, 6], "rows": [1, 4, 36], "image": [12, 12], "block": [2, 2]}
    clean(write_graph(tmp_path / "m.onnx", text, 18, **given)).assert_each_image_its_own()
