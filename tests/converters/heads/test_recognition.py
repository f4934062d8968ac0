"""A bare ONNX file's head and preprocessing are recognised, or said to be unknown."""

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from converters.frontends.choices import Choices
from converters.frontends.starter import starter_config
from tests.converters.cleanup.graphs import clean, write_graph

POOLED = "c = Conv(x, w) z = GlobalAveragePool(c) f = Flatten(z)"
CELLS = np.concatenate([(np.argwhere(np.ones((64 // s,) * 2))[:, ::-1] + 0.5) * s for s in (8, 16, 32)])
YOLO = """a = Conv<strides=[8,8]>(x, w) b = Conv<strides=[16,16]>(x, w) c = Conv<strides=[32,32]>(x, w)
    p = Reshape(a, flat) q = Reshape(b, flat) r = Reshape(c, flat) t = Concat<axis=2>(p, q, r)
    u = Mul(t, faint) v = Add(u, bias) s = Sigmoid(v) g = Mul(s, gain) y = Add(g, start)"""


def started(path, **choices):
    starter = starter_config(path, path.parent, Choices(**choices))
    (model,) = yaml.safe_load(starter.text)["models"].values()
    return model, " ".join(starter.text.replace("# ", "").split())


def network(tmp_path, body, channels, **constants):
    text = f"(float[1,3,64,64] x) => (float[] y) {{ {body} }}"
    return write_graph(tmp_path / "m.onnx", text, **{"w": (channels, 3, 1, 1)} | constants)


@pytest.mark.parametrize(
    ("body", "channels", "task"),
    [
        (f"{POOLED} y = Softmax(f)", 7, "classify"),
        (f"{POOLED} y = Identity(f)", 1000, "classify"),
        ("y = Conv(x, w)", 19, "semantic"),
        (f"{POOLED} y = Identity(f)", 212, None),  # landmarks, or an embedding
        ("y = Conv(x, w)", 3, None),  # a picture
        ("y = Conv<strides=[4,4]>(x, w)", 17, None),  # heat maps, or features
        ("c = Conv<strides=[8,8]>(x, w) s = Sigmoid(c) y = Reshape(s, flat)", 7, None),
    ],
)
def test_only_a_task_with_evidence_is_written(tmp_path, body, channels, task):
    model, text = started(network(tmp_path, body, channels, flat=[1, channels, -1]))
    assert model.get("task") == task and not {"preprocess", "detection"} & set(model)
    assert ("preprocessing could not be told" if task else "head could not be recognised") in text


@pytest.mark.parametrize(("task", "keypoints"), [("detect", 0), ("pose", 2)])
def test_a_yolos_config_builds(tmp_path, task, keypoints):
    places = [CELLS.T, np.full((2, 84), 4), np.zeros((3, 84)), *[CELLS.T, np.zeros((1, 84))] * keypoints]
    gain, bias = [2, 2, 20, 20, 1, 1, 1, *[4, 4, 1] * keypoints], [0] * 4 + [-6] * 3 + [0] * 3 * keypoints
    constants = {"gain": np.c_[gain], "bias": np.c_[bias], "start": np.concatenate(places), "faint": 0.5}
    constants = {name: np.float32(values) for name, values in constants.items()}
    source = network(tmp_path, YOLO, len(gain), flat=[1, len(gain), -1], **constants)
    model, _ = started(source)
    assert (model["task"], model["detection"]["head"]) == (task, "yolov8")
    assert model["detection"].get("keypoints") == ([keypoints, 3] if keypoints else None)
    assert clean(source, batch=1, task=task, detection=model["detection"]).interface.task == task


@pytest.mark.parametrize(("count", "told"), [(12, True), (4, False)])
def test_pictures_tell_the_scale_and_the_channel_order(tmp_path, count, told):
    """Each class is a colour, as BGR of 0..1. The first is for whatever is far from all of them."""
    colours = np.random.default_rng(0).integers(256, size=(12, 3))
    (tmp_path / "data").mkdir()
    for number, colour in enumerate(colours[:count].tolist()):
        Image.new("RGB", (20, 30), tuple(colour)).save(tmp_path / "data" / f"{number}.png")
    body = """m = ReduceMean<axes=[2,3], keepdims=0>(x) d = Sub(m, known) e = ReduceSumSquare<axes=[1]>(d)
        n = Mul(e, sharp) t = Transpose(n) all = Concat<axis=1>(none, t) y = Softmax(all)"""
    constants = {"known": colours[:, ::-1] / 255, "sharp": -2000, "none": [[-4]]}
    source = network(tmp_path, body, 1, **{name: np.float32(each) for name, each in constants.items()})
    model, text = started(source, data=tmp_path / "data")
    wanted = {"resize": "stretch", "color": "bgr", "mean": 0, "std": 255}
    assert model.get("preprocess") == (wanted if told else None)
    assert ("BGR of 0..1 did best" if told else "at least 8 pictures") in text


@pytest.mark.parametrize(
    ("file", "task", "head", "color"),
    [
        ("vision/yolox_nano.onnx", "detect", "yolox", "bgr"),
        ("vision/deeplab_v3.onnx", "semantic", None, None),
        ("vision/yolov8n_seg_dynamic_int8.onnx", "segment", "yolov8", None),
        ("vision/yolov5n_fp16.onnx", "detect", "yolov5", None),
        ("onnx/ultraface_rfb_320.onnx", "detect", "boxes_scores", None),
        ("vision/yolov8_lite_face.onnx", None, None, None),
    ],
)
def test_published_models_without_their_metadata(corpus, tmp_path, file, task, head, color):
    proto = onnx.load(corpus / file)
    del proto.metadata_props[:]
    onnx.save(proto, tmp_path / "bare.onnx")
    model, _ = started(tmp_path / "bare.onnx")
    found = (
        model.get("task"),
        model.get("detection", {}).get("head"),
        model.get("preprocess", {}).get("color"),
    )
    assert found == (task, head, color)
