"""These passes compute in float32 what a graph computes in float64 or uint8.

TensorRT has no float64. It has uint8 only as an input or output, next to a Cast.
"""

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, constant_of, replace_value, required, swap_names
from converters.graph.operators import op
from converters.graph.retyping import as_float32, to_float32
from converters.graph.shapes import infer_shapes
from converters.predictor.runner import Arrays

UINT8, INT32, FLOAT = ir.DataType.UINT8, ir.DataType.INT32, ir.DataType.FLOAT

_SAME_IN_FLOAT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Tile", "Expand", "Where"),
    *("DepthToSpace", "SpaceToDepth", "MaxPool", "Min", "Max", "Clip", "Abs", "ReduceMin", "ReduceMax"),
    *("TopK", "ArgMax", "ArgMin", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonZero"),
    *("Compress", "Shape", "Size", "Cast", "Resize", "Trilu", "Pad"),
}
_WRAPPING = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "BitwiseNot",
    "BitShift",
}


def widen_uint8(state: State) -> Change | None:
    """input ─ Transpose ─ Resize ─ Cast(float)     →     input ─ Cast(float) ─ Transpose ─ Resize

    Float32 holds uint8 exactly. Quantized tensors are left alone.
    """
    graph = state.graph
    ends = (*graph.inputs, *graph.initializers.values())
    casts = (node.attributes.get_int("to") for node in graph if node.op_type == "Cast")
    if UINT8 not in (*(value.dtype for value in ends), *casts):
        return None
    infer_shapes(state.model)
    quantized = _quantized(graph)
    nodes = [node for node in graph if _widens(node) and quantized.isdisjoint(node.inputs)]
    if not nodes:
        return None
    build = Builder(graph, "uint8")
    floats: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        _widen(build.at(node), node, floats)
    return Change(f"moved {len(nodes)} nodes from uint8 to float32", nodes)


def _widens(node: ir.Node) -> bool:
    if op(node) not in _SAME_IN_FLOAT | _WRAPPING:
        return False
    if node.op_type == "Cast":
        source, result = required(node), node.outputs[0]
        from_inside = source.dtype == UINT8 and not source.is_graph_input()
        return from_inside or (result.dtype == UINT8 and bool(result.uses()))
    return any(value is not None and value.dtype == UINT8 for value in node.inputs)


def _quantized(graph: ir.Graph) -> set[ir.Value]:
    """The results of QuantizeLinear and its kin, and the uint8 tensors made from them."""
    found: set[ir.Value] = set()
    for node in graph:
        if node.op_type.startswith(("Q", "DynamicQ")) or not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if value.dtype == UINT8)
    return found


def _widen(build: Builder, node: ir.Node, floats: dict[ir.Value, ir.Value]) -> None:
    """Adds the node's float twin, and a Cast back that stays only if some reader needs uint8."""
    for value in filter(None, node.inputs):
        if value.dtype == UINT8 and value not in floats:
            fixed = constant_of(value)
            floats[value] = build.cast(value, FLOAT) if fixed is None else build.constant(np.float32(fixed))
    inputs = [value and floats.get(value, value) for value in node.inputs]
    source = floats.get(required(node), required(node))
    if node.op_type in _WRAPPING:
        # In int32, which stays exact when the engine runs its floats in FP16.
        results = [
            _wrapped(build, _on_integers(build, node, *(build.cast(each, INT32) for each in inputs if each)))
        ]
    elif node.op_type == "Cast" and node.outputs[0].dtype == UINT8:
        exact = required(node).dtype in (ir.DataType.BOOL, UINT8)
        results = [build.cast(source, FLOAT) if exact else _wrapped(build, build.cast(source, INT32))]
    else:
        results = list(build.rebuilt(node, *inputs))
        if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
            results = [build.op("Floor", build.op("Add", results[0], 1e-4))]
    for old, new in zip(node.outputs, results, strict=True):
        if old.dtype != UINT8:
            replace_value(old, new)
            continue
        narrow = build.cast(new, UINT8)
        replace_value(old, narrow)
        floats[narrow] = new
        if not narrow.is_graph_output():
            swap_names(narrow, new)


def _on_integers(build: Builder, node: ir.Node, *operands: ir.Value) -> ir.Value:
    if node.op_type == "Mod":
        return build.remainder(*operands)
    if node.op_type != "BitShift":
        return build.op(node.op_type, *operands)
    value, by = operands
    powers = 2 ** np.arange(256, dtype=np.int32).clip(max=8)
    scaling = "Mul" if node.attributes.get_string("direction") == "LEFT" else "Div"
    return build.op(scaling, value, build.op("Gather", powers, by))


def _wrapped(build: Builder, value: ir.Value) -> ir.Value:
    """Modulo 256. Division rounds towards zero, so a negative number needs a second turn."""
    base = build.constant(np.int32(256))
    return build.cast(build.remainder(build.op("Add", build.remainder(value, base), base), base), FLOAT)


def narrow_float64(state: State) -> Change | None:
    nodes, tensors = to_float32(state.model, ir.DataType.DOUBLE)
    if not nodes and not tensors:
        return None
    return Change("computes in float32 what was float64", nodes, feeds=_all_narrowed, outputs=_all_narrowed)


def _all_narrowed(arrays: Arrays) -> Arrays:
    return {name: as_float32(array) if array.dtype == np.float64 else array for name, array in arrays.items()}
