"""NMS is one node, so that cleanup keeps it whole and lowering can choose its form.

The node calls a function of the model, made of plain operators, which is how ONNX Runtime runs it.
"""

from typing import Any, NamedTuple

import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, replace_value, required, unique_name
from converters.graph.interface import BATCH
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.crowds import MOST_RIVALS
from converters.heads.nms.further import Further, further_outputs, row_shape
from converters.heads.nms.rules import TOPK_LIMIT, Nms
from converters.heads.nms.suppression import suppress
from converters.predictor.outputs import DETECTION_OUTPUTS

DOMAIN = "enginery"
OP_TYPE = "Nms"
LOWEST_OPSET = 11
_FUNCTIONS_SINCE_IR = 8


class NmsNode(NamedTuple):
    node: ir.Node
    nms: Nms
    boxes: ir.Value
    scores: ir.Value
    further: Further

    @property
    def inputs(self) -> list[ir.Value]:
        return [self.boxes, self.scores, *self.further.values()]

    @property
    def class_count(self) -> int | None:
        """One more than the highest class id that it can give, if that is known."""
        if "classes" in self.further:
            return self.nms.classes
        return (fixed_sizes(self.scores)[2] or 0) + self.nms.class_offset


def outputs_of(nms: Nms) -> tuple[str, ...]:
    return (*DETECTION_OUTPUTS, *further_outputs(nms.further).values())


def append_nms(
    model: ir.Model, boxes: ir.Value, scores: ir.Value, nms: Nms, *further: ir.Value
) -> tuple[ir.Value, ...]:
    """Adds NMS, and returns the detection tensors for the caller to make outputs of the graph.

    `boxes` is [N,A,4], or [N,A,C,4] with a box for each class: decoded, normalised y1, x1, y2, x2.
    `scores` is [N,A,C], final. Both are float32, with `shape` set and only N dynamic.
    `further` are the tensors that `nms.further` lists. The prototypes' height and width may be dynamic too.
    """
    _check(model, boxes, scores, nms)
    build, names = Builder(model.graph, "nms"), outputs_of(nms)
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        if name in names:
            value.name = unique_name(f"{name}_raw", build.taken)
    node = build.node(
        OP_TYPE, boxes, scores, *further, outputs=len(names), domain=DOMAIN, rules=nms.model_dump_json()
    )
    batch, kept = fixed_sizes(scores)[0] or BATCH, nms.max_detections
    by_role = dict(zip(nms.further, further, strict=True))
    more = ([batch, kept, *row_shape(role, by_role)] for role in further_outputs(by_role))
    shapes: list[Any] = [[batch, kept, 4], [batch, kept], [batch, kept], [batch, 1], *more]
    for value, name, shape in zip(node.outputs, names, shapes, strict=True):
        value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
    boxes.dtype = scores.dtype = ir.DataType.FLOAT
    define_nms(model)
    return tuple(node.outputs)


def find_nms(model: ir.Model) -> NmsNode | None:
    for node in reversed(model.graph):
        if (node.domain, node.op_type) == (DOMAIN, OP_TYPE):
            nms = Nms.model_validate_json(node.attributes["rules"].as_string())
            further = {role: required(node, index) for index, role in enumerate(nms.further, 2)}
            return NmsNode(node, nms, required(node, 0), required(node, 1), further)
    return None


def with_score_threshold(model: ir.Model, threshold: float) -> ir.Model:
    """A copy of a graph that ends in the NMS node, which keeps the scores above `threshold` instead.

    It is for ONNX Runtime alone.
    """
    copy = model.clone()
    found = find_nms(copy)
    assert found is not None
    rules = found.nms.model_copy(update={"score_threshold": threshold})
    found.node.attributes["rules"] = ir.AttrString("rules", rules.model_dump_json())
    define_nms(copy, for_cpu=True)
    return copy


def define_nms(model: ir.Model, *, for_cpu: bool = False) -> None:
    """Writes the NMS node's function in the model's present opset. Call it again after changing that."""
    if not (found := find_nms(model)):
        return
    boxes = ir.Value(name="boxes", shape=found.boxes.shape)
    scores = ir.Value(name="scores", shape=found.scores.shape)
    further = {role: ir.Value(name=role, shape=value.shape) for role, value in found.further.items()}
    body = ir.Graph(
        [boxes, scores, *further.values()], [], nodes=[], opset_imports={"": model.opset_imports[""]}
    )
    body.outputs.extend(suppress(Builder(body, "nms"), boxes, scores, found.nms, further, for_cpu=for_cpu))
    for value in (*body.inputs, *(result for node in body for result in node.outputs)):
        value.type = value.shape = None  # the batch is the caller's affair
    rules = ir.Attr("rules", ir.AttributeType.STRING, None)
    function = ir.Function(DOMAIN, OP_TYPE, graph=body, attributes=[rules])
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = 1
    model.ir_version = max(model.ir_version, _FUNCTIONS_SINCE_IR)


def replace_nms(model: ir.Model, found: NmsNode, results: list[ir.Value]) -> None:
    """Puts fresh tensors in place of the NMS node's, and removes the node and its function."""
    for old, new in zip(found.node.outputs, results, strict=True):
        replace_value(old, new)
    model.graph.remove(found.node, safe=True)
    model.functions.pop((DOMAIN, OP_TYPE, ""), None)
    model.opset_imports.pop(DOMAIN, None)


def inline_nms(model: ir.Model) -> None:
    """Spells the NMS node out as plain operators of the model's present opset, all named `nms/...`."""
    if found := find_nms(model):
        build = Builder(model.graph, "nms", before=found.node)
        replace_nms(model, found, suppress(build, found.boxes, found.scores, found.nms, found.further))


def _check(model: ir.Model, boxes: ir.Value, scores: ir.Value, nms: Nms) -> None:
    if find_nms(model):
        raise EngineryError("The model already ends in NMS.", "Remove `detection` from its config.")
    if (opset := model.opset_imports[""]) < LOWEST_OPSET:
        raise EngineryError(
            f"NMS needs opset {LOWEST_OPSET}, but the model has {opset}.", "Export it at a later opset."
        )
    if nms.max_detections > TOPK_LIMIT:
        raise EngineryError(
            f"NMS is to keep {nms.max_detections} detections, but TensorRT's TopK stops at {TOPK_LIMIT}.",
            "Keep fewer detections.",
        )
    box_dims, score_dims = (list(value.shape or ())[1:] for value in (boxes, scores))
    static = len(score_dims) == 2 and all(isinstance(size, int) for size in score_dims)
    if not static or box_dims not in ([score_dims[0], 4], [*score_dims, 4]):
        raise EngineryError(
            f"NMS needs boxes [N,A,4] and scores [N,A,C] with fixed A and C, but '{boxes.name}' is "
            f"{boxes.shape} and '{scores.name}' is {scores.shape}.",
            "Give the input a fixed height and width under `inputs`.",
        )
    assert isinstance(score_dims[0], int) and isinstance(score_dims[1], int)
    if (rivals := score_dims[0] * (score_dims[1] if nms.class_agnostic else 1)) > MOST_RIVALS:
        raise EngineryError(
            f"NMS would choose among {rivals:,} boxes, and can count to {MOST_RIVALS:,}.",
            "Give the input a smaller height and width under `inputs`.",
        )
