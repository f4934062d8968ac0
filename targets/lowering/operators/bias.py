"""A quantized bias becomes the float constant that it stands for.

ONNX Runtime's quantizer and PyTorch's store a bias as int32 behind a DequantizeLinear. TensorRT dequantizes
nothing wider than 8 bits, and quantizes a float bias by itself.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required
from targets.lowering.rewrite import Results, Target, lowers
from targets.tracing.folding import folded

_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT16, ir.DataType.UINT16)


def _fixed(value: ir.Value | None, opset: int) -> np.ndarray | None:
    """PyTorch puts a Cast or a ConstantOfShape ahead of each."""
    if (given := constant_of(value)) is not None:
        return given
    arrays = None if value is None else folded(value, opset)
    return arrays[0] if arrays and all(np.array_equal(arrays[0], each) for each in arrays) else None


def _may_be_wide(target: Target, node: ir.Node) -> bool:
    return required(node).dtype in (None, *_WIDE_INTEGERS)


@lowers("DequantizeLinear", when=_may_be_wide, detail="a quantized bias as a float constant")
def _folded(build: Builder, node: ir.Node) -> Results:
    if required(node).dtype not in _WIDE_INTEGERS or node.attributes.get_int("block_size"):
        return None
    levels, scale, zero = (_fixed(input_of(node, index), build.opset) for index in range(3))
    if levels is None or scale is None or (zero is None and input_of(node, 2) is not None):
        return None
    shape = [1] * levels.ndim
    if scale.size > 1:
        shape[node.attributes.get_int("axis", 1) % levels.ndim] = -1
    centred = levels.astype(np.int64) - (0 if zero is None else zero.reshape(shape))
    values = centred.astype(np.float32) * scale.reshape(shape).astype(np.float32)
    dtype = ir.DataType(given).numpy() if (given := node.attributes.get_int("output_dtype")) else scale.dtype
    return [build.constant(np.asarray(values, dtype))]
