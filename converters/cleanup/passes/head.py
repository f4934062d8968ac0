"""This pass appends box decoding to a raw detection head, and says which NMS is to follow it."""

from pkgutil import resolve_name

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import cut_at
from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.passes.pending_nms import PendingNms
from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.graph.editing import Builder
from converters.graph.names import name_of
from converters.graph.operators import WEIGHTED
from converters.heads.columns import TASKS
from converters.heads.detector import Detector, Observations
from converters.heads.nms.node import outputs_of
from converters.heads.picture import Picture
from converters.heads.table import DETECTORS, head_of
from converters.predictor.runner import Arrays
from converters.settings.cleanup import Detection

_LAYERS = (*WEIGHTED, "QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear", "Shape")
"""The starts of the names of the operators at which a walk back from the outputs ends."""


def append_head(state: State) -> None:
    """Leaves the graph with the inputs of NMS as its outputs: boxes, scores, and what the task adds."""
    if not (detection := _detection_of(state)):
        return
    spec = next((spec for spec in state.interface.inputs if spec.layout), None)
    if spec is None:
        raise EngineryError(
            "`detection` needs a picture input, to which it normalises the boxes.",
            "Give the input's `layout` under `inputs`.",
        )
    graph, axes = state.graph, (2, 3) if spec.layout == "nchw" else (1, 2)
    largest, varies = state.interface.shape_at(spec, "max"), any(isinstance(spec.shape[a], str) for a in axes)
    size, task = (largest[axes[0]], largest[axes[1]]), state.settings.task or "detect"
    sample = state.runs[-1].outputs if varies and state.runs else None
    kind: type[Detector] = resolve_name(DETECTORS[detection.head])
    head = kind.read(state.model, detection, size, task, state.interface.card, sample)
    head = head.verify(observe_head(state, head))
    head.refuse_unread(graph.outputs)
    rows = head.table(state.runs[-1].outputs).shape[1]

    def rewrite(_: State) -> Change:
        pixels = (
            _as_floats(next(value for value in graph.inputs if value.name == spec.name)) if varies else None
        )
        graph.outputs[:] = head.append(Picture(Builder(graph, "decode"), size, pixels, axes), rows)
        names = [value.name or "" for value in graph.outputs]

        def decoded(arrays: Arrays) -> Arrays:
            shape = next(run.feeds[spec.name].shape for run in state.runs if run.outputs is arrays)
            return dict(zip(names, head.decode(arrays, (shape[axes[0]], shape[axes[1]]), rows), strict=True))

        what = "decoding and NMS" if head.suppresses else "decoding and a cut at the score"
        return Change(f"appended {what} to the {detection.head} head: {head}", outputs=decoded)

    state.apply("detection", rewrite)
    state.findings.warnings += head.warnings
    if head.classes:
        state.findings.facts["detection_classes"] = head.classes
    boxes, scores, *further = (value.name or "" for value in graph.outputs)
    state.nms = PendingNms(head.rules, boxes, scores, outputs_of(head.rules), tuple(further))
    # The model's own selection is still in the graph, and is proved from the same cut.
    padding = None if head.suppresses else state.interface.padding
    state.refresh(padding=padding and padding.model_copy(update={"outputs": state.nms.outputs, "rows": ()}))
    declare_shapes(state)


def _detection_of(state: State) -> Detection | None:
    """The config's, or for a config that gives only a detector's `task`, the one that the model states."""
    detection, task, card = state.settings.detection, state.settings.task, state.interface.card
    ends_in_nms = state.nms or head_of([name_of(value) for value in state.graph.outputs]).selects
    return detection or (card.detection if card and task in TASKS and not ends_in_nms else None)


def _as_floats(pixels: ir.Value) -> ir.Value:
    """TensorRT lets only a Cast read a uint8 input."""
    casts = (node.outputs[0] for node in pixels.consumers() if node.op_type == "Cast")
    return next(casts, pixels) if pixels.dtype == ir.DataType.UINT8 else pixels


def observe_head(state: State, head: Detector) -> Observations:
    if not state.runs:
        raise EngineryError(
            f"`detection` cannot be checked against a graph that does not run here: {state.unchecked}.",
            "If a plugin is the cause, give it a `twin` under `plugin_ops`. Otherwise remove `detection`.",
        )
    graph = state.graph
    scores = list(head.outputs)[-1]
    needed, last = {value for value in graph.outputs if value.name == scores}, list[ir.Node]()
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs) and not node.op_type.startswith(_LAYERS):
            last.append(node)
            needed.update(value for value in node.inputs if value and node.op_type != "Sigmoid")
    extremes = []
    squashed = [node.outputs[0] for node in last if node.op_type == "Sigmoid"]
    if squashed and head.tries_extremes:
        feeds = state.runs[-1].feeds
        (seen,) = state.observe(squashed, [feeds])
        tail = cut_at(state.model, seen, list(head.outputs))
        extremes = [tail(feeds | {name: np.full_like(seen[name], end) for name in seen}) for end in (0, 1)]
    last_operators = frozenset(node.op_type for node in last)
    selected = [run.outputs for run in state.selection_runs or () if set(head.outputs) <= set(run.outputs)]
    return Observations([run.outputs for run in state.runs[-2:]], extremes, last_operators, selected)
