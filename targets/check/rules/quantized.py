"""These rules judge a graph's own Q/DQ nodes, and a graph that is built from a calibration cache."""

from collections.abc import Iterator

import onnx_ir as ir

from converters.graph.editing import input_of
from converters.graph.operators import QDQ
from converters.precision.quantization.exclusions import quantized_clips
from targets.check.blocker import Blocker
from targets.check.rules.hardware import TOPK_OPERATORS, fails_on_calibrated_topk, lacks_fp8
from targets.check.traced_graph import TracedGraph, fault
from targets.lowering.parser_bug import LOWERED, WRONG

_FP8 = ir.DataType.FLOAT8E4M3FN
_FP8_OPSET = 19
_FROM_FLOAT = "Start from the float model, and set `precision: int8` or `fp16`."


def is_fp8(node: ir.Node) -> bool:
    """Whether it is a Q/DQ node of FP8, in ONNX's form or in that of NVIDIA's Model Optimizer."""
    if node.op_type not in QDQ:
        return node.op_type.removeprefix("TRT_FP8") in QDQ
    tensors = (ir.convenience.get_const_tensor(value) or value for value in node.inputs if value is not None)
    return _FP8 in (node.attributes.get_int("output_dtype"), *(tensor.dtype for tensor in tensors))


def own_quantization(traced: TracedGraph) -> Iterator[Blocker]:
    platform = traced.platform
    if platform.builder == "tensorrt" and platform.version[:2] == (8, 5):  # measured on 8.5.3
        for clip in quantized_clips(traced.model.graph):
            cause = f"{platform.title} mishandles a Clip with a negative minimum before Q/DQ nodes, {WRONG}."
            yield fault(clip, "quantization", cause, _FROM_FLOAT)
    for node in traced.nodes:
        if is_fp8(node):
            yield from _fp8(traced, node)
        elif node.op_type in QDQ and "int8" not in platform.precisions:
            cause = f"The graph has Q/DQ nodes, and {platform.board} has no INT8."
            yield fault(node, "quantization", cause, "Start from the float model, in `precision: fp16`.")
        if node.op_type == "DequantizeLinear" and traced.largest.input(node, 0).dtype == ir.DataType.INT32:
            cause = f"{platform.title} dequantizes no int32: a bias must be in float."
            is_fixed = not traced.largest[input_of(node, 0)].from_data
            yield fault(node, "quantization", cause, LOWERED if is_fixed else "Use Cast and Mul there.")


def _fp8(traced: TracedGraph, node: ir.Node) -> Iterator[Blocker]:
    platform = traced.platform
    if platform.has_fp8 is False:
        yield fault(node, "precision", lacks_fp8(platform), _FROM_FLOAT)
    elif platform.at_least("9.0") and node.op_type in QDQ and traced.model.opset_imports[""] < _FP8_OPSET:
        cause = f"FP8 needs opset {_FP8_OPSET}, and graphs for {platform.title} have {platform.opset}."
        yield fault(node, "precision", cause, "Use TensorRT 10.0 or later.")


def calibrated_topk(traced: TracedGraph) -> Iterator[Blocker]:
    """Only where the target insists on a cache. Otherwise such a graph gets Q/DQ."""
    platform, options = traced.platform, traced.options
    is_cached = traced.precision == "int8" and (options.int8 == "cache" or options.dla is not None)
    if not is_cached or not fails_on_calibrated_topk(platform):
        return
    if any(node.op_type in QDQ for node in traced.nodes):
        return
    fix = "Remove `int8: cache` from the target, so that it gets Q/DQ."
    if options.dla is not None:
        fix = "The DLA takes no Q/DQ. Use FP16, remove `dla`, or end the model earlier with `outputs`."
    for node in traced.nodes:
        if node.op_type in TOPK_OPERATORS:
            is_known = node.op_type == "TopK" and platform.version[:2] == (10, 3)
            cause = (
                f"{platform.title} {'fails' if is_known else 'can fail'} in checkLinks when it builds a "
                f"graph with {node.op_type} from an INT8 cache."
            )
            yield fault(node, "precision", cause, fix, "error" if is_known else "warning")
