"""These lowerings spell out GELU and Swish, ONNX Runtime's own variants among them."""

import math

import onnx_ir as ir

from converters.graph.editing import Builder
from targets.lowering.rewrite import Results, like, lowers


@lowers("Gelu", "BiasGelu", "FastGelu")
def _gelu(build: Builder, node: ir.Node, x: ir.Value, bias: ir.Value | None = None) -> Results:
    half, one = like(x, 0.5), like(x, 1)
    biased = x if bias is None else build.op("Add", x, bias)
    if node.op_type == "FastGelu" or node.attributes.get_string("approximate") == "tanh":
        cube = build.op("Mul", build.op("Mul", biased, biased), biased)
        inner = build.op("Add", biased, build.op("Mul", cube, like(x, 0.044715)))
        gate = build.op("Tanh", build.op("Mul", inner, like(x, math.sqrt(2 / math.pi))))
    else:
        gate = build.op("Erf", build.op("Div", biased, like(x, math.sqrt(2))))
    return [build.op("Mul", build.op("Mul", biased, build.op("Add", gate, one)), half)]


@lowers("Swish", "QuickGelu")
def _swish(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    alpha = node.attributes.get_float("alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
    return [build.op("Mul", x, build.op("Sigmoid", x if alpha == 1 else build.op("Mul", x, like(x, alpha))))]
