"""This module says what nvinfer must do with the model's outputs."""

from dataclasses import dataclass, field
from pathlib import Path

from converters.errors import EngineryError
from converters.graph.interface import Tensor
from converters.heads.detection import Detection
from targets.bundles.deepstream.keyfile import Group
from targets.bundles.deepstream.scores import require_scores, segmentation_properties
from targets.bundles.deployment import Deployment
from targets.bundles.labels import by_class_id

_STOCK_PARSER = "NvDsInferParseCustomTfSSD"
_STOCK_LIBRARY = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
_NETWORK_TYPES = {"detector": 0, "classifier": 1, "segmentation": 2, "other": 100}
_PARSER_KEYS = {
    "detector": "parse-bbox-func-name",
    "classifier": "parse-classifier-func-name",
    "segmentation": "parse-segmentation-func-name",
}
_CLUSTER_BY_NMS, _NO_CLUSTERING = 2, 4
_THRESHOLD = 0.25

_OUR_PARSER = {
    "network-type": 3,
    "parse-bbox-instance-mask-func-name": "NvDsInferParseEnginery",
    "custom-lib-path": "parser/libenginery_parser.so",
    "output-instance-mask": 1,
    "segmentation-threshold": 0.5,
    "output-tensor-meta": 1,
}
_DRAWN_AS_MASKS = ("segment", "pose", "obb", "semantic")
_NOTHING = ("background", "unlabeled", "unlabelled", "void")


@dataclass(frozen=True)
class Parsing:
    properties: Group
    labels: list[str]
    """The lines of the label file."""
    class_attributes: Group = field(default_factory=dict)
    sources: dict[str, Path] = field(default_factory=dict)
    """The files of our own parser, if it is needed."""


def parsing_for(deployment: Deployment, warnings: list[str]) -> Parsing:
    options = deployment.nvinfer
    if deployment.interface.task in _DRAWN_AS_MASKS and not (options.network or options.parser):
        return _as_masks(deployment)
    network = options.network or _network(deployment)
    properties: Group = {"network-type": _NETWORK_TYPES[network]}
    if options.parser:
        if not options.parser_library or network == "other":
            raise EngineryError(
                "deepstream.parser needs deepstream.parser_library, and a network other than 'other'.",
                "Name the library that holds the function, or remove 'parser'.",
            )
        if network == "segmentation" and deployment.deepstream < (8, 0):
            raise EngineryError(
                "DeepStream before 8 has no custom segmentation parsers: it would ignore deepstream.parser.",
                "Remove 'parser', or set deepstream.network: other and read the raw tensors in a probe.",
            )
        properties[_PARSER_KEYS[network]] = options.parser
    if options.parser_library:
        properties["custom-lib-path"] = options.parser_library
    labels = _labels(deployment)
    if network == "detector":
        return _detector(deployment, properties, labels)
    if network == "classifier" and not options.parser:
        _require_class_vectors(deployment)
    elif not options.network:
        warnings += deployment.unused_labels()
    properties["output-tensor-meta"] = 1
    if network != "other":
        properties[f"{network}-threshold"] = _THRESHOLD
    if network == "segmentation" and not options.parser:
        properties |= segmentation_properties(deployment)
    elif network == "segmentation" and labels:
        properties["num-detected-classes"] = len(labels)
    if network != "other" and options.threshold is not None:
        properties[f"{network}-threshold"] = options.threshold
    return Parsing(properties, [";".join(labels)] if labels and network == "classifier" else labels)


def _labels(deployment: Deployment) -> list[str]:
    """A semicolon separates the labels of one line."""
    return [label.replace(";", ",") for label in deployment.labels]


def _as_masks(deployment: Deployment) -> Parsing:
    if deployment.nvinfer.parser_library:
        raise EngineryError(
            "nvinfer loads one library, and this task needs the bundle's own parser.",
            "Name your function in deepstream.parser, or set deepstream.network: other.",
        )
    sources = {
        f"parser/{name}": Path(__file__).parent / "parser" / name for name in ("Makefile", "parser.cpp")
    }
    if deployment.interface.task != "semantic":
        boxes = _detector(deployment, {}, _labels(deployment))
        del boxes.properties["parse-bbox-func-name"]
        return Parsing(boxes.properties | _OUR_PARSER, boxes.labels, boxes.class_attributes, sources)
    labels = _pixel_classes(deployment)
    properties = _OUR_PARSER | {"num-detected-classes": len(labels), "cluster-mode": _NO_CLUSTERING}
    if hidden := [number for number, label in enumerate(labels) if label.strip("_").lower() in _NOTHING]:
        properties["filter-out-class-ids"] = hidden
    return Parsing(properties, labels, sources=sources)


