"""These nodes decode torchvision's boxes. A box is [..., 4], and its last axis is x1, y1, x2, y2."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, Operand
from converters.pytorch.detection.messages import BoxCoder


def pairs(build: Builder, boxes: ir.Value, rank: int) -> tuple[ir.Value, ir.Value]:
    """The first two numbers of each box, and the last two."""
    return build.slice(boxes, rank - 1, 0, 2), build.slice(boxes, rank - 1, 2, 4)


def along_last(values: object, rank: int) -> np.ndarray:
    return np.array(values, np.float32).reshape([1] * (rank - 1) + [-1])


def moved(
    build: Builder, steps: ir.Value, centres: Operand, sides: Operand, coder: BoxCoder, rank: int
) -> ir.Value:
    """The boxes that these steps make of anchors with these centres and sides."""
    shift, growth = pairs(build, build.op("Div", steps, along_last(coder.weights, rank)), rank)
    middle = build.op("Add", build.op("Mul", shift, sides), centres)
    factor = build.op("Exp", build.op("Min", growth, coder.largest_growth))
    half = build.op("Mul", build.op("Mul", factor, sides), 0.5)
    return build.op("Concat", build.op("Sub", middle, half), build.op("Add", middle, half), axis=rank - 1)


def from_anchors(build: Builder, steps: ir.Value, anchors: np.ndarray, coder: BoxCoder | None) -> ir.Value:
    """[N,A,4], in the anchors' units."""
    low, high = anchors[None, :, :2], anchors[None, :, 2:]
    centres, sides = ((low + high) / 2).astype(np.float32), (high - low).astype(np.float32)
    if coder:
        return moved(build, steps, centres, sides, coder, 3)
    outwards = np.concatenate([-sides, sides], axis=2)
    return build.op("Add", build.op("Mul", steps, outwards), np.tile(centres, 2))


def clipped(build: Builder, boxes: ir.Value, size: tuple[int, ...], rank: int) -> ir.Value:
    return build.op("Min", build.op("Max", boxes, 0.0), along_last(size[::-1] * 2, rank))


def too_small(build: Builder, boxes: ir.Value, side: float, rank: int) -> ir.Value:
    """For each box, whether its width or its height is less than `side`."""
    low, high = pairs(build, boxes, rank)
    return build.op(
        "Less", build.along("ReduceMin", build.op("Sub", high, low), [rank - 1], keepdims=0), side
    )
