"""Turns a raw head into normalised y1, x1, y2, x2 boxes and scores: as nodes, and in NumPy to check them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.layouts import Head, rows_of

FLOAT = ir.DataType.FLOAT


def decode(graph: ir.Graph, head: Head) -> list[ir.Value]:
    """Appends the nodes, and returns boxes [N,A,4] and scores [N,A,C]."""
    build = Builder(graph, "decode")
    outputs = {value.name: value for value in graph.outputs}
    raw = [
        value if value.dtype == FLOAT else build.cast(value, FLOAT)
        for value in (outputs[name] for name in head.outputs)
    ]
    boxes, rest = _boxes_and_rest(build, raw, head)
    lead = head.first_score - 4
    rest = build.slice(rest, 2, 0, lead + head.classes)
    if head.activation != "none":
        rest = (
            build.op("Sigmoid", rest) if head.activation == "sigmoid" else build.op("Softmax", rest, axis=2)
        )
    scores = (
        build.op("Mul", build.slice(rest, 2, 0, 1), build.slice(rest, 2, 1, 1 + head.classes))
        if lead
        else rest
    )
    if head.kind != "boxes_scores" and head.classes > 1:
        # YOLO gives each box its best class only.
        weaker = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        scores = build.op("Where", weaker, 0.0, scores)
    results = [_corners(build, boxes, head), scores]
    for value in results:
        value.type = ir.TensorType(FLOAT)
    return results


def decode_arrays(arrays: Mapping[str, np.ndarray], head: Head) -> tuple[np.ndarray, np.ndarray]:
    rows = _map_rows(arrays, head) if head.anchors else rows_of(arrays, head)
    a, b, c, d = np.moveaxis(rows[..., :4], -1, 0)
    corners = {
        "xyxy": (b, a, d, c),
        "yxyx": (a, b, c, d),
        "xywh": (b - d / 2, a - c / 2, b + d / 2, a + c / 2),
    }
    boxes = np.stack(corners[head.boxes], -1) / (head.size * 2 if head.pixels else 1)
    scores = rows[..., 4 : head.first_score + head.classes]
    if head.activation == "sigmoid":
        scores = sigmoid(scores)
    elif head.activation == "softmax":
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        scores = powers / powers.sum(-1, keepdims=True)
    if head.kind == "yolov5":
        scores = scores[..., :1] * scores[..., 1:]
    if head.kind != "boxes_scores":
        scores = scores * (scores == scores.max(-1, keepdims=True))
    return boxes.astype(np.float32), scores.astype(np.float32)


def _boxes_and_rest(build: Builder, raw: list[ir.Value], head: Head) -> tuple[ir.Value, ir.Value]:
    end = head.first_score + head.classes
    if head.anchors:
        maps = zip(raw, head.outputs.values(), head.anchors, strict=True)
        boxes, rests = zip(*(_decode_map(build, *each, head) for each in maps), strict=True)
        return build.op("Concat", *boxes, axis=1), build.op("Concat", *rests, axis=1)
    raw = [
        build.op("Transpose", value, perm=[0, 2, 1]) if name in head.transposed else value
        for name, value in zip(head.outputs, raw, strict=True)
    ]
    if head.kind != "boxes_scores":
        return build.slice(raw[0], 2, 0, 4), build.slice(raw[0], 2, 4, end)
    one_column = len(list(head.outputs.values())[1]) == 1
    return raw[0], build.along("Unsqueeze", raw[1], [2]) if one_column else raw[1]


def _decode_map(
    build: Builder, value: ir.Value, shape: tuple[int, ...], anchors: tuple[float, ...], head: Head
) -> tuple[ir.Value, ir.Value]:
    count, (rows, columns) = len(anchors) // 2, shape[1:3]
    cells, width = count * rows * columns, int(np.prod(shape)) // (count * rows * columns)
    if len(shape) == 3:
        value = build.op(
            "Transpose", build.op("Reshape", value, [-1, count, width, rows * columns]), perm=[0, 1, 3, 2]
        )
    value = build.op("Sigmoid", build.op("Reshape", value, [-1, cells, width]))
    anchor, y, x = np.unravel_index(np.arange(cells), (count, rows, columns))
    stride = np.array([head.size[1] / columns, head.size[0] / rows], np.float32)
    origins = (np.stack([x, y], -1).astype(np.float32) - 0.5) * stride
    centres = build.op("Add", build.op("Mul", build.slice(value, 2, 0, 2), 2 * stride), origins[None])
    growth = build.slice(value, 2, 2, 4)
    sizes = build.op(
        "Mul", build.op("Mul", growth, growth), 4 * np.array(anchors, np.float32).reshape(-1, 2)[anchor][None]
    )
    return build.op("Concat", centres, sizes, axis=2), build.slice(value, 2, 4, width)


def _corners(build: Builder, boxes: ir.Value, head: Head) -> ir.Value:
    if head.boxes != "yxyx":
        boxes = build.op("Gather", boxes, [1, 0, 3, 2], axis=2)
    if head.boxes == "xywh":
        centres, halves = build.slice(boxes, 2, 0, 2), build.op("Mul", build.slice(boxes, 2, 2, 4), 0.5)
        boxes = build.op("Concat", build.op("Sub", centres, halves), build.op("Add", centres, halves), axis=2)
    extent = np.array([[head.size * 2]], np.float32)
    return build.op("Div", boxes, extent) if head.pixels else build.op("Identity", boxes)


def _map_rows(arrays: Mapping[str, np.ndarray], head: Head) -> np.ndarray:
    tables = []
    for name, anchors in zip(head.outputs, head.anchors or (), strict=True):
        maps = arrays[name].astype(np.float32)
        if maps.ndim == 4:
            maps = np.moveaxis(maps.reshape(len(maps), len(anchors) // 2, -1, *maps.shape[2:]), 2, -1)
        maps, (rows, columns) = sigmoid(maps), maps.shape[2:4]
        maps[..., 0] = (maps[..., 0] * 2 - 0.5 + np.arange(columns)) * head.size[1] / columns
        maps[..., 1] = (maps[..., 1] * 2 - 0.5 + np.arange(rows)[:, None]) * head.size[0] / rows
        maps[..., 2:4] = (maps[..., 2:4] * 2) ** 2 * np.reshape(anchors, (-1, 1, 1, 2))
        tables.append(maps.reshape(len(maps), -1, maps.shape[-1]))
    return np.concatenate(tables, axis=1)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))
