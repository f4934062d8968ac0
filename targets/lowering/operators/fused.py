"""These lowerings undo the convolutions, products and attention that ONNX Runtime's optimiser fuses."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, input_of, required, settings_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.rewrite import Results, in_domain, like, lowers


def _activated(build: Builder, node: ir.Node, x: ir.Value, parameters: list[float]) -> ir.Value:
    activation = node.attributes.get_string("activation")
    if activation == "Clip":
        return build.op("Clip", x, *(like(required(node), bound) for bound in parameters))
    names = ("alpha", "gamma") if activation == "Selu" else ("alpha", "beta")
    return build.op(activation, x, **dict(zip(names, parameters, strict=False))) if activation else x


@lowers("FusedConv")
def _conv(build: Builder, node: ir.Node) -> Results:
    result = build.op("Conv", *node.inputs[:3], **settings_of(node, "activation", "activation_params"))
    if (residual := input_of(node, 3)) is not None:
        result = build.op("Add", result, residual)
    return [_activated(build, node, result, list(node.attributes.get_floats("activation_params", ())))]


@lowers("FusedGemm")
def _gemm(build: Builder, node: ir.Node) -> Results:
    names = ("activation_alpha", "activation_beta", "activation_gamma")
    result = build.op("Gemm", *node.inputs, **settings_of(node, "activation", *names))
    parameters = [node.attributes[name].as_float() for name in names if name in node.attributes]
    return [_activated(build, node, result, parameters)]


@lowers("FusedMatMul", "TransposeMatMul")
def _matmul(build: Builder, node: ir.Node, a: ir.Value, b: ir.Value, *, alpha: float = 1.0) -> Results:
    sides = [a, b]
    for index, letter in enumerate("AB"):
        order = list(range(len(fixed_sizes(sides[index]))))
        if not order:
            return None
        if node.attributes.get_int(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attributes.get_int(f"trans{letter}"):
            order[-2:] = reversed(order[-2:])
        if order != sorted(order):
            sides[index] = build.op("Transpose", sides[index], perm=order)
    product = build.op("MatMul", *sides)
    return [product if alpha == 1 else build.op("Mul", product, like(a, alpha))]


def _attended(
    build: Builder, node: ir.Node, parts: list[ir.Value], width: int, mask: ir.Value | None
) -> Results:
    """`parts` are the query, key and value, each [batch, sequence, hidden]. `width` is the query's."""
    heads, x = node.attributes.get_int("num_heads", 1), required(node)
    query, key, value = (
        build.op("Transpose", build.op("Reshape", part, [0, 0, heads, -1]), perm=order)
        for part, order in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scale = node.attributes.get_float("scale") or (width / heads) ** -0.5
    scores = build.op("Mul", build.op("MatMul", query, key), like(x, scale))
    if (bias := input_of(node, 5)) is not None:
        scores = build.op("Add", scores, bias)
    if mask is not None:
        if (hidden := _hidden(build, mask, parts[1])) is None:
            return None
        penalty = like(x, node.attributes.get_float("mask_filter_value", -10000.0))
        marks = build.cast(hidden, x.dtype or ir.DataType.FLOAT)
        scores = build.op("Add", scores, build.op("Mul", marks, penalty))
    context = build.op("MatMul", build.op("Softmax", scores, axis=3), value)
    return [build.op("Reshape", build.op("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])]


def _hidden(build: Builder, mask: ir.Value, key: ir.Value) -> ir.Value | None:
    """Which keys are masked out, shaped to broadcast over [batch, head, query, key]."""
    rank = len(fixed_sizes(mask))
    if rank in (2, 3):
        return build.along("Unsqueeze", build.op("Equal", mask, like(mask, 0)), [1, 2] if rank == 2 else [1])
    if rank != 1:
        return None
    count = build.cast(build.op("Gather", build.op("Shape", key), 1), ir.DataType.INT32)
    positions = build.op("Range", np.int32(0), count, np.int32(1))
    return build.op("Not", build.op("Less", positions, build.along("Unsqueeze", mask, [1, 2, 3])))


def _is_plain(node: ir.Node) -> bool:
    """A decoder's cache, causal masks and rotary embeddings are not lowered."""
    flags = (node.attributes.get_int(name) for name in ("unidirectional", "do_rotary"))
    return not any(flags) and all(value is None for value in node.inputs[6:])


@lowers("Attention", when=in_domain("com.microsoft"))
def _attention(
    build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value, bias: ir.Value | None = None
) -> Results:
    total = (fixed_sizes(weights) or [None])[-1]
    if not total or not _is_plain(node) or input_of(node, 4) is not None:
        return None
    widths = list(node.attributes.get_ints("qkv_hidden_sizes") or [total // 3] * 3)
    packed = build.op("MatMul", x, weights)
    if bias is not None:
        packed = build.op("Add", packed, bias)
    parts = [build.slice(packed, 2, sum(widths[:index]), sum(widths[: index + 1])) for index in range(3)]
    return _attended(build, node, parts, widths[0], input_of(node, 3))


@lowers("MultiHeadAttention", when=in_domain("com.microsoft"))
def _multi_head(build: Builder, node: ir.Node) -> Results:
    parts = [value for value in node.inputs[:3] if value is not None and len(fixed_sizes(value)) == 3]
    widths = [fixed_sizes(part)[2] or 0 for part in parts]
    if len(parts) < 3 or not all(widths) or not _is_plain(node):
        return None
    if (bias := input_of(node, 3)) is not None:
        biases = (build.slice(bias, 0, sum(widths[:index]), sum(widths[: index + 1])) for index in range(3))
        parts = [build.op("Add", *pair) for pair in zip(parts, biases, strict=True)]
    return _attended(build, node, parts, widths[0], input_of(node, 4))
