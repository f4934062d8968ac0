"""This module removes the branches that a constant condition never takes, such as those of training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from converters.tensorflow.wiring import GraphDef, NodeDef, node_name, operands, tensor_name
from converters.tensorflow.worker.graph_index import GraphIndex, pruned, rewrite
from converters.tensorflow.worker.inlining import inlined

SWITCHES = ("Switch", "RefSwitch")
IFS = ("If", "StatelessIf")


def without_dead_branches(graph_def: GraphDef, keep: Sequence[str]) -> GraphDef:
    """Repeats until nothing changes, since one branch's result may be another's condition."""
    while True:
        index = GraphIndex(graph_def)
        values = {node.name: index.value(condition_of(node)) for node in index.of_type(*SWITCHES, *IFS)}
        taken = {name: bool(value) for name, value in values.items() if value is not None and value.size == 1}
        if not taken:
            return graph_def
        _bypass_switches(index, {name: taken[name] for name in taken if index.nodes[name].op in SWITCHES})
        for node in index.of_type(*IFS):
            if node.name in taken:
                _call_branch(node, taken[node.name])
        graph_def = inlined(pruned(graph_def, keep), keep)


def condition_of(node: NodeDef) -> str:
    return operands(node)[0 if node.op in IFS else 1]


def _bypass_switches(index: GraphIndex, taken: Mapping[str, bool]) -> None:
    dead_ports = {f"{name}:{int(not side)}" for name, side in taken.items()}
    dead = _dead_nodes(index, dead_ports)
    for node in index.nodes.values():
        if node.name in dead:
            continue
        if node.op == "Merge":
            live = [each for each in operands(node) if each not in dead_ports and node_name(each) not in dead]
            if len(live) == 1:
                rewrite(node, "Identity", live, T=node.attr["T"].type)
        if node.name in taken:
            rewrite(node, "Identity", node.input[:1], T=node.attr["T"].type)
        node.input[:] = [node_name(each) if each.split(":")[0] in taken else each for each in node.input]


def _dead_nodes(index: GraphIndex, dead_ports: set[str]) -> set[str]:
    """As in TensorFlow's executor: one dead input kills a node, but a Merge lives while any input does."""
    dead: set[str] = set()

    def is_dead(reference: str) -> bool:
        return node_name(reference) in dead or tensor_name(reference) in dead_ports

    ordered = index.upstream(index.nodes, lambda node: () if node.op == "NextIteration" else node.input)
    for node in ordered.values():
        if node.op == "Merge":
            entries = [each for each in operands(node) if index.node(each).op != "NextIteration"]
            if all(map(is_dead, entries)):
                dead.add(node.name)
        elif node.op != "NextIteration" and any(map(is_dead, node.input)):
            dead.add(node.name)
    return dead


def _call_branch(node: NodeDef, side: bool) -> None:
    node.attr["f"].CopyFrom(node.attr["then_branch" if side else "else_branch"])
    for key in set(node.attr) - {"f", "Tin", "Tout"}:
        del node.attr[key]
    node.op = "StatefulPartitionedCall"
    del node.input[0]
