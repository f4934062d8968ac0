"""This pass appends box decoding to a raw detection head, and says which NMS is to follow it."""

from pkgutil import resolve_name

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import cut_at
from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.passes.pending_nms import PendingNms
from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.graph.operators import WEIGHTED
from converters.heads.detector import Detector, Observations
from converters.heads.nms.rules import Nms
from converters.heads.table import DETECTORS
from converters.predictor.runner import Arrays

_LAYERS = (*WEIGHTED, "QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear", "Shape")
"""The starts of the names of the operators at which a walk back from the outputs ends."""


def append_head(state: State) -> None:
    """Leaves the graph with two outputs, the decoded boxes and the scores."""
    if not (detection := state.settings.detection):
        return
    pictures = [spec for spec in state.interface.inputs if spec.layout]
    if not pictures or state.has_other_axes:
        raise EngineryError(
            "`detection` needs a picture input of a fixed size, to which it normalises the boxes.",
            "Give the input's height and width as numbers under `inputs`.",
        )
    shape = pictures[0].shape
    height, width = map(int, shape[2:4] if pictures[0].layout == "nchw" else shape[1:3])
    graph = state.graph
    head: Detector = resolve_name(DETECTORS[detection.head]).read(state.model, detection, (height, width))
    head = head.verify(_observe(state, head))
    head.refuse_unread(graph.outputs)

    def rewrite(_: State) -> Change:
        graph.outputs[:] = head.append(graph)
        names = [value.name or "" for value in graph.outputs]

        def decoded(arrays: Arrays) -> Arrays:
            return dict(zip(names, head.decode(arrays), strict=True))

        return Change(f"appended decoding and NMS to the {detection.head} head: {head}", outputs=decoded)

    state.apply("detection", rewrite)
    state.refresh(padding=None)
    state.findings.warnings += head.warnings
    state.findings.facts["detection_classes"] = head.classes
    nms = Nms(
        score_threshold=detection.score,
        iou_threshold=detection.iou,
        max_detections=detection.max,
        candidates=detection.candidates,
        class_agnostic=detection.class_agnostic,
        background_class=head.background,
        clip="after",
    )
    boxes, scores = (value.name or "" for value in graph.outputs)
    state.nms = PendingNms(nms, boxes, scores)
    declare_shapes(state)


def _observe(state: State, head: Detector) -> Observations:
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
    if squashed := [node.outputs[0] for node in last if node.op_type == "Sigmoid"]:
        feeds = state.runs[-1].feeds
        (seen,) = state.observe(squashed, [feeds])
        tail = cut_at(state.model, seen, list(head.outputs))
        extremes = [tail(feeds | {name: np.full_like(seen[name], end) for name in seen}) for end in (0, 1)]
    last_operators = frozenset(node.op_type for node in last)
    return Observations([run.outputs for run in state.runs], extremes, last_operators)
