"""This module finds a graph's activations, its weighted layers and the nodes that TensorRT fuses into them.

A node goes by the name of its first output, which unlike a node's name is unique and survives lowering.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of, input_of, required
from converters.graph.interface import Interface, Size
from converters.graph.names import key, name_of, tensors_of
from converters.graph.operators import CONVOLUTIONS, MATRIX_PRODUCTS, SHAPE_ONLY, WEIGHTED, op
from converters.graph.shapes import fixed_sizes, infer_shapes, static_shape
from converters.graph.structure import readers, reads, sole_reader

FLOAT = ir.DataType.FLOAT

ACTIVATIONS = frozenset(
    {"Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Softplus"}
)
POINTWISE = ACTIVATIONS | {"Add", "Sub", "Mul", "Sum", "Max", "Min", "BatchNormalization"}
AVERAGES = frozenset({"GlobalAveragePool", "AveragePool", "ReduceMean"})
FLAT_BELOW = {"HardSwish": 3.0, "Gelu": 4.0, "Swish": 8.0}
"""This far below zero, an activation gives next to zero whatever its input is."""
_MOST_CHANNELS = 8192


@dataclass(frozen=True)
class Layer:
    """A layer is a node that multiplies an activation by constant weights, with what is fused into it."""

    node: ir.Node
    tail: tuple[ir.Node, ...]
    residual: tuple[ir.Node, int] | None
    """The fused Add, and which of its inputs is the shortcut."""

    @property
    def name(self) -> str:
        return key(self.node)

    @property
    def input(self) -> ir.Value:
        return required(self.node, 0)

    @property
    def output(self) -> ir.Value:
        return (self.node, *self.tail)[-1].outputs[0]

    @property
    def result(self) -> ir.Value:
        """What its kernel writes. Only a plain convolution is sure to take in a SiLU after `output`."""
        return (after_swish(self) if self.groups == 1 and not self.tail else None) or self.output

    @property
    def weights(self) -> np.ndarray:
        weights = constant_of(self.node.inputs[1])
        assert weights is not None
        return weights

    @property
    def axis(self) -> int:
        """The weights' axis of output channels."""
        if self.node.op_type == "Gemm":
            return 0 if self.node.attributes.get_int("transB", 0) else 1
        return 0 if self.node.op_type == "Conv" else 1

    @property
    def channel_axis(self) -> int:
        """The axis of channels, in its input and in its result."""
        return 1 if self.node.op_type in CONVOLUTIONS else -1

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[1] == 1


def channel_axis(value: ir.Value) -> int | None:
    """The axis along which a tensor's statistics are kept apart, if it has one."""
    dims = list(value.shape or ())
    axis = 1 if len(dims) > 3 or (op(value.producer()) == "Conv" and len(dims) > 2) else None
    for node, index in value.uses():
        weights = ir.convenience.get_const_tensor(required(node, 1)) if op(node) in MATRIX_PRODUCTS else None
        if weights is not None and not index and len(dims) > 1 and not node.attributes.get_int("transA"):
            axis = len(dims) - 1
    channels = None if axis is None else dims[axis]
    return axis if isinstance(channels, int) and 1 < channels <= _MOST_CHANNELS else None


def swish_of(value: ir.Value) -> ir.Value | None:
    """The tensor times its own Sigmoid, which is how ONNX spells SiLU, if nothing else reads it."""
    after = {op(node): node for node in readers(value)}
    if len(readers(value)) != 2 or after.keys() != {"Sigmoid", "Mul"} or value.is_graph_output():
        return None
    return after["Mul"].outputs[0] if sole_reader(after["Sigmoid"].outputs[0]) is after["Mul"] else None


def after_swish(layer: Layer) -> ir.Value | None:
    """The result of a SiLU that TensorRT may fuse into this convolution. One before a sum joins the sum."""
    result = swish_of(layer.output) if op(layer.node) == "Conv" else None
    return result if result and op(sole_reader(result)) not in POINTWISE else None


def before_fused_swishes(found: Iterable[Layer]) -> set[ir.Value]:
    """The tensors between these layers and the SiLUs that their kernels are sure to take in."""
    return {layer.output for layer in found if layer.result is not layer.output}


def rectifies(node: ir.Node | None) -> bool:
    """Whether it is a Relu, or a Clip from zero to a constant."""
    if node is None or op(node) != "Clip":
        return op(node) == "Relu"
    lowest, highest = input_of(node, 1), input_of(node, 2)
    return bool(constant_of(lowest) == 0) and (highest is None or constant_of(highest) is not None)


