"""Joins an SSD's converted backbone to its new head, and proves the whole against TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from converters.evaluate.compare import compare
from converters.evaluate.runtime import Arrays, Session
from converters.findings import Check, Findings
from converters.frontends.inputs import InputPlan, plan_inputs
from converters.frontends.result import PARITY
from converters.graph.editing import Builder
from converters.graph.interface import BATCH, DETECTION_OUTPUTS, Tensor
from converters.heads.matching import detections_of
from converters.heads.nms.rules import TOPK_LIMIT
from converters.progress import report
from converters.settings.preprocess import Preprocess
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, LOGITS, SCORES
from converters.tensorflow.ssd.head import SsdFacts, decode, detect

HEAD_CHECK = "SSD head"
BACKBONE_CHECK = "SSD backbone"

_FIX = "The SSD's repair is not faithful to this graph. Set source.repair_ssd to false to export it as it is."
_BORDERLINE_OVERLAPS = 2
_COUNT = DETECTION_OUTPUTS[3]
# The decoder's exponential, and a steep sigmoid, magnify the backbone's rounding.
_TOLERANCE_BEHIND_BACKBONE = 1e-3
# ONNX Runtime's sigmoid is exact to about 1e-7, which leaves the order of far smaller scores to chance.
_LOWEST_RANKED_SCORE = 1e-3


def plan_pixels(name: str, shape: Sequence[int], settings: ExportSettings) -> InputPlan:
    """The repaired input: NCHW unless the config says otherwise, and pixels as they are. `shape` is HWC."""
    asked = settings.inputs.get(name, InputSettings())
    inputs = {name: asked.model_copy(update={"layout": asked.layout or "nchw", "range": None})}
    image = Tensor(name=name, dtype="float32", shape=(BATCH, *shape))
    plan = plan_inputs([image], settings.model_copy(update={"inputs": inputs}), "nhwc")
    pixels = Preprocess(color="gray" if shape[2] == 1 else "rgb")
    return replace(plan, engine=(plan.engine[0].model_copy(update={"preprocess": pixels}),))


def finish_ssd(
    model: ir.Model,
    facts: SsdFacts,
    anchors: Arrays,
    crowds: Arrays,
    runs: Sequence[tuple[Arrays, Arrays]],
    findings: Findings,
) -> None:
    """Gives the backbone its head and its outputs. `crowds` and `runs` are the source's evidence."""
    report("proving the SSD's repair")
    facts = _with_enough_candidates(facts, [expected for _, expected in runs])
    findings.repairs.append(facts.repair())
    findings.facts["ssd"] = facts.model_dump(mode="json", exclude={"cut_at", "places", "dropped"})
    if facts.distorts:
        findings.warnings.append(
            f"This SSD was trained on pictures that keep their aspect ratio, and the engine takes "
            f"{facts.size[0]}×{facts.size[1]}. Give the input a `shape` with your camera's aspect ratio."
        )
    findings.require(_check_head(facts, anchors, crowds, model.opset_imports[""]), _FIX)

    tensors = {value.name: value for value in model.graph.outputs}
    encodings = tensors[ENCODINGS]
    if runs[0][1][ENCODINGS].ndim == 4:
        encodings = Builder(model.graph, ENCODINGS).along("Squeeze", encodings, [2])
    boxes = tensors[BOXES] = decode(model, encodings, anchors, facts)
    extra = {name: place for name, place in facts.places.items() if place not in DETECTION_OUTPUTS}
    outputs = [
        _copy(model, boxes, name) if place == BOXES else tensors[name] for name, place in extra.items()
    ]
    if not extra or len(extra) < len(facts.places):
        outputs[:0] = detect(model, boxes, tensors[SCORES], facts)
    model.graph.outputs[:] = [*outputs, *(tensors[name] for name in (ENCODINGS, BOXES, LOGITS, SCORES))]
    for check in _check_whole(model, facts, runs):
        findings.require(check, _FIX)
    model.graph.outputs[:] = outputs
    common.RemoveUnusedNodesPass()(model)


