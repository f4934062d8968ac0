"""These passes refuse a model that computes NaN or infinity where it should give numbers."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import sample_feeds
from converters.cleanup.state import State
from converters.errors import EngineryError
from converters.evaluate.runtime import CannotRun
from converters.graph.editing import constant_of
from converters.graph.interface import Interface
from converters.graph.names import label, results_of
from converters.graph.operators import QDQ, RECURRENT, SHAPE_ONLY, WEIGHTED
from converters.graph.shapes import infer_shapes, is_float
from converters.graph.structure import breadth_first, reads
from converters.predictor.runner import Arrays

_LAYERS = WEIGHTED | RECURRENT | {"PRelu"}
_ARITHMETIC = _LAYERS | QDQ | {"Add", "Sub", "Mul", "Div", "Einsum", "Gather"}
_MOVES = frozenset({"Cast", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat"})
# A logarithm or a root of the input is NaN on the default range of -1..1, with no fault in the model.
_OTHER_RANGES = ((0.01, 1.0), (1.0, 255.0))


def check_weights(state: State) -> None:
    refuse_broken_weights(state.model)


def refuse_broken_weights(model: ir.Model) -> None:
    """A ReLU, an ArgMax or a threshold would hide their NaN from every check of the outputs."""
    for value, array in _float_constants(model):
        # The extremes carry any NaN, and need no copy of the weights.
        extremes = np.array([array.min(), array.max()], np.float64)
        if np.isfinite(extremes).all():
            continue
        is_nan = np.isnan(extremes).any()
        for node, index in _uses(value):
            # Infinity is at home in a mask or a bias, and NaN in the filler of a Where.
            computes = node.op_type in _ARITHMETIC or node.op_type.endswith("Normalization")
            if (is_nan and computes) or (node.op_type in _LAYERS and index < 2):
                raise EngineryError(
                    f"The weights '{value.name}' hold {'NaN' if is_nan else 'infinity'}, so the "
                    f"{node.op_type} node '{label(node)}' gives no numbers.",
                    "The training run diverged, or the weights overflowed when they were saved: use an "
                    "earlier checkpoint, in float32.",
                )


def check_results(state: State) -> None:
    """Raises if a result is NaN, or infinite throughout, on every generated input that the model may take."""
    if not state.runs:
        return
    if not all(map(is_float, state.graph.outputs)):
        state = state.fork()
        infer_shapes(state.model)
    results = _float_results(state.graph)
    fills_with_nan = any(np.isnan(array.min()) for _, array in _float_constants(state.model))

    def broken_in(runs: Iterable[Arrays]) -> set[str]:
        each = ({name for name in run if _is_broken(run[name], fills_with_nan)} for run in runs)
        return set.intersection(*each)

    try:
        if all(value.is_graph_output() for value in results):
            broken = broken_in(run.outputs for run in state.runs)
        else:
            broken = broken_in(state.observe(results))
        for interface in _with_other_ranges(state.interface):
            if broken:
                broken &= broken_in(state.observe(results, sample_feeds(interface, state.batch_axes)))
    except CannotRun:  # a NaN that decides a size; the comparisons report a graph that does not run
        return
    if broken:
        raise EngineryError(
            f"The model's result '{min(broken)}' is NaN or infinite for every generated input"
            f"{_origin(state, min(broken))}.",
            "Check the checkpoint and `preprocess`. If the model is defined only for some input values, "
            "state them as that input's `range` under `inputs`.",
        )


def _is_broken(values: np.ndarray, fills_with_nan: bool) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or not values.size:
        return False
    return not np.isfinite(values).any() or (not fills_with_nan and bool(np.isnan(values).any()))


def _float_constants(model: ir.Model) -> Iterator[tuple[ir.Value, np.ndarray]]:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    for value in values:
        array = constant_of(value)
        if array is not None and array.size and "float" in array.dtype.name:
            yield value, array


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for node, index in value.uses():
        yield from _uses(node.outputs[0]) if node.op_type in _MOVES else [(node, index)]


def _float_results(graph: ir.Graph) -> list[ir.Value]:
    """The float outputs, and the floats from which the others, such as classes and masks, are made."""

    def sources(value: ir.Value) -> Iterable[ir.Value]:
        node = None if is_float(value) else value.producer()
        if node is None or node.graph is not graph or node.op_type in SHAPE_ONLY | {"IsNaN", "IsInf"}:
            return ()
        return (source for source in reads(node) if constant_of(source) is None)

    found = set(breadth_first(graph.outputs, sources))
    return [value for value in results_of(graph) if value in found and is_float(value)]


def _with_other_ranges(interface: Interface) -> Iterator[Interface]:
    """For the float inputs whose values the config leaves open."""
    unstated = [s for s in interface.inputs if s.dtype.startswith("float") and not (s.range or s.preprocess)]
    for span in _OTHER_RANGES if unstated else ():
        inputs = (s.model_copy(update={"range": span}) if s in unstated else s for s in interface.inputs)
        yield interface.model_copy(update={"inputs": tuple(inputs)})


def _origin(state: State, name: str) -> str:
    """The node at which the fault begins, found by following it upstream."""
    made = {value.name: value for node in state.graph for value in node.outputs}
    sources: Sequence[ir.Value] = [made[name]] if name in made else []
    feeds = state.runs[0].feeds
    try:
        (seen,) = state.observe([value for value in made.values() if value.name], [feeds])
    except CannotRun:
        return ""
    culprit = None
    while sources and (culprit := sources[0].producer()):
        sources = [v for v in reads(culprit) if _is_broken(seen.get(v.name or "", np.empty(0)), False)]
    return f", from the {state.cite(culprit)} on" if culprit else ""
