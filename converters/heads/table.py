"""This table lists the heads. The settings read it too, so it imports a head only when asked for one."""

from collections.abc import Collection, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from converters.heads.nms.rules import Nms
    from converters.heads.raw import Head

TASKS = (
    "converters.heads.raw:Head",
    "converters.heads.classification:Classification",
    "converters.heads.semantic:Semantic",
    "converters.heads.detection:Detection",
)
"""The heads of a finished graph. The last one that recognises the outputs is the graph's."""

DETECTORS = {
    "yolov5": "converters.heads.yolov5:Yolov5",
    "yolov8": "converters.heads.yolov8:Yolov8",
    "boxes_scores": "converters.heads.boxes_scores:BoxesScores",
    "yolox": "converters.heads.yolox:Yolox",
    "end_to_end": "converters.heads.end_to_end:EndToEnd",
    "detr": "converters.heads.detr:Detr",
}
"""The choices of `detection.head`."""


def tasks() -> "list[type[Head]]":
    return [resolve_name(path) for path in TASKS]


def head_of(names: Collection[str], nms: "Nms | None" = None, values: "Sequence[ir.Value]" = ()) -> "Head":
    """The head of these outputs. One that goes by the operators before them needs their `values` too."""
    return next(filter(None, (task.recognise(names, nms, values) for task in reversed(tasks()))))
