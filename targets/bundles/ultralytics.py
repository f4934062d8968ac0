"""This bundle is an engine that Ultralytics' `YOLO("model.engine")` loads.

That program decodes the model's raw outputs itself, with its caller's thresholds. It learns what they are
from a header in front of the engine: the length of a JSON text, and then the text.
"""

import json
from typing import Any

from converters.errors import EngineryError
from converters.families.card import ModelCard
from targets.bundles.deployment import Bundle, Deployment

ENGINE, HEADER = "model.engine", "header.bin"

_INPUT, _OUTPUT = "images", "output0"
_HEADS = ("yolov8", "end_to_end", "detr")
_USUAL_STRIDE, _WIDEST_STRIDE = 32, 64
_WITHOUT = "remove 'ultralytics' from this target's bundles"


def plan_ultralytics(deployment: Deployment) -> Bundle:
    card = _card(deployment)
    _require_its_feeding(deployment, card)
    if plugins := deployment.prepared.plugin_ops:
        raise EngineryError(
            f"Ultralytics registers no TensorRT plugins, but this engine needs {', '.join(plugins)}.",
            f"Export the model without its NMS, set `nms: plain` on the target, or {_WITHOUT}.",
        )
    text = json.dumps(_metadata(deployment, card)).encode()
    header = len(text).to_bytes(4, "little") + text
    return Bundle({HEADER: header}, ENGINE, [], header)


def _card(deployment: Deployment) -> ModelCard:
    interface = deployment.interface
    card, names = interface.card, interface.output_names
    if card and [spec.name for spec in interface.inputs] == [_INPUT] and names[0] == _OUTPUT:
        is_read = card.detection.head in _HEADS if card.detection else card.task == "classify"
        if is_read and len(names) == 1 + (card.task == "segment"):
            return card
    raise EngineryError(
        f"Ultralytics reads only its own models, with the input '{_INPUT}' and all their outputs.",
        f"Give the .pt file or its ONNX export, and rename nothing in `inputs` or `outputs`. Or {_WITHOUT}.",
    )


def _require_its_feeding(deployment: Deployment, card: ModelCard) -> None:
    picture, stated = deployment.interface.inputs[0], card.preprocess
    fed = picture.preprocess
    same = (
        fed and stated and all(set(getattr(fed, key)) == set(getattr(stated, key)) for key in ("mean", "std"))
    )
    if not same or picture.layout != "nchw" or picture.dtype not in ("float32", "float16"):
        raise EngineryError(
            "Ultralytics would feed this engine what the model was trained on, but it takes other values.",
            f"Remove preprocess.fold, and the input's `layout` and `dtype`. Or {_WITHOUT}.",
        )
    spans = [deployment.span(dim) for dim in picture.shape]
    batch, _, height, width = (span is None or span.min != span.max for span in spans)
    if stated and stated.resize == "letterbox" and (batch or height or width) and not (height and width):
        raise EngineryError(
            "Ultralytics gives each picture its own height and width if any axis of an engine varies, "
            "but not all of this one's do.",
            "Give `batch` one number, or make the height and width dynamic too.",
        )


def _metadata(deployment: Deployment, card: ModelCard) -> dict[str, Any]:
    interface, detection = deployment.interface, card.detection
    picture = interface.inputs[0]
    batch, channels, *size = interface.shape_at(picture, "opt")
    if card.labels and len(deployment.labels) != len(card.labels):
        cause = f"The model has {len(card.labels)} classes, but 'labels' has {len(deployment.labels)} names."
        raise EngineryError(cause, "Give one name for every class, or remove 'labels'.")
    is_dynamic = interface.shape_at(picture, "min") != interface.shape_at(picture, "max")
    metadata: dict[str, Any] = {
        "description": f"{deployment.settings.name}, for {deployment.settings.platform.title}",
        "task": card.task,
        # It pads a dynamic input to a multiple of this, and the widest suits every model.
        "stride": _WIDEST_STRIDE
        if is_dynamic and not any(side % _WIDEST_STRIDE for side in size)
        else _USUAL_STRIDE,
        "batch": batch,
        "channels": channels,
        "imgsz": size,
        "names": dict(enumerate(deployment.labels)),
        "end2end": bool(detection and detection.head == "end_to_end"),
        # With `nms` it does not try to capture the engine in a CUDA graph, which a loop would break.
        "args": {"dynamic": is_dynamic, "nms": deployment.has_loop},
    }
    if detection and (detection.head == "detr" or detection.units == "normalized"):
        metadata |= {"head": "RTDETRDecoder", "end2end": False}
    if detection and detection.keypoints:
        metadata["kpt_shape"] = detection.keypoints
    return metadata | ({} if deployment.prepared.dla is None else {"dla": deployment.prepared.dla})
