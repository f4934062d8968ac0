"""This module writes the types and shapes that tracing finds onto a graph's tensors, for lowerings."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.graph.names import results_of
from converters.graph.operators import SHAPE_ONLY
from converters.graph.shapes import fixed_sizes, rank_of
from targets.tracing.sizes import Sizes, is_dynamic
from targets.tracing.trace import Known, Shape, Trace, trace

# These move elements about, or change each in one direction as it grows.
_ORDERLY = {"Add", "Cast", "Ceil", "Div", "Expand", "Floor", "Gather", "Identity", "Mul", "Reshape", "Slice"}
_ORDERLY |= {"Split", "Squeeze", "Sub", "Transpose", "Unsqueeze"}
_TRACED, _CONSTANT = "traced", "traced_constant"


def annotate(model: ir.Model, sizes: Sizes) -> None:
    """An axis is fixed only if it has one size at two different sizes of the inputs.

    A small tensor that is the same at both, and at every size between, is a `traced_constant`.
    """
    one = trace(model, sizes.smallest)
    other = trace(model, _larger(model, sizes)) if any(map(is_dynamic, model.graph.inputs)) else one
    erratic = _erratic(one, other)
    traces = [one, other, *_between(model, sizes)]
    for value in list(one.tensors):
        value.meta[_TRACED] = [each[value] for each in traces]
    for value in results_of(one.nodes):
        if value.type is None and (dtype := one[value].dtype):
            value.dtype = dtype
        if not value.is_graph_output() or value.shape is None:
            value.shape = _shared_shape(value, one, other)
        if _same(value, one, other) and value not in erratic:
            value.meta[_CONSTANT] = one[value].value
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())


def traced(value: ir.Value) -> tuple[Known, ...]:
    """What `annotate` found of a tensor at each size that it tried. Empty for one that was made since."""
    return tuple(value.meta.get(_TRACED, ()))


def traced_constant(value: ir.Value | None) -> np.ndarray | None:
    """What a tensor holds, if it is a constant or `annotate` found it the same at every size."""
    return None if value is None else value.meta.get(_CONSTANT, constant_of(value))


def traced_shapes(value: ir.Value) -> list[tuple[int, ...]]:
    """Empty unless every axis is known at every size."""
    if any(known.volume is None for known in traced(value)):
        return []
    return [tuple(size or 0 for size in known.shape or ()) for known in traced(value)]


def _same(value: ir.Value, one: Trace, other: Trace) -> bool:
    first, second = one[value].value, other[value].value
    return first is not None and second is not None and np.array_equal(first, second)


def _erratic(one: Trace, other: Trace) -> set[ir.Value | None]:
    """Shape arithmetic that can agree at two sizes and differ between them, as padding to a multiple does."""
    found: set[ir.Value | None] = set()
    for node in one.nodes:
        if node.op_type in SHAPE_ONLY:
            continue
        varying = [value for value in node.inputs if value is not None and not _same(value, one, other)]
        orderly = node.op_type == "Concat" or (node.op_type in _ORDERLY and varying == [node.inputs[0]])
        if found.intersection(node.inputs) or (varying and not orderly):
            found.update(node.outputs)
    return found


def _larger(model: ir.Model, sizes: Sizes) -> dict[str, Shape]:
    """A dynamic batch that was given one size is still dynamic in the graph, so it is tried at another."""
    shapes = dict(sizes.largest)
    for value in model.graph.inputs:
        shape = shapes.get(name := value.name or "")
        if shape and fixed_sizes(value)[:1] == [None] and shape[0] == sizes.smallest[name][0]:
            shapes[name] = ((shape[0] or 1) + 1, *shape[1:])
    return shapes


def _between(model: ir.Model, sizes: Sizes) -> list[Trace]:
    """A trace at odd and unequal sizes, if more than the batch is dynamic and the graph takes them.

    The ends of a range tend to be round and square, where a padded side equals the unpadded one.
    """
    steps: dict[object, int] = {}
    shapes = dict(sizes.smallest)
    for value in model.graph.inputs:
        name = value.name or ""
        if value.shape is None or name not in shapes:
            continue
        shape = list(shapes[name])
        for axis, (low, high) in enumerate(zip(shape, sizes.largest[name], strict=True)):
            if axis and low and high and low < high:
                shape[axis] = min(high, low + steps.setdefault(value.shape[axis], 2 * len(steps) + 1))
        shapes[name] = tuple(shape)
    found = trace(model, shapes) if steps else None
    return [found] if found and not found.faults else []


def _shared_shape(value: ir.Value, one: Trace, other: Trace) -> ir.Shape | None:
    first, second = one[value].shape, other[value].shape
    if first is None or second is None or len(first) != len(second):
        return value.shape
    shape = ir.Shape(list(value.shape or ()) if rank_of(value) == len(first) else [None] * len(first))
    for axis, (size, again) in enumerate(zip(first, second, strict=True)):
        if size == again and size is not None:
            shape[axis] = size
        elif size != again and isinstance(shape[axis], int):
            shape[axis] = None
    return shape
