"""The task's own metric in whole builds, on models that find coloured squares."""

import json
import tarfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import pipelines
from pipelines.report.terminal import accuracy_text, device_text
from tests.converters.data.data_sets import write
from tests.pipelines.project import Project
from tests.targets.bundles.test_ultralytics import write_yolo
from tests.targets.kit.boards import FakeBoard
from tests.targets.transports.sshd import sshd  # noqa: F401

BOARD = {"board": "jetson-orin-nano", "release": "jetpack-6.2"}
DATA = {"data": "set/data.yaml"}
LETTERBOX = {"resize": "letterbox", "std": 255, "filter": "nearest", "pad": 0}


def save(path, nodes, weights, shape):
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 32, 32])
    result = helper.make_tensor_value_info("result", TensorProto.FLOAT, shape)
    weights = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "squares", [image], [result], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def write_detector(path, offset=0.0):
    """Each cell of 8×8 pixels has a box, and scores for being red and blue. FP16 loses a large `offset`."""
    kernel = np.zeros((2, 3, 8, 8), "f4")
    kernel[0, 0] = kernel[1, 2] = 1 / 64
    y, x = np.mgrid[4:32:8, 4:32:8].reshape(2, 16)
    weights = {"kernel": kernel, "bias": np.full(2, offset, "f4"), "shape": np.array([1, 2, 16])}
    weights |= {
        "gain": 8 * np.eye(2, dtype="f4")[..., None, None],
        "shift": np.full(2, -5 - 8 * offset, "f4"),
    }
    weights["identity"] = np.pad(np.eye(3, dtype="f4")[..., None, None], [(0, 0), (0, 0), (1, 1), (1, 1)])
    weights["coarser"] = np.float32([16, 16, 8, 8, 0, 0]).repeat(5).reshape(1, 6, 5)
    weights["boxes"] = np.array([[x, y, [8] * 16, [8] * 16]], "f4")
    nodes = [
        helper.make_node("Conv", ["image", "identity"], ["copy"], "copy", pads=[1] * 4),
        helper.make_node("Relu", ["copy"], ["pixels"]),
        helper.make_node("Conv", ["pixels", "kernel", "bias"], ["means"], "means", strides=[8, 8]),
        helper.make_node("Relu", ["means"], ["active"]),
        helper.make_node("Conv", ["active", "gain", "shift"], ["logits"], "logits"),
        helper.make_node("Sigmoid", ["logits"], ["cells"]),
        helper.make_node("Reshape", ["cells", "shape"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["table"], axis=1),
        helper.make_node("Concat", ["table", "coarser"], ["result"], axis=2),
    ]
    save(path, nodes, weights, [1, 6, 21])


def write_set(folder, counts):
    """Photos of 64×32 with a bright square and a dim one, which scores under the engine's cut."""
    rng = np.random.default_rng(0)
    write(folder / "data.yaml", "train: images/train\nval: images/val\nnames: [blue, red]")
    for part, count in counts.items():
        for index in range(count):
            pixels, lines, classes = (
                rng.integers(0, 9, (32, 64, 3), np.uint8),
                "",
                np.zeros((32, 64), np.uint8),
            )
            for cell, level in zip(rng.permutation(8), (250, 90), strict=False):
                (row, column), red = divmod(cell, 4), rng.integers(2)
                window = np.s_[16 * row : 16 * row + 16, 16 * column : 16 * column + 16]
                pixels[(*window, 2 - 2 * red)], classes[window] = level, 2 - red
                lines += f"{red} {(column + 0.5) / 4} {(row + 0.5) / 2} 0.25 0.5\n"
            write(folder / f"labels/{part}/secret{index}.txt", lines)
            Image.fromarray(pixels).save(write(folder / f"images/{part}/secret{index}.png"))
            Image.fromarray(classes).save(write(folder / f"maps/{part}/secret{index}.png"))


def detector(folder, photos=30, offset=0.0, **settings):
    project = Project(folder).target(**BOARD)
    write_detector(folder / "squares.onnx", offset)
    write_set(folder / "set", {"train": 8, "val": photos})
    model = {"source": "squares.onnx", "preprocess": LETTERBOX, "labels": ["red", "blue"], "validation": DATA}
    project.settings["models"]["squares"] = model | {"detection": {"head": "yolov8", "max": 16}} | settings
    return project.save()


def change(project, **settings):
    project.settings["models"]["squares"] |= settings
    return project.save()


def test_every_build_has_its_map_and_the_night_and_the_release_know_it(tmp_path):
    project = detector(tmp_path, photos=140, precision=["fp32", "int8"], calibration=DATA)
    fp32, int8 = pipelines.run_nightly(project.request()).builds
    assert fp32.build.steps["measure"] is int8.build.steps["measure"]
    for entry in project.report()["builds"]:
        figures = entry["figures"]
        assert (figures["map"], figures["source"], figures["retained"]) == (1, {"map": 1}, 1), entry
        assert (figures["labelled"], figures["samples"], figures["own_labels"]) == (140, 128, False)
    assert int8.metric["at_engine_cut"]["map"] == pytest.approx(0.5, abs=0.05)
    assert [(each["label"], each["build"]) for each in int8.metric["classes"]] == [("red", 1), ("blue", 1)]
    assert accuracy_text(int8).startswith("mAP 100.0% (FP32 100.0%, +0.0 to +0.0 points)")
    assert sorted(int8.calibration_pictures) == sorted(map(str, tmp_path.glob("set/images/train/*")))

    pipelines.run_release("1", project.request(), allow_incomplete=True)
    lock = project.read("release/enginery.lock")
    assert lock["builds"]["squares/desktop-int8"]["metrics"]["map"] == 1
    with tarfile.open(next(project.out.glob("release/*.tar*"))) as archive:
        assert not any(b"secret1" in archive.extractfile(each).read() for each in archive if each.isfile())

    for path in tmp_path.glob("set/labels/val/secret1*"):
        path.write_text("")
    night = pipelines.run_nightly(project.request(precision="fp32"))
    assert [(each.text[:12], each.regression) for each in night.changes] == [("mAP 100.0% →", True)]


def test_a_detector_that_finds_nothing_or_other_classes_fails_in_fp32(tmp_path):
    project = detector(tmp_path, preprocess=LETTERBOX | {"color": "bgr"})
    assert "own mAP is 0," in (error := project.build().builds[0].error) and "label 0 is its class 1" in error
    assert "own mAP is 0," in change(project, accuracy={"map": 0.5}).build().builds[0].error
    assert change(project, accuracy={"map": 0}).build(until="PlanPrecision").ok
    error = change(project, labels=["cat", "dog"]).build().builds[0].error
    assert "2 classes (blue, red), but the model has 2 classes (cat, dog)" in error


def test_without_labels_fp16_keeps_layers_in_fp32_until_it_retains_enough(tmp_path):
    lifted = {"sqnr_db": 0, "matched_detections": 0}
    project = detector(tmp_path, offset=3000, precision="fp16", accuracy=lifted)
    (loose,) = change(project, validation={"data": "set/images/val"}).built(until="PlanPrecision").builds
    assert loose.figures["own_labels"] and loose.figures["retained"] == loose.figures["map"] < 0.9
    assert loose.figures["interval"][0] < loose.figures["map"] - 1 < loose.figures["interval"][1] < 0
    assert "FP32's predictions as labels" in accuracy_text(loose)
    furthest = loose.differences[0]
    assert furthest["path"] == str(tmp_path / "set/images/val" / furthest["name"])
    (found,) = furthest["source"]["objects"]
    left, top, *_ = map(int, found["box"])
    assert np.asarray(Image.open(furthest["path"]))[top, left, 2 * found["class"]] == 250
    assert furthest["build"] != furthest["source"] and "secret" not in json.dumps(
        project.read("squares/desktop-fp16/measurements.json")
    )

    error = change(project, accuracy=lifted | {"map": 0.5}).build().builds[0].error
    assert "accuracy.map cannot be measured" in error
    (held,) = change(project, accuracy=lifted | {"retain": 0.99}).built(until="PlanPrecision").builds
    assert held.limits == {"retained": 0.99} and held.figures["retained"] == 1
    assert "means" in held.findings("plan", "facts")["kept_in_fp32"]


def test_agreeing_with_a_float_model_that_is_fed_wrongly_is_no_proof(tmp_path):
    photos = {"data": "set/images/val"}
    project = detector(tmp_path, precision="fp16", validation=photos, preprocess=LETTERBOX | {"std": 2550})
    (blind,) = project.built(until="PlanPrecision").builds
    assert "finds nothing clear" in blind.check("plan", "mAP")["detail"] and not blind.metric
    both = {"data": "set/images"}  # train/ and val/
    change(project, preprocess=None, calibration=both, validation=both)
    write_set(tmp_path / "set", {"train": 8, "val": 40})
    (raw,) = project.built(until="PlanPrecision").builds
    assert (
        raw.findings("measure", "warnings") == [text for text in raw.warnings if "raw pixels" in text] != []
    )
    assert raw.metric["photos"] == 40


def test_an_engine_for_ultralytics_says_who_decodes_it(tmp_path):
    write_yolo(tmp_path / "pets.onnx")
    status, _ = (project := Project(tmp_path)).run(
        "enginery",
        "build",
        "pets.onnx",
        "--target",
        "jetson-orin-nano:jetpack-6.2",
        "--bundle",
        "ultralytics",
        "--store",
        "store",
    )
    _, said = project.run("enginery", "run", "out/pets/jetson-orin-nano-fp16", "pets.onnx")
    assert not status and "is for Ultralytics" in said and "yolo predict model=" in said


def test_a_segmenter_is_measured_on_class_maps(tmp_path):
    project = detector(tmp_path, task="semantic", labels=None, precision="fp16")
    kernel = np.array([[0, 0, 0], [9, 0, 0], [0, 0, 9]], "f4")[..., None, None]
    nodes = [helper.make_node("Conv", ["image", "kernel", "bias"], ["result"], "scores")]
    save(tmp_path / "squares.onnx", nodes, {"kernel": kernel, "bias": np.float32([5, 0, 0])}, [1, 3, 32, 32])
    change(project, detection=None, validation={"data": "set/images/val", "masks": "set/maps"})
    (build,) = project.built(until="PlanPrecision").builds
    maps, photos = (
        np.array([Image.open(path) for path in sorted(tmp_path.glob(f"set/{kind}/val/*"))])
        for kind in ("maps", "images")
    )
    found = np.where(photos.max(3) == 250, maps, 0)
    ious = [((maps == c) & (found == c)).sum() / ((maps == c) | (found == c)).sum() for c in range(3)]
    # Enlarging the scores to the photo rounds the squares' corners.
    assert build.figures["miou"] == build.figures["source"]["miou"] == pytest.approx(np.mean(ious), abs=0.003)


def test_class_folders_give_top1(tmp_path):
    project = detector(tmp_path, detection=None, precision="fp16", validation={"data": "colours"})
    nodes = [helper.make_node("GlobalAveragePool", ["image"], ["means"])]
    nodes += [
        helper.make_node("Flatten", ["means"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["result"]),
    ]
    save(tmp_path / "squares.onnx", nodes, {"w": np.float32([[1, 0], [0, 0], [0, 1]])}, [1, 2])
    for index in range(20):
        colour = (200 + index, 0, 0) if index < 12 else (0, 0, 200 + index)
        Image.new("RGB", (8, 8), colour).save(
            write(tmp_path / f"colours/{'Red' if index < 10 else 'blue'}/{index}.png")
        )
    (build,) = project.built(until="PlanPrecision").builds
    assert (build.figures["top1"], build.figures["source"], build.figures["retained"]) == (
        0.9,
        {"top1": 0.9},
        1,
    )
    assert [(each["label"], each["source"]) for each in build.metric["classes"]] == [
        ("red", 1),
        ("blue", 0.8),
    ]
    (tmp_path / "colours/blue").rename(tmp_path / "colours/green")
    assert "'green' of validation.data are no classes" in project.build().builds[0].error


@pytest.mark.parametrize("way", ["python", "ssh"])
def test_the_real_engine_is_measured_beside_the_simulation_and_held_to_the_limit(tmp_path, request, way):
    board = FakeBoard(tmp_path)
    reached = request.getfixturevalue("sshd").settings() if way == "ssh" else {}
    reached = {key: str(value) for key, value in reached.items()} | {"python": str(board.python)}
    project = detector(tmp_path, photos=20, accuracy={"retain": 0.99})
    (build,) = project.target(tensorrt="8.5", nms="plain", **reached).built().builds
    engine = build.figures["engine"]
    assert (
        engine["map"] == engine["simulation"]["map"] < 0.6 and engine["retained"] == build.figures["map"] == 1
    )
    assert device_text(build).endswith(f"mAP {engine['map']:.1%} (simulated {engine['map']:.1%})")
    if way == "python":
        board.set(fault="writes nothing")
        (build,) = change(project, accuracy={"retain": 0.98}).build().builds
        assert "the engine's mAP is 0, and" in build.error and "under 0.98" in build.error
        assert not (build.folder / "model.engine").exists()
