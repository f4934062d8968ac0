"""The MeasureSource stage runs the float model over the validation data, once for all of its builds.

It also reads the ground truth, so that no later stage needs to know a data set's form.
"""

import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Sample, open_samples, split
from converters.data.entry import Part
from converters.data.listing import listing
from converters.data.truth.classes import ModelClasses
from converters.data.truth.reader import GroundTruth, ground_truth
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.fitting import as_stated, fitting_warnings
from converters.evaluate.metrics.scorers import SCORERS, Scorer, Scoring
from converters.evaluate.reference import (
    ARCHIVE,
    SUMMARY,
    Judged,
    ReferenceWriter,
    Summary,
    with_folder_labels,
)
from converters.evaluate.runtime import CannotRun
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.shapes import infer_shapes
from converters.heads.nms.node import find_nms
from converters.precision.statistics.plausibility import raw_pixel_warnings
from converters.predictor.preprocessing import Placement
from converters.predictor.runner import Arrays
from converters.settings.precision import MeasureSettings


def measure_source(clean: Path, settings: MeasureSettings, out: Path, labels: Sequence[str] = ()) -> Findings:
    """`labels` are the model's class names, where they are not those that it states itself."""
    model, interface, findings = infer_shapes(load_graph(clean)), Interface.beside(clean), Findings()
    labels = labels or (interface.card.labels if interface.card else ())
    validation = settings.validation
    data = validation.data if validation else settings.calibration.data
    if data is None:
        raise EngineryError("There is nothing to measure on.", "Set validation.data for this model.")
    part: Part = "val" if validation else "train"
    listed, ids, truth = listing(data, part), _class_ids(model, interface), GroundTruth()
    if validation:
        points = _size(interface, "keypoints", 2) or 0
        truth = ground_truth(validation, listed, interface.task, lambda: ModelClasses.of(ids, labels), points)
    findings.warnings += filter(None, [truth.warning])
    summary = Summary(folders=truth.folders, misfit=truth.misfit)
    with open_samples(data, interface, part, listed) as every, zipfile.ZipFile(out / ARCHIVE, "w") as archive:
        samples = with_folder_labels(every, truth.folders)
        has_classes = interface.task == "classify" and any(each.label is not None for each in samples)
        own_labels = not (truth.read or has_classes)
        if own_labels and any(each.entry for each in every):  # labels would show a wrong `preprocess`
            findings.warnings += raw_pixel_warnings(model, interface)
        is_split = not validation or (listed.form == "plain" and not listed.has_parts)
        if own_labels and settings.calibrates and is_split:
            samples = split(every)[1] or every  # the rest would judge no precision but FP32
        scorer = _scorer(model, interface, own_labels, _by_id(ids, labels), truth.sigmas)
        recorder = _Recorder(ReferenceWriter(archive), scorer, truth.read)
        with suppress(CannotRun):  # each build reports that its checks could not run
            Baseline(model, interface, samples, watcher=recorder, low_cut=True)
            summary = summary.model_copy(update={"scoring": scorer and scorer.scoring})
    if interface.task == "semantic" and recorder.classes and not own_labels:
        _refuse_one_class(recorder.classes)
    if scorer and "map" in scorer.tallies and scorer.scoring.engine_cut is None and not own_labels:
        findings.warnings.append(
            "The model's own NMS has a fixed score cut, so its mAP is taken at that cut."
        )
    summary.write(out / SUMMARY)
    if summary.scoring and (stated := as_stated(interface)):
        with open_samples(data, stated, part, listed) as samples:
            findings.warnings += fitting_warnings(model, stated, samples, out)
    return findings


@dataclass
class _Recorder:
    writer: ReferenceWriter
    scorer: Scorer | None
    read_truth: Callable | None
    classes: set[int] = field(default_factory=set)
    """Those that the class maps have."""

    def wants(self, sample: Sample) -> bool:
        return self.scorer is not None

    def look(self, sample: Sample, outputs: Arrays, placement: Placement) -> Judged | None:
        assert self.scorer
        truth = None
        if not self.scorer.scoring.own_labels:
            read, entry = self.read_truth, sample.entry
            truth = read(entry, placement.photo) if read and entry else sample.label
            if truth is None:
                return None
        scored = self.scorer.score(self.scorer.decode(outputs, placement, truth), truth)
        return Judged(self.scorer.as_truth(scored.shown) if truth is None else truth, scored)

    def keep(self, sample: Sample, outputs: Arrays | None, seen: Judged | None) -> None:
        self.writer.add(sample, outputs, seen)
        if seen and (table := seen.source.tables.get("miou")) is not None:
            self.classes.update(table["class"][np.flatnonzero(table["labelled"])].tolist())


def _scorer(
    model: ir.Model,
    interface: Interface,
    own_labels: bool,
    labels: tuple[str, ...],
    sigmas: tuple[float, ...],
) -> Scorer | None:
    needs_a_picture = interface.task != "classify"
    if interface.task not in SCORERS or (needs_a_picture and not any(x.layout for x in interface.inputs)):
        return None
    found = find_nms(model)
    scoring = Scoring(
        task=interface.task,
        meanings=interface.meanings,
        own_labels=own_labels,
        labels=labels,
        sigmas=sigmas,
        engine_cut=found.nms.score_threshold if found else None,
    )
    return SCORERS[interface.task](scoring)


def _class_ids(model: ir.Model, interface: Interface) -> Sequence[int] | None:
    if found := find_nms(model):
        nms = found.nms
        background = None if nms.background_class is None else nms.background_class + nms.class_offset
        return [at for at in range(nms.class_offset, found.class_count or 0) if at != background] or None
    counts = (_size(interface, meaning, 1) for meaning in ("probabilities", "logits", "class_scores"))
    return range(count) if (count := next(filter(None, counts), None)) else None


def _size(interface: Interface, meaning: str, axis: int) -> int | None:
    """Of the output that has this meaning: its first size above 1 from that axis on, if it is fixed."""
    for output in interface.outputs:
        if interface.meanings.get(output.name) == meaning:
            sizes = output.shape[axis:]
            size = sizes[0] if meaning == "keypoints" else next((each for each in sizes if each != 1), 1)
            return size if isinstance(size, int) else None
    return None


def _by_id(ids: Sequence[int] | None, labels: Sequence[str]) -> tuple[str, ...]:
    """Names that do not fit the model are left out. They are an error only where classes must be matched."""
    try:
        names = ModelClasses.of(ids, labels).names
    except EngineryError:
        return ()
    return tuple(names.get(number, "background") for number in range(max(names, default=-1) + 1))


def _refuse_one_class(classes: set[int]) -> None:
    if len(classes) == 1:
        raise EngineryError(
            f"Every pixel of the class maps is either class {min(classes)} or ignored, so mIoU says nothing.",
            "If white marks the second of two classes, set `validation.ignore: none`.",
        )
