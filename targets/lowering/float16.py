"""This module widens a float16 model for a builder that picks each layer's precision itself.

Such a builder refuses float16 types in an FP32 build, and old parsers read some float16 constants, such as a
Clip's bounds, as float32. So the graph gets float32 types. An FP16 build still computes in FP16.
"""

import onnx_ir as ir

from converters.findings import Repair
from converters.graph.retyping import to_float32, widen_inside
from targets.platform import Platform

HALF = ir.DataType.FLOAT16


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
    detail = f"float16 tensors are float32, since {platform.title} chooses each layer's precision"
    if precision != "fp32":
        return [Repair(name="widen_float16", detail=detail)] if widen_inside(model, HALF) else []
    ends = (value for value in (*model.graph.inputs, *model.graph.outputs) if not value.is_initializer())
    names = ", ".join(f"'{value.name}'" for value in ends if value.dtype == HALF)
    if not any(to_float32(model, HALF)):
        return []
    return [Repair(name="widen_float16", detail=detail + (names and f"; so are {names}"))]
