"""This pass unrolls loops whose count is known, or at least states it.

TensorRT gives the scan output of a loop with no trip count a length of 1024, whatever the loop does, and
calibration sees no tensor inside a loop.
"""

import onnx_ir as ir

from converters.cleanup.state import Change, State
from converters.graph.cutting import replace_node
from converters.graph.editing import Builder, constant_of, input_of, required, set_input, splice
from converters.graph.shapes import forget_shapes
from converters.graph.structure import input_dependent, stops_on, subgraph_of

_MOST_UNROLLED_NODES = 4000


def unroll_loops(state: State) -> Change | None:
    unrolled: list[ir.Node] = []
    counted: list[ir.Node] = []
    while counts := _counts(state, counted):  # a body may hold the next loop
        build = Builder(state.graph, "loop")
        for node, count in counts.items():
            if count * len(subgraph_of(node)) <= _MOST_UNROLLED_NODES:
                _unroll(build.at(node), node, count)
                unrolled.append(node)
            else:
                set_input(node, 0, build.at(node).constant(count))
                set_input(node, 1, None)
                counted.append(node)
        forget_shapes(state.model)
    if not unrolled and not counted:
        return None
    return Change(f"unrolled {len(unrolled)} loops, and gave {len(counted)} a trip count", unrolled + counted)


def _counts(state: State, settled: list[ir.Node]) -> dict[ir.Node, int]:
    """Counts the rounds of each loop whose count no input's values can change, at every size."""
    loops = [node for node in state.graph if node.op_type == "Loop" and node not in settled]
    from_values = input_dependent(state.graph) if loops else set()
    loops = [node for node in loops if not _has_count(node) and not stops_on(node, from_values)]
    if not loops or not state.runs:
        return {}
    counting = state.fork()
    build = Builder(counting.graph, "rounds")
    turns = {node: _scan_turns(build, counting.graph.node(node.name or "")) for node in loops}
    counts = counting.invariants(list(turns.values()), len)
    return {node: counts[value] for node, value in turns.items() if counts.get(value)}


def _has_count(node: ir.Node) -> bool:
    """Whether the loop is too long to unroll, and its trip count alone ends it."""
    count = constant_of(input_of(node, 0))
    too_long = count is not None and count.item() * len(subgraph_of(node)) > _MOST_UNROLLED_NODES
    return too_long and input_of(node, 1) is None


def _scan_turns(build: Builder, node: ir.Node) -> ir.Value:
    """Gives the loop one more scan output, with an entry for each round."""
    body = subgraph_of(node)
    turn = Builder(body, "rounds", opset=build.opset, taken=build.taken).op("Identity", body.inputs[0])
    turn.type = ir.TensorType(ir.DataType.INT64)
    body.outputs.append(turn)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = build.name("turns")
    return node.outputs[-1]


def _unroll(build: Builder, node: ir.Node, count: int) -> None:
    body = subgraph_of(node)
    carried = [required(node, index) for index in range(2, len(node.inputs))]
    rounds = []
    for turn in range(count):
        step = build.at(node, f"{node.name}/{turn}")
        _, *results = splice(step, body, [step.constant(turn), step.constant(True), *carried])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        rounds.append([step.along("Unsqueeze", value, [0]) for value in scanned])
    # Before opset 14, Identity takes no sequence.
    results = [
        value if isinstance(value.type, ir.SequenceType) and count else build.op("Identity", value)
        for value in carried
    ]
    results += [build.op("Concat", *parts, axis=0) for parts in zip(*rounds, strict=True)]
    replace_node(node, results)
