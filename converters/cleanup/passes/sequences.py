"""This pass replaces lists of tensors, which TensorRT does not have, by the tensors themselves.

    SequenceEmpty ─ SequenceInsert(a) ─ SequenceInsert(b) ─ ConcatFromSequence     →     Concat(a, b)

PyTorch writes them for `split`, `unbind` and a list that a loop appends to.
"""

import numpy as np
import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.cutting import replace_node
from converters.graph.editing import Builder, constant_of, input_of, replace_value, required
from converters.graph.operators import op

_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")


def dissolve_sequences(state: State) -> Change | None:
    graph = state.graph
    if optionals := _open_optionals(graph):
        return Change(f"replaced {len(optionals)} reads of optional values", optionals)
    if not any(node.op_type in _READERS for node in graph):
        return None
    shapes = state.shapes([required(node) for node in graph if node.op_type == "SplitToSequence"])
    build = Builder(graph, "sequence")
    lists: dict[ir.Value | None, list[ir.Value]] = {}
    replaced = []
    for node in list(graph):
        here, source = build.at(node), input_of(node, 0)
        if node.op_type in _READERS and source in lists:
            if (result := _read(here, node, lists[source])) is not None:
                replace_value(node.outputs[0], result)
                replaced.append(node)
        elif node.op_type == "SplitToSequence":
            if parts := _split(here, node, shapes.get(required(node))):
                lists[node.outputs[0]] = parts
        elif (items := _items(node, lists.get(source))) is not None:
            lists[node.outputs[0]] = items
    return Change(f"replaced {len(replaced)} reads of tensor lists", replaced) if replaced else None


def _open_optionals(graph: ir.Graph) -> list[ir.Node]:
    """An optional that the graph itself made is known to hold its value, or none."""
    opened = []
    for node in [node for node in graph if op(node) in ("OptionalGetElement", "OptionalHasElement")]:
        held = input_of(node, 0)
        while held and (maker := held.producer()) and op(maker) in ("Identity", "Optional"):
            held = input_of(maker, 0)
        if held and (isinstance(held.type, ir.OptionalType) or op(held.producer()) in ("If", "Loop")):
            continue
        has_element = node.op_type == "OptionalHasElement"
        if has_element or held:
            build = Builder(graph, "optional", before=node)
            replace_node(node, [build.op("Identity", np.array(held is not None) if has_element else held)])
            opened.append(node)
    return opened


def _items(node: ir.Node, source: list[ir.Value] | None) -> list[ir.Value] | None:
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return [value for value in node.inputs if value is not None]
    if source is None or node.op_type == "Identity":
        return source
    if node.op_type == "SequenceErase":
        erased = np.array(-1) if input_of(node, 1) is None else constant_of(input_of(node, 1))
        return (
            None
            if erased is None
            else [each for at, each in enumerate(source) if at != erased.item() % len(source)]
        )
    if node.op_type != "SequenceInsert":
        return None
    position = np.array(len(source)) if input_of(node, 2) is None else constant_of(input_of(node, 2))
    if position is None:
        return None
    return [*source[: position.item()], required(node, 1), *source[position.item() :]]


def _split(build: Builder, node: ir.Node, shape: tuple[int, ...] | None) -> list[ir.Value]:
    data, axis = required(node), node.attributes.get_int("axis", 0)
    sizes = np.array(1) if input_of(node, 1) is None else constant_of(input_of(node, 1))
    length = shape[axis] if shape else None if data.shape is None else data.shape[axis]
    if sizes is not None and sizes.ndim:
        ends = np.cumsum(sizes).tolist()
    elif sizes is not None and isinstance(length, int):
        ends = [*range(int(sizes), length, int(sizes)), length]
    else:
        return []
    parts = [build.slice(data, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if input_of(node, 1) is None and not node.attributes.get_int("keepdims", 1):
        return [build.along("Squeeze", part, [axis]) for part in parts]
    return parts


def _read(build: Builder, node: ir.Node, items: list[ir.Value]) -> ir.Value | None:
    if node.op_type == "SequenceLength":
        return build.op("Identity", len(items))
    if node.op_type == "SequenceAt":
        position = constant_of(input_of(node, 1))
        return None if position is None else build.op("Identity", items[position.item()])
    axis = node.attributes["axis"].as_int()
    if node.attributes.get_int("new_axis", 0):
        items = [build.along("Unsqueeze", item, [axis]) for item in items]
    return build.op("Concat", *items, axis=axis)
