"""This module records inputs, and the graph's outputs for them, for the check on the device."""

from pathlib import Path

import numpy as np

from converters.data.generated import as_fed
from converters.data.recorded import recorded_inputs, with_ranges_of
from converters.evaluate.runtime import CannotRun, Session
from converters.heads.table import head_of
from converters.precision.formats.table import FORMATS
from converters.predictor.agreement import compare_engine
from converters.predictor.detections import with_empty_masks, without_empty_masks
from converters.predictor.outputs import MASKS, Limits, Rows
from converters.predictor.runner import Arrays
from converters.settings.precision import Accuracy
from targets.kit.drawing import with_objects
from targets.kit.script import files
from targets.kit.script.spec import GENERATED, CheckSpec, Run
from targets.kit.specs import engine_interface
from targets.prepared import Prepared
from targets.settings.build import KitSettings

# These tell a broken engine from a sound one on a handful of samples. The budget proper was held on
# the validation data when the precision was planned. FP32's allow for TF32, which keeps ten bits.
_LIMITS = {
    "fp32": Limits(sqnr_db=40, equal_share=0.99, matched_share=0.95, iou=0.9, score=0.01),
    "fp16": Limits(sqnr_db=25, equal_share=0.95, matched_share=0.9, iou=0.8, score=0.03),
    **dict.fromkeys(FORMATS, Limits(sqnr_db=10, equal_share=0.75, matched_share=0.7, iou=0.5, score=0.2)),
}
_SAMPLES = 4
_FEW_SAMPLES_DB, _FEW_SAMPLES_SHARE = 3, 0.1


def record_runs(prepared: Path, settings: KitSettings, kit: Path, for_release: bool = False) -> CheckSpec:
    record = Prepared.read(prepared / "prepared.json")
    interface = engine_interface(prepared)
    head = head_of(interface.output_names, record.nms)
    # One odd sample must neither fail a quantized engine, nor leave a detector with nothing to find.
    selects = head.selects or interface.padding is not None
    # A quantized engine is made for the range of its calibration, which its interface states.
    fed = interface if record.precision in FORMATS else as_fed(interface)
    data, limits = settings.data, limits_for(record.precision, settings.accuracy)
    if for_release and data:
        fed, data = with_ranges_of(data, interface, settings.part), None
        # A budget that is stricter than the default was met on the samples alone.
        limits = Limits(*map(min, limits, _LIMITS[record.precision]))
    count = _SAMPLES if selects or record.precision in FORMATS else 1
    feeds = recorded_inputs(fed, data, count, settings.part)
    reference = next(path for path in (prepared / "reference.onnx", prepared / files.MODEL) if path.exists())
    try:
        session = Session(reference, optimize=reference.name != files.MODEL or record.int8 != "qdq")
        if for_release and selects:
            feeds = with_objects(reference, fed, feeds)
        results, uncompared = [session.run(inputs) for inputs in feeds], None
    except CannotRun as error:
        reason = str(error).replace(str(prepared), "")
        results, uncompared = [{} for _ in feeds], f"there is nothing to compare it with: {reason}"
    all_zeros = not any(array.any() for outputs in results for array in outputs.values())
    if not uncompared and interface.padding and not interface.padding.rows and all_zeros:
        uncompared = "the graph selects nothing from the recorded inputs, so there was nothing to compare"
    if record.nms and "mask_weights" in record.nms.further and not uncompared:
        results = [outputs | {MASKS: without_empty_masks(outputs[MASKS])} for outputs in results]
    (kit / files.RECORDED).mkdir()
    lists = interface.padding.rows if interface.padding and not head.selects else ()
    return CheckSpec(
        runs=[
            Run(_saved(inputs, kit, f"{index}-input"), _saved(outputs, kit, f"{index}-output"))
            for index, (inputs, outputs) in enumerate(zip(feeds, results, strict=True))
        ],
        uncompared=uncompared,
        timed_shapes={spec.name: interface.shape_at(spec, "opt") for spec in interface.inputs},
        batch=interface.batch.opt,
        limits=limits,
        score_threshold=head.score_threshold(results),
        rows=[Rows(rows.outputs, rows.count) for rows in lists],
        inputs="samples of the model's data" if data else GENERATED,
    )


def why_unjudged(check: CheckSpec, kit: Path) -> str | None:
    """Why not even an engine that gave the graph's very outputs would be said to pass."""
    if check.uncompared:
        return check.uncompared
    outputs = [{name: np.load(kit / path) for name, path in run.outputs.items()} for run in check.runs]
    pairs = [(each, with_empty_masks(each)) for each in outputs]
    verdict = compare_engine(pairs, check.limits, check.score_threshold, check.rows)
    return None if verdict.status == "passed" else "the graph finds nothing in generated inputs"


def limits_for(precision: str, accuracy: Accuracy) -> Limits:
    """The budget's own limits replace the defaults, with an allowance for there being few samples.

    A budget is written for the low precisions, so it only ever tightens FP32's.
    """
    limits = _LIMITS[precision]
    if accuracy.sqnr_db is not None:
        limits = limits._replace(sqnr_db=accuracy.sqnr_db - _FEW_SAMPLES_DB)
    if accuracy.agreement is not None:
        limits = limits._replace(equal_share=round(accuracy.agreement - _FEW_SAMPLES_SHARE, 6))
    if accuracy.matched_detections is not None:
        limits = limits._replace(matched_share=round(accuracy.matched_detections - _FEW_SAMPLES_SHARE, 6))
    if precision == "fp32":
        return _LIMITS["fp32"]._replace(sqnr_db=max(limits.sqnr_db, _LIMITS["fp32"].sqnr_db))
    return limits


def _saved(arrays: Arrays, kit: Path, stem: str) -> dict[str, str]:
    """Files are numbered, because a tensor's name may hold anything."""
    paths = {name: f"{files.RECORDED}/{stem}-{index}.npy" for index, name in enumerate(arrays)}
    for name, path in paths.items():
        np.save(kit / path, np.require(arrays[name], requirements="C"), allow_pickle=False)
    return paths
