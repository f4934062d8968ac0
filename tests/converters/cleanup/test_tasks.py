"""`task: classify` and `task: semantic` give the standard outputs, and every graph's outputs get meanings."""

import numpy as np
import pytest
from PIL import Image

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.heads import class_map
from converters.predictor.agreement import compare_engine
from targets.kit.recording import _LIMITS
from tests.converters.cleanup.graphs import build_engine, clean, write_graph

POOLED = "c = Conv(x, w) z = GlobalAveragePool(c) f = Flatten(z)"
COARSE = "z = Conv<strides=[4,4]>(x, w)"
DYNAMIC = {
    "inputs": {"x": {"shape": [3, "h", "v"]}},
    "axes": {"h": {"min": 16, "max": 40}, "v": {"min": 20, "max": 52}},
}


def model(tmp_path, outputs, body, classes=5, size="16,24", opset=13, **constants):
    text = f"(float[1,3,{size}] x) => ({outputs}) {{ {body} }}"
    return write_graph(tmp_path / "m.onnx", text, opset, w=(classes, 3, 1, 1), **constants)


def both(cleaned, size="max"):
    """The clean graph's outputs for a batch, and the export's first for each picture of it."""
    feeds, source = probe(cleaned.interface, size, seed=7), Session(cleaned.exported)
    own = [next(iter(source.run({"x": picture[None]}).values())) for picture in feeds["x"]]
    return cleaned.run(feeds), np.concatenate(own)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def binary(shares):
    return np.concatenate([1 - shares, shares], 1)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("shape", "end", "classes", "wanted"),
    [
        ("1,5", "y = Identity(f)", 5, softmax),
        ("1,5", "y = Softmax(f)", 5, np.asarray),
        ("1,5", "e = Exp(f) s = ReduceSum(e, one) y = Div(e, s)", 5, np.asarray),
        ("1,5", "y = LogSoftmax(f)", 5, np.exp),
        ("1,5,1,1", "y = Identity(z)", 5, softmax),
        ("1,5", "y = Sigmoid(f)", 5, np.asarray),
        ("1,1", "y = Identity(f)", 1, lambda logits: binary(sigmoid(logits))),
        ("1,1", "y = Sigmoid(f)", 1, binary),
    ],
)
def test_a_classifier_gives_probabilities(tmp_path, shape, end, classes, wanted):
    cleaned = clean(
        model(tmp_path, f"float[{shape}] y", f"{POOLED} {end}", classes, one=[1]), task="classify"
    )
    got, own = both(cleaned)
    np.testing.assert_allclose(got["probabilities"], wanted(own.reshape(3, -1)), atol=1e-6)
    assert cleaned.shapes == {"probabilities": ("batch", max(classes, 2))}
    assert (cleaned.interface.task, cleaned.interface.meanings) == (
        "classify",
        {"probabilities": "probabilities"},
    )


def test_auxiliary_outputs_are_dropped_unless_listed(tmp_path):
    outputs = "float[1,5] early, float[1,5] probabilities, float[1,5] f"
    body = f"{POOLED} early = MatMul(f, a) h = MatMul(f, b) r = Relu(h) probabilities = MatMul(r, a)"
    source = model(tmp_path, outputs, body, a=(5, 5), b=(5, 5))
    cleaned = clean(source, batch=1, task="classify")
    feeds = probe(cleaned.interface)
    wanted = softmax(Session(source).run(feeds)["probabilities"])
    np.testing.assert_allclose(cleaned.run(feeds)["probabilities"], wanted, atol=1e-6)
    assert list(cleaned.shapes) == ["probabilities"]
    assert "drops 'early', 'f'" in cleaned.warnings
    listed = {"outputs": ["f", "probabilities"]}
    assert list(clean(source, export=listed, task="classify", **listed).shapes) == ["probabilities", "f"]


@pytest.mark.parametrize(
    ("end", "task", "meanings"),
    [
        ("Identity", None, {"y": "logits"}),
        ("Softmax", None, {"y": "probabilities"}),
        ("Softmax", "raw", {}),
        ("LpNormalization", None, {}),
    ],
)
def test_a_raw_classifier_keeps_its_output(tmp_path, end, task, meanings):
    cleaned = clean(model(tmp_path, "float[1,5] y", f"{POOLED} y = {end}(f)"), task=task)
    assert (cleaned.interface.task, cleaned.interface.meanings) == (
        "classify" if meanings else "raw",
        meanings,
    )
    assert list(cleaned.shapes) == ["y"]


@pytest.mark.parametrize(
    ("outputs", "body", "settings", "message"),
    [
        ("float[1,5] f", POOLED, {"task": "semantic"}, "no output has scores or a class for each pixel"),
        ("float[1,5] f", POOLED, {"task": "pose"}, "Add `detection`"),
        ("float[1,5] f", POOLED, {"task": "classify", "detection": {"head": "yolov8"}}, "finds boxes"),
        ("float[1,5,4,6] z", COARSE, {"task": "classify"}, r"gives 'z' \[batch, 5, 4, 6\]: no output"),
        ("int64[1,1] y", f"{POOLED} y = ArgMax<axis=1>(f)", {"task": "classify"}, "from the scores in 'f'"),
        (
            "float[1,5] p, float[1,5] q",
            f"{POOLED} p = MatMul(f, a) q = MatMul(f, b)",
            {"task": "classify"},
            "each of p, q",
        ),
    ],
)
def test_a_task_that_does_not_fit_is_refused(tmp_path, outputs, body, settings, message):
    with pytest.raises(EngineryError, match=message):
        clean(model(tmp_path, outputs, body, a=(5, 5), b=(5, 5)), **settings)


