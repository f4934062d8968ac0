"""This module infers the types and shapes of a graph's tensors, and reads them."""

import logging

import onnx_ir as ir
from onnx_ir.passes import common

from converters.graph.operators import is_standard

Dims = tuple[int, ...]


def infer_shapes(model: ir.Model) -> ir.Model:
    """Fills in the types and shapes that ONNX can tell, in place. A gap is no error."""
    logging.getLogger("onnx_ir.passes.common.shape_inference").setLevel(logging.ERROR)
    return common.ShapeInferencePass(check_type=False, strict_mode=False)(model).model


def forget_shapes(model: ir.Model) -> None:
    """Drops every shape that can be inferred again: tools optimise on stale ones."""
    for node in model.graph.all_nodes():
        if is_standard(node) and node.op_type != "Constant":
            for value in node.outputs:
                value.shape = None


def static_shape(value: ir.Value | None) -> Dims | None:
    """None unless the size of every axis is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def fixed_sizes(value: ir.Value) -> list[int | None]:
    """The size of each axis, or None where it is dynamic. Empty if even the rank is unknown."""
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
