"""Rounding and ties fail no check, and faults beside them still do."""

import numpy as np
import pytest

from converters.cleanup.batch import mixing
from converters.cleanup.runs import batch_axes
from converters.cleanup.state import State
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Findings
from converters.frontends.result import check_parity
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.settings.cleanup import CleanSettings
from tests.converters.cleanup.graphs import clean, write_graph

RNG = np.random.default_rng(0)
X = RNG.normal(0, 1, (1, 200, 16)).astype(np.float32)
W = RNG.normal(0, 0.2, (16, 8)).astype(np.float32)
RANKED = """(float[1,200,16] x) => (float[1,40] s, float[1,40,16] rows) {
    z = MatMul(x, w) b = Add(z, bias) p = Sigmoid(b) s, i = TopK<axis=1>(p, k)
    flat = Squeeze(i, zero) rows = Gather<axis=1>(x, flat) }"""


def parity(graph, expected, x=X):
    """The check's status, for outputs that are not simply close."""
    findings = Findings()
    assert compare("plain", [(expected, Session(graph).run({"x": x}))]).status == "failed"
    try:
        check_parity(graph, [({"x": x}, expected)], findings)
    except EngineryError:
        return "failed"
    return findings.checks[0].status


def sigmoid(logits):
    return np.float32(1 / (1 + np.exp(-np.float64(logits))))


def test_a_sigmoids_tail(tmp_path):
    text = "(float[1,200,16] x) => (float[1,200,8] y) { z = MatMul(x, w) b = Add(z, bias) y = Sigmoid(b) }"
    graph = write_graph(tmp_path / "m.onnx", text, w=W, bias=np.float32(-11.5))
    exact = sigmoid(X @ W - 11.5)
    assert parity(graph, {"y": exact}) == "passed"
    assert parity(graph, {"y": exact * 1.05}) == "failed"


def test_a_sum_that_cancels(tmp_path):
    text = "(float[1,200,16] x) => (float[1,200,8] y) { z = MatMul(x, w) y = Sub(z, mean) }"
    x, mean = X + 3000, np.float32(3000 * W.sum(0))
    graph = write_graph(tmp_path / "m.onnx", text, w=W, mean=mean)
    exact = np.float32(np.float64(x) @ W - mean)
    assert parity(graph, {"y": exact}, x) == "passed"
    assert parity(graph, {"y": exact * 1.05}, x) == "failed"


@pytest.mark.parametrize(("clear", "status"), [(20, "passed"), (0, "not_run")])
def test_ties_in_a_topk(clear, status, tmp_path):
    """Beyond the `clear` best rows, all scores are equal, and the source takes the last of those."""
    x = X.copy()
    x[0, :, 0] = np.maximum(clear - np.arange(200), 0) / 10
    constants = {"w": np.eye(16, dtype=np.float32)[0], "bias": np.float32(-1), "k": [40], "zero": [0]}
    graph = write_graph(tmp_path / "m.onnx", RANKED, **constants)
    order = np.r_[:clear, 199 : 159 + clear : -1]
    source = {"s": sigmoid(x[:, order, 0] - 1), "rows": x[:, order]}
    assert parity(graph, source, x) == status
    assert parity(graph, source | {"s": source["s"] * 1.01}, x) == "failed"
    if clear:
        assert parity(graph, source | {"rows": source["rows"] * 1.01}, x) == "failed"
        assert parity(graph, source | {"rows": x[:, np.r_[1, 0, order[2:]]]}, x) == "failed"


@pytest.mark.parametrize(
    ("count", "levels", "status"), [(3, 1, "passed"), (3, 5, "failed"), (150, 1, "failed")]
)
def test_a_quantizer_flips_a_few_values_that_no_trial_did(count, levels, status, tmp_path):
    """Half of the output is far larger, as a box's pixels are beside its scores."""
    text = """(float[1,1000,16] x) => (float[1,1000,2000] y) {
        z = MatMul(x, w) q = QuantizeLinear(z, level, zero) small = DequantizeLinear(q, level, zero)
        far = Add(small, offset) large = Mul(far, factor) y = Concat<axis=2>(small, large) }"""
    rng, level = np.random.default_rng(1), np.float32(1 / 50)
    x, w = np.float32(rng.normal(0, 1, (1, 1000, 16))), np.float32(rng.normal(0, 0.3, (16, 1000)))
    sizes = {"offset": np.float32(7), "factor": np.float32(10)}
    graph = write_graph(tmp_path / "m.onnx", text, w=w, level=level, zero=np.int8(0), **sizes)
    source = Session(graph, optimize=False).run({"x": x})
    source["y"][0, :count, 0] += levels * level
    source["y"][0, 5, 1500] += 10 * level  # one level of the large half, which must not excuse the small
    assert parity(graph, source, x) == status


def test_rounding_in_a_sigmoid_is_not_taken_for_mixing(tmp_path, monkeypatch):
    text = """(float[batch,200,16] x) => (float[] y) {
        z = MatMul(x, w) b = Add(z, bias) p = Sigmoid(b) m = ReduceMax<axes=[0]>(z) y = Add(p, m) }"""
    exported = clean(write_graph(tmp_path / "m.onnx", text, w=W, bias=np.float32(-11.5)), batch=1).exported
    interface = Interface.beside(exported)
    state = State(load_graph(exported), interface, CleanSettings(), batch_axes(interface))
    state.record()
    observe = State.observe

    def with_another_last_bit(*arguments):
        *alone, both = observe(*arguments)
        return [*alone, both | {"p": both["p"] + np.float32(2**-24)}]

    monkeypatch.setattr(State, "observe", with_another_last_bit)
    assert str(mixing.find_fault(state, "")).startswith("ReduceMax node")


@pytest.mark.parametrize(
    "noise",
    [
        "r = RandomNormalLike<scale=0.002>(z) y = Add(z, r)",
        "r = RandomNormalLike(z) y = Add(z, r)",
        "on = Constant<value=bool {1}>() ratio = Constant<value=float {0.2}>() y = Dropout(z, ratio, on)",
    ],
)
def test_a_graphs_own_randomness_is_not_taken_for_rounding(noise, tmp_path):
    text = f"(float[1,200,16] x) => (float[1,200,8] y) {{ z = MatMul(x, w) {noise} }}"
    graph = write_graph(tmp_path / "m.onnx", text, w=W)
    assert parity(graph, {"y": X @ W}) == "failed"


@pytest.mark.parametrize("spoiled", [8, 2])
def test_a_graph_that_loses_what_its_source_keeps_cannot_excuse_itself(spoiled, tmp_path):
    """The source subtracts first. The graph cancels large sums, and some columns are left with noise."""
    text = """(float[1,200,16] x) => (float[1,200,8] y) {
        z = MatMul(x, w) far = Add(z, offset) sum = MatMul(far, eye) y = Sub(sum, offset) }"""
    offset = np.float32(3e7) * (np.arange(8) < spoiled).astype(np.float32)
    graph = write_graph(tmp_path / "m.onnx", text, w=W, offset=offset, eye=np.eye(8, dtype=np.float32))
    assert parity(graph, {"y": X @ W}) == "failed"
