"""These rules find element types that the target lacks, or has only at the edges of a graph."""

from collections.abc import Iterator

import onnx_ir as ir

from converters.graph.operators import QDQ
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault
from targets.lowering.parser_bug import LOWERED

T = ir.DataType
_SINCE = {
    **dict.fromkeys((T.FLOAT, T.FLOAT16, T.INT8, T.INT32, T.INT64, T.BOOL), "7.0"),
    T.DOUBLE: "8.0",
    T.UINT8: "8.5",
    T.BFLOAT16: "9.0",
    T.FLOAT8E4M3FN: "9.0",
    T.INT4: "10.0",
    T.FLOAT4E2M1: "10.8",
    T.FLOAT8E8M0: "10.12",
}
_CAST = "Use float32, float16, int32 or bool there."


def element_types(traced: TracedGraph) -> Iterator[Blocker]:
    graph = traced.model.graph
    for value in graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType):
            yield Blocker(value.name or "", "This input is not a tensor.", "Export it as one.", rule="type")
        elif cause := _lacks(traced, value):
            yield Blocker(value.name or "", cause, _CAST, rule="type")
    for node in traced.nodes:
        if node.op_type not in traced.operators.native:
            continue
        weights = [value for value in node.inputs if value is not None and value.is_initializer()]
        if cause := next(filter(None, (_lacks(traced, value) for value in (*weights, *node.outputs))), None):
            yield fault(node, "type", cause, _CAST)
        elif node.op_type not in QDQ and any(traced.largest[value].dtype == T.INT8 for value in weights):
            yield fault(node, "type", "TensorRT takes an int8 constant only into DequantizeLinear.", _CAST)
        elif traced.platform.at_least("8.5") and _computes_on_uint8(traced, node):
            cause = "TensorRT has uint8 only as an input or output, next to a cast from or to float."
            yield fault(node, "type", cause, "Cast the input to float before anything else reads it.")


def types_without_their_precision(traced: TracedGraph) -> Iterator[Blocker]:
    """A builder that picks precisions itself takes these types only where it may compute in them."""
    if traced.platform.strongly_typed:
        return
    for node in traced.nodes if traced.precision == "fp32" else ():
        if node.op_type == "Cast" and node.attributes.get_int("to") == T.FLOAT16:
            yield fault(node, "type", f"{traced.title} takes no cast to float16 in an FP32 build.", LOWERED)
    for value in traced.model.graph.inputs:
        is_plain = not any(node.op_type in QDQ for node in value.consumers())
        if value.dtype == T.INT8 and is_plain and not value.is_initializer():
            cause = f"{traced.title} takes an int8 input only into DequantizeLinear."
            yield Blocker(value.name or "", cause, _CAST, rule="type")


def _lacks(traced: TracedGraph, value: ir.Value) -> str | None:
    dtype = traced.largest[value].dtype
    if dtype is None or (dtype in _SINCE and traced.platform.at_least(_SINCE[dtype])):
        return None
    since = f"; it came with {_SINCE[dtype]}" if dtype in _SINCE else ""
    return f"{traced.title} has no {dtype.name.lower()}{since}."


def _computes_on_uint8(traced: TracedGraph, node: ir.Node) -> bool:
    reads = [value for value in node.inputs if value and traced.largest[value].dtype == T.UINT8]
    writes = [value for value in node.outputs if traced.largest[value].dtype == T.UINT8]
    if not reads and not writes:
        return False
    if node.op_type == "Shape" or (node.op_type in QDQ and traced.platform.at_least("10.10")):
        return False
    if node.op_type != "Cast":
        return True
    other = traced.largest[node.outputs[0] if reads else node.inputs[0]].dtype
    inside = any(not value.is_graph_output() for value in writes)
    return inside or (other not in (T.FLOAT, T.FLOAT16, None) and not traced.platform.at_least("8.6"))