def _copy(model: ir.Model, value: ir.Value, name: str) -> ir.Value:
    node = ir.node(
        "Identity", [value], outputs=[ir.Value(name=name, type=value.type, shape=value.shape)], name=name
    )
    model.graph.append(node)
    return node.outputs[0]


def _check_head(facts: SsdFacts, anchors: Arrays, crowds: Arrays, opset: int) -> Check:
    """Generated pictures may hold no detection, so the head is also tried alone, on made-up predictions."""
    feeds = {name: crowds[name] for name in (ENCODINGS, SCORES)}
    encodings, scores = (ir.val(name, ir.DataType.FLOAT, [BATCH, *feeds[name].shape[1:]]) for name in feeds)
    head = ir.Model(
        ir.Graph([encodings, scores], [], nodes=[], opset_imports={"": opset}, name="head"), ir_version=8
    )
    head.graph.outputs.extend(detect(head, decode(head, encodings, anchors, facts), scores, facts))
    expected = {name: crowds[name] for name in DETECTION_OUTPUTS}
    check = compare(HEAD_CHECK, [(expected, Session(head).run(feeds))], nms=facts.nms)
    # Both sides have the same scores, with no ties, so rounding excuses far less than between two networks.
    contested = check.figures.get("contested_detections", 0)
    if check.status == "not_run" or contested > _BORDERLINE_OVERLAPS:
        detail = check.detail or f"{contested:g} detections are suppressed on one side only"
        return check.model_copy(update={"status": "failed", "detail": detail})
    return check


def _check_whole(model: ir.Model, facts: SsdFacts, runs: Sequence[tuple[Arrays, Arrays]]) -> list[Check]:
    """Every anchor's predictions; then its box and score, and the detections if the pictures give any."""
    session = Session(model)
    predicted, whole = [], []
    floor = max(facts.nms.score_threshold, _LOWEST_RANKED_SCORE)
    for feeds, source in runs:
        expected, actual = {name: source[name] for name in session.outputs}, session.run(feeds)
        predicted.append(({name: expected.pop(name) for name in (ENCODINGS, LOGITS)}, actual))
        for side in (expected, actual):
            side[SCORES] = (
                side[SCORES] + 1
            )  # so that an error counts against 1, not against a tiny best score
            if _COUNT in side:
                side[_COUNT] = np.minimum(
                    side[_COUNT], (side["detection_scores"] > floor).sum(1, keepdims=True)
                )
        whole.append((expected, actual))
    if not any(np.any(side.get(_COUNT, 0)) for pair in whole for side in pair):
        whole = [
            ({name: one[name] for name in one if name not in DETECTION_OUTPUTS}, other)
            for one, other in whole
        ]
    nms = facts.nms.model_copy(update={"score_threshold": floor})
    return [compare(BACKBONE_CHECK, predicted), compare(PARITY, whole, _TOLERANCE_BEHIND_BACKBONE, nms)]


def _with_enough_candidates(facts: SsdFacts, runs: Sequence[Mapping[str, np.ndarray]]) -> SsdFacts:
    """Plain NMS is quick where its first candidates fill the outputs. Takes more if the pictures ask."""
    needed = max(_candidates_needed(facts, expected) for expected in runs)
    if needed <= facts.nms.candidate_count(facts.anchors, facts.classes):
        return facts
    candidates = min(1 << needed.bit_length(), TOPK_LIMIT)
    return facts.model_copy(update={"nms": facts.nms.model_copy(update={"candidates": candidates})})


def _ranks(facts: SsdFacts, expected: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """For each of TensorFlow's detections, how many of its picture's scores are at least as high."""
    ranks = []
    for found, scores in zip(detections_of(expected), expected[SCORES], strict=True):
        ordered = np.sort(scores[:, int(facts.has_background) :], axis=None)
        ranks.append(ordered.size - np.searchsorted(ordered, found.scores))
    return ranks


def _candidates_needed(facts: SsdFacts, expected: Mapping[str, np.ndarray]) -> int:
    return max(int(ranks.max(initial=0)) for ranks in _ranks(facts, expected))
