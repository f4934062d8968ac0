"""This module writes torchvision's MultiScaleRoIAlign from plain operators.

ONNX's RoiAlign reads one map, so every box would have to be pooled from every level. Here the cells of all
maps are the rows of one table, and a box's level only decides which rows it gathers.
"""

import itertools
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.nms.overlap import flags
from converters.pytorch.detection.messages import SecondStage

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_EACH_BOX = [-1, 1, 1, 1, 1]
"""Samples are [boxes, rows, samples down a bin, columns, samples across a bin]."""


def roi_align(
    build: Builder, maps: Sequence[ir.Value], boxes: ir.Value, count: int, stage: SecondStage
) -> ir.Value:
    """[N×P, channels, rows, columns] for `count` = P boxes of each image, which lie inside it."""
    levels = len(stage.areas) + 1
    shapes = stage.maps[:levels]
    channels, cells = shapes[0][0], [height * width for _, height, width in shapes]
    parts = [
        build.op("Reshape", build.op("Transpose", each, perm=[0, 2, 3, 1]), [0, size, channels])
        for each, size in zip(maps, cells, strict=False)
    ]
    table = build.op("Reshape", build.op("Concat", *parts, axis=1), [-1, channels])
    x1, y1, x2, y2 = (build.op("Reshape", build.slice(boxes, 2, at, at + 1), _EACH_BOX) for at in range(4))
    area = build.op("Mul", build.op("Sub", x2, x1), build.op("Sub", y2, y1))
    coarser = [build.op("Sub", 1.0, flags(build, "Less", area, least)) for least in stage.areas]
    level = build.cast(reduce(partial(build.op, "Add"), coarser), INT64) if coarser else None

    def of_level(values: Sequence[float], dtype: type) -> ir.Value:
        # torchvision gives zeros for a level that has no map, which the first weight below sees to.
        column: np.ndarray = np.array([*values[:levels], *[values[0]] * (levels - len(shapes))], dtype)
        return build.constant(column[0]) if level is None else build.op("Gather", column, level)

    _, heights, widths = zip(*shapes, strict=True)
    scale = of_level(stage.scales, np.float32)
    down = _neighbours(build, y1, y2, scale, of_level(heights, np.float32), 0, stage)
    across = _neighbours(build, x1, x2, scale, of_level(widths, np.float32), 1, stage)
    if levels > len(shapes):
        has_map = flags(build, "Less", level, len(shapes))
        down = [(row, build.op("Mul", weight, has_map)) for row, weight in down]
    starts = of_level(np.cumsum([0, *cells[:-1]]).tolist(), np.int64)
    first = build.op("Add", _first_rows(build, boxes, count, sum(cells)), starts)
    width = of_level(widths, np.int64)
    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(down, across):
        index = build.op("Add", build.op("Add", build.op("Mul", row, width), first), column)
        weight = build.along("Unsqueeze", build.op("Mul", row_weight, column_weight), [5])
        terms.append(build.op("Mul", build.op("Gather", table, index), weight))
    means = build.along("ReduceMean", reduce(partial(build.op, "Add"), terms), [2, 4], keepdims=0)
    return build.op("Transpose", means, perm=[0, 3, 1, 2])


def _first_rows(build: Builder, boxes: ir.Value, count: int, cells: int) -> ir.Value:
    """For each box, the row of the table at which its image starts."""
    images = build.op("Range", 0, build.op("Gather", build.op("Shape", boxes), 0), 1)
    starts = build.op("Mul", build.along("Unsqueeze", images, [1]), np.full((1, count), cells))
    return build.op("Reshape", starts, _EACH_BOX)


def _neighbours(
    build: Builder,
    low: ir.Value,
    high: ir.Value,
    scale: ir.Value,
    size: ir.Value,
    axis: int,
    stage: SecondStage,
) -> list[tuple[ir.Value, ir.Value]]:
    """Along one axis, the two cells that each sample reads, with their weights."""
    bins, ratio = stage.bins[axis], stage.sampling_ratio
    shares = ((np.arange(bins * ratio) + 0.5) / (bins * ratio)).astype(np.float32)
    shares = shares.reshape((1, 1, 1, bins, ratio) if axis else (1, bins, ratio, 1, 1))
    start = build.op("Mul", low, scale)
    length = build.op("Max", build.op("Sub", build.op("Mul", high, scale), start), 1.0)
    at = build.op("Add", start, build.op("Mul", length, shares))
    # A sample up to a cell outside reads the border, and one further out counts as zero.
    inside = build.op("Sub", 1.0, flags(build, "Greater", at, size))
    last = build.op("Sub", size, 1.0)
    at = build.op("Min", at, last)
    before = build.op("Floor", at)
    after = build.op("Min", build.op("Add", before, 1.0), last)
    further = build.op("Mul", build.op("Sub", at, before), inside)
    return [
        (build.cast(before, INT64), build.op("Sub", inside, further)),
        (build.cast(after, INT64), further),
    ]
