"""Gives Reshape a constant target where only the batch varies.

    Reshape(x, Concat(Shape(x)[0], -1, 4))     →     Reshape(x, [-1, 4420, 4])

TensorRT reports the size behind a -1 as dynamic when the batch is, and DeepStream refuses such an output.
"""

from converters.cleanup.runs import batch_of, batched_feeds
from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, constant_of, required
from converters.graph.structure import downstream, ragged


def settle_reshapes(state: State) -> Change | None:
    if not state.batchable or not state.runs or state.has_other_axes:
        return None
    graph = state.graph
    steady = downstream(graph, graph.inputs, values_only=True) - ragged(graph)
    reshapes = [node for node in graph if node.op_type == "Reshape" and node.outputs[0] in steady]
    nodes = [node for node in reshapes if (target := constant_of(required(node, 1))) is None or 0 in target]
    if not nodes:
        return None
    measured = state.fork()
    build = Builder(measured.graph, "measure")
    twins = {node.name: node for node in measured.graph}
    sizes = [build.op("Shape", twins[node.name].outputs[0]) for node in nodes]
    feeds = (batched_feeds(batch_of(state.runs, count), state.interface) for count in (1, 2))
    one, two = measured.observe(sizes, feeds)

    build, settled = Builder(graph, "reshape"), []
    for node, size in zip(nodes, sizes, strict=True):
        alone, both = one[size.name or ""], two[size.name or ""]
        if alone.shape == both.shape and alone.size and alone.all() and (alone != both).sum() == 1:
            alone[alone != both] = -1
            node.replace_input_with(1, build.at(node).constant(alone))
            settled.append(node)
    return Change(f"gave {len(settled)} Reshape nodes a constant target", settled) if settled else None
