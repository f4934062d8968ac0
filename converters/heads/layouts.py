"""Works out what a detector's raw outputs hold, from the config, their shapes and the model's metadata."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.settings.cleanup import Detection

Shapes = Mapping[str, tuple[int, ...]]

_BOX_WORDS = ("box", "loc", "coord")
_UNREAD_TASKS = {"pose": "keypoints", "obb": "angles"}
_MASK_WEIGHTS = 32

KEEP_RAW = "Remove `detection`: the engine then gives the model's own outputs, for your own parser."


@dataclass(frozen=True)
class Head:
    """Each row is a box, for YOLOv5 an objectness, and then the classes' scores."""

    kind: Literal["yolov5", "yolov8", "boxes_scores"]
    outputs: Shapes
    """Without the batch. For `boxes_scores`, the boxes come first."""
    classes: int
    size: tuple[int, int]
    """The picture's height and width."""
    boxes: Literal["xyxy", "yxyx", "xywh"]
    activation: Literal["none", "sigmoid", "softmax"]
    transposed: tuple[str, ...] = ()
    """The outputs whose rows run along the last axis."""
    anchors: tuple[tuple[float, ...], ...] | None = None
    """Set if the outputs are YOLOv5's feature maps, finest first."""
    pixels: bool = True
    background: int | None = None
    mask_weights: int = 0
    """The columns after the classes, which the config asks to leave out."""

    @property
    def first_score(self) -> int:
        return 5 if self.kind == "yolov5" else 4

    @property
    def form(self) -> str:
        return f"{self.boxes} boxes in {'pixels' if self.pixels else '0..1'}"

    def __str__(self) -> str:
        ignored = "" if self.background is None else f", of which {self.background} is the background"
        return f"{', '.join(self.outputs)} read as {self.form} and {self.classes} classes{ignored}"


def read_head(
    outputs: Sequence[ir.Value], detection: Detection, size: tuple[int, int], metadata: Mapping[str, str]
) -> Head:
    """The reading that the shapes allow. `evidence.prove_head` holds it against the values."""
    if detection.head != "boxes_scores" and (lost := _UNREAD_TASKS.get(metadata.get("task", ""))):
        raise EngineryError(
            f"The model's metadata gives its task as '{metadata['task']}', and no head reads its {lost}.",
            KEEP_RAW,
        )
    dims = {value.name or "": tuple(value.shape or ())[1:] for value in outputs}
    shapes: Shapes = {
        name: shape  # type: ignore[misc]
        for name, shape in dims.items()
        if all(isinstance(dim, int) for dim in shape)
    }
    head = _with_classes(_by_shape(shapes, detection, size), detection, shapes, metadata)
    if isinstance(detection.background, int) and (detection.background >= head.classes or head.classes == 1):
        raise EngineryError(
            f"detection.background is {detection.background}, but the head has {head.classes} score columns.",
            "Give the background's column, counted from 0, or `none`.",
        )
    return replace(head, background=detection.background if isinstance(detection.background, int) else None)


def refuse_unread(head: Head, outputs: Sequence[ir.Value]) -> None:
    """A YOLOv5's feature maps only repeat its table, and masks may go if `classes` asks for that."""
    width, unread = head.first_score + head.classes + head.mask_weights, []
    for value in outputs:
        shape = tuple(value.shape or ())[1:]
        repeats = head.kind == "yolov5" and len(shape) == 4 and shape[3] == width
        if not (value.name in head.outputs or repeats or (len(shape) == 3 and shape[0] == head.mask_weights)):
            unread.append(f"'{value.name}'")
    if unread:
        raise EngineryError(
            f"A {head.kind} head does not read {', '.join(unread)}, which the engine would lose.",
            f"{KEEP_RAW} For boxes and scores alone, list just {', '.join(head.outputs)} in `outputs`.",
        )


def has_a_row_a_cell(head: Head, anchors: tuple[int, ...] = (1, 3)) -> bool:
    name, shape = next(iter(head.outputs.items()))
    return shape[name in head.transposed] in _row_counts(head.size, anchors)


