"""Appends box decoding to a raw detection head, and says which NMS is to follow it."""

from converters.cleanup.pending_nms import PendingNms
from converters.cleanup.work import Change, Work
from converters.detection.decoding import decode, decode_arrays
from converters.detection.heads import read_head
from converters.detection.nms import Nms
from converters.errors import EngineryError
from converters.runtime import Arrays
from converters.settings.cleanup import Detection


def append_head(work: Work, detection: Detection) -> PendingNms:
    """Leaves the graph with two outputs, the decoded boxes and the scores."""
    pictures = [spec for spec in work.interface.inputs if spec.layout]
    if not pictures or work.has_other_axes:
        raise EngineryError(
            "`detection` needs a picture input of a fixed size, to which it normalises the boxes.",
            "Give the input's height and width as numbers under `inputs`.",
        )
    height, width = (
        int(size) for size in pictures[0].shape[slice(2, 4) if pictures[0].layout == "nchw" else slice(1, 3)]
    )
    graph = work.model.graph
    head = read_head(graph.outputs, detection, (height, width), work.runs[-1].outputs if work.runs else None)
    unused = [value.name or "" for value in graph.outputs if value.name not in head.outputs]

    def rewrite(_: Work) -> Change:
        graph.outputs[:] = decode(graph, head)
        names = [value.name or "" for value in graph.outputs]

        def decoded(arrays: Arrays) -> Arrays:
            return dict(zip(names, decode_arrays(arrays, head), strict=True))

        return Change(f"appended decoding and NMS to the {detection.head} head: {head}", outputs=decoded)

    work.apply("detection", rewrite)
    work.refresh(padding=None)
    if unused:
        work.findings.warnings.append(
            f"`detection` dropped the outputs that it does not read: {', '.join(unused)}."
        )
    work.findings.facts["detection_classes"] = head.classes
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
    return PendingNms(nms, boxes, scores)
