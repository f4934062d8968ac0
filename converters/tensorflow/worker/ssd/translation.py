"""This module writes a backbone of convolutions and arithmetic, such as a MobileNet, straight into ONNX.

tf2onnx puts two Transposes around each convolution and then works them out again, which takes a sixth of such
a model's export. Here a picture stays channels-first until an operation needs TensorFlow's order. A backbone
with any other operation goes to tf2onnx.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto, helper, numpy_helper

from converters.errors import Unsupported
from converters.tensorflow.wiring import GraphDef
from converters.tensorflow.worker.conversion import OPSET
from converters.tensorflow.worker.graph_index import stored_array
from converters.tensorflow.worker.ssd.backbone import PICTURE

Tensor = Any
Operation = Any

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_ARITHMETIC = {"Add": "Add", "AddV2": "Add", "BiasAdd": "Add", "Sub": "Sub", "Mul": "Mul", "RealDiv": "Div"}
_IR_VERSION = 8


def translate_plain(graph_def: GraphDef, outputs: Sequence[str]) -> Any:
    """The ONNX model from `PICTURE`, channels-first. None if it needs tf2onnx."""
    if any(node.op not in (*_STEPS, "Const", "Placeholder") for node in graph_def.node):
        return None
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    pixels, results = graph.get_tensor_by_name(PICTURE), [graph.get_tensor_by_name(name) for name in outputs]
    writer = _Writer(graph_def, outputs)
    try:
        for node in graph_def.node:
            if node.op in _STEPS:
                writer.translate(graph.get_operation_by_name(node.name))
        ends = [_declared(writer.output(result), result.shape.as_list()) for result in results]
    except Unsupported:
        return None
    shape = pixels.shape.as_list()
    start = _declared(PICTURE, [shape[axis] for axis in _TO_NCHW])
    body = helper.make_graph(writer.nodes, "backbone", [start], ends, writer.weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="enginery")


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported("the backbone needs tf2onnx")


def _declared(name: str, shape: Sequence[int | None]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape[1:]])


class _Writer:
    """A tensor keeps TensorFlow's name, so that layers can be found again. The graph's nodes are in order."""

    def __init__(self, graph_def: GraphDef, outputs: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []
        self.outputs = outputs
        self._constants = {node.name + ":0": node for node in graph_def.node if node.op == "Const"}
        self._names = {(PICTURE, True): PICTURE}
        """(TensorFlow's tensor, whether channels-first) → ONNX's."""
        self._first = {PICTURE: True}
        self._ends: set[str] = set()

    def translate(self, op: Operation) -> None:
        result = op.outputs[0]
        if result.name in self._first:  # a bias, which its convolution has taken
            return
        _require(result.dtype == tf.float32 and result.shape.rank is not None)
        _require(None not in result.shape.as_list()[1:])
        _require("data_format" not in op.node_def.attr or op.get_attr("data_format") == b"NHWC")
        _STEPS[op.type](self, op)

    def add(self, kind: str, name: str, inputs: list[str], result: Tensor, first: bool, **given: Any) -> None:
        self.nodes.append(helper.make_node(kind, inputs, [result.name], name, **given))
        self.alias(result, result.name, first)

    def alias(self, tensor: Tensor, name: str, first: bool) -> None:
        self._names[tensor.name, first], self._first[tensor.name] = name, first

    def is_first(self, tensor: Tensor) -> bool:
        return self._first.get(tensor.name, False)

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.name in self._constants

    def constant(self, tensor: Tensor) -> np.ndarray:
        _require(self.is_constant(tensor))
        return stored_array(self._constants[tensor.name])

    def weight(self, op: Operation, role: str, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values, f"{op.name}/{role}"))
        return f"{op.name}/{role}"

    def read(self, tensor: Tensor, first: bool) -> str:
        """The tensor with its channels first, or else in TensorFlow's order."""
        if (tensor.name, first) not in self._names:
            name = f"{tensor.op.name}/{'nchw' if first else 'nhwc'}"
            if self.is_constant(tensor):
                values = self.constant(tensor)
                if first and values.ndim:
                    values = values.reshape((1,) * (4 - values.ndim) + values.shape).transpose(_TO_NCHW)
                self.weights.append(numpy_helper.from_array(values, name))
            else:
                _require(tensor.name in self._first and tensor.shape.rank == 4)
                source, order = self._names[tensor.name, not first], _TO_NCHW if first else _TO_NHWC
                self.nodes.append(helper.make_node("Transpose", [source], [name], name, perm=order))
            self._names[tensor.name, first] = name
        return self._names[tensor.name, first]

    def output(self, tensor: Tensor) -> str:
        """A tensor that is an input too, or is listed twice, is copied."""
        name = source = self.read(tensor, False)
        if name in self._ends or name == PICTURE or self.is_constant(tensor):
            name = f"output/{len(self._ends)}"
            self.nodes.append(helper.make_node("Identity", [source], [name], name))
        self._ends.add(name)
        return name


def _convolution(writer: _Writer, op: Operation) -> None:
    x, kernel, result = op.inputs[0], writer.constant(op.inputs[1]), op.outputs[0]
    _require(op.get_attr("padding") in (b"SAME", b"VALID"))
    if op.type == "DepthwiseConv2dNative":
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    inputs = [writer.read(x, True), writer.weight(op, "kernel", kernel.transpose(3, 2, 0, 1))]
    (_, *before, channels), after = x.shape.as_list(), result.shape.as_list()[1:3]
    strides, steps = op.get_attr("strides")[1:3], op.get_attr("dilations")[1:3]
    missing = [
        max((new - 1) * stride + (side - 1) * step + 1 - old, 0)
        for old, new, stride, side, step in zip(before, after, strides, kernel.shape, steps)
    ]
    bias, *others = result.consumers() or [op]
    is_private = not others and result.name not in writer.outputs
    if is_private and bias.type == "BiasAdd" and writer.is_constant(bias.inputs[1]):
        _require(bias.get_attr("data_format") == b"NHWC")
        inputs.append(writer.weight(op, "bias", writer.constant(bias.inputs[1])))
        result = bias.outputs[0]
    pads = [each // 2 for each in missing] + [each - each // 2 for each in missing]
    settings = {"kernel_shape": kernel.shape[:2], "strides": strides, "dilations": steps, "pads": pads}
    writer.add("Conv", op.name, inputs, result, True, group=channels // kernel.shape[2], **settings)


def _identity(writer: _Writer, op: Operation) -> None:
    first = writer.is_first(op.inputs[0])
    writer.alias(op.outputs[0], writer.read(op.inputs[0], first), first)


def _arithmetic(writer: _Writer, op: Operation) -> None:
    left, right = op.inputs
    if op.type in ("Mul", "RealDiv") and writer.is_constant(right) and writer.constant(right).tolist() == 1:
        return _identity(writer, op)
    first = op.outputs[0].shape.rank == 4 and (writer.is_first(left) or writer.is_first(right))
    inputs = [writer.read(each, first) for each in (left, right)]
    return writer.add(_ARITHMETIC[op.type], op.name, inputs, op.outputs[0], first)


def _activation(writer: _Writer, op: Operation) -> None:
    first = writer.is_first(op.inputs[0])
    kind, inputs = op.type, [writer.read(op.inputs[0], first)]
    if kind == "Relu6":
        kind = "Clip"
        inputs += [writer.weight(op, role, np.array(at, np.float32)) for role, at in (("min", 0), ("max", 6))]
    writer.add(kind, op.name, inputs, op.outputs[0], first)


def _softmax(writer: _Writer, op: Operation) -> None:
    writer.add("Softmax", op.name, [writer.read(op.inputs[0], False)], op.outputs[0], False, axis=-1)


def _reshape(writer: _Writer, op: Operation) -> None:
    shape = writer.weight(op, "shape", np.array([-1, *op.outputs[0].shape.as_list()[1:]], np.int64))
    x = op.inputs[0]
    is_one_pixel = writer.is_first(x) and x.shape.as_list()[1:3] == [1, 1]  # in the same order either way
    writer.add("Reshape", op.name, [writer.read(x, is_one_pixel), shape], op.outputs[0], False)


def _squeeze(writer: _Writer, op: Operation) -> None:
    _require(op.get_attr("squeeze_dims"))
    axes = writer.weight(op, "axes", np.array(op.get_attr("squeeze_dims"), np.int64))
    writer.add("Squeeze", op.name, [writer.read(op.inputs[0], False), axes], op.outputs[0], False)


def _concat(writer: _Writer, op: Operation) -> None:
    *parts, given = op.inputs
    axis, first = int(writer.constant(given)) % op.outputs[0].shape.rank, any(map(writer.is_first, parts))
    inputs = [writer.read(each, first) for each in parts]
    writer.add("Concat", op.name, inputs, op.outputs[0], first, axis=_TO_NCHW.index(axis) if first else axis)


_STEPS: dict[str, Callable[[_Writer, Operation], None]] = {
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Relu", "Relu6", "Sigmoid"), _activation),
    "ConcatV2": _concat,
    "Identity": _identity,
    "Reshape": _reshape,
    "Softmax": _softmax,
    "Squeeze": _squeeze,
}
