"""This module gives inputs and outputs a type and a shape that the release, and its DeepStream, can bind.

Before 9.0 the parser silently narrows int64 to int32, so a caller who trusted the graph would fill buffers
of twice the size. Before 8.5 there is no uint8 at all.
"""

from collections.abc import Mapping

import onnx_ir as ir

from converters.findings import Repair
from converters.graph.editing import Builder, replace_output
from converters.graph.interface import Interface
from targets.lowering.rewrite import drop_unused
from targets.platform import Platform

T = ir.DataType


def lower_bindings(model: ir.Model, platform: Platform) -> list[Repair]:
    stand_ins = {}
    if not platform.at_least("9.0"):
        stand_ins[T.INT64] = T.INT32
    if not platform.at_least("8.5"):
        stand_ins[T.UINT8] = T.FLOAT
    return _retype(model, stand_ins, platform.title)


def lower_types_for_nvinfer(model: ir.Model, release: tuple[int, ...]) -> list[Repair]:
    """nvinfer writes its picture as float32. Before DeepStream 8 it has only float, half, int32 and int8."""
    repairs, picture = [], model.graph.inputs[0]
    if picture.dtype in (T.UINT8, T.FLOAT16) and len(picture.shape or ()) == 4:
        _input(model.graph, picture, T.FLOAT)
        repairs.append(_repair(picture, f"input '{picture.name}' is float32, which is what nvinfer feeds"))
    stand_ins = {T.BFLOAT16: T.FLOAT}
    if release < (8, 0):  # TensorRT casts uint8 only to and from floats
        stand_ins |= {T.INT64: T.INT32, T.BOOL: T.INT32, T.UINT8: T.FLOAT}
    repairs += _retype(model, stand_ins, "this DeepStream")
    if repairs:
        drop_unused(model)
    return repairs


def lower_shapes_for_nvinfer(model: ir.Model, interface: Interface, release: tuple[int, ...]) -> list[Repair]:
    """nvinfer takes an output's first axis for the batch. Before DeepStream 8 it aborts if none is left."""
    repairs = []
    for value, output in zip(list(model.graph.outputs), interface.outputs, strict=True):
        shape, axes = list(output.shape), []
        if interface.batch.max == 1 and (not shape or (isinstance(shape[0], int) and shape[0] != 1)):
            shape, axes = [1, *shape], [0]
        if len(shape) == 1 and release < (8, 0):
            shape, axes = [*shape, 1], [*axes, 1]
        if axes and value.producer():
            result = Builder(model.graph, output.name).along("Unsqueeze", value, axes)
            result.shape = ir.Shape(shape)
            replace_output(value, result)
            repairs.append(_repair(result, f"output '{output.name}' has the shape {shape}, as nvinfer needs"))
    return repairs


def _repair(value: ir.Value, detail: str) -> Repair:
    return Repair(name="lower_bindings", detail=detail, nodes=(value.name or "",))


def _retype(model: ir.Model, stand_ins: Mapping[T, T], reader: str) -> list[Repair]:
    graph, repairs = model.graph, []
    for side, values, retype in (("input", graph.inputs, _input), ("output", graph.outputs, _output)):
        for value in list(values):
            if (old := value.dtype) and (new := stand_ins.get(old)) and not value.is_initializer():
                reason = f"since {reader} has no {old.numpy().name}"
                repairs.append(_repair(value, f"{side} '{value.name}' is {new.numpy().name}, {reason}"))
                retype(graph, value, new)
    return repairs


def _input(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    readers = [use for use in value.uses() if use.node.op_type != "Cast"]
    if readers and value.dtype:
        restored = Builder(graph, value.name or "", before=graph[0]).cast(value, value.dtype)
        for node, index in readers:
            node.replace_input_with(index, restored)
    value.type = ir.TensorType(dtype)


def _output(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    producer, build = value.producer(), Builder(graph, value.name or "")
    if producer is None:
        return
    source = value
    if value.dtype == T.UINT8 and producer.op_type == "Cast" and not value.uses() and producer.inputs[0]:
        source = build.cast(producer.inputs[0], T.INT32)  # drops the fraction, as the cast to uint8 did
    result = build.cast(source, dtype)
    result.shape = value.shape
    replace_output(value, result)
