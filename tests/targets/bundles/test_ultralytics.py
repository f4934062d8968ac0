import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.graph.interface import Interface
from converters.settings.cleanup import CleanSettings
from targets.bundles.servers import require_loadable
from targets.bundles.stage import write_bundles
from targets.catalogue.lookup import resolve_platform
from targets.prepare import prepare_target
from targets.settings.build import BuilderOptions
from targets.settings.bundles import BundleSettings
from targets.settings.graph import PlatformChoice, PrepareSettings
from tests.converters.exports import export
from tests.targets.bundles.bundling import bundle, picture
from tests.targets.kit.graphs import RTX

ORIN = resolve_platform(PlatformChoice(board="jetson-orin-nano", release="jetpack-6.2"))
NAMES = {0: "cat", 1: 'a "dog"', 2: "café"}
YOLO = "g (float[1,3,64,96] images) => (float[1,7,126] output0) { output0 = custom.F (images) }"
FED = {"resize": "letterbox", "std": 255}


def write_yolo(path):
    """Each cell has a box of its own, and scores the three colours by how bright they are in it."""
    boxes = [
        (x + stride / 2, y + stride / 2, stride, stride)
        for stride in (8, 16, 32)
        for y in range(0, 64, stride)
        for x in range(0, 96, stride)
    ]
    pools = "".join(
        f"p{s} = AveragePool <kernel_shape=[{s},{s}], strides=[{s},{s}]> (images) r{s} = Reshape (p{s}, to) "
        for s in (8, 16, 32)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,3,64,96] images) => (float[1,7,126] output0)
        <int64[3] to = {{1, 3, -1}}, float gain = {{20}}, float bias = {{-21}}> {{
            {pools} all = Concat <axis=2> (r8, r16, r32) scaled = Mul (all, gain) logits = Add (scaled, bias)
            scores = Sigmoid (logits) output0 = Concat <axis=1> (boxes, scores) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(boxes).T[None], "boxes"))
    stated = {"task": "detect", "stride": "32", "imgsz": "[64, 96]", "names": repr(NAMES)}
    onnx.helper.set_model_props(model, stated)
    onnx.save(model, path)
    return path


def bundled(source, folder, task):
    """The bundle's engine, for which the graph that the builder would get stands in."""
    clean, prepared, out = (folder / name for name in ("clean", "prepared", "out"))
    for each in (clean, prepared, out):
        each.mkdir()
    clean_model(export(folder, source=source).graph, CleanSettings(task=task), clean)
    assert Interface.beside(clean / "clean.onnx").task == task
    prepare_target(clean / "clean.onnx", None, PrepareSettings(platform=ORIN, raw_outputs=True), prepared)
    settings = BundleSettings(name="pets", platform=ORIN, target={"bundles": "ultralytics"})
    write_bundles(prepared, prepared / "model.onnx", settings, out)
    return out / "ultralytics" / "model.engine"


def found_by_yolo(python, engine, photo):
    program = Path(__file__).with_name("yolo_user.py")
    subprocess.run([python, program, engine, photo, engine.with_suffix(".json")], check=True)
    return json.loads(engine.with_suffix(".json").read_text())


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    return bundled(write_yolo(folder / "pets.onnx"), folder, "detect")


def test_the_engine_has_the_raw_outputs_behind_a_header(engine):
    content, header = engine.read_bytes(), engine.with_name("header.bin").read_bytes()
    assert content.startswith(header) and int.from_bytes(header[:4], "little") == len(header) - 4
    stated = json.loads(header[4:])
    assert (stated["task"], stated["imgsz"], stated["end2end"]) == ("detect", [64, 96], False)
    assert list(stated["names"].values()) == list(NAMES.values())
    model = onnx.load_from_string(content[len(header) :])
    assert [output.name for output in model.graph.output] == ["output0"] and not model.functions


def test_yolo_loads_it_and_applies_its_callers_threshold(engine, vision_python, tmp_path):
    photo = Image.new("RGB", (192, 128))
    photo.paste((0, 240, 0), (32, 16, 48, 32))  # scores 0.1, under the build's own 0.25
    photo.save(tmp_path / "photo.png")
    found = found_by_yolo(vision_python, engine, tmp_path / "photo.png")
    np.testing.assert_allclose(found["rows"], [[32, 16, 48, 32, 0.102, 1]], atol=0.002)
    assert found["names"]["1"] == 'a "dog"'


def test_yolo_gets_the_masks_of_a_trained_model(corpus, vision_python, tmp_path):
    engine = bundled(corpus / "vision/yolov8n_seg_dynamic_int8.onnx", tmp_path, "segment")
    found = found_by_yolo(vision_python, engine, corpus / "coco/yolo/images/val2017/000000000285.jpg")
    assert found["names"][str(int(found["rows"][0][5]))] == "bear" and found["masks"] == len(found["rows"])


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"meant": {}}, "only its own models"),
        ({"text": YOLO.replace("images", "x")}, "rename nothing"),
        ({"picture": picture(resize="letterbox")}, "preprocess.fold"),
        ({"text": YOLO.replace("[1,", "[batch,")}, "Give `batch` one number"),
        ({"labels": "cat\ndog\n"}, "has 3 classes"),
        ({"plugin_ops": ["EfficientNMS_TRT"]}, "registers no TensorRT plugins"),
    ],
)
def test_what_ultralytics_would_misread_is_refused_before_the_build(tmp_path, case, said):
    card = ModelCard(task="detect", preprocess=FED, labels=NAMES.values(), detection={"head": "yolov8"})
    with pytest.raises(EngineryError, match=said):
        bundle(
            tmp_path,
            "ultralytics",
            **{"text": YOLO, "picture": picture(**FED), "meant": {"card": card}} | case,
        )


@pytest.mark.parametrize(
    ("bundles", "platform", "said"),
    [
        (["ultralytics"], RTX, "cannot load a TensorRT-RTX"),
        (["ultralytics", "triton"], ORIN, "target of its own"),
    ],
)
def test_a_target_that_cannot_have_it(bundles, platform, said):
    with pytest.raises(EngineryError, match=said):
        require_loadable(bundles, platform, BuilderOptions())
