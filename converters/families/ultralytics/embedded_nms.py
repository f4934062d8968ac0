"""This module finds the head in front of the NMS of an export with `nms=True`, and reads that NMS's settings.

That NMS is written out for one batch size and has sizes that depend on the picture. An appended head that
does the same takes any batch and any thresholds, and every target can build it.
"""

import onnx_ir as ir

from converters.families.card import ModelCard
from converters.graph.names import name_of
from converters.graph.operators import op
from converters.graph.structure import ancestors
from converters.settings.cleanup import Detection

_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def before_nms(model: ir.Model, card: ModelCard) -> ModelCard:
    """The card for the head in front of the NMS. It stays as it is for a graph that ends in any other way."""
    rows, *others = model.graph.outputs
    table = next((value for node in reversed(model.graph) if (value := _table_read_by(node))), None)
    if table is None or card.detection is None:
        return card
    tail = ancestors([rows]) - ancestors([table])
    nodes = [node for node in model.graph if node.outputs[0] in tail]
    cuts = [node for node in nodes if op(node) in _COMPARISONS and _threshold(node, 1)]
    suppressions = [node for node in nodes if op(node) == "NonMaxSuppression"]
    if not cuts or (card.task != "obb" and not suppressions):
        return card
    overlap, iou = (
        (suppressions[0], _threshold(suppressions[0], 3))
        if suppressions
        else (cuts[-1], _threshold(cuts[-1], 1))
    )
    if not iou or overlap is cuts[0]:
        return card
    keys = card.detection.model_dump(include={"max", "keypoints"}, exclude_none=True)
    # Boxes are kept apart by an offset for each class.
    if not any(op(value.producer()) == "ArgMax" for value in ancestors(filter(None, overlap.inputs[:1]))):
        keys["class_agnostic"] = True
    boxes = "xyxy" if card.task != "obb" and _begins_with_corner(table) else "xywh"
    detection = Detection(head="yolov8", score=_threshold(cuts[0], 1), iou=iou, boxes=boxes, **keys)
    return card.model_copy(update={"detection": detection, "outputs": tuple(map(name_of, (table, *others)))})


def _table_read_by(node: ir.Node) -> ir.Value | None:
    """The NMS begins by transposing the head's table, which joins boxes and sigmoids."""
    if op(node) != "Transpose" or tuple(node.attributes.get_ints("perm", ())) != (0, 2, 1):
        return None
    table = node.inputs[0]
    joined = ancestors(filter(None, [table]), through=lambda each: op(each) == "Concat")
    return table if len(joined) > 2 and any(op(each.producer()) == "Sigmoid" for each in joined) else None


def _threshold(node: ir.Node, at: int) -> float | None:
    """The node's input, if that is one number between 0 and 1."""
    value = node.inputs[at] if at < len(node.inputs) else None
    while value and (cast := value.producer()) and op(cast) == "Cast":
        value = cast.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.size != 1 or not 0 < (number := tensor.numpy().reshape(())[()]) < 1:
        return None
    return float(str(number))  # the shortest decimal for its type, and so 0.7 in float16 too


def _begins_with_corner(table: ir.Value) -> bool:
    """A corner is the anchor less a distance, and a centre is half a sum."""
    node = table.producer()
    while node and op(node) in ("Concat", "Mul", "Cast") and node.inputs[0]:
        node = node.inputs[0].producer()
    return op(node) == "Sub"
