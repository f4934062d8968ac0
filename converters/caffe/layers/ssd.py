"""These layers make an SSD's priors and its detections."""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np
import onnx_ir as ir

from converters.caffe.layer import Blob, Layer, caffe_layer, onnx_shape, require, varies
from converters.caffe.parameters import Floats
from converters.heads.nms.node import append_nms
from converters.heads.nms.rules import TOPK_LIMIT, Nms

_Y_FIRST = [1, 0, 3, 2]


class Coding(Enum):
    CORNER = 1
    CENTER_SIZE = 2
    CORNER_SIZE = 3


@dataclass(frozen=True, kw_only=True)
class Suppression:
    nms_threshold: float = 0.3
    top_k: int = -1
    eta: float = 1.0


@dataclass(frozen=True)
class Detections:
    outputs: tuple[ir.Value, ...]


@caffe_layer("PriorBox", block="prior_box_param")
def prior_box(
    layer: Layer,
    features: Blob,
    image: Blob,
    *,
    min_size: Floats,
    max_size: Floats = (),
    aspect_ratio: Floats = (),
    flip: bool = True,
    clip: bool = False,
    variance: Floats = (0.1,),
    img_size: int = 0,
    img_h: int = 0,
    img_w: int = 0,
    step: float = 0.0,
    step_h: float = 0.0,
    step_w: float = 0.0,
    offset: float = 0.5,
) -> Blob:
    """One row of x1, y1, x2, y2 for every prior, and one row of their variances."""
    require(features.rank == image.rank == 4, "needs 4-D bottoms")
    require(not any(map(varies, features.shape[2:] + image.shape[2:])), "makes priors for one size")
    require(len(max_size) in (0, len(min_size)), "needs one max_size for each min_size")
    lowest_ratio = min(aspect_ratio, default=1)
    require(len(variance) in (1, 4) and lowest_ratio > 0, "needs 1 or 4 variances, and ratios above 0")
    rows, columns = features.shape[2:]
    height, width = img_h or img_size or image.shape[2], img_w or img_size or image.shape[3]
    xs = (np.arange(columns) + offset) * (step_w or step or width / columns)
    ys = (np.arange(rows) + offset) * (step_h or step or height / rows)
    centres = np.stack(np.meshgrid(xs, ys), -1)[:, :, None]
    halves = np.array(_prior_sizes(min_size, max_size, aspect_ratio, flip)) / 2
    boxes = np.concatenate([centres - halves, centres + halves], -1) / [width, height, width, height]
    boxes = boxes.clip(0, 1) if clip else boxes
    return layer.constant(np.stack([boxes, np.broadcast_to(variance, boxes.shape)]).reshape(1, 2, -1))


def _prior_sizes(smaller: Floats, larger: Floats, asked: Floats, flip: bool) -> list[tuple[float, float]]:
    ratios = [1.0]
    for ratio in asked:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(map(int, smaller)):  # SSD's code drops the fraction
        squares = [side, math.sqrt(side * int(larger[index]))] if larger else [side]
        sizes += [(each, each) for each in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


@caffe_layer(
    "DetectionOutput",
    block="detection_output_param",
    no_effect=["save_output_param", "visualize", "visualize_threshold", "save_file"],
)
def detection_output(
    layer: Layer,
    locations: Blob,
    confidences: Blob,
    priors: Blob,
    _picture_to_draw_on: Blob | None = None,
    *,
    num_classes: int,
    share_location: bool = True,
    background_label_id: int = 0,
    nms_param: Suppression = Suppression(),
    code_type: Coding = Coding.CORNER,
    variance_encoded_in_target: bool = False,
    keep_top_k: int = -1,
    confidence_threshold: float = float(np.finfo(np.float32).min),
) -> Blob:
    require(nms_param.eta == 1, "has an adaptive NMS (eta below 1), which no TensorRT NMS has")
    are_priors = priors.constant is not None and priors.shape[:2] == (1, 2)
    require(are_priors, "needs its priors from PriorBox layers")
    anchors, variances = np.asarray(priors.constant).reshape(2, -1, 4)[..., _Y_FIRST]
    if variance_encoded_in_target:
        variances = np.ones_like(variances)
    batch, count = locations.shape[0], len(anchors)
    per_anchor = (4,) if share_location else (num_classes, 4)
    offsets = layer.reshape(locations, (batch, count, *per_anchor))
    if not share_location:
        anchors, variances = anchors[:, None], variances[:, None]
    offsets = layer.op("Gather", offsets, _Y_FIRST, axis=offsets.rank - 1)
    boxes = _decoded(layer, offsets, anchors, variances, code_type)
    scores = layer.reshape(confidences, (batch, count, num_classes))
    has_background = 0 <= background_label_id < num_classes
    per_class = nms_param.top_k if nms_param.top_k > 0 else None
    possible = (num_classes - has_background) * min(per_class or count, count)
    if keep_top_k < 0 and possible > TOPK_LIMIT:
        layer.warn(f"has no keep_top_k. It keeps the best {TOPK_LIMIT} detections, which is TensorRT's limit")
    nms = Nms(
        score_threshold=confidence_threshold,
        iou_threshold=nms_param.nms_threshold,
        max_detections=keep_top_k if keep_top_k > 0 else min(possible, TOPK_LIMIT),
        candidates_per_class=per_class,
        background_class=background_label_id if has_background else None,
        # With room for every class's top_k the result is Caffe's exactly, however weak the last detections.
        candidates=possible if max(keep_top_k, 1024) < possible <= TOPK_LIMIT else None,
    )
    for blob in (boxes, scores):
        blob.value.shape = onnx_shape(blob.shape)
    outputs = append_nms(layer.model, boxes.value, scores.value, nms)
    return Blob(outputs[0], (batch, nms.max_detections, 4), origin=Detections(outputs))


def _decoded(layer: Layer, offsets: Blob, anchors: np.ndarray, variances: np.ndarray, coding: Coding) -> Blob:
    sizes = anchors[..., 2:] - anchors[..., :2]
    if coding is not Coding.CENTER_SIZE:
        factors = variances if coding is Coding.CORNER else variances * np.tile(sizes, 2)
        return layer.op("Add", layer.op("Mul", offsets, factors), anchors)
    last = offsets.rank - 1
    shifts = layer.op("Mul", layer.slice(offsets, last, 0, 2), variances[..., :2] * sizes)
    centres = layer.op("Add", shifts, anchors[..., :2] + sizes / 2)
    growth = layer.op("Exp", layer.op("Mul", layer.slice(offsets, last, 2, 4), variances[..., 2:]))
    halves = layer.op("Mul", growth, sizes / 2)
    corners = layer.op("Sub", centres, halves), layer.op("Add", centres, halves)
    return layer.op("Concat", *corners, axis=last, shape=offsets.shape)
