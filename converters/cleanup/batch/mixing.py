"""Finds the node at which one image of a batch starts to affect another."""

import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import batch_of, batched_feeds
from converters.cleanup.state import State
from converters.evaluate.runtime import Arrays, CannotRun
from converters.graph.editing import required
from converters.graph.operators import DATA_DEPENDENT
from converters.graph.structure import downstream
from converters.predictor.metrics import relative_error


@dataclass(frozen=True)
class Fault:
    reason: str
    by_design: bool
    """Whether the graph knows its batch at that node. Otherwise an exporter baked one in before it."""


def find_fault(state: State) -> Fault | None:
    """Runs two images alone and together. The fault is where the values first differ, in any order."""
    graph = state.graph
    from_values = downstream(graph, graph.inputs, values_only=True)
    tensors = [value for node in graph for value in node.outputs if value in from_values and value.name]
    pair = batch_of(state.runs, 2)
    try:
        feeds = [*(run.feeds for run in pair), batched_feeds(pair, state.interface)]
        first, second, both = state.observe(tensors, feeds)
    except CannotRun as error:
        return Fault(f"{failing_node(state, error.cause)} cannot run on two images", by_design=False)
    baked = [value for value in tensors if _loses_batch(value, first, both)]
    after_baked = downstream(graph, baked)
    for value in tensors:
        node, name = value.producer(), value.name or ""
        if (
            node
            and isinstance(both[name], np.ndarray)
            and not _same_values(first[name], second[name], both[name], state.tolerance)
        ):
            deed = "loses the batch axis" if value in baked else "mixes the images of a batch"
            return Fault(f"{state.cite(node)} {deed}", by_design=value not in after_baked)
    if baked and (node := baked[0].producer()):
        return Fault(f"{state.cite(node)} loses the batch axis", by_design=False)
    return None


def failing_node(state: State, message: str) -> str:
    """The node that a message of ONNX Runtime's names."""
    named = re.search(r"(?:Name:'|Node \()([^')]*)", message)
    node = next((node for node in state.graph if named and node.name == named[1]), None)
    return state.cite(node) if node else "the graph"


def _loses_batch(value: ir.Value, alone: Arrays, both: Arrays) -> bool:
    node = value.producer()
    assert node is not None
    if node.op_type in DATA_DEPENDENT:
        return True
    if node.op_type not in ("Reshape", "Resize", "Squeeze", "Gather"):
        return False
    one, two = (np.shape(arrays[value.name or ""]) for arrays in (alone, both))
    if node.op_type == "Gather":  # x[0], which authors of batch-1 models write to drop the batch axis
        return required(node, 1).is_initializer() and one == two
    return (1, 2) not in zip(one, two, strict=False)


def _same_values(first: np.ndarray, second: np.ndarray, both: np.ndarray, tolerance: float) -> bool:
    apart = np.concatenate([first.ravel(), second.ravel()])
    if both.size == first.size and np.array_equal(first, second):  # from an input that all images share
        apart = first.ravel()
    return apart.size == both.size and relative_error(np.sort(apart), np.sort(both.ravel())) <= tolerance
