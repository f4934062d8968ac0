"""This pass removes the If that PyTorch writes for `squeeze(dim)` when it cannot tell the axis's size.

    x ─ Shape ─ Gather ─ Equal(1) ─ If { Squeeze(x) | x }     →     x ─ Squeeze

The branches differ in rank, which TensorRT refuses. Any If that sizes alone decide goes the same way.
"""

import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.cutting import replace_node
from converters.graph.editing import Builder, constant_of, required, splice
from converters.graph.structure import input_dependent, subgraph_of, subgraphs_of


def resolve_branches(state: State) -> Change | None:
    resolved: list[ir.Node] = []
    while decided := _decided(state):  # a branch may hold the next If
        build = Builder(state.graph, "if")
        for node, taken in decided.items():
            here = build.at(node)
            results = splice(here, subgraph_of(node, "then_branch" if taken else "else_branch"), [])
            for old, new in zip(node.outputs, results, strict=True):
                old.shape = new.shape = None
            replace_node(node, [here.op("Identity", value) for value in results])
        resolved += decided
    detail = f"replaced {len(resolved)} If nodes by the branch they always take"
    return Change(detail, resolved) if resolved else None


def _decided(state: State) -> dict[ir.Node, bool]:
    branches = [node for node in state.graph if node.op_type == "If"]
    if not branches:
        return {}
    from_values = input_dependent(state.graph)
    by_size = [node for node in branches if required(node) not in from_values or _only_squeezes(node)]
    tests = {node: constant_of(required(node)) for node in by_size}
    known = {node: bool(test.item()) for node, test in tests.items() if test is not None}
    # Sizes grow with the inputs', so a comparison that holds at both ends of their range holds between them.
    # A test for equality with any size but 1 could hold in the middle only.
    varies = state.batchable or state.has_other_axes
    open_ones = [node for node in by_size if node not in known and (not varies or _is_squeeze(node))]
    answers = state.invariants(list(map(required, open_ones)), lambda test: bool(test.item()))
    return known | {node: answers[required(node)] for node in open_ones if required(node) in answers}


def _only_squeezes(node: ir.Node) -> bool:
    """So that the If of a `squeeze` goes even where another axis has a size that depends on the image."""
    steps = {inner.op_type for body in subgraphs_of(node) for inner in body} - {"Constant"}
    return steps == {"Squeeze", "Identity"} and _is_squeeze(node)


def _is_squeeze(node: ir.Node) -> bool:
    test = required(node).producer()
    while test is not None and test.op_type in ("Cast", "Not", "Identity", "Squeeze"):
        test = required(test).producer()
    if test is None or test.op_type != "Equal":
        return False
    return any(size is not None and size.ravel().tolist() == [1] for size in map(constant_of, test.inputs))
