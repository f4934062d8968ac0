"""This module finds, by wiring alone, where an SSD's resizer ends and where its decoder and its NMS begin."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import (
    CutPoints,
    Suppression,
    the_one,
)
from converters.tensorflow.ssd.thresholds import COMBINED, read_thresholds
from converters.tensorflow.wiring import (
    GraphDef,
    NodeDef,
    Wiring,
    every_node,
    node_name,
    operands,
    short_name,
)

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


def _suppresses(node: NodeDef) -> bool:
    return bool(node.op.startswith("NonMaxSuppression") or node.op == COMBINED)


def has_nms(graph_def: GraphDef) -> bool:
    return any(map(_suppresses, every_node(graph_def)))


def origin(index: Wiring, tensor: str, through: Sequence[str] = ("Identity",)) -> str:
    """The tensor that this one is a copy of."""
    node = index.node(tensor)
    if node.op == "IdentityN":
        return origin(index, operands(node)[int(tensor.split(":")[1])], through)
    return origin(index, operands(node)[0], through) if node.op in through else tensor


def suppressors_in(index: Wiring) -> list[NodeDef]:
    return list(filter(_suppresses, index.nodes.values()))


def find_cut_points(index: Wiring, image: str) -> CutPoints:
    suppressors = suppressors_in(index)
    if not suppressors:
        raise Unsupported("no output depends on its NMS")
    after = index.downstream(node.name for node in suppressors)
    for node in index.of_type(*CONVOLUTIONS, "CropAndResize"):
        if node.name in after:
            raise Unsupported(
                f"'{short_name(node.name)}' comes after NMS, as in a two-stage detector such as Faster R-CNN"
            )
    pictured = index.downstream([image])
    convolutions = [node for node in index.of_type(*CONVOLUTIONS) if node.name in pictured]
    learnt = index.downstream(node.name for node in convolutions)
    first = [node for node in convolutions if node_name(node.input[0]) not in learnt]

    paths = [_trace(index, operands(node)[1], lambda node: _picked(index, node)) for node in suppressors]
    scorer = index.node(the_one({path[0] for path in paths}, "its classes' scores come from several tensors"))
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
            *read_thresholds(index, suppressors, scored),
            clips_first=any(node.op in ("Minimum", "Maximum") for node in box_path),
            best_class_only=any(index.node(tensor).op == "Max" for tensor in paths[0]),
        ),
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
    return the_one(entries, "its backbone does not start with convolutions of one picture")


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
