"""This module groups ONNX's operators by what they do, for every stage that treats a group alike."""

import onnx.defs
import onnx_ir as ir

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
MATRIX_PRODUCTS = frozenset({"Gemm", "MatMul"})
WEIGHTED = CONVOLUTIONS | MATRIX_PRODUCTS
"""Operators that multiply their first input by weights, which are their second."""
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"})
"""Operators that give the elements of their first input in another shape or order."""
SHAPE_ONLY = frozenset({"Shape", "Size"})
"""Operators that read their input's shape and none of its values."""
DATA_DEPENDENT = frozenset({"NonZero", "Compress", "NonMaxSuppression", "Unique"})
"""Operators whose output's size depends on their input's values."""
RANDOM = frozenset(
    {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Multinomial", "Bernoulli"}
)


def op(node: ir.Node | None) -> str:
    """The standard operator of a node; empty for any other, such as a plugin of the same name."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def is_standard(node: ir.Node) -> bool:
    """Whether ONNX defines the node's operator, in any of its domains."""
    return onnx.defs.has(node.op_type, node.domain)
