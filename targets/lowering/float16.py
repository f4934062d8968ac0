"""This module widens a float16 model for a builder that picks each layer's precision itself.

Such a builder refuses float16 types in an FP32 build, and old parsers read some float16 constants, such as a
Clip's bounds, as float32. So the graph gets float32 types. An FP16 build still computes in FP16.
"""

import onnx_ir as ir

from converters.findings import Repair
from converters.graph.editing import Builder, replace_output
from converters.graph.retyping import to_float32
from targets.platform import Platform

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def has_float16(model: ir.Model) -> bool:
    return any(
        value.dtype == HALF or (node.op_type == "Cast" and node.attributes.get_int("to") == HALF)
        for node in model.graph.all_nodes()
        for value in node.outputs
    )


def widen_float16(model: ir.Model, platform: Platform, precision: str) -> list[Repair]:
    """Inputs and outputs keep their type, unless the build is FP32."""
    if platform.strongly_typed:
        return []
    graph = model.graph
    inputs = [value for value in graph.inputs if value.dtype == HALF and not value.is_initializer()]
    outputs = [value for value in graph.outputs if value.dtype == HALF and value.producer()]
    nodes, tensors = to_float32(model, HALF)
    if not nodes and not tensors:
        return []
    detail = f"float16 tensors are float32, since {platform.title} chooses each layer's precision"
    if precision == "fp32":
        names = ", ".join(f"'{value.name}'" for value in (*inputs, *outputs))
        return [Repair(name="widen_float16", detail=detail + (names and f"; so are {names}"))]
    build = Builder(graph, "float16")
    for value in inputs:
        readers = value.uses()
        wide = build.at(graph[0], value.name).cast(value, FLOAT)
        for node, index in readers:
            node.replace_input_with(index, wide)
        value.dtype = HALF
    for value in outputs:
        replace_output(value, build.cast(value, HALF))
    return [Repair(name="widen_float16", detail=detail)]