def activations(graph: ir.Graph) -> dict[str, ir.Value]:
    """The float32 tensors that depend on the values of the inputs, in the order that they are computed."""
    live = dict.fromkeys(value for value in graph.inputs if not value.is_initializer())
    for node in graph:
        if op(node) not in SHAPE_ONLY and any(value in live for value in reads(node)):
            live |= dict.fromkeys(node.outputs)
    return {value.name: value for value in live if value.name and value.dtype == FLOAT}


def weighted_nodes(graph: ir.Graph) -> set[str]:
    return {key(node) for node in graph if op(node) in WEIGHTED}


def layers(graph: ir.Graph) -> list[Layer]:
    live = set(activations(graph).values())
    found: list[Layer] = []
    fused: set[ir.Node] = set()
    # Of two convolutions that meet in an Add, TensorRT fuses the later one.
    for node in reversed(graph):
        if op(node) in WEIGHTED and node.inputs[0] in live:
            weights = ir.convenience.get_const_tensor(required(node, 1))
            if weights is not None and (op(node) != "MatMul" or len(weights.shape) == 2):
                found.append(_with_tail(node, live, fused))
                fused.update(found[-1].tail)
    return found[::-1]


def _with_tail(node: ir.Node, live: set[ir.Value], fused: set[ir.Node]) -> Layer:
    tail: list[ir.Node] = []
    residual = None
    value = node.outputs[0]
    while (after := sole_reader(value)) and after not in fused:
        others = [index for index, item in enumerate(after.inputs) if item in live and item is not value]
        if op(after) == "Add" and others and op(node) == "Conv" and not residual:
            if not _alike(value, required(after, others[0])):
                break
            residual = (after, others[0])
        elif others or op(after) not in ACTIVATIONS | {"Add", "Mul", "BatchNormalization"}:
            break
        elif op(after) in ACTIVATIONS - {"Relu", "Clip"} and Layer(node, (), None).is_depthwise:
            break  # a depthwise kernel can only clip
        tail.append(after)
        value = after.outputs[0]
        if op(after) in ACTIVATIONS:
            break
    return Layer(node, tuple(tail), residual)


def _alike(one: ir.Value, other: ir.Value) -> bool:
    """Whether no broadcast is in sight."""
    if one.shape is None or other.shape is None:
        return True
    pairs = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all((a == 1) == (b == 1) for a, b in list(pairs)[1:])


def sizes(model: ir.Model, interface: Interface, size: Size = "opt") -> dict[str, tuple[int, ...]]:
    """The shapes that can be inferred for the smallest batch, with the other dynamic axes at `size`."""
    copy = model.clone()
    for value, spec in zip(copy.graph.inputs, interface.inputs, strict=False):
        leading = spec.shape[:1] if spec.shape and isinstance(spec.shape[0], int) else (1,)
        value.shape = ir.Shape((*leading, *interface.shape_at(spec, size)[1:])[: len(spec.shape)])
    for node in copy.graph:
        for value in node.outputs:
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape(fixed_sizes(value))
    shapes = {name: static_shape(value) for name, value in tensors_of(infer_shapes(copy)).items()}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def multiply_adds(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Of every convolution and matrix product. One whose size is unknown counts each weight once."""
    live = activations(model.graph)
    counts = {}
    for node in model.graph:
        if op(node) not in WEIGHTED or key(node) not in live:
            continue
        first, second, result = (shapes.get(name_of(v)) for v in (*node.inputs[:2], node.outputs[0]) if v)
        if not (first and second and result):
            counts[key(node)] = math.prod(second or ())
        elif op(node) == "MatMul":
            counts[key(node)] = math.prod(result) * first[-1]
        elif op(node) == "Gemm":
            counts[key(node)] = result[0] * math.prod(second)
        else:
            counts[key(node)] = math.prod(result if op(node) == "Conv" else first) * math.prod(second[1:])
    return counts


def source_names(interface: Interface, model: ir.Model) -> dict[str, str]:
    """For each tensor, what the user calls it: the first source layer that it holds, else its node's name."""
    names = {name_of(out): node.name or key(node) for node in model.graph for out in node.outputs}
    names |= {name_of(value): name_of(value) for value in model.graph.inputs}
    return names | {tensor: layer for layer, tensor in reversed(interface.layers.items())}
