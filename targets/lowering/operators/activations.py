"""Activation functions that a release lacks, ONNX Runtime's own among them."""

import math

import onnx_ir as ir

from converters.graph.editing import Builder, input_of
from targets.lowering.rewrite import Results, Rewrite, like, operands


def _gelu(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    half, one = like(x, 0.5), like(x, 1)
    biased = x if (bias := input_of(node, 1)) is None else build.op("Add", x, bias)
    if node.op_type == "FastGelu" or node.attributes.get_string("approximate") == "tanh":
        cube = build.op("Mul", build.op("Mul", biased, biased), biased)
        inner = build.op("Add", biased, build.op("Mul", cube, like(x, 0.044715)))
        gate = build.op("Tanh", build.op("Mul", inner, like(x, math.sqrt(2 / math.pi))))
    else:
        gate = build.op("Erf", build.op("Div", biased, like(x, math.sqrt(2))))
    return [build.op("Mul", build.op("Mul", biased, build.op("Add", gate, one)), half)]


def _hard_swish(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    return [build.op("Mul", x, build.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))]


def _mish(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    return [build.op("Mul", x, build.op("Tanh", build.op("Softplus", x)))]


def _swish(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    alpha = node.attributes.get_float("alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
    return [build.op("Mul", x, build.op("Sigmoid", x if alpha == 1 else build.op("Mul", x, like(x, alpha))))]


def _celu(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    alpha = like(x, node.attributes.get_float("alpha", 1.0))
    return [build.op("Mul", build.op("Elu", build.op("Div", x, alpha)), alpha)]


REWRITES = (
    Rewrite(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    Rewrite(("HardSwish",), _hard_swish),
    Rewrite(("Mish",), _mish),
    Rewrite(("Swish", "QuickGelu"), _swish),
    Rewrite(("Celu",), _celu),
)
