import numpy as np
import pytest

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.frontends.sources import FRONTENDS
from converters.graph.files import load_graph
from converters.heads.nms.rules import Nms
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.settings.source import Source
from converters.tensorflow.ssd import repair


@pytest.fixture
def ssd(worker, tmp_path):
    def make(**design):
        path = tmp_path / ("ssd.pb" if design.get("form", "frozen").startswith("frozen") else "ssd")
        worker.make("small_ssd:make", path=path, **design)
        return path

    return make


def matches_tensorflow(worker, model, result):
    """On other pictures than the export's own checks used, with the model loaded as its users load it."""
    (name, pictures), folder = probe(result.interface, "max", seed=7).popitem(), result.path.parent
    np.save(folder / "pictures.npy", pictures.transpose(0, 2, 3, 1).astype(np.uint8))
    worker.make(
        "small_ssd:detections", model=model, pictures=folder / "pictures.npy", results=folder / "own.npz"
    )
    own = dict(np.load(folder / "own.npz"))
    own["num_detections"] = own["num_detections"][:, None]
    check = compare("detections", [(own, result.run(**{name: pictures}))])
    return check.status == "passed" and check.figures["contested_detections"] == 0


@pytest.mark.parametrize(
    ("design", "read"),
    [
        (
            {},
            {
                "clip": "after",
                "drop_empty": True,
                "class_offset": 1,
                "max_per_class": 20,
                "max_detections": 30,
            },
        ),
        (
            {"nms": "clip_before", "score": 0.4, "iou": 0.45},
            {"clip": "before", "score_threshold": 0.4, "iou_threshold": 0.45},
        ),
        (
            {"classes": 1, "background": False, "scales": [8, 9, 3, 4]},
            {"has_background": False, "box_scales": [8, 9, 3, 4]},
        ),
        (
            {"form": "saved_model", "fpn": True, "normalise": "resnet", "classes": 7},
            {"columns": 8, "anchors": 120},
        ),
        ({"form": "batched", "score_function": "softmax"}, {"score_function": "softmax"}),
        ({"form": "saved_model", "nms": "agnostic", "normalise": "gray"}, {"class_agnostic": True}),
        ({"form": "batched", "nms": "combined"}, {"clip": "after", "drop_empty": False}),
    ],
)
def test_reads_everything_from_the_graph(export, worker, ssd, design, read):
    model = ssd(**design)
    result = export(model, batch={"max": 4})
    facts = result.findings.facts["ssd"]
    assert read.items() <= (facts | facts["nms"]).items()
    assert result.proved and [each.name for each in result.findings.repairs] == ["tensorflow_ssd"]
    assert list(result.inputs.values()) == [("batch", 3, 48, 64)] and result.outputs == list(
        DETECTION_OUTPUTS
    )
    assert "Loop" not in result.ops and result.ops.count("Transpose") == 4  # one behind each predictor
    assert matches_tensorflow(worker, model, result)


@pytest.mark.parametrize(("branches", "producer"), [("convolutions", "enginery"), ("pooling", "tf2onnx")])
def test_only_a_plain_backbone_goes_round_tf2onnx(export, worker, ssd, branches, producer):
    model = ssd(branches=branches, size=[46, 61])
    result = export(model, batch={"max": 3})
    assert load_graph(result.path).producer_name == producer
    assert result.proved and matches_tensorflow(worker, model, result)
    assert {"Conv2D_2", "depthwise", "Relu"} <= set(result.interface.layers)
    assert all(result.interface.layers[name] == name for name in ("normalise/mul", "normalise/add"))


def test_a_plain_backbone_takes_nhwc_and_gives_its_feature_maps(export, ssd):
    inputs, outputs = {"image_tensor": {"layout": "nhwc"}}, ["detection_boxes", "Relu6_1"]
    result = export(ssd(), inputs=inputs, outputs=outputs)
    assert result.proved and result.inputs == {"image_tensor": ("batch", 48, 64, 3)}
    assert result.interface.outputs[-1].shape == ("batch", 6, 8, 8)


def test_tf1_saved_model_of_the_zoo(export, worker, ssd, tmp_path):
    worker.make(
        "small_ssd:as_tf1_saved_model", frozen=ssd(nms="clip_before"), folder=tmp_path / "saved_model"
    )
    assert list(export(tmp_path / "saved_model").inputs) == ["image_tensor"]
    assert export(tmp_path / "saved_model", inputs={"image_tensor:0": {"shape": [3, 48, 64]}}).proved
    with pytest.raises(EngineryError, match=r"(?s)no input 'input_tensor:0'.*image_tensor"):
        export(tmp_path / "saved_model", inputs={"input_tensor:0": {}})
    with pytest.raises(EngineryError, match=r"(?s)resizes such a picture to 48×64.*\[3, 48, 64\]"):
        export(tmp_path / "saved_model", inputs={"image_tensor": {"shape": [24, 24, 3]}})


def test_tells_outputs_by_what_they_hold(export, ssd):
    result = export(ssd(form="frozen_tf2"))
    assert result.proved and result.outputs == list(DETECTION_OUTPUTS)


def test_export_for_one_cameras_size_takes_the_training_size(export, ssd):
    result = export(ssd(input_shape=[1, 72, 128, 3]), batch=2)
    assert result.proved and result.inputs == {"image_tensor": ("batch", 3, 48, 64)}