def enlarged(scores, size):
    """By Pillow, which enlarges as PyTorch does with unaligned corners."""
    planes = scores.reshape(-1, *scores.shape[2:])
    planes = [np.asarray(Image.fromarray(plane).resize(size[::-1], Image.BILINEAR)) for plane in planes]
    return np.reshape(planes, (*scores.shape[:2], *size))


@pytest.mark.parametrize(
    ("output", "end", "classes", "opset", "logits", "shares"),
    [
        ("float[1,5,4,6]", "y = Identity(z)", 5, 11, np.asarray, softmax),
        (
            "float[1,4,6,4]",
            "y = Transpose<perm=[0,2,3,1]>(z)",
            4,
            13,
            lambda y: np.moveaxis(y, 3, 1),
            softmax,
        ),
        ("float[1,5,4,6]", "y = Softmax<axis=1>(z)", 5, 13, np.asarray, np.asarray),
        ("float[1,1,4,6]", "y = Identity(z)", 1, 13, lambda y: np.concatenate([0 * y, y], 1), softmax),
        (
            "float[1,4,6]",
            "s = Sigmoid(z) y = Squeeze(s, one)",
            1,
            13,
            lambda y: binary(y[:, None]),
            np.asarray,
        ),
    ],
)
def test_a_segmenter_gives_a_class_map(tmp_path, output, end, classes, opset, logits, shares):
    source = model(tmp_path, f"{output} y", f"{COARSE} {end}", classes, opset=opset, one=[1])
    cleaned = clean(source, task="semantic")
    got, own = both(cleaned)
    np.testing.assert_allclose(got["class_scores"], shares(logits(own)), atol=1e-6)
    np.testing.assert_array_equal(got["class_map"], enlarged(logits(own), (16, 24)).argmax(1))
    assert got["class_map"].dtype == np.int32 and len(np.unique(got["class_map"])) > 1
    assert cleaned.shapes == {
        "class_map": ("batch", 16, 24),
        "class_scores": ("batch", max(classes, 2), 4, 6),
    }
    assert cleaned.interface.meanings == {"class_map": "class_map", "class_scores": "class_scores"}


@pytest.mark.parametrize(
    ("body", "scored", "stride"),
    [
        ("z = Conv(x, w) y = ArgMax<axis=1, keepdims=0>(z)", True, 1),
        (f"{COARSE} a = ArgMax<axis=1, keepdims=0>(z) y = Gather(ids, a)", False, 4),
    ],
)
def test_a_models_own_class_map_is_kept(tmp_path, body, scored, stride):
    cleaned = clean(model(tmp_path, "int64[1,?,?] y", body, ids=[7, 8, 11, 12, 13]), task="semantic")
    got, own = both(cleaned)
    np.testing.assert_array_equal(got["class_map"], own.repeat(stride, 1).repeat(stride, 2))
    assert ("class_scores" in got) == scored and cleaned.interface.task == "semantic"


def test_many_classes_are_enlarged_in_groups_at_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(class_map, "_MOST_VALUES", 3 * 40 * 52 * 4)
    source = model(tmp_path, "float[1,11,?,?] z", COARSE, 11, size="h,v")
    cleaned = clean(source, export=DYNAMIC, task="semantic")
    assert cleaned.ops.count("Resize") == 3
    for size in ("min", "max"):
        got, own = both(cleaned, size)
        np.testing.assert_array_equal(got["class_map"], enlarged(own, got["class_map"].shape[1:]).argmax(1))
    assert cleaned.shapes["class_map"] == ("batch", *cleaned.interface.inputs[0].shape[2:])
    assert build_engine(cleaned.path, 32)["class_map"] == (-1, -1, -1)


def segmented(logits):
    return {
        "class_map": enlarged(logits, (32, 32)).argmax(1).astype(np.int32),
        "class_scores": softmax(logits),
    }


@pytest.mark.parametrize("scale", [0.01, 3])
def test_near_ties_are_forgiven_and_a_wrong_map_is_not(scale):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, scale, (2, 4, 8, 8)).astype(np.float32)
    logits[:, 1] = logits[:, 0]  # wherever these two lead, rounding decides
    wanted = segmented(logits)
    rounded = segmented(logits * (1 + rng.normal(0, 1e-6, logits.shape).astype(np.float32)))
    assert np.mean(wanted["class_map"] != rounded["class_map"]) > 0.1
    assert compare("stage", [(wanted, rounded)]).status == "passed"
    assert compare_engine([(wanted, rounded)], _LIMITS["fp32"], None).status == "passed"
    for wrong in (wanted["class_map"].swapaxes(1, 2), wanted["class_map"][::-1], 0 * wanted["class_map"] + 9):
        pairs = [(wanted, wanted | {"class_map": wrong})]
        assert compare("stage", pairs).status == "failed"
        assert {compare_engine(pairs, limits, None).status for limits in _LIMITS.values()} == {"failed"}
