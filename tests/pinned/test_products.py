"""The graphs, INT8 caches and bundles that the example and some real models give.

A change that is meant is recorded with `ENGINERY_REPIN=1 pytest tests/pinned`, and then shows in the diff.
"""

import json
import os
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

from pipelines.request import EXAMPLE
from tests.pipelines.project import Project

TARGETS = {
    "nano": {"board": "jetson-nano", "release": "jetpack-4.6", "bundles": ["deepstream"]},
    "orin": {"board": "jetson-orin-nano", "release": "jetpack-6.2", "bundles": ["deepstream", "triton"]},
    "desktop": {"tensorrt": "rtx"},
}
MODELS = {
    "yufacedetect": """
        source:
          path: CORPUS/caffe/trained/yufacedetect_v1/deploy.prototxt
          weights: CORPUS/caffe/trained/yufacedetect_v1/weights.caffemodel
        preprocess: {color: bgr, mean: [104, 117, 123]}
        for: [nano]""",
    "mini_xception": """
        source: {path: CORPUS/tensorflow/mini_xception/model.hdf5}
        preprocess: {color: gray, mean: 127.5, std: 127.5}
        for: [orin]""",
    "ssdlite": """
        source: {path: CORPUS/tensorflow/ssdlite_pedestrian/frozen_inference_graph.pb}
        for: [orin]""",
    "ultraface": """
        source: {path: CORPUS/onnx/ultraface_rfb_320.onnx}
        batch: {min: 1, opt: 2, max: 4}
        preprocess: {mean: 127, std: 128}
        detection: {head: boxes_scores}
        calibration: {data: CORPUS/images/scenes, method: minmax}
        precision: int8
        for: [orin, desktop]""",
    "yolov5n": """
        source: {path: CORPUS/vision/yolov5n_fp16.onnx}
        preprocess: {std: 255, resize: letterbox}
        detection: {head: yolov5}
        for: [orin]""",
}


def described(path):
    if path.suffix == ".onnx":
        model = onnx.load(path)
        ends = (*model.graph.input, *model.graph.output)
        counts = Counter(node.op_type for node in model.graph.node)
        return {
            "opset": max(opset.version for opset in model.opset_import if not opset.domain),
            "ends": [onnx.helper.printable_value_info(value) for value in ends],
            "operators": ", ".join(f"{count} {name}" for name, count in sorted(counts.items())),
        }
    lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    if path.suffix == ".cache":
        scales = [struct.unpack(">f", bytes.fromhex(line.rpartition(": ")[2]))[0] for line in lines[1:]]
        return {"header": lines[0], "scales": len(scales), "mean": f"{np.exp(np.log(scales).mean()):.2g}"}
    return " | ".join(line.strip() for line in lines)


def assert_as_pinned(name, model, folder, targets):
    project = Project(folder)
    project.settings = {"models": {name: model}, "targets": {target: TARGETS[target] for target in targets}}
    report = project.save().build()
    assert not report.error
    patterns = ("clean.onnx", "*/model.onnx", "*/*.cache", "*/*/config_infer.txt", "*/triton/*/config.pbtxt")
    files = sorted(path for pattern in patterns for path in (project.out / name).glob(pattern))
    found = {f"{build.target}-{build.precision}": build.status for build in report.builds}
    found |= {path.relative_to(project.out).as_posix(): described(path) for path in files}
    pinned = Path(__file__).with_name(f"{name}.json")
    if os.environ.get("ENGINERY_REPIN"):
        pinned.write_text(json.dumps(found, indent=1) + "\n")
    assert found == json.loads(pinned.read_text())


def test_the_example(tmp_path):
    model = yaml.safe_load(EXAMPLE.read_text())["models"]["shapes"]
    for section, key in (("source", "path"), ("calibration", "data"), ("validation", "data")):
        model[section][key] = str(EXAMPLE.parent / model[section][key])
    assert_as_pinned("shapes", model | {"labels": str(EXAMPLE.with_name("labels.txt"))}, tmp_path, TARGETS)


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model(name, corpus, tmp_path):
    model = {"precision": "fp16"} | yaml.safe_load(MODELS[name].replace("CORPUS", str(corpus)))
    assert_as_pinned(name, model, tmp_path, model.pop("for"))