def test_resizer_that_keeps_the_aspect_ratio(export, worker, ssd):
    model = ssd(resizer="padded", size=[64, 64])
    assert "aspect ratio" in export(model).findings.warnings[0]
    result = export(model, inputs={"image_tensor": {"shape": [3, 36, 64]}}, batch=2)
    assert result.proved and not result.findings.warnings and matches_tensorflow(worker, model, result)


def test_raw_outputs_on_request(export, ssd):
    model = ssd(form="saved_model")
    assert export(model, outputs=["detection_scores", "raw_detection_scores"]).outputs == [
        *DETECTION_OUTPUTS,
        "raw_detection_scores",
    ]
    result = export(model, outputs=["raw_detection_boxes", "raw_detection_scores"], batch=2)
    assert result.proved and "Nms" not in result.ops
    assert [each.shape for each in result.interface.outputs] == [("batch", 120, 4), ("batch", 120, 4)]


@pytest.mark.parametrize(
    "fault", [{}, {"iou_threshold": 0.5}, {"clip": "before"}, {"class_offset": 0}, {"score_threshold": 0.4}]
)
def test_proof_has_teeth_even_if_pictures_give_no_detection(export, ssd, monkeypatch, fault):
    def spoilt(facts, runs):
        assert not any(expected["num_detections"].any() for expected in runs)
        return Nms(**facts.rules.nms | fault)

    monkeypatch.setattr(repair, "_with_enough_candidates", spoilt)
    model = ssd(bias=-40.0, per_class=100, total=100)
    if fault:
        with pytest.raises(EngineryError, match="'SSD head' failed"):
            export(model)
    else:
        result = export(model)
        assert result.proved and result.findings.checks[0].figures["matched_detections"] > 100


@pytest.mark.parametrize("rule", [{"classes": 12, "hidden_class": 4}, {"lowest": 0.01}])
def test_proof_notices_a_rule_that_the_repair_lacks(export, ssd, rule):
    with pytest.raises(EngineryError, match="'SSD head' failed"):
        export(ssd(form="saved_model", bias=-40.0, total=5, **rule))


@pytest.mark.parametrize(
    ("design", "reason"),
    [
        ({"nms": "soft"}, "Soft-NMS"),
        ({"nms": "two_stage", "form": "saved_model"}, "two-stage detector"),
        ({"coder": "x_first"}, "faster_rcnn_box_coder"),
        ({"normalise": "standardise"}, "its preprocessing does more"),
    ],
)
def test_says_why_a_graph_is_not_repaired(export, ssd, design, reason):
    with pytest.raises(EngineryError, match=f"was not repaired.*{reason}"):
        export(ssd(**design))


def test_an_unrepaired_graph_is_still_exported(export, ssd):
    picture = {"input_tensor": {"shape": [48, 64, 3]}}
    result = export(ssd(coder="x_first", form="saved_model"), inputs=picture)
    assert result.proved and "faster_rcnn_box_coder" in result.findings.warnings[0]
    result = export({"path": ssd(form="saved_model"), "repair_ssd": False}, inputs=picture)
    assert result.proved and "NonMaxSuppression" in result.ops and not result.findings.repairs


@pytest.mark.usefixtures("export")
def test_inspect_gives_the_repaired_ends(ssd):
    inputs, outputs, *_ = FRONTENDS["tensorflow"].describe(Source(path=ssd()))
    assert [(each.dtype, each.shape, each.layout) for each in inputs] == [
        ("float32", ("?", 3, 48, 64), "nchw")
    ]
    assert tuple(each.name for each in outputs) == DETECTION_OUTPUTS


@pytest.mark.parametrize(
    ("design", "inputs"),
    [
        ({"nms": "clip_before"}, {"image_tensor:0": {"shape": [3, 48, 64]}}),
        ({"form": "saved_model", "fpn": True, "normalise": "resnet", "score_function": "softmax"}, {}),
    ],
)
def test_repairs_what_tf2onnx_has_converted(export, worker, ssd, tmp_path, design, inputs):
    model = ssd(**design)
    worker.make("small_ssd:as_onnx", model=model, path=tmp_path / "ssd.onnx")
    result = export(tmp_path / "ssd.onnx", batch={"max": 4}, inputs=inputs)
    assert result.proved and result.findings.facts["ssd"] == export(model).findings.facts["ssd"]
    assert "Loop" not in result.ops and matches_tensorflow(worker, model, result)
    assert {"normalise/Add", "ssd/scores/Identity"} <= set(result.interface.layers)
    assert FRONTENDS["onnx"].describe(Source(path=tmp_path / "ssd.onnx"))[0][0].shape == ("?", 3, 48, 64)


def test_says_why_a_converted_graph_is_not_repaired(export, worker, ssd, tmp_path):
    worker.make(
        "small_ssd:as_onnx",
        model=ssd(coder="x_first", form="saved_model", classes=1),
        path=tmp_path / "ssd.onnx",
    )
    with pytest.raises(EngineryError, match=r"faster_rcnn_box_coder.*SavedModel or frozen graph"):
        export(tmp_path / "ssd.onnx")


def test_without_a_resizer_the_inputs_own_size_holds(export, ssd):
    result = export(ssd(resizer="identity", input_shape=[1, 32, 48, 3]))
    assert result.proved and result.inputs == {"image_tensor": ("batch", 3, 32, 48)}


def test_another_detector_may_take_any_size(export, ssd):
    result = export(
        ssd(coder="x_first", form="saved_model", classes=1), inputs={"input_tensor": {"shape": [30, 40, 3]}}
    )
    assert result.proved and result.inputs == {"input_tensor": (1, 30, 40, 3)}
