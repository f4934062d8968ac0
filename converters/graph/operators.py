"""This module groups ONNX's operators by what they do, for every stage that treats a group alike."""

import onnx.defs
import onnx_ir as ir

from converters.graph.editing import fixed_integers


def _named(names: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in names.split())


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
RANDOM = _named("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli")
BROADCASTING = _named(
    "Add Sub Mul Div Pow Mod Min Max Sum Mean And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual "
    "Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor"
)
UNARY = _named(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp "
    "Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
    "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
BATCH_FIRST = CONVOLUTIONS | _named(
    "AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool LRN "
    "BatchNormalization InstanceNormalization GroupNormalization DepthToSpace SpaceToDepth"
)
"""Operators for which axis 0 is a batch by definition."""
REDUCTIONS = _named("Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare", prefix="Reduce")
SOFTMAXES = _named("Softmax LogSoftmax Hardmax")
NORMALIZING = SOFTMAXES | _named("LpNormalization LayerNormalization RMSNormalization")
"""Operators that normalise along `axis`, or from there to the end."""
QDQ = _named("QuantizeLinear DequantizeLinear")

_SOFTMAX_HAS_ONE_AXIS = 13
_DEFAULT_AXIS = dict.fromkeys(("ArgMax", "ArgMin", "Gather"), 0) | dict.fromkeys(QDQ, 1)


def op(node: ir.Node | None) -> str:
    """The standard operator of a node; empty for any other, such as a plugin of the same name."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def is_standard(node: ir.Node) -> bool:
    """Whether ONNX defines the node's operator, in any of its domains."""
    return onnx.defs.has(node.op_type, node.domain)


def axes_of(node: ir.Node, rank: int, opset: int) -> list[int]:
    """The axes, counted from the front, that a reduction or an operator with an `axis` works along."""
    if not rank:
        return []
    if node.op_type in REDUCTIONS or node.op_type == "CumSum":
        every = () if node.attributes.get_int("noop_with_empty_axes") else range(rank)
        return sorted(axis % rank for axis in fixed_integers(node, "axes", 1) or every)
    flattens = node.op_type in SOFTMAXES and opset < _SOFTMAX_HAS_ONE_AXIS
    axis = node.attributes.get_int("axis", 1 if flattens else _DEFAULT_AXIS.get(node.op_type, -1)) % rank
    to_the_end = flattens or node.op_type in ("LayerNormalization", "RMSNormalization")
    return list(range(axis, rank)) if to_the_end else [axis]
