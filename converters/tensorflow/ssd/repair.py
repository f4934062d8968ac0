"""This module joins an SSD's converted backbone to its new head, and proves the whole against TensorFlow."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Check, Findings, Repair
from converters.frontends.ends import named_copy
from converters.frontends.result import PARITY
from converters.graph.cutting import set_outputs
from converters.graph.editing import Builder
from converters.graph.interface import BATCH
from converters.heads.nms.rules import TOPK_LIMIT, Nms
from converters.predictor.detections import detections_of
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.predictor.runner import Arrays
from converters.progress import report
from converters.tensorflow.canonical import tidy_name
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, LOGITS, SCORES
from converters.tensorflow.ssd.head import decode, detect
from converters.tensorflow.ssd.measuring import SsdFacts

HEAD_CHECK = "SSD head"
BACKBONE_CHECK = "SSD backbone"

_FIX = "The SSD's repair is not faithful to this graph. Set source.repair_ssd to false to export it as it is."
_BORDERLINE_OVERLAPS = 2
_COUNT = DETECTION_OUTPUTS[3]
# The decoder's exponential, and a steep sigmoid, magnify the backbone's rounding.
_TOLERANCE_BEHIND_BACKBONE = 1e-3
# ONNX Runtime's sigmoid is exact to about 1e-7, which leaves the order of far smaller scores to chance.
_LOWEST_RANKED_SCORE = 1e-3

Runs = Sequence[tuple[Arrays, Arrays]]


def finish_ssd(model: ir.Model, facts: SsdFacts, runs: Runs, findings: Findings) -> None:
    """Gives the backbone its head and its outputs. `runs` pairs feeds with the source's results."""
    report("proving the SSD's repair")
    nms = _with_enough_candidates(facts, [expected for _, expected in runs])
    height, width = facts.resizer.size
    findings.repairs.append(_repair(facts, nms))
    findings.facts["ssd"] = {
        "size": [height, width],
        "distorts": facts.distorts,
        "anchors": facts.anchors,
        "columns": facts.columns,
        "has_background": facts.rules.has_background,
        "box_scales": facts.coder.scales.tolist(),
        "score_function": facts.score_function,
        "nms": nms.model_dump(mode="json"),
    }
    if facts.distorts:
        findings.warnings.append(
            f"This SSD was trained on pictures that keep their aspect ratio, and the engine takes "
            f"{height}×{width}. Give the input a `shape` with your camera's aspect ratio."
        )
    findings.require(_check_head(facts, nms, model.opset_imports[""]), _FIX)

    tensors = {value.name: value for value in model.graph.outputs}
    encodings = tensors[ENCODINGS]
    if runs[0][1][ENCODINGS].ndim == 4:
        encodings = Builder(model.graph, ENCODINGS).along("Squeeze", encodings, [2])
    boxes = tensors[BOXES] = decode(model, encodings, facts)
    extra = {name: place for name, place in facts.places.items() if place not in DETECTION_OUTPUTS}
    outputs = [
        named_copy(model.graph, boxes, name, name) if extra[name] == BOXES else tensors[name]
        for name in extra
    ]
    if not extra or len(extra) < len(facts.places):
        outputs[:0] = detect(model, boxes, tensors[SCORES], facts, nms)
    model.graph.outputs[:] = [*outputs, *(tensors[name] for name in (ENCODINGS, BOXES, LOGITS, SCORES))]
    for check in _check_whole(model, nms, runs):
        findings.require(check, _FIX)
    set_outputs(model, outputs)


def _repair(facts: SsdFacts, nms: Nms) -> Repair:
    height, width = facts.resizer.size
    scales = ", ".join(f"{scale:g}" for scale in facts.coder.scales)
    detail = (
        f"Replaced the per-image loops with a float input of {height}×{width} and one "
        f"batched head: {facts.classes} class{'es' if facts.classes > 1 else ''}, {facts.anchors} anchors, "
        f"box scales {scales}, {facts.score_function} scores above {nms.score_threshold:g}, "
        f"IoU {nms.iou_threshold:g}, at most {nms.max_detections} detections."
    )
    if facts.dropped:
        detail += f" Left out: {', '.join(facts.dropped)}."
    return Repair(name="tensorflow_ssd", detail=detail, nodes=tuple(map(tidy_name, facts.cut_at)))


def _check_head(facts: SsdFacts, nms: Nms, opset: int) -> Check:
    """Generated pictures may hold no detection, so the head is also tried alone, on made-up predictions."""
    feeds = {name: facts.crowds[name] for name in (ENCODINGS, SCORES)}
    encodings, scores = (ir.val(name, ir.DataType.FLOAT, [BATCH, *feeds[name].shape[1:]]) for name in feeds)
    graph = ir.Graph([encodings, scores], [], nodes=[], opset_imports={"": opset}, name="head")
    head = ir.Model(graph, ir_version=8)
    head.graph.outputs.extend(detect(head, decode(head, encodings, facts), scores, facts, nms))
    expected = {name: facts.crowds[name] for name in DETECTION_OUTPUTS}
    check = compare(HEAD_CHECK, [(expected, Session(head).run(feeds))], nms=nms)
    # Both sides have the same scores, with no ties, so rounding excuses far less than between two networks.
    contested = check.figures.get("contested_detections", 0)
    if check.status == "not_run" or contested > _BORDERLINE_OVERLAPS:
        detail = check.detail or f"{contested:g} detections are suppressed on one side only"
        return check.model_copy(update={"status": "failed", "detail": detail})
    return check


def _check_whole(model: ir.Model, nms: Nms, runs: Runs) -> list[Check]:
    """Every anchor's predictions; then its box and score, and the detections if the pictures give any."""
    session = Session(model)
    predicted, whole = [], []
    floor = max(nms.score_threshold, _LOWEST_RANKED_SCORE)
    for feeds, source in runs:
        expected, actual = {name: source[name] for name in session.outputs}, session.run(feeds)
        predicted.append(({name: expected.pop(name) for name in (ENCODINGS, LOGITS)}, actual))
        for side in (expected, actual):
            # So that an error counts against 1, not against a tiny best score.
            side[SCORES] = side[SCORES] + 1
            if _COUNT in side:
                ranked = (side["detection_scores"] > floor).sum(1, keepdims=True)
                side[_COUNT] = np.minimum(side[_COUNT], ranked)
        whole.append((expected, actual))
    if not any(np.any(side.get(_COUNT, 0)) for pair in whole for side in pair):
        compared = [name for name in whole[0][0] if name not in DETECTION_OUTPUTS]
        whole = [({name: expected[name] for name in compared}, actual) for expected, actual in whole]
    nms = nms.model_copy(update={"score_threshold": floor})
    return [compare(BACKBONE_CHECK, predicted), compare(PARITY, whole, _TOLERANCE_BEHIND_BACKBONE, nms)]


def _with_enough_candidates(facts: SsdFacts, runs: Sequence[Arrays]) -> Nms:
    """Plain NMS is quick where its first candidates fill the outputs. Takes more if the pictures ask."""
    nms, needed = Nms(**facts.rules.nms), 0
    for expected in runs:
        for found, scores in zip(detections_of(expected), expected[SCORES], strict=True):
            # As many as there are scores that reach that of TensorFlow's last detection.
            reaching = scores[:, int(facts.rules.has_background) :] >= found.scores.min(initial=np.inf)
            needed = max(needed, int(reaching.sum()))
    if needed <= nms.candidate_count(facts.anchors, facts.classes):
        return nms
    return nms.model_copy(update={"candidates": min(1 << needed.bit_length(), TOPK_LIMIT)})
