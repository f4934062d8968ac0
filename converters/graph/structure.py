"""This module follows a graph's wiring: what reads a tensor, what it comes from, and what sets its size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import onnx_ir as ir

from converters.graph.editing import input_of
from converters.graph.names import results_of
from converters.graph.operators import DATA_DEPENDENT, SHAPE_ONLY, op

T = TypeVar("T")

SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK", "OneHot"), slice(1, 2)),
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    "Slice": slice(1, None),
    "Resize": slice(2, None),
}
"""The inputs whose values set the size of an operator's result."""


def subgraph_of(node: ir.Node, name: str = "body") -> ir.Graph:
    return node.attributes[name].as_graph()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for body in subgraphs_of(node):
        for inner in body:
            yield from reads(inner)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use a tensor's values, not just its shape."""
    return [node for node in value.consumers() if op(node) not in SHAPE_ONLY]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that uses a tensor's values, if it is in the same graph and nothing else needs them."""
    nodes = readers(value)
    alone = len(nodes) == 1 and not value.is_graph_output() and nodes[0].graph is value.graph
    return nodes[0] if alone else None


def ancestors(start: Iterable[ir.Value], through: Callable[[ir.Node], bool] | None = None) -> set[ir.Value]:
    """These tensors and all that they are computed from, by way of the nodes that `through` accepts."""

    def sources(value: ir.Value) -> Iterable[ir.Value]:
        node = value.producer()
        return reads(node) if node and (through is None or through(node)) else ()

    return set(breadth_first(start, sources))


def descendants(start: Iterable[ir.Value], through: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """These tensors and what the nodes that `through` accepts compute from their values."""
    return set(breadth_first(start, lambda at: results_of(filter(through, readers(at)))))


def breadth_first(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """These, and all that any number of steps lead to, the nearest first."""
    queue, seen = deque(start), set()
    while queue:
        if (at := queue.popleft()) not in seen:
            seen.add(at)
            yield at
            queue.extend(step(at))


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


def input_dependent(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that the values of the inputs, and not just their shapes, can affect."""
    return downstream(graph, graph.inputs, values_only=True)


def stops_on(node: ir.Node, tainted: set[ir.Value]) -> bool:
    """Whether any of these tensors can decide when the loop ends."""
    if input_of(node, 0) in tainted or input_of(node, 1) in tainted:
        return True
    body = subgraph_of(node)
    sources = tainted.intersection(reads(node))
    sources.update(inner for inner, outer in zip(body.inputs, node.inputs, strict=True) if outer in tainted)
    while True:
        reached = downstream(body, sources, values_only=True)
        states = zip(body.inputs[1:], body.outputs, strict=False)
        carried = {inner for inner, result in states if result in reached}
        if carried <= sources:
            return body.outputs[0] in reached
        sources |= carried


def ragged(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose size may depend on the values of the inputs."""
    from_values = input_dependent(graph)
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
        return node.outputs[len(node.inputs[2:]) :]
    sizes = node.inputs[SIZE_INPUTS[node.op_type]] if node.op_type in SIZE_INPUTS else ()
    return node.outputs if node.op_type in DATA_DEPENDENT or not tainted.isdisjoint(sizes) else ()
