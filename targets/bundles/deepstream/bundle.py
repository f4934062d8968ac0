"""This bundle is a folder that `deepstream-app -c app.txt` runs.

DeepStream rebuilds, without a word, an engine that it cannot load. So the config describes the whole
build, and the graph and its cache lie beside it: a rebuild then comes as near as nvinfer can.
"""

import math

from targets.bundles.deepstream.app import NVINFER, app_configs
from targets.bundles.deepstream.bindings import require_bindings
from targets.bundles.deepstream.inputs import input_properties
from targets.bundles.deepstream.keyfile import Group, key_file
from targets.bundles.deepstream.outputs import parsing_for
from targets.bundles.deployment import Bundle, Deployment
from targets.bundles.labels import LABELS, text_file
from targets.kit.script import files
from targets.kit.specs import input_files

_MODES = {"fp32": 0, "int8": 1, "fp16": 2}


def plan_deepstream(deployment: Deployment) -> Bundle:
    warnings: list[str] = []
    settings = deployment.settings
    feeding = input_properties(deployment, warnings)
    require_bindings(deployment)
    parsing = parsing_for(deployment, warnings)
    properties = _engine(deployment, warnings) | feeding | parsing.properties
    texts = {}
    if parsing.labels:
        properties["labelfile-path"] = LABELS
        texts[LABELS] = text_file(parsing.labels)
    groups = {"property": properties | settings.model.deepstream.properties}
    if parsing.class_attributes:
        groups["class-attrs-all"] = parsing.class_attributes
    texts[NVINFER] = key_file([f"nvinfer config of {settings.name}, for {settings.platform.title}."], groups)
    texts |= app_configs(deployment, has_own_parser=bool(parsing.sources))
    held = input_files(deployment.folder, settings.builder) | parsing.sources | texts
    return Bundle(held, engine_name(deployment), warnings)


def engine_name(deployment: Deployment) -> str:
    """The name under which nvinfer would save an engine of its own, and so the one that it finds again."""
    prepared = deployment.prepared
    device = "gpu0" if prepared.dla is None else f"dla{prepared.dla}"
    return f"{files.MODEL}_b{deployment.interface.batch.max}_{device}_{prepared.precision}.engine"


def _engine(deployment: Deployment, warnings: list[str]) -> Group:
    prepared, settings = deployment.prepared, deployment.settings
    properties: Group = {
        "gpu-id": 0,
        "gie-unique-id": 1,
        "onnx-file": files.MODEL,
        "model-engine-file": engine_name(deployment),
        "batch-size": deployment.interface.batch.max,
        # nvinfer has no mode for another number format, whose graph carries its own types.
        "network-mode": _MODES.get(prepared.precision, _MODES["fp16"]),
    }
    if prepared.int8 == "cache":
        properties["int8-calib-file"] = files.CALIBRATION
    if prepared.typed:
        properties["strongly-typed"] = 1
    elif prepared.int8 == "qdq":
        warnings.append(
            "If nvinfer rejects this engine it cannot build it again: it turns INT8 on only for a "
            "calibration cache, and this graph has Q/DQ nodes."
        )
    if prepared.dla is not None:
        properties |= {"enable-dla": 1, "use-dla-core": prepared.dla}
    constrained = sorted(prepared.layer_precisions)
    if deployment.deepstream < (8, 0) and any(":" in node for node in constrained):
        # These releases end a layer's name at its first colon. A rebuild keeps it in FP32 with all the rest.
        properties["network-mode"] = _MODES["fp32"]
    elif constrained:
        # nvinfer's INT8 mode doesn't allow FP16, and TensorRT refuses a layer in a precision not allowed.
        properties["layer-device-precision"] = [f"{node}:fp32:gpu" for node in constrained]
    if settings.builder.workspace:
        properties["workspace-size"] = math.ceil(settings.builder.workspace / 2**20)
    return properties