def other_head(head: Head, sign: str) -> EngineryError:
    likely, harm = {
        "yolov5": ("yolov8", "whose first class would be read as objectness"),
        "yolov8": ("yolov5", "whose objectness would be read as a class"),
    }[head.kind]
    name, shape = next(iter(head.outputs.items()))
    return EngineryError(
        f"Output '{name}' [N, {', '.join(map(str, shape))}] has the {sign} of a {likely} head, {harm}.",
        f"Set detection.head to {likely}.",
    )


def rows_of(arrays: Mapping[str, np.ndarray], head: Head) -> np.ndarray:
    """The outputs side by side, as [N, A, columns]."""
    parts = [
        arrays[name].swapaxes(1, 2) if name in head.transposed else arrays[name] for name in head.outputs
    ]
    return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2, dtype=np.float32)


def _by_shape(shapes: Shapes, detection: Detection, size: tuple[int, int]) -> Head:
    default: Literal["xyxy", "xywh"] = "xyxy" if detection.head == "boxes_scores" else "xywh"
    head = Head(detection.head, {}, 0, size, detection.boxes or default, detection.activation)
    tables = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    if detection.head == "boxes_scores":
        head, columns = _boxes_and_scores(head, shapes)
    elif detection.head == "yolov5" and (detection.anchors or not tables):
        head, columns = _feature_maps(head, shapes, detection)
    elif len(tables) == 1:
        head, columns = _one_table(head, tables, detection)
    else:
        wanted = "[N, A, 5 + classes]" if detection.head == "yolov5" else "[N, 4 + classes, A]"
        raise _unlike(head, f"one output {wanted}", shapes)
    if columns < 1:
        raise _unlike(head, "a box and some classes in each row", shapes)
    return replace(head, classes=columns)


def _row_counts(size: tuple[int, int], anchors: tuple[int, ...]) -> set[int]:
    cells = [math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in (4, 8, 16, 32, 64)]
    return {count * sum(cells[low:high]) for low in (0, 1, 2) for high in (4, 5) for count in anchors}


def _one_table(head: Head, tables: Shapes, detection: Detection) -> tuple[Head, int]:
    ((name, (first, second)),) = tables.items()
    one_a_cell, three_a_cell = _row_counts(head.size, (1,)), _row_counts(head.size, (3,))
    usual = one_a_cell | three_a_cell
    transposed = second in usual if (first in usual) != (second in usual) else first < second
    rows, columns = (second, first) if transposed else (first, second)
    head = replace(head, outputs=tables, transposed=(name,) if transposed else ())
    if detection.classes != columns - head.first_score:
        if head.kind == "yolov5" and transposed and rows in one_a_cell - three_a_cell:
            raise other_head(head, "layout")
        if head.kind == "yolov8" and not transposed and rows in three_a_cell - one_a_cell:
            raise other_head(head, "layout")
    return head, columns - head.first_score


def _with_classes(head: Head, detection: Detection, shapes: Shapes, metadata: Mapping[str, str]) -> Head:
    """So far, `head.classes` counts every column after the box and the objectness."""
    is_yolo, columns = head.kind != "boxes_scores", head.classes
    named = _named_classes(metadata) if is_yolo else None
    others = [shape for name, shape in shapes.items() if name not in head.outputs]
    has_masks = metadata.get("task") == "segment" or any(
        len(shape) == 3 and shape[0] == _MASK_WEIGHTS for shape in others
    )
    weights = _MASK_WEIGHTS if is_yolo and has_masks else 0
    classes = columns - weights
    if named and classes - named == (1 if head.kind == "yolov8" else -1):
        raise other_head(head, "number of columns")
    if weights and (classes < 1 or detection.classes != classes):
        boxes_only = f" For its boxes without the masks, set detection.classes to {classes}." * (classes > 0)
        raise EngineryError(
            "This is a segmentation model, and no head reads its masks.", KEEP_RAW + boxes_only
        )
    if detection.classes not in (None, classes):
        raise EngineryError(
            f"detection.classes is {detection.classes}, but a {head.kind} head has {classes} columns for "
            "classes here. Other columns, such as keypoints or an angle, would be lost.",
            "Remove detection.classes, so that each column is checked.",
        )
    return replace(head, classes=classes, mask_weights=weights)


