"""This module reads the metadata that Ultralytics and YOLOv5 write into an ONNX file."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from converters.families.card import ModelCard
from converters.families.ultralytics.embedded_nms import before_nms
from converters.families.ultralytics.statement import Shape, Statement, card_of, labels_of, pair_of
from converters.graph.files import describe
from converters.graph.interface import Tensor


class Reading(NamedTuple):
    card: ModelCard | None = None
    doubt: str | None = None
    """Why a part of the metadata was not believed."""


def read_metadata(model: ir.Model) -> Reading:
    """Anyone can edit a graph and keep its metadata, so where the two differ the graph is right."""
    stated = _statement(model)
    if stated is None or len(model.graph.inputs) != 1:
        return Reading()
    picture = describe(model.graph.inputs[0])
    channels, *size = _sizes(picture) or [None]
    if (
        len(size) != 2
        or not picture.dtype.startswith("float")
        or channels not in (None, 1, 3, stated.channels)
    ):
        doubt = f"The model's input is not the picture that its metadata speaks of: {_listed([picture])}."
        return Reading(doubt=f"{doubt} The metadata is ignored.")
    sides = [own or said for own, said in zip(size, stated.size or (None, None), strict=True)]
    stated = stated._replace(channels=channels or stated.channels, size=pair_of(sides))
    outputs = [describe(value) for value in model.graph.outputs]
    card = ModelCard(input=picture.name, **card_of(stated, list(map(_sizes, outputs))))
    if card.task:
        has_nms = _has_nms(model.metadata_props) and card.detection and card.detection.head == "end_to_end"
        return Reading(before_nms(model, card) if has_nms and not stated.is_detr else card)
    task = f"the task {stated.task[:40]!r}" if stated.task else "a YOLO"
    return Reading(
        card,
        f"The model's metadata states {task} with {len(stated.labels)} class names, but no head for that "
        f"reads its outputs: {_listed(outputs)}. They stay raw unless `detection` names a head.",
    )


def _statement(model: ir.Model) -> Statement | None:
    metadata = model.metadata_props
    labels = labels_of(_literal(metadata, "names"))
    stride = max(pair_of(_literal(metadata, "stride")) or (1, 1))
    if "task" not in metadata:
        is_yolov5 = labels and "stride" in metadata
        return Statement(None, labels, stride=stride, is_yolov5=True) if is_yolov5 else None
    if not {"imgsz", "stride"} & set(metadata) and "ultralytics" not in metadata.get("author", "").lower():
        return None
    operators = {node.op_type for node in model.graph}
    # Most releases do not name the head. RT-DETR picks its queries and then samples the features for each,
    # which no YOLO does in that order. If it finishes its detections, it picks again after that.
    order = [node.op_type for node in model.graph if node.op_type in ("TopK", "GridSample")]
    is_detr = "RTDETR" in metadata.get("head", "") or (order[:1] == ["TopK"] and "GridSample" in order)
    channels = pair_of(_literal(metadata, "channels")) or (3, 3)
    return Statement(
        task=metadata["task"].strip(),
        labels=labels,
        size=pair_of(_literal(metadata, "imgsz")),
        stride=stride,
        channels=channels[0],
        keypoints=pair_of(_literal(metadata, "kpt_shape")),
        finished=order[-1:] == ["TopK"] if is_detr else _is_finished(metadata, operators),
        is_detr=is_detr,
    )


def _is_finished(metadata: Mapping[str, str], operators: set[str]) -> bool | None:
    """Early releases state neither key. No graph finishes its detections without choosing among them."""
    if not operators & {"TopK", "NonMaxSuppression"}:
        return False
    return True if _has_nms(metadata) or _literal(metadata, "end2end") is True else None


def _has_nms(metadata: Mapping[str, str]) -> bool:
    arguments = _literal(metadata, "args")
    return isinstance(arguments, dict) and arguments.get("nms") is True


def _literal(metadata: Mapping[str, str], key: str) -> Any:
    try:
        return ast.literal_eval(metadata.get(key, "").strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _sizes(tensor: Tensor) -> Shape:
    return [size if isinstance(size, int) else None for size in tensor.shape[1:]]


def _listed(tensors: Sequence[Tensor]) -> str:
    return ", ".join(
        f"'{each.name}' {each.dtype} [{', '.join(map(str, each.shape))}]" for each in tensors[:4]
    )
