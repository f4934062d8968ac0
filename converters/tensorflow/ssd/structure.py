"""This module reads from an SSD's nodes where its resizer ends, where its head begins, and its thresholds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import CutPoints, Suppression
from converters.tensorflow.wiring import NodeDef, Wiring, node_name, operands, short_name

T = TypeVar("T")

_COMBINED = "CombinedNonMaxSuppression"
CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")

_PICKS_FROM = {
    **dict.fromkeys(("Identity", "StopGradient", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose"), 0),
    **dict.fromkeys(("Slice", "StridedSlice", "Gather", "GatherV2", "Unpack", "Max"), 0),
    **dict.fromkeys(("Enter", "Switch", "TensorListFromTensor", "TensorListGetItem"), 0),
    **dict.fromkeys(("Split", "Select", "SelectV2"), 1),
    **dict.fromkeys(("TensorArrayReadV3", "TensorArrayScatterV3"), 2),
}
"""Operations that pass on some of one input's values unchanged, and that input."""
_STEM = ("Identity", "Add", "AddV2", "Sub", "Mul", "RealDiv", "BiasAdd", "Pad", "PadV2", "SpaceToBatchND")


def suppresses(node: NodeDef) -> bool:
    return bool(node.op.startswith("NonMaxSuppression") or node.op == _COMBINED)


def origin(index: Wiring, tensor: str, through: Sequence[str] = ("Identity",)) -> str:
    """The tensor that this one is a copy of."""
    node = index.node(tensor)
    if node.op == "IdentityN":
        return origin(index, operands(node)[int(tensor.split(":")[1])], through)
    return origin(index, operands(node)[0], through) if node.op in through else tensor


def find_cut_points(index: Wiring, image: str) -> CutPoints:
    suppressors = list(filter(suppresses, index.nodes.values()))
    if not suppressors:
        raise Unsupported("no output depends on its NMS")
    after = index.downstream(node.name for node in suppressors)
    for node in index.of_type(*CONVOLUTIONS, "CropAndResize"):
        if node.name in after:
            name = short_name(node.name)
            raise Unsupported(f"'{name}' comes after NMS, as in a two-stage detector such as Faster R-CNN")
    pictured = index.downstream([image])
    convolutions = [node for node in index.of_type(*CONVOLUTIONS) if node.name in pictured]
    learnt = index.downstream(node.name for node in convolutions)
    first = [node for node in convolutions if node_name(node.input[0]) not in learnt]

    paths = [_trace(index, operands(node)[1], lambda node: _picked(index, node)) for node in suppressors]
    scorer = index.node(
        _the_one({path[0] for path in paths}, "its classes' scores come from several tensors")
    )
    box_path = _box_path(index, suppressors, learnt)
    looped = index.downstream(node.name for node in box_path if node.op == "Enter")
    scored = index.downstream([scorer.name]) - index.downstream([box_path[0].name])
    converts = scorer.op in ("Sigmoid", "Softmax")
    return CutPoints(
        entry=_entry(index, first, pictured),
        encodings=_encodings(index, box_path[0], learnt),
        boxes=[node.name + ":0" for node in box_path if node.op == "Reshape" and node.name not in looped],
        scores=_before_loop(index, paths[0]),
        score_function=scorer.op.lower() if converts else "its own",
        logits=operands(scorer)[0] if converts else None,
        suppression=Suppression(
            *_read_thresholds(index, suppressors, scored),
            clips_first=any(node.op in ("Minimum", "Maximum") for node in box_path),
            best_class_only=any(index.node(tensor).op == "Max" for tensor in paths[0]),
        ),
        suppressed=index.downstream((node.name for node in suppressors), stop_at=()),
    )


def _picked(index: Wiring, node: NodeDef) -> list[str]:
    if node.op == "Merge":
        return [tensor for tensor in operands(node) if index.node(tensor).op != "NextIteration"]
    return operands(node)[_PICKS_FROM[node.op] :][:1] if node.op in _PICKS_FROM else []


