"""Observers are nodes that reduce activations where they are computed, so that little leaves ONNX Runtime."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import onnx_ir as ir

from converters.data.axes import fixed_batch
from converters.graph.editing import Builder, required
from converters.graph.interface import Interface
from converters.graph.names import key, name_of
from converters.graph.operators import op
from converters.graph.structure import sole_reader
from converters.precision.statistics.tables import ONE
from converters.precision.structure import (
    FLOAT,
    activations,
    before_fused_swishes,
    channel_axis,
    layers,
    rectifies,
    sizes,
    swish_of,
)

_FEWEST_POSITIONS = 8
_SUMS_OF_SQUARES = {
    "LayerNormalization",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization",
    "RMSNormalization",
    "InstanceNormalization",
    "GroupNormalization",
    "LpNormalization",
    "MeanVarianceNormalization",
    "LRN",
}


@dataclass(frozen=True)
class Observer:
    """An observer names the graph outputs that describe one tensor."""

    tensor: str
    channels: int
    highest: str
    lowest: str | None
    """None where the tensor cannot be negative."""
    means: str
    values: str


def inner_sum(node: ir.Node) -> str:
    """What the statistics call the sum of squares inside a normalisation."""
    return f"{key(node)} (sum of squares)"


def fused_away(graph: ir.Graph) -> dict[str, tuple[str, ...]]:
    """The tensors inside a fused Conv, Add and ReLU, or a SiLU, each with those whose ranges bound it.

    Looking at them would undo the fusion in ONNX Runtime, and no engine stores them. What a ReLU cuts
    off does not matter, and what is added to a shortcut lies within the sum's range plus the shortcut's.
    """
    hidden: dict[str, tuple[str, ...]] = {}
    for layer in layers(graph):
        chain = [layer.node, *layer.tail]
        if len(chain) > 1 and rectifies(chain[-1]):
            hidden[key(chain[-2])] = (name_of(layer.output),)
        if layer.residual and chain[1] is layer.residual[0]:
            hidden[layer.name] = (key(chain[1]), name_of(required(*layer.residual)))
    for node in graph:
        if op(node) == "BatchNormalization" and (after := sole_reader(node.outputs[0])) and rectifies(after):
            hidden[key(node)] = (key(after),)
        elif op(node) == "Sigmoid" and swish_of(required(node, 0)):
            hidden[key(node)] = (ONE,)
    return hidden


def add_observers(
    model: ir.Model, interface: Interface, values_a_sample: int, only: Collection[str] | None
) -> list[Observer]:
    """Replaces the model's outputs with the observers'. Each histogram gets about `values_a_sample`."""
    graph = model.graph
    shapes = sizes(model, interface)
    build = Builder(graph, "observer")
    wanted = _wanted(build, only)
    graph.outputs.clear()
    values_a_batch = values_a_sample * (fixed_batch(interface) or 1)
    # Only an old TensorRT, which does not fuse a SiLU, rounds what goes into it.
    minor = before_fused_swishes(layers(graph)) if only is None else set()
    return [
        _observer(build, name, value, shapes.get(name), values_a_batch // (8 if value in minor else 1))
        for name, value in wanted.items()
    ]


def add_extremes(model: ir.Model) -> dict[str, list[str]]:
    """Replaces the model's outputs with each activation's highest and lowest value, and names those."""
    build = Builder(model.graph, "observer")
    extremes = {}
    for name, value in _wanted(build, None).items():
        kinds = ("ReduceMax",) if _never_negative(value) else ("ReduceMax", "ReduceMin")
        extremes[name] = [build.op(kind, value, keepdims=0) for kind in kinds]
    model.graph.outputs[:] = [result for results in extremes.values() for result in results]
    for result in model.graph.outputs:
        result.dtype = FLOAT
    return {name: list(map(name_of, results)) for name, results in extremes.items()}


def _wanted(build: Builder, only: Collection[str] | None) -> dict[str, ir.Value]:
    graph = build.graph
    tensors = activations(graph)
    names = tensors.keys() - fused_away(graph) if only is None else only
    wanted = {name: value for name, value in tensors.items() if name in names}
    if only is None:
        for node in list(graph):
            if node.op_type in _SUMS_OF_SQUARES and key(node) in wanted:
                wanted[inner_sum(node)] = _sum_of_squares(build, node)
    return wanted


def _observer(
    build: Builder, name: str, value: ir.Value, shape: tuple[int, ...] | None, values: int
) -> Observer:
    dims, axis = list(value.shape or ()), channel_axis(value)
    channels = 1 if axis is None else cast(int, dims[axis])
    along = 1 if axis == len(dims) - 1 else 2
    if axis is None:
        layout, positions = [0, 1, -1] if len(dims) > 1 else [-1, 1, 1], (shape or ())[1:]
    elif along == 1:
        layout, positions = [0, -1, channels], (shape or ())[1:-1]
    else:
        layout, positions = [0, channels, -1], (shape or ())[2:]
    rows = build.op("Reshape", value, layout)
    step = min(math.prod(shape or ()) // values, math.prod(positions) // _FEWEST_POSITIONS)
    # A step that shares a factor with the width would see the same few columns in every row.
    while step > 1 and math.gcd(step, 2 * math.prod(positions)) > 1:
        step += 1
    first = 0 if along == 1 else step // 2  # a transformer's first token is unlike the rest, and counts most
    spaced = build.op("Slice", rows, [first], [2**62], [along], [step]) if step > 1 else rows
    if along == 1:
        spaced = build.op("Transpose", spaced, perm=[0, 2, 1])

    def shown(result: ir.Value) -> str:
        result.dtype = FLOAT
        build.graph.outputs.append(result)
        return name_of(result)

    def reduced(kind: str) -> str:
        return shown(build.along(kind, rows, [along], keepdims=0))

    highest, means = reduced("ReduceMax"), reduced("ReduceMean")
    lowest = None if _never_negative(value) else reduced("ReduceMin")
    return Observer(name, channels, highest, lowest, means, shown(spaced))


def _sum_of_squares(build: Builder, node: ir.Node) -> ir.Value:
    value, attributes = required(node, 0), node.attributes
    if node.op_type == "SkipLayerNormalization":
        value = build.op("Add", value, node.inputs[1])
    rank = len(value.shape or ())
    axes = [attributes.get_int("axis", -1)]
    if node.op_type in ("InstanceNormalization", "GroupNormalization"):
        groups = attributes.get_int("num_groups", 0)
        value, axes = build.op("Reshape", value, [0, groups, -1]), [2]
    elif node.op_type == "MeanVarianceNormalization":
        axes = list(attributes.get_ints("axes", (0, 2, 3)))
    elif node.op_type == "LRN":  # the largest square stands for a window of a few
        squares = build.op("Mul", value, value)
        return build.op("Mul", build.along("ReduceMax", squares, [1]), float(attributes.get_int("size", 1)))
    elif node.op_type != "LpNormalization" and rank:
        axes = list(range(axes[0] % rank, rank))
    return build.along("ReduceSumSquare", value, axes)


def _never_negative(value: ir.Value) -> bool:
    while (node := value.producer()) and op(node) in ("MaxPool", "AveragePool", "GlobalAveragePool"):
        value = required(node, 0)
    return rectifies(node) or op(node) in ("Sigmoid", "Softmax")
