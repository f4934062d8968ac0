"""This rewrite frees a batch that sits on axis 0, in graphs that `lift` cannot take: those fixed at several
images, those with other dynamic axes, and those with subgraphs.

    Reshape(x, [4, 12, L])     →     Reshape(x, Concat(3 × N, L...))

This is a guess from the constants, which counts only once the proof has confirmed it.
"""

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.mixing import DECIDES, decides
from converters.cleanup.state import Change, State
from converters.errors import Unsupported
from converters.graph.editing import Builder, constant_of, input_of, required
from converters.graph.interface import BATCH
from converters.graph.names import results_of
from converters.graph.operators import BROADCASTING, DATA_DEPENDENT, is_standard
from converters.graph.shapes import Dims, forget_shapes
from converters.graph.structure import downstream

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3}
_LAST = np.iinfo(np.int32).max


def free_leading_axis(state: State) -> Change:
    graph, size = state.graph, state.fixed_batch or 1
    inputs = [value for value in graph.inputs if state.batch_axes.get(value.name or "") == 0]
    if not inputs:
        raise Unsupported("no input has the batch on axis 0")
    from_values = downstream(graph, inputs, values_only=True)
    nodes = [node for node in graph if node.outputs[0] in from_values]
    # Generated inputs may never take the path on which such a node goes wrong, so no proof would count.
    for node in nodes:
        if node.op_type in DATA_DEPENDENT or decides(node, from_values):
            raise Unsupported(f"{state.cite(node)} {DECIDES}")
    shapers = [node for node in nodes if node.op_type in _SHAPE_INPUT]
    shaping = {node.outputs[0]: node for node in shapers if input_of(node, _SHAPE_INPUT[node.op_type])}
    seen = state.observe_shapes(shaping, [run.feeds for run in state.runs])

    build = Builder(graph, "batch", before=graph[0])
    count = build.op("Gather", build.op("Shape", inputs[0]), [0])
    edited = []
    for value, node in shaping.items():
        shapes = seen[value]
        if len({shape[:1] for shape in shapes}) == 1 and shapes[0] and shapes[0][0] % size == 0:
            target = _free_target(build.at(node), node, count, shapes, size)
            node.replace_input_with(_SHAPE_INPUT[node.op_type], target)
            edited.append(node)
    edited += [node for node in nodes if _free_constants(build.at(node), node, count, size, from_values)]

    forget_shapes(state.model)
    custom = results_of(node for node in nodes if not is_standard(node))
    for value in (*inputs, *custom):
        if value.shape is not None and value.shape[:1] == (size,):
            value.shape = ir.Shape([BATCH, *value.shape[1:]])
    return Change(f"freed axis 0 from the batch of {size}, changing {len(edited)} nodes", edited)


def _free_target(build: Builder, node: ir.Node, count: ir.Value, shapes: list[Dims], size: int) -> ir.Value:
    if len(set(shapes)) == 1 and node.op_type == "Reshape":
        return build.constant([-1, *shapes[0][1:]])
    times = shapes[0][0] // size
    head = count if times == 1 else build.op("Mul", count, [times])
    rest = build.slice(required(node, _SHAPE_INPUT[node.op_type]), 0, 1, _LAST)
    return build.op("Concat", head, rest, axis=0)


def _free_constants(
    build: Builder, node: ir.Node, count: ir.Value, size: int, from_values: set[ir.Value]
) -> bool:
    """A constant with one equal row an image, such as a class token, was folded from an Expand."""
    joins = node.op_type == "Concat" and node.attributes["axis"].as_int() != 0
    if not joins and (size == 1 or node.op_type not in BROADCASTING):
        return False
    changed = False
    for index, value in enumerate(node.inputs):
        rows = None if value in from_values else constant_of(value)
        if rows is not None and rows.shape[:1] == (size,) and rows.ndim > 1 and (rows == rows[:1]).all():
            row = build.constant(rows[:1])
            if joins:
                row = build.op("Expand", row, build.op("Concat", count, [1] * (rows.ndim - 1), axis=0))
            node.replace_input_with(index, row)
            changed = True
    return changed