def _trace(index: Wiring, tensor: str, step: Callable[[NodeDef], list[str]]) -> list[str]:
    """Goes back for as long as `step` gives one way on. The earliest tensor comes first."""
    path = [tensor]
    while len(step(index.node(path[0]))) == 1:
        path[:0] = step(index.node(path[0]))
    return path


def _before_loop(index: Wiring, path: list[str]) -> list[str]:
    ends = (at for at, tensor in enumerate(path) if index.node(tensor).op.startswith(("Enter", "Tensor")))
    return path[: next(ends, len(path))]


def _among(node: NodeDef, names: set[str]) -> list[str]:
    return [tensor for tensor in operands(node) if node_name(tensor) in names]


def _entry(index: Wiring, first: Sequence[NodeDef], pictured: set[str]) -> str:
    """Arithmetic between the resizer and the first convolution stays as it is."""
    entries = {
        _trace(index, operands(each)[0], lambda node: _among(node, pictured) if node.op in _STEM else [])[0]
        for each in first
    }
    return _the_one(entries, "its backbone does not start with convolutions of one picture")


def _box_path(index: Wiring, suppressors: Sequence[NodeDef], learnt: set[str]) -> list[NodeDef]:
    def step(node: NodeDef) -> list[str]:
        return [] if node.op in CONVOLUTIONS else _picked(index, node) or _among(node, learnt)

    path = index.upstream([node.input[0] for node in suppressors], step)
    decoded = index.downstream(name for name in path if path[name].op == "Exp")
    if not decoded:
        raise Unsupported("its boxes are not decoded with exponentials, as faster_rcnn_box_coder's are")
    return [node for node in path.values() if node.name in decoded]


def _encodings(index: Wiring, exponential: NodeDef, learnt: set[str]) -> list[str]:
    def step(node: NodeDef) -> list[str]:
        return _among(node, learnt) if node.op in ("RealDiv", "Div", "Mul") else _picked(index, node)

    return _trace(index, operands(exponential)[0], step)


def _read_thresholds(
    index: Wiring, suppressors: Sequence[NodeDef], scored: set[str]
) -> tuple[float, float, int]:
    """The lowest score, the IoU, and the most boxes of one class. `scored` are the nodes that hold scores.

    Until 2018 NMS had no score threshold, and the API filtered the scores ahead of it.
    """
    ahead = index.upstream(node.name for node in suppressors)
    filters = [node for node in ahead.values() if node.op == "Greater" and node_name(node.input[0]) in scored]
    floors = {_number(index, operands(node)[1]) for node in filters} or {-np.inf}
    found = {_thresholds_of(index, node, floor) for node in suppressors for floor in floors}
    return _the_one(found, "its classes have different NMS thresholds")


def _thresholds_of(index: Wiring, node: NodeDef, floor: float) -> tuple[float, float, int]:
    most, *rest = operands(node)[2:]
    if node.op == _COMBINED:
        del rest[0]  # the total, which the outputs' size tells too
    given = [_number(index, tensor) for tensor in rest] or [node.attr["iou_threshold"].f]
    iou, score, sigma = given + [-np.inf, 0][len(given) - 1 :]
    if sigma:
        raise Unsupported(f"it uses Soft-NMS (sigma {sigma:g}), which TensorRT has no form of")
    while index.node(most).op in ("Cast", "ExpandDims"):  # which tf2onnx adds
        most = operands(index.node(most))[0]
    if index.node(most).op == "Minimum":  # of the limit and the number of boxes
        most = next((each for each in operands(index.node(most)) if index.value(each) is not None), most)
    return max(score, floor), iou, int(_number(index, most))


def _number(index: Wiring, tensor: str) -> float:
    value = index.value(tensor)
    if value is None or value.size != 1:
        raise Unsupported(f"the NMS setting '{short_name(tensor)}' is not a constant")
    return float(str(value.flat[0]))  # 0.6, not 0.6000000238


def _the_one(found: set[T], otherwise: str) -> T:
    if len(found) != 1:
        raise Unsupported(otherwise)
    return next(iter(found))
