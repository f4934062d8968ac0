"""This module gives a graph the inputs and outputs that the config asks for."""

from collections.abc import Mapping, Sequence

import onnx.defs
import onnx_ir as ir

from converters.errors import EngineryError
from converters.frontends.declared import wrong_output
from converters.frontends.inputs import FROM_OTHER_LAYOUT, InputPlan
from converters.graph.cutting import remove_unused_inputs, set_outputs
from converters.graph.files import ir_dtype
from converters.graph.interface import BATCH, Input
from converters.graph.names import name_of
from converters.graph.shapes import infer_shapes


def find_outputs(model: ir.Model, names: Sequence[str], aliases: Mapping[str, str]) -> dict[str, ir.Value]:
    """The tensors that `outputs` names. An alias, such as a layer's name, stands for a tensor's name."""
    if repeated := [name for name in names if names.count(name) > 1]:
        raise EngineryError(f"outputs lists '{repeated[0]}' twice.", "List it once.")
    results = (value for node in model.graph for value in node.outputs)
    values = {value.name: value for value in (*results, *model.graph.outputs) if value.name}
    values = {alias: values[name] for alias, name in aliases.items() if name in values} | values
    found = {}
    for name in names:
        spelling = next((s for s in (name, name.removesuffix(":0"), name + ":0") if s in values), None)
        if spelling is None:
            raise wrong_output(name, map(name_of, model.graph.outputs), values)
        found[spelling] = values[spelling]
    return found


def choose_outputs(model: ir.Model, names: Sequence[str], aliases: Mapping[str, str]) -> None:
    """Makes these tensors the outputs, in this order, and drops all that they don't need, inputs too."""
    outputs = []
    for name, value in find_outputs(model, names, aliases).items():
        if value.name != name:
            value = named_copy(model.graph, value, name)
        outputs.append(value)
    set_outputs(model, outputs)
    remove_unused_inputs(model.graph)


def named_copy(graph: ir.Graph, value: ir.Value, name: str, node_name: str | None = None) -> ir.Value:
    copy = ir.Value(name=name, type=value.type, shape=value.shape)
    graph.append(ir.node("Identity", [value], outputs=[copy], name=node_name))
    return copy


def adapt_inputs(model: ir.Model, plan: InputPlan) -> None:
    """Puts a Cast or a Transpose behind each input that the engine takes in another type or layout."""
    for index, (native, engine) in enumerate(zip(plan.native, plan.engine, strict=True)):
        if (native.dtype, native.layout) != (engine.dtype, engine.layout):
            model.graph.inputs[index] = _adapter(model.graph, model.graph.inputs[index], native, engine)


def adapter_name(input_name: str, op_type: str) -> str:
    return f"{input_name}/as_source/{op_type}"


def _adapter(graph: ir.Graph, old: ir.Value, native: Input, engine: Input) -> ir.Value:
    steps: list[tuple[str, dict[str, int | Sequence[int]]]] = []
    if native.dtype != engine.dtype:
        steps.append(("Cast", {"to": int(ir_dtype(native.dtype))}))
    if native.layout and native.layout != engine.layout:
        steps.append(("Transpose", {"perm": FROM_OTHER_LAYOUT[native.layout]}))
    new = last = ir.val(engine.name, ir_dtype(engine.dtype), engine.shape)
    first = graph[0]
    for op, attributes in steps:
        name = adapter_name(engine.name, op)
        before, last = last, ir.Value(name=name)
        graph.insert_before(first, ir.node(op, [before], attributes, outputs=[last], name=name))
    last.type, last.shape = old.type, ir.Shape(native.shape)
    old.replace_all_uses_with(last, replace_graph_outputs=True)
    return new


def refresh_shapes(model: ir.Model, inputs: Sequence[Input]) -> None:
    """Gives the inputs their settled shapes, and infers all the others anew.

    Shapes in a file often date from before somebody edited its input, and runtimes optimise on them.
    """
    renamed: dict[str | None, int | str] = {}
    for value, spec in zip(model.graph.inputs, inputs, strict=True):
        for old, new in zip(value.shape or (), spec.shape, strict=False):
            if not isinstance(old, int) and old.value:
                renamed[old.value] = new
        value.shape = ir.Shape(spec.shape)
    stated = [_renamed(value.shape, renamed) for value in model.graph.outputs]
    for node in model.graph:
        for value in node.outputs:
            # Only the file knows what a plugin gives.
            value.shape = None if onnx.defs.has(node.op_type, node.domain) else _renamed(value.shape, renamed)
    infer_shapes(model)
    axes = {dim for spec in inputs for dim in spec.shape if isinstance(dim, str)}
    for value, shape in zip(model.graph.outputs, stated, strict=True):
        value.shape = _completed(value.shape, shape, axes)


def _renamed(shape: ir.Shape | None, renamed: Mapping[str | None, int | str]) -> ir.Shape | None:
    if shape is None:
        return None
    dims = [dim if isinstance(dim, int) else renamed.get(dim.value, dim) for dim in shape]
    return ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in dims])


def _completed(inferred: ir.Shape | None, stated: ir.Shape | None, axes: set[str]) -> ir.Shape | None:
    """Fills the gaps of inference from the file, but with no number that a dynamic axis could change."""
    if stated is None or (inferred is not None and len(inferred) != len(stated)):
        return inferred
    dims: list[int | ir.SymbolicDim | None] = []
    for axis, old in enumerate(stated):
        new = inferred[axis] if inferred is not None else None
        if isinstance(new, int) or (new is not None and new.value in axes):
            dims.append(new)
        else:
            could_change = isinstance(old, int) and bool(axes if axis == 0 else axes - {BATCH})
            dims.append(new if could_change else old)
    return ir.Shape(dims)
