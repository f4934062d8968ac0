"""These nodes compare and rank boxes. A box is four tensors: its two low ends, then their high ends."""

from collections.abc import Sequence

import onnx_ir as ir

from converters.graph.editing import Builder, Operand


def overlapping(
    build: Builder, one: Sequence[ir.Value], other: Sequence[ir.Value], threshold: float
) -> ir.Value:
    """Divides as ONNX Runtime does, so that an overlap right on the threshold falls on the same side."""
    shared = [build.op("Max" if end < 2 else "Min", one[end], other[end]) for end in range(4)]
    intersection = area_of(build, shared)
    union = build.op("Sub", build.op("Add", area_of(build, one), area_of(build, other)), intersection)
    share = build.op("Div", intersection, build.op("Max", union, 1e-37))
    return flags(build, "Greater", share, float(threshold))


def area_of(build: Builder, corners: Sequence[ir.Value]) -> ir.Value:
    y1, x1, y2, x2 = corners
    return build.op(
        "Mul", build.op("Relu", build.op("Sub", y2, y1)), build.op("Relu", build.op("Sub", x2, x1))
    )


def flags(build: Builder, comparison: str, left: Operand, right: Operand) -> ir.Value:
    return build.cast(build.op(comparison, left, right), ir.DataType.FLOAT)


def top_k(build: Builder, values: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
    return build.node("TopK", values, [count], axis=axis, outputs=2).outputs


def as_column(build: Builder, value: ir.Value) -> ir.Value:
    return build.along("Unsqueeze", value, [2])


def as_row(build: Builder, value: ir.Value) -> ir.Value:
    return build.along("Unsqueeze", value, [1])
