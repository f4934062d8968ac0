"""This module gives a torchvision detector its head, and proves the whole against the model's forward()."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Check, Findings, Repair
from converters.frontends.ends import refresh_shapes
from converters.frontends.inputs import InputPlan
from converters.frontends.result import PARITY
from converters.graph.interface import BATCH, Input
from converters.heads.nms.rules import Nms
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.predictor.runner import Arrays
from converters.progress import report
from converters.pytorch.detection.head import append_head, nms_of
from converters.pytorch.detection.messages import Detector, Reference

# The decoder's exponential, and a second stage, magnify the backbone's rounding.
_TOLERANCE = 1e-3
_MATCHED_SHARE = 0.97
_FIX = (
    "The export does not find what the detector's own forward() does. Enginery follows torchvision's "
    "post-processing, so look for a subclass or a hook that changes it."
)


def finish_detector(
    model: ir.Model,
    detector: Detector,
    reference: Reference,
    plan: InputPlan,
    outputs: Sequence[str] | None,
    findings: Findings,
) -> InputPlan:
    """Returns the plan with a dynamic batch, which the head has even if the config asks for one picture."""
    if outputs and set(outputs) != set(DETECTION_OUTPUTS):
        raise EngineryError(
            f"outputs: a torchvision detector gives {', '.join(DETECTION_OUTPUTS)}, and only all of them.",
            "Remove the key. To end a factory's network at a module, set source.exporter: trace.",
        )
    plan = replace(plan, native=(_batched(plan.native[0]),), engine=(_batched(plan.engine[0]),))
    report("proving the detector's head")
    checked = model.clone()
    for graph, rules in ((model, detector), (checked, reference.detector)):
        append_head(graph, rules)
        refresh_shapes(graph, plan.native)
    expected = dict(zip(DETECTION_OUTPUTS, reference.detections, strict=True))
    actual = Session(checked).run({plan.native[0].name: reference.pictures})
    check = _parity(expected, actual, nms_of(reference.detector))
    if check.status == "not_run":
        raise EngineryError(
            "The detector finds nothing even with no score threshold, so its export cannot be checked.",
            "Look for NaN or infinity in its weights, as after a training that diverged.",
        )
    findings.require(check, _FIX)
    findings.repairs.append(Repair(name="torchvision_detector", detail=_described(detector)))
    return plan


def _parity(expected: Arrays, actual: Arrays, nms: Nms) -> Check:
    """Rounding can swap a proposal, or a level's last candidate, and so a few detections of one picture.

    A fault would show in the other picture too, or in many more of them.
    """

    def on(pictures: slice) -> Check:
        sides = [{name: side[name][pictures] for name in expected} for side in (expected, actual)]
        return compare(PARITY, [(sides[0], sides[1])], _TOLERANCE, nms)

    check = on(slice(None))
    found = max(side["num_detections"].sum() for side in (expected, actual))
    is_close = check.figures.get("matched_detections", 0) >= _MATCHED_SHARE * found
    if (
        check.status == "failed"
        and is_close
        and any(on(slice(at, at + 1)).status == "passed" for at in (0, 1))
    ):
        return check.model_copy(update={"status": "passed"})
    return check


def _batched(spec: Input) -> Input:
    return spec.model_copy(update={"shape": (BATCH, *spec.shape[1:])})


def _described(detector: Detector) -> str:
    proposals = f", at most {detector.second.proposals} proposals" if detector.second else ""
    return (
        f"Replaced {detector.kind}'s per-image loops with one batched head: {detector.classes} class ids, "
        f"{len(detector.anchors)} anchors{proposals}, scores above {detector.score_threshold:g}, "
        f"IoU {detector.iou_threshold:g}, at most {detector.detections} detections."
    )
