import numpy as np
import pytest

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from tests.converters.cleanup.case_c import write_case_c
from tests.converters.cleanup.graphs import build_engine, clean, write_graph

SELECT = "s = Gather<axis=2>(x, first) m = Greater(s, limit) "
NONZERO = SELECT + "[pick] n = NonZero(m) t = Transpose(n) rows = GatherND(x, t) "


def model(tmp_path, body, limit=0.2, size=1):
    text = f"(float[{size},9,3] x) => (float[] y) {{ {body} }}"
    return write_graph(tmp_path / "m.onnx", text, first=np.int64(0), limit=np.float32(limit), flat=[-1])


def assert_padded(cleaned, name, count):
    feeds = probe(cleaned.interface, "max", seed=5)
    results = cleaned.run(feeds)
    for image in range(cleaned.interface.batch.max):
        wanted = Session(cleaned.exported).run({key: array[[image]] for key, array in feeds.items()})[name]
        assert 0 < len(wanted) == results[count][image, 0] < len(results[name][image])
        np.testing.assert_allclose(results[name][image, : len(wanted)], wanted, atol=1e-5)
        assert not results[name][image, len(wanted) :].any()


@pytest.mark.parametrize("size", [1, "n"])
@pytest.mark.parametrize(
    "body",
    [
        NONZERO + "y = Exp(rows)",
        SELECT + "f = Reshape(m, flat) r = Gather(x, first) y = Compress<axis=0>(r, f)",
    ],
)
def test_selected_rows_come_first_with_their_count(body, size, tmp_path):
    cleaned = clean(model(tmp_path, body, size=size))
    assert_padded(cleaned, "y", "y_count")
    assert build_engine(cleaned.path) == {"y": (-1, 9, 3), "y_count": (-1, 1)}


def test_more_rows_than_topk_can_sort(tmp_path):
    cleaned = clean(write_case_c(tmp_path / "faces.onnx", selects=True), batch=2)
    assert_padded(cleaned, "face_rows", "face_boxes_count")
    assert build_engine(cleaned.path)["person_rows"] == (-1, 9920, 15)


@pytest.mark.parametrize("tail", ["y = Softmax<axis=0>(rows)", "y = ReduceMean<axes=[0]>(rows)"])
def test_rows_that_affect_each_other_are_not_padded_even_if_probes_select_none(tail, tmp_path):
    with pytest.raises(EngineryError, match=r"NonZero node 'pick'.* cannot be padded"):
        clean(model(tmp_path, NONZERO + tail, limit=5))


PRELUDE = """v = Gather(x, i0) s = Gather<axis=1>(v, i0) m = Greater(s, limit) n = NonZero(m) t = Transpose(n)
    rows = GatherND(v, t) best = GatherND(s, t) size = Shape(best)
    ones = Cast<to=7>(m) total = ReduceSum(ones)
    other = Less(s, minus) rest = Compress<axis=0>(v, other) """
