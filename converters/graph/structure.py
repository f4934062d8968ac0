"""Questions about a graph's shape and wiring that several passes ask."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import onnx.defs
import onnx_ir as ir
from onnx_ir.passes import common

from converters.graph.editing import constant_of, input_of

Dims = tuple[int, ...]

DATA_DEPENDENT = frozenset({"NonZero", "Compress", "NonMaxSuppression", "Unique"})
"""Operators whose output's size depends on their input's values."""
SHAPE_ONLY = frozenset({"Shape", "Size"})
_SIZES_FROM = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK", "OneHot"), slice(1, 2)),
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    "Slice": slice(1, None),
    "Resize": slice(2, None),
}
"""The inputs whose values set the size of an operator's result."""


def is_standard(node: ir.Node) -> bool:
    return onnx.defs.has(node.op_type, node.domain)


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for body in subgraphs_of(node):
        for inner in body:
            yield from reads(inner)


def downstream(graph: ir.Graph, sources: Iterable[ir.Value], *, values_only: bool = False) -> set[ir.Value]:
    """The sources and all that is computed from them; with `values_only`, not from their shapes alone.

    The shape of what a mask selects comes from values too.
    """
    reached = set(sources)
    sized: set[ir.Value] = set()
    for node in graph:
        read = set(reads(node))
        if not read.isdisjoint(sized if values_only and node.op_type in SHAPE_ONLY else reached):
            if values_only:
                sized.update(sized_by(node, reached) if read.isdisjoint(sized) else node.outputs)
            reached.update(node.outputs)
    return reached


def stops_on(node: ir.Node, tainted: set[ir.Value]) -> bool:
    """Whether any of these tensors can decide when the loop ends."""
    if input_of(node, 0) in tainted or input_of(node, 1) in tainted:
        return True
    body = node.attributes["body"].as_graph()
    sources = tainted.intersection(reads(node))
    sources.update(inner for inner, outer in zip(body.inputs, node.inputs, strict=True) if outer in tainted)
    while True:
        reached = downstream(body, sources, values_only=True)
        carried = {
            inner for inner, result in zip(body.inputs[1:], body.outputs, strict=False) if result in reached
        }
        if carried <= sources:
            return body.outputs[0] in reached
        sources |= carried


def ragged(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose size may depend on the values of the inputs."""
    from_values = downstream(graph, graph.inputs, values_only=True)
    return downstream(graph, (value for node in graph for value in sized_by(node, from_values)))


def selects(graph: ir.Graph) -> bool:
    """Whether any size may depend on the values of the inputs, inside a loop too."""
    return any(node.op_type in DATA_DEPENDENT for node in graph.all_nodes()) or bool(ragged(graph))


def sized_by(node: ir.Node, tainted: set[ir.Value]) -> Sequence[ir.Value]:
    """The node's results whose size depends on what these tensors hold."""
    if node.op_type == "If":
        inner = (each for body in subgraphs_of(node) for each in body.all_nodes())
        return node.outputs if any(each.op_type in DATA_DEPENDENT for each in inner) else ()
    if node.op_type == "Loop" and stops_on(node, tainted):
        states = max(len(node.inputs) - 2, 0)
        return node.outputs[states:]
    sizes = node.inputs[_SIZES_FROM[node.op_type]] if node.op_type in _SIZES_FROM else ()
    return node.outputs if node.op_type in DATA_DEPENDENT or not tainted.isdisjoint(sizes) else ()


def static_shape(value: ir.Value | None) -> Dims | None:
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """A setting that is an attribute in some opsets and a constant input in others."""
    if attribute := node.attributes.get(name):
        return list(attribute.as_ints()) if attribute.type == ir.AttributeType.INTS else [attribute.as_int()]
    constant = constant_of(input_of(node, index))
    return None if constant is None else [int(item) for item in constant.flat]


def remove_node(node: ir.Node) -> None:
    """Also lets go of what the node's subgraphs read, which would otherwise look alive."""
    assert node.graph is not None
    for body in subgraphs_of(node):
        for inner in list(ir.traversal.RecursiveGraphIterator(body)):
            inner.resize_inputs(0)
    node.graph.remove(node, safe=True)


def forget_shapes(model: ir.Model) -> None:
    """Drops every shape that can be inferred again: tools optimise on stale ones."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if is_standard(node) and node.op_type != "Constant":
            for value in node.outputs:
                value.shape = None


def infer_shapes(model: ir.Model) -> None:
    """Fills in what ONNX can tell. Its gaps are no error, and `Work.shapes` measures them."""
    logging.getLogger("onnx_ir.passes.common.shape_inference").setLevel(logging.ERROR)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def prune(model: ir.Model) -> None:
    """Removes dead nodes, and turns Constant nodes into initializers, the one form that later stages read."""
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
