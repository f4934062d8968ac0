"""This module reads the thresholds of an SSD's NMS from its nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import the_one
from converters.tensorflow.wiring import NodeDef, Wiring, node_name, operands, short_name

COMBINED = "CombinedNonMaxSuppression"


def read_thresholds(
    index: Wiring, suppressors: Sequence[NodeDef], scored: set[str]
) -> tuple[float, float, int]:
    """The lowest score, the IoU, and the most boxes of one class. `scored` are the nodes that hold scores.

    Until 2018 NMS had no score threshold, and the API filtered the scores ahead of it.
    """
    ahead = index.upstream(node.name for node in suppressors)
    filters = [
        node for node in index.of_type("Greater") if node.name in ahead and node_name(node.input[0]) in scored
    ]
    floors = {_number(index, operands(node)[1]) for node in filters} or {-np.inf}
    found = {_thresholds_of(index, node, floor) for node in suppressors for floor in floors}
    return the_one(found, "its classes have different NMS thresholds")


def _thresholds_of(index: Wiring, node: NodeDef, floor: float) -> tuple[float, float, int]:
    most, *rest = operands(node)[2:]
    if node.op == COMBINED:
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
