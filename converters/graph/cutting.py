"""This module cuts graphs: it gives them other ends, and removes what those ends do not need."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from converters.graph.editing import replace_value
from converters.graph.names import tensors_of
from converters.graph.structure import is_used, subgraphs_of


def extract(model: ir.Model, inputs: Sequence[ir.Value | str], outputs: Sequence[ir.Value | str]) -> ir.Model:
    """A copy of the nodes between these tensors. The outputs must need no input but those given."""
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def with_outputs(
    model: ir.Model, outputs: Iterable[str], fed: Mapping[str, ir.DataType] | None = None
) -> ir.Model:
    """A copy that gives these tensors. It takes those in `fed`, of any shape, beside all its own inputs."""
    part = model.clone()
    graph, tensors = part.graph, tensors_of(part)
    graph.outputs[:] = [tensors[name] for name in dict.fromkeys(outputs)]
    for name, dtype in (fed or {}).items():
        if not (old := tensors[name]).is_graph_input():
            old.name = f"{name}/cut"
            graph.inputs.append(ir.val(name, dtype))
            old.replace_all_uses_with(graph.inputs[-1], replace_graph_outputs=True)
    remove_unused(part)
    return part


def set_outputs(model: ir.Model, values: Iterable[ir.Value]) -> None:
    """Makes these the only outputs, and removes the nodes that they do not need. The inputs stay."""
    model.graph.outputs[:] = list(dict.fromkeys(values))
    remove_unused(model)


def add_outputs(graph: ir.Graph, values: Iterable[ir.Value]) -> None:
    """Makes these outputs too, unless they already are."""
    graph.outputs.extend([value for value in dict.fromkeys(values) if not value.is_graph_output()])


def replace_node(node: ir.Node, results: Iterable[ir.Value | None]) -> None:
    """Removes a node, whose readers get these fresh tensors. None is for a result that nothing reads."""
    assert node.graph is not None
    for old, new in zip(node.outputs, results, strict=False):
        if old.name and new is not None:
            replace_value(old, new)
    # What its subgraphs read would otherwise look alive.
    for inner in [inner for body in subgraphs_of(node) for inner in body.all_nodes()]:
        inner.resize_inputs(0)
    node.graph.remove(node, safe=True)


def make_identity(node: ir.Node) -> None:
    """Makes a node pass its first input on."""
    node.op_type, node.domain = "Identity", ""
    node.attributes.clear()
    node.resize_inputs(1)


def remove_unused(model: ir.Model) -> None:
    """Removes the nodes and initializers that no output needs."""
    common.RemoveUnusedNodesPass()(model)


def remove_unused_inputs(graph: ir.Graph) -> None:
    graph.inputs[:] = [value for value in graph.inputs if is_used(value)]


def prune(model: ir.Model) -> None:
    """Removes dead nodes, and turns Constant nodes into initializers, the one form that later stages read."""
    remove_unused(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
