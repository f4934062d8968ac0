"""Builds the batched head that stands for an SSD's decoder and its loop of NMS."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.findings import Repair
from converters.graph.editing import Builder
from converters.graph.interface import BATCH
from converters.heads.nms.node import append_nms
from converters.heads.nms.rules import Nms
from converters.records import Record
from converters.tensorflow.canonical import tidy_name
from converters.tensorflow.ssd.cut_points import BOXES


class SsdFacts(Record):
    """What was read from the graph."""

    size: tuple[int, int]
    distorts: bool
    """Whether the source keeps a picture's aspect ratio, and nobody has said what that is."""
    anchors: int
    columns: int
    has_background: bool
    box_scales: tuple[float, float, float, float]
    score_function: str
    nms: Nms
    cut_at: tuple[str, ...]
    places: dict[str, str]
    """Each output that the config asks for → a detection output, `BOXES`, or an output of the backbone."""
    dropped: tuple[str, ...]
    """The source's other outputs."""

    @property
    def classes(self) -> int:
        return self.columns - self.has_background

    def repair(self) -> Repair:
        nms = self.nms
        scales = ", ".join(f"{scale:g}" for scale in self.box_scales)
        detail = (
            f"Replaced the per-image loops with a float input of {self.size[0]}×{self.size[1]} and one "
            f"batched head: {self.classes} class{'es' if self.classes > 1 else ''}, {self.anchors} anchors, "
            f"box scales {scales}, {self.score_function} scores above {nms.score_threshold:g}, "
            f"IoU {nms.iou_threshold:g}, at most {nms.max_detections} detections."
        )
        if self.dropped:
            detail += f" Left out: {', '.join(self.dropped)}."
        return Repair(name="tensorflow_ssd", detail=detail, nodes=tuple(map(tidy_name, self.cut_at)))


def decode(
    model: ir.Model, encodings: ir.Value, anchors: Mapping[str, np.ndarray], facts: SsdFacts
) -> ir.Value:
    """Boxes as y1, x1, y2, x2. `anchors` holds their `centres` and `sizes`."""
    build = Builder(model.graph, "ssd/decode")
    centres, sizes, scales = anchors["centres"], anchors["sizes"], np.array(facts.box_scales)

    def constant(values: np.ndarray) -> np.ndarray:
        return values.reshape(1, -1, 2).astype(np.float32)

    moves = build.op("Mul", build.slice(encodings, 2, 0, 2), constant(sizes / scales[:2]))
    middle = build.op("Add", moves, constant(centres))
    growth = build.op("Exp", build.op("Mul", build.slice(encodings, 2, 2, 4), constant(1 / scales[2:])))
    half = build.op("Mul", growth, constant(sizes / 2))
    boxes = build.op("Concat", build.op("Sub", middle, half), build.op("Add", middle, half), axis=2)
    boxes.name = BOXES
    return _shaped(boxes, facts.anchors, 4)


def detect(model: ir.Model, boxes: ir.Value, scores: ir.Value, facts: SsdFacts) -> tuple[ir.Value, ...]:
    """The four detection tensors."""
    build = Builder(model.graph, "ssd/classes")
    if facts.has_background:
        scores = build.slice(scores, 2, 1, facts.columns)
    if facts.nms.class_agnostic:
        beaten = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        scores = build.op("Where", beaten, min(facts.nms.score_threshold, 0.0), scores)
    return append_nms(model, boxes, _shaped(scores, facts.anchors, facts.classes), facts.nms)


def _shaped(value: ir.Value, *sizes: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([BATCH, *sizes])
    return value
