"""This pass gives Reshape a constant target where only the batch varies.

    Reshape(x, Concat(Shape(x)[0], -1, 4))     →     Reshape(x, [-1, 4420, 4])

TensorRT reports the size behind a -1 as dynamic when the batch is, and DeepStream refuses such an output.
"""

import numpy as np

from converters.cleanup.state import Change, State
from converters.graph.editing import Builder, constant_of, required
from converters.graph.structure import input_dependent, ragged


def settle_reshapes(state: State) -> Change | None:
    if not state.batchable or not state.runs or state.has_other_axes:
        return None
    steady = input_dependent(state.graph) - ragged(state.graph)
    reshapes = [node for node in state.graph if node.op_type == "Reshape" and node.outputs[0] in steady]
    nodes = [node for node in reshapes if (target := constant_of(required(node, 1))) is None or 0 in target]
    shapes = state.observe_shapes((node.outputs[0] for node in nodes), state.batch_feeds(1, 2))
    build, settled = Builder(state.graph, "reshape"), []
    for node in nodes:
        alone, both = map(np.array, shapes[node.outputs[0]])
        if alone.shape == both.shape and alone.size and alone.all() and (alone != both).sum() == 1:
            node.replace_input_with(1, build.at(node).constant(np.where(alone != both, -1, alone)))
            settled.append(node)
    return Change(f"gave {len(settled)} Reshape nodes a constant target", settled) if settled else None
