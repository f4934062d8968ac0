"""Rotated boxes overlap by ProbIoU, which takes each for a Gaussian with the box's own mean and covariance.

ProbIoU is 1 - sqrt(1 - exp(-B)), where B is the Bhattacharyya distance between the two Gaussians.
"""

import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.nms.overlap import as_column, as_row, flags

_EPSILON = 1e-7
"""In pixels to the fourth. It keeps a box without an area from a division by zero."""


def each_with_each_rotated(build: Builder, boxes: ir.Value, angles: ir.Value, threshold: float) -> ir.Value:
    """[N,M,M]: 1 where two boxes overlap by more than the threshold.

    `boxes` [N,M,4] are y1, x1, y2, x2 in pixels, before they are turned by `angles` [N,M].
    """

    def product(*factors: ir.Value | float) -> ir.Value:
        result = build.op("Mul", *factors[:2])
        return product(result, *factors[2:]) if factors[2:] else result

    def paired(op_type: str, value: ir.Value) -> ir.Value:
        return build.op(op_type, as_column(build, value), as_row(build, value))

    y1, x1, y2, x2 = (build.op("Gather", boxes, end, axis=2) for end in range(4))
    width, height = build.op("Sub", x2, x1), build.op("Sub", y2, y1)
    along, across = product(width, width, 1 / 12), product(height, height, 1 / 12)
    cos, sin = build.op("Cos", angles), build.op("Sin", angles)
    excess = build.op("Sub", along, across)
    turned = product(excess, sin, sin)
    # The sum of the two covariances is [[xx, xy], [xy, yy]].
    xx, yy = paired("Add", build.op("Sub", along, turned)), paired("Add", build.op("Add", across, turned))
    xy = paired("Add", product(excess, sin, cos))
    dx, dy = (paired("Sub", product(build.op("Add", *ends), 0.5)) for ends in ((x1, x2), (y1, y2)))

    determinant = build.op("Max", build.op("Sub", product(xx, yy), product(xy, xy)), _EPSILON)
    skewed = build.op("Sub", product(xx, dy), product(xy, dx, 2.0))
    offset = build.op("Div", build.op("Add", product(skewed, dy), product(yy, dx, dx)), determinant)
    areas = paired("Mul", build.op("Abs", product(width, height, 1 / 6)))
    spread = build.op("Div", determinant, build.op("Max", areas, _EPSILON**2))
    # This is four times B. The threshold is taken to B, which spares a root and a power for each pair.
    distance = build.op("Add", offset, product(build.op("Log", spread), 2.0))
    return flags(build, "Less", distance, -4 * math.log(1 - (1 - threshold) ** 2))


def rotated_overlaps(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The ProbIoU of each box with each, in NumPy."""
    boxes, angles = boxes.astype(np.float64), angles.astype(np.float64)
    centres, sides = (boxes[:, [1, 0]] + boxes[:, [3, 2]]) / 2, boxes[:, [3, 2]] - boxes[:, [1, 0]]
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.stack([cos, -sin, sin, cos], -1).reshape(-1, 2, 2) * sides[:, None] / math.sqrt(12)
    own = axes @ axes.swapaxes(1, 2)
    xx, xy, yy = ((own[:, None, i, j] + own[:, i, j]) / 2 for i, j in ((0, 0), (0, 1), (1, 1)))
    dx, dy = (centres[:, None, axis] - centres[:, axis] for axis in (0, 1))
    determinant, roots = np.maximum(xx * yy - xy**2, _EPSILON / 4), np.abs(sides.prod(1)) / 12
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
    distance += np.log(determinant / np.maximum(roots[:, None] * roots, _EPSILON**2 / 4)) / 2
    return 1 - np.sqrt(1 - np.exp(-distance.clip(0)))