def _named_classes(metadata: Mapping[str, str]) -> int | None:
    """Ultralytics' exporters list the classes' names."""
    try:
        names = ast.literal_eval(metadata.get("names", ""))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return len(names) if isinstance(names, list | dict) else None


def _boxes_and_scores(head: Head, shapes: Shapes) -> tuple[Head, int]:
    # The last layout is what ONNX's NonMaxSuppression reads: [A, 4] and [C, A].
    for box_order, score_order in ((1, 1), (-1, -1), (1, -1)):
        pairs = [
            (boxes, scores)
            for boxes, scores in permutations(shapes, 2)
            if len(shapes[scores]) in ((1, 2) if score_order == 1 else (2,))
            and shapes[boxes][::box_order] == (shapes[scores][::score_order][0], 4)
        ]
        if len(pairs) > 1:
            pairs = [pair for pair in pairs if _names_boxes(pair[0]) and not _names_boxes(pair[1])]
        if len(pairs) == 1:
            ((boxes, scores),) = pairs
            outputs = {name: shapes[name] for name in (boxes, scores)}
            transposed = tuple(
                name for name, order in ((boxes, box_order), (scores, score_order)) if order < 0
            )
            columns = (*shapes[scores][::score_order], 1)[1]
            return replace(head, outputs=outputs, transposed=transposed), columns
    raise _unlike(
        head,
        "just two outputs, boxes [N, A, 4] and scores [N, A, classes], told apart by name if alike",
        shapes,
    )


def _names_boxes(name: str) -> bool:
    return any(word in name.lower() for word in _BOX_WORDS)


def _feature_maps(head: Head, shapes: Shapes, detection: Detection) -> tuple[Head, int]:
    """Either [anchors, H, W, columns], or as the last Conv leaves them: [anchors × columns, H, W]."""
    maps = dict(sorted(((n, s) for n, s in shapes.items() if len(s) in (3, 4)), key=lambda item: -item[1][1]))
    if not maps:
        raise _unlike(head, "one output [N, A, 5 + classes], or feature maps", shapes)
    anchors = detection.anchors
    if not anchors and any(len(shape) == 3 and shape[0] % 3 for shape in maps.values()):
        raise _unlike(head, "one output [N, A, 5 + classes], or feature maps with anchors", shapes)
    if not anchors or len(anchors) != len(maps) or any(not row or len(row) % 2 for row in anchors):
        raise EngineryError(
            f"The model gives {len(maps)} feature maps, which cannot be decoded without each one's anchors.",
            f"For a YOLOv5 or YOLOv7, set detection.anchors to {len(maps)} rows of widths and heights, "
            "as in its YAML file. Others, YOLOv3 and v4 too, must be exported with their box decoding.",
        )
    columns = {
        shape[3]
        if shape[0::4] == (len(row) // 2,) and len(shape) == 4
        else shape[0] / (len(row) // 2) * (len(shape) == 3)
        for shape, row in zip(maps.values(), anchors, strict=True)
    }
    if len(columns) > 1 or (count := columns.pop()) != int(count):
        raise _unlike(head, "feature maps with as many anchors as detection.anchors has", shapes)
    return replace(head, outputs=maps, anchors=anchors, boxes="xywh", activation="none"), int(
        count
    ) - head.first_score


def _unlike(head: Head, wanted: str, shapes: Shapes) -> EngineryError:
    found = ", ".join(f"'{name}' [N, {', '.join(map(str, shape))}]" for name, shape in shapes.items())
    return EngineryError(
        f"detection.head: {head.kind} needs {wanted}, but the model gives {found or 'none of a fixed size'}.",
        "Choose the head that fits, name the decoded boxes and scores in `outputs`, or remove `detection`.",
    )
