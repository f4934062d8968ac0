"""This module gives a graph FP16 types. Its inputs and outputs stay float32, and tensors keep their names."""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, names_in, required, swap_names, unique_name
from converters.graph.initializers import drop_if_unused, initializer, set_constant
from converters.graph.names import name_of, tensors_of
from converters.graph.operators import QDQ, SHAPE_ONLY, op
from converters.graph.structure import subgraphs_of
from converters.precision.fp16.overflow import LARGEST
from converters.precision.record import Plan
from converters.precision.structure import FLOAT, activations

HALF = ir.DataType.FLOAT16

# Their results' types come from an attribute, or TensorRT takes them in float32 only.
_NEVER = QDQ | {"Cast", "CastLike", "RandomNormalLike", "RandomUniformLike", "Range"}


def fp32_nodes(graph: ir.Graph, plan: Plan) -> set[ir.Node]:
    """A node that lowering made follows the one that it is part of: the next that the plan knows."""
    safe, found = set(plan.fp16), set()
    for node in reversed(graph):
        names = [name_of(value) for value in node.outputs]
        if any(name in plan.fp32 for name in names):
            found.add(node)
        elif not safe.intersection(names):
            users = [user for value in node.outputs for user in value.consumers()]
            if any(user in found or user.graph is not graph for user in users):
                found.add(node)
    return found


def computing_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that read a float32 activation, and could do so in FP16."""
    live = set(activations(model.graph).values())
    opset = model.opset_imports[""]
    return [
        node
        for node in model.graph
        if op(node)
        and node.op_type not in _NEVER | SHAPE_ONLY
        and not subgraphs_of(node)
        and all(value.dtype for value in (*node.inputs, *node.outputs) if value and value.name)
        and any(node.inputs[index] in live for index in _half_inputs(node, opset))
    ]


def to_half(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Makes these nodes compute in FP16, with a Cast wherever the types meet."""
    taken, opset = names_in(model.graph), model.opset_imports[""]
    wanted = {(node, index) for node in nodes for index in _half_inputs(node, opset)}
    results = {node.outputs[index] for node in nodes for index in _half_outputs(node, opset)}
    for value in tensors_of(model).values():
        to_narrow = [use for use in value.uses() if tuple(use) in wanted]
        if value in results:
            value.type = ir.TensorType(HALF)
            _widen(value, [use for use in value.uses() if tuple(use) not in wanted], taken)
        elif to_narrow:
            if (constant := constant_of(value)) is None:
                narrow = _cast(value, HALF, taken)
            else:
                narrow = initializer(to_narrow[0].node, "fp16", _narrowed(constant), taken)
            for node, index in to_narrow:
                node.replace_input_with(index, narrow)
            if constant is not None:
                drop_if_unused(value)


def simulate_fp16(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Rounds what these nodes read and write to FP16. Their own arithmetic stays FP32."""
    build, opset = Builder(model.graph, "fp16"), model.opset_imports[""]
    rounded: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index in _half_inputs(node, opset):
            value = required(node, index)
            if (constant := constant_of(value)) is not None:
                set_constant(node, index, _narrowed(constant).astype(np.float32), build.taken)
                continue
            if value not in rounded:
                rounded[value] = _round_trip(build.at(node), value)
            node.replace_input_with(index, rounded[value])
    for index, value in enumerate(model.graph.outputs):
        if value.producer() in nodes and value.dtype == FLOAT:
            model.graph.outputs[index] = result = _round_trip(build, value)
            swap_names(value, result)


def _round_trip(build: Builder, value: ir.Value) -> ir.Value:
    # ONNX Runtime drops a Cast that follows a Cast, even with optimisation off.
    return build.cast(build.op("Identity", build.cast(value, HALF)), FLOAT)


def _narrowed(constant: np.ndarray) -> np.ndarray:
    """Only a Clip's bounds are ever cut here: other nodes with such constants stay in FP32."""
    return np.asarray(np.where(np.isinf(constant), constant, constant.clip(-LARGEST, LARGEST)), np.float16)


def _widen(value: ir.Value, uses: list[tuple[ir.Node, int]], taken: set[str]) -> None:
    uses = [(node, index) for node, index in uses if op(node) not in SHAPE_ONLY]
    graph = value.graph
    assert graph is not None
    if not uses and not value.is_graph_output():
        return
    wide = _cast(value, FLOAT, taken)
    for node, index in uses:
        node.replace_input_with(index, wide)
    if value.is_graph_output():
        graph.outputs[:] = [wide if output is value else output for output in graph.outputs]
        wide.name = unique_name(f"{value.name}/fp16", taken)
        swap_names(value, wide)


def _cast(value: ir.Value, dtype: ir.DataType, taken: set[str]) -> ir.Value:
    graph, producer = value.graph, value.producer()
    assert graph is not None
    name = unique_name(f"{value.name}/{'to_fp16' if dtype == HALF else 'to_fp32'}", taken)
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)
    if producer:
        graph.insert_after(producer, node)
    else:
        graph.insert_before(graph[0], node)
    return result


def _half_inputs(node: ir.Node, opset: int) -> list[int]:
    # The region and the scales of a Resize are geometry.
    allowed = (True, False) if node.op_type == "Resize" else _half_parameters(node.op_type, opset)[0]
    floats = (index for index, value in enumerate(node.inputs) if value and value.dtype == FLOAT)
    return [index for index in floats if allowed[: index + 1][-1]]


def _half_outputs(node: ir.Node, opset: int) -> list[int]:
    allowed = _half_parameters(node.op_type, opset)[1]
    return [i for i, value in enumerate(node.outputs) if value.dtype == FLOAT and allowed[: i + 1][-1]]


@cache
def _half_parameters(op_type: str, opset: int) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    """Which of an operator's inputs and outputs may be FP16. The last stands for any more."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:  # a plugin in the default domain
        return (False,), (False,)
    inputs, outputs = (
        tuple("tensor(float16)" in parameter.types for parameter in side) or (False,)
        for side in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
