"""This module finds the node at which one image of a batch starts to affect another.

`find_fault` goes by results. They may never show mixing that only some pictures set off, such as
`x / max(x.max(), 20)` or `if x.mean() > 5`, so `across_images` and `decides` go by structure.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import batch_of, batched_feeds
from converters.cleanup.state import State
from converters.errors import Unsupported
from converters.evaluate.rounding import MARGIN, rounded_otherwise
from converters.evaluate.runtime import CannotRun, Session
from converters.graph.cutting import with_outputs
from converters.graph.editing import integers, required
from converters.graph.operators import DATA_DEPENDENT, REDUCTIONS, SOFTMAXES, axes_of, op
from converters.graph.shapes import Dims, fixed_sizes, infer_shapes
from converters.graph.structure import downstream, input_dependent, stops_on
from converters.heads.nms.suppression import is_nms_loop
from converters.predictor.metrics import relative_error
from converters.predictor.runner import Arrays

DECIDES = "decides by the image's values, once for the whole batch"
_TRIALS = 4
_PICKS = {"Gather", "Slice"}
_ALONG_AXES = REDUCTIONS | SOFTMAXES | _PICKS | {"ArgMax", "ArgMin", "CumSum", "TopK", "LpNormalization"}


class MixesByDesign(Unsupported):
    """The graph's own meaning at a larger batch is to mix images, which is not ours to change."""


def decides(node: ir.Node, from_values: set[ir.Value]) -> bool:
    """Whether the node is an If or a Loop whose course depends on these tensors."""
    if node.op_type == "Loop":
        return not is_nms_loop(node) and stops_on(node, from_values)
    return node.op_type == "If" and required(node) in from_values


def across_images(state: State) -> ir.Node | None:
    """The first node that works along an axis which grows with the batch, in a graph that runs on two."""
    if _ALONG_AXES.isdisjoint(map(op, state.graph)):
        return None
    measured = state.fork()
    graph = infer_shapes(measured.model).graph
    from_values = input_dependent(graph)
    nodes = [node for node in graph if op(node) in _ALONG_AXES and required(node) in from_values]
    ends = {node: (required(node), node.outputs[0]) for node in nodes if _may_grow(node)}
    feeds = [batched_feeds([state.runs[0]] * count, state.interface) for count in (1, 2)]
    shapes = measured.observe_shapes((value for pair in ends.values() for value in pair), feeds)
    for node, (read, given) in ends.items():
        mixes = _mixes(node, shapes[read], shapes[given])
        if mixes and not downstream(graph, node.outputs, values_only=True).isdisjoint(graph.outputs):
            return node
    return None


def _mixes(node: ir.Node, read: list[Dims], given: list[Dims]) -> bool:
    """From the shapes that the node reads and gives, for one image and for two."""
    one, two = read
    if len(one) != len(two) or all(one[axis] == two[axis] for axis in _axes(node, len(one))):
        return False
    # A pick along such an axis is sound if it takes from all of it, so that its result grows too.
    return node.op_type not in _PICKS or 0 < math.prod(given[0]) == math.prod(given[1])


def _may_grow(node: ir.Node) -> bool:
    sizes = fixed_sizes(required(node))
    return required(node).shape is None or any(sizes[axis] is None for axis in _axes(node, len(sizes)))


def _axes(node: ir.Node, rank: int) -> Sequence[int]:
    if node.op_type == "Slice":
        return integers(node, "axes", 3) or range(rank)
    assert node.graph is not None
    try:
        return axes_of(node, rank, node.graph.opset_imports[""])
    except Unsupported:
        return ()


def find_fault(state: State, otherwise: str) -> Unsupported:
    """Runs two images alone and together. The fault is where the values first differ, in any order."""
    graph = state.graph
    from_values = input_dependent(graph)
    makers = {value: node for node in graph for value in node.outputs if value in from_values and value.name}
    try:
        feeds = [*(run.feeds for run in batch_of(state.runs, 2)), *state.batch_feeds(2)]
        first, second, both = state.observe(list(makers), feeds)
    except CannotRun as error:
        return Unsupported(f"{failing_node(state, error.cause)} cannot run on two images")
    baked = [value for value, node in makers.items() if _loses_batch(node, first, both)]
    rounding = cache(partial(_rounding, state.model, feeds[-1], both))
    for value, node in makers.items():
        name = value.name or ""
        gap = _gap(first[name], second[name], both[name])
        if not (gap <= state.tolerance or gap <= MARGIN * rounding().get(name, 0)):
            # Unless an exporter baked a batch in ahead of this node, the graph knows its batch here.
            kind = Unsupported if value in downstream(graph, baked) else MixesByDesign
            deed = "loses the batch axis" if value in baked else "mixes the images of a batch"
            return kind(f"{state.cite(node)} {deed}")
    return Unsupported(f"{state.cite(makers[baked[0]])} loses the batch axis" if baked else otherwise)


def failing_node(state: State, message: str) -> str:
    """The node that a message of ONNX Runtime's names."""
    named = re.search(r"(?:Name:'|Node \()([^')]*)", message)
    node = next((node for node in state.graph if named and node.name == named[1]), None)
    return state.cite(node) if node else "the graph"


def _loses_batch(node: ir.Node, alone: Arrays, both: Arrays) -> bool:
    if node.op_type in DATA_DEPENDENT:
        return True
    if node.op_type not in ("Reshape", "Resize", "Squeeze", "Gather"):
        return False
    one, two = (np.shape(arrays[node.outputs[0].name or ""]) for arrays in (alone, both))
    if node.op_type == "Gather":  # x[0], which authors of batch-1 models write to drop the batch axis
        return required(node, 1).is_initializer() and one == two
    return (1, 2) not in zip(one, two, strict=False)


def _gap(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> float:
    if not isinstance(both, np.ndarray):  # a list of tensors
        return 0
    apart = np.concatenate([first.ravel(), second.ravel()])
    if both.size == first.size and np.array_equal(first, second):  # from an input that all images share
        apart = first.ravel()
    return _error_in_any_order(apart, both) if apart.size == both.size else math.inf


def _error_in_any_order(one: np.ndarray, other: np.ndarray) -> float:
    return relative_error(np.sort(one, axis=None), np.sort(other, axis=None))


def _rounding(model: ir.Model, feeds: Arrays, seen: Arrays) -> dict[str, float]:
    """How far rounding alone moves each of these tensors, such as a Sigmoid's result that is all near 0."""
    moves = {name: 0.0 for name, array in seen.items() if isinstance(array, np.ndarray)}
    with suppress(CannotRun):
        session = Session(rounded_otherwise(with_outputs(model, moves)), optimize=False)
        for _ in range(_TRIALS):
            for name, array in session.run(feeds).items():
                if array.size == seen[name].size:
                    moves[name] = max(moves[name], _error_in_any_order(seen[name], array))
    return moves
