"""This module turns what a YOLO or RT-DETR states into a model card, as far as its outputs bear that out.

The loader uses it in PyTorch's process, so it keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Sequence

Shape = Sequence[Optional[int]]
"""An output's shape, without the batch. None stands for an open axis."""

_TASKS = ("detect", "segment", "pose", "obb", "classify")
_MOST_ROWS = 3840
_THRESHOLDS = {"score": 0.25, "iou": 0.7, "max": 300}
_YOLOV5_THRESHOLDS = {"score": 0.25, "iou": 0.45, "max": 300}
_UNIT_RANGE = {"mean": [0.0], "std": [255.0]}
_IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}


class Statement(NamedTuple):
    """This is what a checkpoint or an ONNX file's metadata says. It may be incomplete, or untrue."""

    task: str | None
    labels: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    stride: int = 1
    channels: int = 3
    keypoints: tuple[int, int] | None = None
    finished: bool | None = None
    """Whether the outputs are final detections, as with `end2end` and `nms=True`. None if it does not say."""
    is_detr: bool = False
    is_yolov5: bool = False
    """Whether it comes from the YOLOv5 repository, whose files state no task."""
    transforms: dict[str, Any] | None = None
    """The keys of `preprocess` for which a classifier has values of its own."""


def labels_of(names: Any) -> tuple[str, ...]:
    """The classes' names in order. Empty unless each id from 0 on has one."""
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        names = [by_id.get(str(number)) for number in range(len(names))]
    if not isinstance(names, (list, tuple)) or not all(isinstance(each, (str, int, float)) for each in names):
        return ()
    # A lone surrogate can be written in a literal, but not in a file.
    return tuple(str(each).encode(errors="replace").decode() for each in names)


def pair_of(value: Any) -> tuple[int, int] | None:
    """Two positive integers, of which one may stand for both."""
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(items) in (1, 2) and all(type(each) is int and each > 0 for each in items):
        return items[0], items[-1]
    return None


def card_of(stated: Statement, outputs: Sequence[Shape] | None) -> dict[str, Any]:
    """The fields of a `ModelCard`. It has no task if the outputs are not those of the stated one.

    Without `outputs`, they are taken for those of a plain YOLO head.
    """
    if stated.is_yolov5:
        ranks = sorted(map(len, outputs or ()))
        stated = stated._replace(
            task="classify" if ranks == [1] else "segment" if ranks == [2, 3] else "detect"
        )
    card: dict[str, Any] = {
        "shape": stated.size and (stated.channels, *stated.size),
        "preprocess": _preprocess(stated),
        "labels": stated.labels,
    }
    if stated.task == "classify":
        fits = outputs is None or (len(outputs) == 1 and _fits(outputs[0], [len(stated.labels) or None]))
        return {**card, "task": "classify"} if fits else {**card, "labels": ()}
    card["stride"] = stated.stride
    if stated.task in _TASKS and (detection := _detection(stated, outputs)):
        return {**card, "task": stated.task, "detection": detection}
    # Other names than a table's columns would mislabel whatever head the config then gives.
    has_table = any(len(shape) == 2 for shape in outputs or ())
    return {**card, "labels": ()} if has_table else card


def _preprocess(stated: Statement) -> dict[str, Any] | None:
    if stated.channels not in (1, 3):
        return None
    color = {"color": "rgb" if stated.channels == 3 else "gray"}
    if stated.task != "classify":
        resize = "stretch" if stated.is_detr else "letterbox"
        return {"resize": resize, "antialias": False, **color, **_UNIT_RANGE}
    is_square = not stated.size or stated.size[0] == stated.size[1]
    cropped = {"resize": "crop", "crop_ratio": 1.0, "crop_rounding": "torchvision"}
    resized = cropped if is_square else {"resize": "stretch"}
    if stated.is_yolov5 and stated.channels == 3:
        return {**resized, "antialias": False, **color, **_IMAGENET}
    return {**resized, **color, **_UNIT_RANGE, **(stated.transforms or {})}


def _detection(stated: Statement, outputs: Sequence[Shape] | None) -> dict[str, Any] | None:
    keys: dict[str, Any] = dict(_YOLOV5_THRESHOLDS if stated.is_yolov5 else _THRESHOLDS)
    further: int | None = 1 if stated.task == "obb" else 0
    if stated.task == "pose":
        if not stated.keypoints or stated.keypoints[1] not in (2, 3):
            return None
        keys["keypoints"] = stated.keypoints
        further = stated.keypoints[0] * stated.keypoints[1]
    if outputs is None:
        return {"head": "yolov8", **keys}
    table, *others = sorted(outputs, key=len) or [()]
    if len(table) != 2 or [len(shape) for shape in others] != [3] * (stated.task == "segment"):
        return None
    form = _form(stated, table, others[0][0] if others else further)
    if form and form["head"] in ("end_to_end", "detr"):
        del keys["iou"]
        if stated.finished and table[0]:
            keys["max"] = min(table[0], _MOST_ROWS)
    return form and {**form, **keys}


def _form(stated: Statement, table: Shape, further: int | None) -> dict[str, Any] | None:
    """The head that reads the table, in which `further` columns follow those of a plain detector."""
    rows = None if further is None else 6 + further
    columns = 4 + len(stated.labels) + further if stated.labels and further is not None else None
    if stated.is_detr:
        # Earlier releases give a column for each class. For two classes that is the same shape.
        if stated.finished is not False and _fits(table, [None, rows]):
            return {"head": "end_to_end", "boxes": "xywh", "units": "normalized"}
        return {"head": "detr"} if _fits(table, [None, columns]) else None
    if stated.is_yolov5 and _fits(table, [None, columns and columns + 1]):
        return {"head": "yolov5"}
    is_plain = _fits(table, [columns, None]) and (columns is not None or table[1] != rows)
    if not stated.finished and is_plain and not (table[0] is None and table[1] == rows):
        return {"head": "yolov8"}
    if stated.finished is not False and _fits(table, [None, rows]):
        return {"head": "end_to_end", "boxes": "xywh" if stated.task == "obb" else "xyxy", "units": "pixels"}
    return None


def _fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        None in pair or pair[0] == pair[1] for pair in zip(shape, wanted)
    )