def _pixel_classes(deployment: Deployment) -> list[str]:
    interface, labels = deployment.interface, _labels(deployment)
    if (preprocess := interface.inputs[0].preprocess) and preprocess.resize == "letterbox":
        raise EngineryError(
            "nvinfer would stretch the class map over the frame with the letterbox's bars in it.",
            "Set preprocess.resize: stretch, or deepstream.network: other.",
        )
    scores = (each for each in interface.outputs if interface.meanings.get(each.name) == "class_scores")
    count = next((max(int(each.shape[1]), 2) for each in scores), len(labels))
    if not count:
        raise EngineryError(
            "The graph doesn't tell how many classes its map has.", "Give the model 'labels'."
        )
    if labels and len(labels) != count:
        cause = f"The class map has {count} classes, but 'labels' has {len(labels)} names."
        raise EngineryError(cause, "Give one name for every class.")
    return labels or [f"class {number}" for number in range(count)]


def _network(deployment: Deployment) -> str:
    first, *others = deployment.interface.outputs
    readable = _has_classes_first(first) or deployment.nvinfer.parser
    if not others and deployment.is_class_vector(first) and readable:
        return "classifier"
    return "detector" if isinstance(deployment.head, Detection) or deployment.nvinfer.parser else "other"


def _has_classes_first(output: Tensor) -> bool:
    """nvinfer's classifier reads floats, and counts the classes along the axis after the batch."""
    return output.dtype == "float32" and all(dim == 1 for dim in output.shape[2:])


def _require_class_vectors(deployment: Deployment) -> None:
    outputs = deployment.interface.outputs
    for output in outputs:
        require_scores(deployment, output)
        if not _has_classes_first(output):
            raise EngineryError(
                f"nvinfer's classifier reads float32 of shape [batch, classes], but '{output.name}' is "
                f"{output.dtype} of shape {list(output.shape)}.",
                "Name your own deepstream.parser, or set deepstream.network: other.",
            )
    if deployment.labels and not deployment.is_class_vector(outputs[0]):
        raise EngineryError(
            f"'labels' has {len(deployment.labels)} names, but '{outputs[0].name}' has the shape "
            f"{list(outputs[0].shape)}.",
            "Give one name a line for every class.",
        )


def _detector(deployment: Deployment, properties: Group, labels: list[str]) -> Parsing:
    options, nms = deployment.nvinfer, deployment.prepared.nms
    detects = isinstance(deployment.head, Detection)
    if not options.parser:
        if not detects:
            raise EngineryError(
                "DeepStream has no parser for this detector's raw outputs.",
                "Add 'detection' to the model, which appends NMS, or name your own deepstream.parser.",
            )
        for output in deployment.interface.outputs:
            if output.name in deployment.head.results and output.dtype != "float32":
                raise EngineryError(
                    f"DeepStream's parser reads only float32, but '{output.name}' is {output.dtype}.",
                    "Name your own deepstream.parser, or set deepstream.network: other.",
                )
        properties = {"parse-bbox-func-name": _STOCK_PARSER, "custom-lib-path": _STOCK_LIBRARY} | properties
    labels = _one_for_each_class(deployment, labels)
    properties["num-detected-classes"] = len(labels)
    properties["cluster-mode"] = _NO_CLUSTERING if detects else _CLUSTER_BY_NMS
    default = nms.score_threshold if nms else _THRESHOLD
    threshold = default if options.threshold is None else options.threshold
    return Parsing(properties, labels, {"pre-cluster-threshold": round(threshold, 6)})


def _one_for_each_class(deployment: Deployment, labels: list[str]) -> list[str]:
    """nvinfer looks a label up by class id, and drops the ids that have none."""
    count, nms = deployment.prepared.class_count, deployment.prepared.nms
    if not labels and not count:
        raise EngineryError("The graph doesn't tell how many classes it detects.", "Give the model 'labels'.")
    if not count or not nms:
        return labels
    if not labels:
        return [f"class {index}" for index in range(count)]
    return by_class_id(labels, count, nms.class_offset, nms.background_class)
