"""A FAKE of what nvinfer demands of a bundle, after its source. It reads only the bundle's own files."""

import configparser

import numpy as np
import onnx

from targets.platform import numbers

KEYS_SINCE = {
    "segmentation-output-order": (5, 1),
    "network-input-order": (6, 0),
    "symmetric-padding": (6, 0),
    "crop-objects-to-roi-boundary": (6, 1),
    "parse-segmentation-func-name": (8, 0),
    "strongly-typed": (9, 0),
}


def read(path):
    config = configparser.ConfigParser(interpolation=None)
    config.read_string(path.read_text())
    return {name: dict(config[name]) for name in config.sections()}


def binding(value):
    """Its type, and its sizes after the batch. A symbolic one is None."""
    tensor = value.type.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    assert dims, f"{value.name} has no batch axis"
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, dims[1:]


def assert_nvinfer_loads(folder, deepstream):
    release, config = numbers(deepstream), read(folder / "config_infer.txt")["property"]
    graph = onnx.load(folder / config["onnx-file"], load_external_data=False).graph
    assert not [key for key in config if release < KEYS_SINCE.get(key, ())]
    types = {"float32", "float16", "int32", "int8"}
    types |= {"int64", "uint8", "bool"} if release >= (8,) else set()
    for value in (*graph.input, *graph.output):
        dtype, dims = binding(value)
        assert dtype in types and 0 not in dims, value.name
        assert dims or release >= (8,), f"{value.name}: bindingDims.numElements > 0"
    channels, height, width = map(int, config["infer-dims"].split(";"))
    fed = [height, width, channels] if config.get("network-input-order") == "1" else [channels, height, width]
    dtype, dims = binding(graph.input[0])
    assert dtype == "float32" and [dim or size for dim, size in zip(dims, fed, strict=True)] == fed
    frame = read(folder / "app.txt")["streammux"]
    ratio = max(int(frame["width"]) / width, int(frame["height"]) / height)
    assert ratio <= 16 or config["scaling-compute-hw"] == "1"
    if config.get("parse-bbox-func-name") == "NvDsInferParseCustomTfSSD":
        outputs = {value.name: binding(value) for value in graph.output}
        rows = outputs["detection_classes"][1][0]
        assert outputs["detection_boxes"] == ("float32", [rows, 4])
        assert outputs["detection_scores"] == outputs["detection_classes"] == ("float32", [rows])
        assert outputs["num_detections"] == ("float32", [1])


def class_map(folder, scores):
    """What nvinfer makes of one frame's first output."""
    config = read(folder / "config_infer.txt")["property"]
    planes = np.moveaxis(scores, -1, 0) if config.get("segmentation-output-order") == "1" else scores
    assert len(planes) == int(config["num-detected-classes"])
    return np.where(planes.max(0) > float(config["segmentation-threshold"]), planes.argmax(0), -1)