NUMBERS = {
    **{f"k{value}": [value] for value in (0, 1, 2, 3, 4, 12)},
    "i0": np.int64(0),
    "i1": np.int64(1),
    "flat": [-1],
    "w": (3, 2),
    "extra": (2, 3),
    "half": np.float32(0.5),
    "limit": np.float32(0.2),
    "minus": np.float32(-0.4),
}
PADDED = {
    "maximum": "top = ReduceMax(rows) d = Max(top, half) y = Div(rows, d)",
    "sum": "y = ReduceSum(rows, k0)",
    "count": "y = Cast<to=1>(size)",
    "logarithm": "y = Log(best)",
    "weights": "p = MatMul(rows, w) y = Softmax<axis=1>(p)",
    "flattened": "y = Reshape(rows, flat)",
    "from the second": "y = Slice(rows, k1, k4)",
    "all but the last": "y = Slice(rows, k0, flat)",
    "counted slice": "y = Slice(v, k0, total)",
    "counted and capped": "c = Min(total, k3) y = Slice(v, k0, c)",
    "slice to the best": "a = ArgMax(s) e = Sub(a, k4) y = Slice(v, k0, e)",
    "counted top": "c = Min(total, k3) y, i = TopK(s, c)",
    "top of the selected": "c = Min(size, k3) b, i = TopK(best, c) y = Gather(rows, i)",
    "lowest first": "y, i = TopK<largest=0>(best, size)",
    "top by the best": "a = ArgMax(s) y, i = TopK(s, a)",
    "second mask": "c = Gather<axis=1>(rows, i1) g = Less(c, half) y = Compress<axis=0>(rows, g)",
    "two selections": "y = Concat<axis=0>(rows, extra, rest)",
    "last row": "j = Concat<axis=0>(extra, rows) y = Gather(j, flat)",
    "own padding": "d = Sub(k12, size) p = Concat<axis=0>(k0, k0, d, k0) y = Pad(rows, p, half)",
    "own zeros": "d = Sub(k12, size) z = ConstantOfShape(d) y = Concat<axis=0>(best, z)",
    "numbered": "e = Squeeze(size, k0) r = Range(i0, e, i1) f = Cast<to=1>(r) y = Add(f, best)",
    "written back": "u = Exp(rows) y = ScatterND(v, t, u)",
    "running sum": "y = CumSum<reverse=1>(best, i0)",
    "branch on none": """e = Equal(size, k0) y = If(e) <
        then_branch = a () => (float[] p) { p = Neg(s) },
        else_branch = b () => (float[] q) { q = Abs(s) }>""",
}
REFUSED = {
    "t2 = Transpose(rows) y = Reshape(t2, flat)": "Reshape node .* mixes real rows with the padding",
    "t2 = Transpose(rows) y = MatMul(t2, rows)": "MatMul node .* works across the rows",
    "y = Slice(rows, flat, k12)": "Slice node .* counts rows from the end",
    "y = Unique(best)": "Unique node .* has no rule",
}


def selecting(tmp_path, tail, **numbers):
    text = f"(float[1,9,3] x) => (float[] y) {{ {PRELUDE} {tail} }}"
    return write_graph(tmp_path / "m.onnx", text, **NUMBERS | numbers)


@pytest.mark.parametrize("tail", PADDED.values(), ids=PADDED)
def test_what_follows_a_selection_holds_for_any_number_of_rows(tail, tmp_path):
    cleaned = clean(selecting(tmp_path, tail), batch=10)
    images = np.random.default_rng(1).uniform(-1, 0.2, (10, 9, 3)).astype(np.float32)
    for count, image in enumerate(images):
        image[np.random.default_rng(count).permutation(9)[:count]] += 1.3
    cleaned.assert_same_rows({"x": images})
    assert (cleaned.checks["padding"], cleaned.checks["padded batch"]) == ("passed", "passed")
    assert -1 not in build_engine(cleaned.path)["y"][1:]


@pytest.mark.parametrize(("tail", "reason"), REFUSED.items())
def test_a_refusal_names_the_node_that_cannot_take_padding(tail, reason, tmp_path):
    with pytest.raises(EngineryError, match=f"cannot be padded: {reason}"):
        clean(selecting(tmp_path, tail))


def test_a_selection_that_never_selects_is_not_reported_as_proved(tmp_path):
    checks = clean(selecting(tmp_path, "y = Exp(rows)", limit=np.float32(1e6))).checks
    assert (checks["padding"], checks["padded batch"]) == ("not_run", "not_run")


def test_a_branch_on_an_empty_selection_is_not_decided_by_probes_that_select_nothing(tmp_path):
    cleaned = clean(selecting(tmp_path, PADDED["branch on none"], limit=np.float32(50)), batch=2)
    cleaned.assert_same_rows({"x": np.float32([np.full((9, 3), 60), np.full((9, 3), 1)])})
