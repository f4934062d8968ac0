"""This module takes a graph down to an older opset. ONNX's own converter has few of the steps down."""

import numpy as np
import onnx
import onnx_ir as ir

from converters.graph.editing import Builder, input_of, replace_value, required, set_input
from converters.graph.names import label
from converters.graph.operators import REDUCTIONS, SOFTMAXES
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import swapped
from targets.lowering.operators.definitions import defaults_of
from targets.tracing.annotation import annotate, traced_constant
from targets.tracing.sizes import Sizes


def lower_opset(model: ir.Model, opset: int, sizes: Sizes) -> None:
    """Operators that the older opset doesn't have must be gone already. What can't be said in it is left."""
    before = model.opset_imports[""]
    annotate(model, sizes)
    build = Builder(model.graph, "lowered", opset=opset)
    for node in list(model.graph.all_nodes()):
        if node.domain or not onnx.defs.has(node.op_type, opset):
            continue
        for since, op_types, undo in _STEPS:
            if opset < since <= before and node.op_type in op_types:
                undo(build.at(node, label(node)), node)
        _drop_new_defaults(node, before, opset)
    model.opset_imports[""] = opset
    for node in model.graph.all_nodes():
        node.version = None


def _drop_new_defaults(node: ir.Node, before: int, opset: int) -> None:
    known = onnx.defs.get_schema(node.op_type, opset).attributes
    for name in [name for name in node.attributes if name not in known]:
        value, default = node.attributes[name].value, defaults_of(node.op_type, before).get(name)
        idle = name in ("saturate", "seed", "stash_type") or (name == "dilations" and set(value) == {1})
        if idle or (default and default.value == value):
            del node.attributes[name]


def _input_to_attribute(build: Builder, node: ir.Node) -> None:
    items = traced_constant(input_of(node, 1))
    if items is None and input_of(node, 1) is not None:
        return
    node.resize_inputs(1)
    skips = node.attributes.pop("noop_with_empty_axes", None)
    if items is not None and items.size:
        name = "split" if node.op_type == "Split" else "axes"
        node.attributes.add(ir.AttrInt64s(name, items.ravel().tolist()))
    elif skips and skips.value:
        # Reducing along an axis of size 1 keeps what such a node still does to each element.
        set_input(node, 0, build.along("Unsqueeze", node.inputs[0], [0]))
        node.attributes.update(axes=ir.AttrInt64s("axes", [0]), keepdims=ir.AttrInt64("keepdims", 0))


def _split_count(build: Builder, node: ir.Node) -> None:
    sizes, count = fixed_sizes(required(node)), len(node.outputs)
    size = sizes[node.attributes.get_int("axis", 0)] if sizes else None
    if node.attributes.pop("num_outputs", None) and size and size % count:
        most = -(-size // count)
        set_input(node, 1, build.constant([most] * (count - 1) + [size - most * (count - 1)]))


def _one_axis(build: Builder, node: ir.Node) -> None:
    """Before opset 13 these flatten everything from the axis on, so it has to be the last."""
    rank, axis = len(fixed_sizes(required(node))), node.attributes.get_int("axis", -1)
    node.attributes["axis"] = ir.AttrInt64("axis", rank - 1 if rank else axis)
    if rank and axis % rank != rank - 1:
        swap = swapped(rank, axis % rank)
        set_input(node, 0, build.op("Transpose", node.inputs[0], perm=swap))
        old, back = node.outputs[0], build.node("Transpose", None, perm=swap)
        replace_value(old, back.outputs[0])
        old.shape = None
        back.replace_input_with(0, old)
        build.graph.insert_before(back, node)


def _allow_zero(build: Builder, node: ir.Node) -> None:
    """The flag matters only to a tensor with no elements."""
    if (shape := traced_constant(node.inputs[1])) is None or shape.all():
        node.attributes.pop("allowzero", None)


def _resize_blanks(build: Builder, node: ir.Node) -> None:
    for index in (1, 2):
        if input_of(node, index) is None:
            set_input(node, index, build.constant(np.array([], np.float32)))


def _pad_axes(build: Builder, node: ir.Node) -> None:
    rank = len(fixed_sizes(required(node)))
    axes, pads = traced_constant(input_of(node, 3)), traced_constant(node.inputs[1])
    if rank and axes is not None and pads is not None:
        whole = np.zeros((2, rank), np.int64)
        whole[:, axes] = pads.reshape(2, -1)
        set_input(node, 1, build.constant(whole.ravel()))
    elif input_of(node, 3) is not None:
        return
    node.resize_inputs(2 if input_of(node, 2) is None else 3)


def _grid_modes(build: Builder, node: ir.Node) -> None:
    if (mode := node.attributes.get_string("mode")) in ("linear", "cubic"):
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


def _idle_dropout(build: Builder, node: ir.Node) -> None:
    training = traced_constant(input_of(node, 2))
    if input_of(node, 2) is None or (training is not None and not training.any()):
        node.resize_inputs(1)


def _wide_indices(build: Builder, node: ir.Node) -> None:
    set_input(node, 1, build.as_type(required(node, 1), ir.DataType.INT64))


def _tensor_constant(build: Builder, node: ir.Node) -> None:
    if (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))


# The opset that made a change, its operators, and its undoing. Latest first, since a node may take several.
_STEPS = (
    (29, ("GatherND", "ScatterND"), _wide_indices),
    (20, ("GridSample",), _grid_modes),
    (18, REDUCTIONS - {"ReduceSum"}, _input_to_attribute),
    (18, ("Split",), _split_count),
    (18, ("Pad",), _pad_axes),
    (14, ("Reshape",), _allow_zero),
    (13, ("ReduceSum", "Split", "Squeeze", "Unsqueeze"), _input_to_attribute),
    (13, SOFTMAXES, _one_axis),
    (13, ("Resize",), _resize_blanks),
    (12, ("Dropout",), _idle_dropout),
    (12, ("Constant",), _tensor_constant),
)
