"""This module follows a graph at given input sizes as TensorRT's parser would, without any data.

ONNX's own inference gives each node's types and shapes. It is driven a node at a time so that shape
arithmetic can be evaluated on the way, and so that a loop's outputs get the sizes that TensorRT gives them.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir

from converters.graph.editing import constant_of, input_of
from converters.graph.names import name_of
from converters.graph.operators import SHAPE_ONLY
from converters.graph.structure import subgraph_of

Shape = tuple[int | None, ...]

SCAN_LENGTH = 1024
"""The length that the parser gives the stacked outputs of a loop with no trip count."""

_LARGEST_FOLLOWED = 256
_NO_TRIP_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Known:
    """This is what is known of a tensor before any data arrives."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    value: np.ndarray | None = None
    """Only of small tensors."""
    from_data: bool = False
    """Whether its values depend on those of the graph's inputs, not just on their shapes."""
    stretched_by: ir.Node | None = None
    """The loop whose `SCAN_LENGTH` is in its shape."""

    @property
    def volume(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)


@dataclass
class Trace:
    opsets: Mapping[str, int]
    tensors: dict[ir.Value, Known] = field(default_factory=dict)
    nodes: list[ir.Node] = field(default_factory=list)
    """Every node that the parser would read, those of subgraphs included."""
    faults: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes whose inputs' shapes don't fit."""

    def __getitem__(self, value: ir.Value | None) -> Known:
        if value is None:
            return Known()
        if value not in self.tensors:
            self.tensors[value] = _constant(value) or declared(value)
        return self.tensors[value]

    def input(self, node: ir.Node, index: int) -> Known:
        return self[input_of(node, index)]

    def trip_count(self, loop: ir.Node) -> Known | None:
        """None where TensorRT sees no count. Exporters write the largest integer to mean none."""
        count = input_of(loop, 0)
        fixed = constant_of(count)
        if count is None or (fixed is not None and fixed.size == 1 and fixed.item() >= _NO_TRIP_COUNT):
            return None
        return self[count]


def trace(model: ir.Model, shapes: Mapping[str, Shape]) -> Trace:
    found = Trace(model.opset_imports)
    for value in model.graph.inputs:
        if not value.is_initializer():
            found.tensors[value] = Known(_dtype(value), shapes.get(value.name or ""), from_data=True)
    _follow(model.graph, found)
    return found


def _follow(graph: ir.Graph, found: Trace) -> list[Known]:
    for node in graph:
        found.nodes.append(node)
        step = {"If": _branches, "Loop": _loop, "Scan": _scan}.get(node.op_type, _plain)
        results = [_constant(node.outputs[0]) or Known()] if node.op_type == "Constant" else step(node, found)
        from_data = node.op_type not in SHAPE_ONLY and (
            node.op_type.startswith("Random") or any(found[value].from_data for value in node.inputs)
        )
        loop = next(filter(None, (found[value].stretched_by for value in node.inputs)), None)
        for index, value in enumerate(node.outputs):
            known = _completed(results[index] if index < len(results) else Known(), value)
            stretched = known.stretched_by or (loop if SCAN_LENGTH in (known.shape or ()) else None)
            known = replace(known, from_data=from_data or known.from_data)
            found.tensors[value] = replace(known, stretched_by=stretched)
    return [found[value] for value in graph.outputs]


def _dtype(value: ir.Value) -> ir.DataType | None:
    return value.dtype if isinstance(value.type, ir.TensorType) else None


def declared(value: ir.Value) -> Known:
    if value.shape is None:
        return Known(_dtype(value))
    return Known(_dtype(value), tuple(n if isinstance(n, int) and n >= 0 else None for n in value.shape))


def _completed(known: Known, value: ir.Value) -> Known:
    """Where inference says nothing, what the file says stands in."""
    shape = declared(value).shape if known.shape is None else known.shape
    return replace(known, dtype=known.dtype or _dtype(value), shape=shape)


def _constant(value: ir.Value) -> Known | None:
    try:
        tensor = ir.convenience.get_const_tensor(value)
    except ValueError:  # a sparse constant
        return None
    if tensor is None:
        return None
    small = tensor.size <= _LARGEST_FOLLOWED
    return Known(tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None)


def _plain(node: ir.Node, found: Trace) -> list[Known]:
    named = {name_of(value): found[value] for value in node.inputs if value is not None}
    if node.domain not in found.opsets or any(known.dtype is None for known in named.values()):
        return []
    proto = ir.serde.serialize_node(node)
    try:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, found.opsets[node.domain], node.domain),
            proto,
            {name: onnx.helper.make_tensor_type_proto(k.dtype or 0, k.shape) for name, k in named.items()},
            {name: onnx.numpy_helper.from_array(k.value) for name, k in named.items() if k.value is not None},
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in found.opsets.items()],
        )
    except onnx.shape_inference.InferenceError as error:
        if "ShapeInferenceError" in str(error) and "ParseData" not in str(error):
            found.faults[node] = re.sub(r"\[\w+Error\] ?", "", str(error)).strip()
        return []
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return []  # not an operator of ONNX, or not spelled as ONNX would; the parser is more lenient
    results = [_from_type(types.get(value.name or "")) for value in node.outputs]
    if node.op_type == "Reshape" and len({found.input(node, 0).volume, results[0].volume, None}) == 3:
        found.faults[node] = "that would change its volume"
        return [Known(results[0].dtype)]
    return _evaluated(node, proto, named, results, found)


def _from_type(proto: onnx.TypeProto | None) -> Known:
    if proto is None or not proto.tensor_type.elem_type:
        return Known()
    tensor = proto.tensor_type
    dims = (dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    return Known(ir.DataType(tensor.elem_type), tuple(dims) if tensor.HasField("shape") else None)


def _evaluated(
    node: ir.Node, proto: onnx.NodeProto, inputs: Mapping[str, Known], results: list[Known], found: Trace
) -> list[Known]:
    """Adds the values of small results that need no data."""
    feeds = {name: known.value for name, known in inputs.items()}
    for name, known in inputs.items() if node.op_type in SHAPE_ONLY else ():
        # These read only a shape, so a view that takes no memory will do.
        fits = known.volume is not None and known.volume < 2**62
        feeds[name] = np.broadcast_to(False, [size or 0 for size in known.shape or ()]) if fits else None
    small = all(known.volume is not None and known.volume <= _LARGEST_FOLLOWED for known in results)
    if not small or node.op_type.startswith("Random") or any(value is None for value in feeds.values()):
        return results
    from onnx.reference import ReferenceEvaluator  # slow to import, and most clean graphs never need it

    try:
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(proto, opsets=dict(found.opsets)).run(None, feeds)
    except Exception:  # the evaluator's errors share no narrower base; the value just stays unknown
        return results
    return [
        replace(known, value=np.asarray(value, known.dtype.numpy() if known.dtype else None))
        for known, value in zip(results, values, strict=False)
    ]


def _bind(values: Sequence[ir.Value], given: Sequence[Known], found: Trace) -> None:
    for value, known in zip(values, given, strict=False):
        found.tensors[value] = _completed(replace(known, value=None), value)


def _branches(node: ir.Node, found: Trace) -> list[Known]:
    branches = [subgraph_of(node, name) for name in ("else_branch", "then_branch")]
    condition = found.input(node, 0).value
    if constant_of(node.inputs[0]) is not None and condition is not None:
        return _follow(branches[bool(condition.any())], found)
    before = dict(found.faults)
    results = [_follow(branch, found) for branch in branches]
    if condition is not None:
        found.faults = before  # shapes that don't fit may be in the branch that is not taken
        return results[bool(condition.any())]
    return [
        Known(one.dtype, one.shape if one.shape == other.shape else None, from_data=True)
        for one, other in zip(*results, strict=False)
    ]


def _stacked(step: Known, length: int | None, loop: ir.Node | None = None, axis: int = 0) -> Known:
    if step.shape is None:
        return Known(step.dtype, from_data=step.from_data)
    axis %= len(step.shape) + 1
    return Known(step.dtype, (*step.shape[:axis], length, *step.shape[axis:]), None, step.from_data, loop)


def _loop(node: ir.Node, found: Trace) -> list[Known]:
    body = subgraph_of(node)
    states = [found[value] for value in node.inputs[2:]]
    _bind(body.inputs, [Known(ir.DataType.INT64, ()), Known(ir.DataType.BOOL, ()), *states], found)
    results = _follow(body, found)[1:]
    count = found.trip_count(node)
    length = SCAN_LENGTH if count is None else None if count.value is None else int(count.value.flat[0])
    stacked = (_stacked(known, length, node if count is None else None) for known in results[len(states) :])
    return [*(replace(known, value=None) for known in results[: len(states)]), *stacked]


def _scan(node: ir.Node, found: Trace) -> list[Known]:
    body = subgraph_of(node)
    inputs = [found[value] for value in node.inputs if value is not None]
    carried = len(inputs) - (node.attributes.get_int("num_scan_inputs") or 0)
    axes = node.attributes.get_ints("scan_input_axes") or [0] * len(inputs)
    slices, length = [], None
    for known, axis in zip(inputs[carried:], axes, strict=False):
        sizes = list(known.shape or ())
        length = sizes.pop(axis) if sizes else None
        slices.append(replace(known, shape=tuple(sizes) if known.shape else None))
    _bind(body.inputs, inputs[:carried] + slices, found)
    results = _follow(body, found)
    axes = node.attributes.get_ints("scan_output_axes") or [0] * len(results)
    stacked = (_stacked(each, length, axis=axis) for each, axis in zip(results[carried:], axes, strict=False))
    return [*(replace(known, value=None) for known in results[:carried]), *stacked]
