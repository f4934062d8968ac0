"""These rules find shapes that don't fit, that depend on the data, or that are too large."""

from collections.abc import Iterator

import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.graph.files import weight_bytes
from converters.graph.names import label
from converters.graph.operators import SHAPE_ONLY
from converters.graph.structure import SIZE_INPUTS, ancestors
from targets.check.blocker import Blocker
from targets.check.rules.control_flow import LOOP_FIX
from targets.check.traced_graph import TracedGraph, fault
from targets.tracing.sizes import GUESSED_SIZE, is_dynamic
from targets.tracing.trace import SCAN_LENGTH

VOLUME_LIMIT = 2**31
MOST_AXES = 8
_LARGEST_SHAPE_TENSOR = 64

_SHAPE_INPUTS = SIZE_INPUTS | {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), slice(0, 1)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Upsample"), slice(1, 2)),
}
_FREE_THE_BATCH = "`enginery build` with `batch:` in the config frees a batch that was fixed at export."


def input_shapes(traced: TracedGraph) -> Iterator[Blocker]:
    inputs = [value for value in traced.model.graph.inputs if not value.is_initializer()]
    batch = traced.sizes.batch
    for value in inputs:
        name = value.name or ""
        if value.shape is None and isinstance(value.type, ir.TensorType):
            yield Blocker(name, "This input has no shape.", "Give it one under `inputs`.", rule="shape")
        elif name in traced.sizes.guessed:
            cause = f"It has dynamic axes besides the batch, which were checked at {GUESSED_SIZE} only."
            yield Blocker(name, cause, "Give their sizes under `inputs` in a config.", "warning", "shape")
    if batch and inputs and not any(map(is_dynamic, inputs)):
        first = inputs[0]
        if first.shape and {batch.min, batch.max} != {first.shape[0]}:
            wanted = batch.max if batch.min == batch.max else f"{batch.min} to {batch.max}"
            cause = f"Its batch is fixed at {first.shape[0]}, not {wanted}."
            yield Blocker(first.name or "", cause, _FREE_THE_BATCH, rule="batch")


def misfits(traced: TracedGraph) -> Iterator[Blocker]:
    """With a guessed size, a misfit may be the guess's fault, so none is reported."""
    if traced.sizes.guessed:
        return
    for node in dict.fromkeys([*traced.smallest.faults, *traced.largest.faults]):
        if node.op_type not in traced.operators.native:
            continue
        found = traced.largest if node in traced.largest.faults else traced.smallest
        shapes = [str(list(found[value].shape or ())) for value in node.inputs if value is not None]
        cause = f"{node.op_type} cannot take {' and '.join(shapes)}: {found.faults[node].rstrip('.')}."
        if node.op_type == "Reshape" and (wanted := found.input(node, 1).value) is not None:
            cause = f"Reshape of {shapes[0]} to {wanted.tolist()} would change its volume."
        if node in traced.smallest.faults and node in traced.largest.faults and not traced.sizes.batch:
            yield fault(node, "shape", cause, "Check the sizes of the inputs against the model.")
        else:
            yield fault(node, "batch", cause, f"A size is baked into it. {_FREE_THE_BATCH}")


def _size_inputs(node: ir.Node) -> list[ir.Value]:
    return list(filter(None, node.inputs[_SHAPE_INPUTS.get(node.op_type, slice(0))]))


def shapes_from_data(traced: TracedGraph) -> Iterator[Blocker]:
    found = traced.largest
    for node in traced.nodes:
        if not (sizes := [value for value in _size_inputs(node) if found[value].from_data]):
            continue
        cause = f"The shape of this {node.op_type}'s result depends on the data."
        fix = "Keep a fixed size in the model, with a mask or padding."
        if source := _shape_input(traced, sizes):
            cause = f"This {node.op_type} takes a shape from the values of the input '{source.name}'."
            fix = "Make that input a constant, or use another input's shape."
        if source or not traced.platform.at_least("8.5"):
            yield fault(node, "data-shape", cause, fix)
        else:
            yield fault(node, "data-shape", f"{cause} TensorRT builds only some such graphs.", fix, "warning")


def shapes_from_floats(traced: TracedGraph) -> Iterator[Blocker]:
    """Before 8.4 a tensor that decides a shape, and each that it is computed from, is int32 or bool."""
    if traced.platform.at_least("8.4"):
        return
    found = traced.largest
    through_floats: set[ir.Value | None] = set()
    for node in traced.nodes:
        if through_floats.intersection(_size_inputs(node)):
            cause = f"A size of this {node.op_type} is computed in floats, which needs TensorRT 8.4."
            fix = "Fix the axes that it comes from, or compute it in integers in the model."
            yield fault(node, "float-shape", cause, fix)
        if node.op_type in SHAPE_ONLY:
            continue
        for value in (value for value in node.outputs if constant_of(value) is None):
            is_float = (dtype := found[value].dtype) and dtype.is_floating_point()
            if not found[value].from_data and (is_float or through_floats.intersection(node.inputs)):
                through_floats.add(value)


def _shape_input(traced: TracedGraph, values: list[ir.Value]) -> ir.Value | None:
    """The input that these come from by way of small tensors alone, which makes it a shape tensor."""

    def is_small(value: ir.Value) -> bool:
        known = traced.largest[value]
        return known.from_data and known.volume is not None and known.volume <= _LARGEST_SHAPE_TENSOR

    sources = ancestors(values, lambda node: any(map(is_small, node.outputs)))
    return next((value for value in traced.model.graph.inputs if value in sources and is_small(value)), None)


def oversized(traced: TracedGraph) -> Iterator[Blocker]:
    """Of each run of tensors over the limit, only the first is named."""
    found = traced.largest
    over: set[ir.Value | None] = set()
    tensors: list[tuple[ir.Node | None, ir.Value]] = [(None, value) for value in traced.model.graph.inputs]
    tensors += [(node, value) for node in traced.nodes for value in node.outputs]
    for node, value in tensors:
        known, name = found[value], label(node) if node else value.name or ""
        if len(known.shape or ()) > MOST_AXES:
            cause = f"Its tensor has {len(known.shape or ())} axes; TensorRT's limit is {MOST_AXES}."
            yield Blocker(name, cause, "Merge neighbouring axes in the model.", rule="rank")
        if (known.volume or 0) < VOLUME_LIMIT:
            continue
        if not (node and over.intersection(node.inputs)):
            dims = ",".join(map(str, known.shape or ()))
            # Later releases take larger tensors, but not in every layer.
            refused = not traced.platform.at_least("10.4")
            limit = f"the limit of {traced.title}" if refused else "what some layers take"
            cause = f"The tensor volume of [{dims}] exceeds {limit}, {VOLUME_LIMIT} elements."
            fix = "Lower `batch.max` or the input's size."
            if loop := known.stretched_by:
                cause += f" The {SCAN_LENGTH} is not your batch: it comes from the Loop '{label(loop)}'."
                fix = LOOP_FIX
            yield Blocker(name, cause, fix, "error" if refused else "warning", "volume")
        over.add(value)


def memory(traced: TracedGraph) -> Iterator[Blocker]:
    weights, available = weight_bytes(traced.model), traced.platform.memory
    if available and weights > available / 2:
        # The builder holds the parsed weights and the engine's copy at once.
        cause = f"The weights take {weights / 2**30:.1f} GiB of the board's {available / 2**30:.0f} GiB."
        fix = "Use a smaller model, or a board with more memory."
        yield Blocker("", cause, fix, "error" if weights > available else "warning", "memory")
