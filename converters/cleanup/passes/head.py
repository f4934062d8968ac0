"""Appends box decoding to a raw detection head, and says which NMS is to follow it."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import cut_at
from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.passes.pending_nms import PendingNms
from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.evaluate.runtime import Arrays
from converters.heads.decoding import decode, decode_arrays
from converters.heads.layouts import Head, read_head, refuse_unread
from converters.heads.nms.node import Nms
from converters.heads.verification import Evidence, prove_head

_LAYERS = ("Conv", "Gemm", "MatMul", "QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear", "Shape")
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
    height, width = (
        int(size) for size in pictures[0].shape[slice(2, 4) if pictures[0].layout == "nchw" else slice(1, 3)]
    )
    graph = state.graph
    head = read_head(graph.outputs, detection, (height, width), state.model.metadata_props)
    head = prove_head(head, detection, _evidence(state, head))
    refuse_unread(head, graph.outputs)

    def rewrite(_: State) -> Change:
        graph.outputs[:] = decode(graph, head)
        names = [value.name or "" for value in graph.outputs]

        def decoded(arrays: Arrays) -> Arrays:
            return dict(zip(names, decode_arrays(arrays, head), strict=True))

        return Change(f"appended decoding and NMS to the {detection.head} head: {head}", outputs=decoded)

    state.apply("detection", rewrite)
    state.refresh(padding=None)
    if head.mask_weights:
        state.warn("As detection.classes asks, the engine gives boxes without their masks.")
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


def _evidence(state: State, head: Head) -> Evidence:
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
    if not head.anchors and (squashed := [node.outputs[0] for node in last if node.op_type == "Sigmoid"]):
        feeds = state.runs[-1].feeds
        (seen,) = state.observe(squashed, [feeds])
        tail = cut_at(state.model, seen, list(head.outputs))
        extremes = [tail(feeds | {name: np.full_like(seen[name], end) for name in seen}) for end in (0, 1)]
    return Evidence([run.outputs for run in state.runs], extremes, frozenset(node.op_type for node in last))
