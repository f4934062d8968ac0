"""This module exports a torchvision detector's layers, and runs the original. It keeps to Python 3.8."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from converters.errors import EngineryError
from converters.pytorch.calling import Flat
from converters.pytorch.detection.layers import OneStage, TwoStages
from converters.pytorch.detection.messages import POOLED, Detector, Reference
from converters.pytorch.detection.reading import further_outputs, kind_of, read_detector
from converters.pytorch.exporters import Job
from converters.pytorch.factory import explained
from converters.pytorch.messages import Model, Plan

_ENOUGH_DETECTIONS = 10


class Split(NamedTuple):
    """This is a detector in two parts: the layers to export, and the description of the rest."""

    job: Job
    detector: Detector
    reference: Reference
    warnings: list[str]


def needs_head(network: Any, source: Model) -> bool:
    """Whether it is one of torchvision's detectors. `exporter: trace` asks for the user's code as it runs."""
    return bool(kind_of(network)) and (source.format == "family" or source.exporter != "trace")


def split_detector(network: Any, source: Model, inputs: list[str], plan: Plan, folder: Path) -> Split:
    for branch in ("mask", "keypoint"):
        if getattr(getattr(network, "roi_heads", None), f"{branch}_predictor", None) is not None:
            raise further_outputs(branch)
    pictures = _pictures(plan, inputs)
    height, width = pictures.shape[2:]
    if source.format == "family" and not {"min_size", "max_size"} & set(source.args):
        # No code of the user's chose a size, so the one in the config is the one to work at.
        network.transform.min_size, network.transform.max_size = (min(height, width),), max(height, width)
    try:
        layers = (TwoStages if hasattr(network, "rpn") else OneStage)(network, pictures[0])
        detector = read_detector(network, layers, pictures[0])
        reference = _reference(network, detector, pictures)
    except EngineryError:
        raise
    except Exception as error:
        raise EngineryError(
            f"The detector fails on pictures of {list(pictures.shape[1:])}: {explained(error)}",
            "Check `shape` under `inputs`. Its parts must be called, and answer, as torchvision's own do.",
        ) from error
    warnings = []
    if layers.resizes:
        warnings.append(
            f"The detector resizes its input from {height}×{width} to {layers.size[0]}×{layers.size[1]}, so "
            "the engine does too. An input of that size spares the work, and loses no detail."
        )
    example, dynamic = [pictures], [{0: "batch"}]
    if detector.second:
        inputs = [*inputs, POOLED]
        example.append(torch.zeros(3, detector.second.maps[0][0], *detector.second.bins))
        dynamic.append({0: "regions"})
    job = Job(Flat(layers, inputs, None).eval(), tuple(example), dynamic, folder)
    return Split(job, detector, reference, warnings)


def _pictures(plan: Plan, inputs: list[str]) -> Any:
    """Two generated pictures in 0..1, whatever range the engine's input is to have."""
    if len(inputs) > 1 or plan.example[0].ndim != 4 or any(axis for axis in plan.dynamic[0]):
        raise EngineryError(
            "A torchvision detector takes one picture, whose fixed size decides its anchors.",
            "Give one input, with numbers for its channels, height and width: {shape: [3, 480, 640]}.",
        )
    pictures = np.concatenate([feeds[0][:1] for feeds in plan.feeds[:2]]).astype(np.float32)
    return torch.from_numpy((pictures - pictures.min()) / max(np.ptp(pictures), 1e-6))


def _reference(network: Any, detector: Detector, pictures: Any) -> Reference:
    """Trained models see little in generated pictures. Then the score thresholds go, on both sides."""
    found = network(list(pictures))
    if sum(len(each["scores"]) for each in found) < _ENOUGH_DETECTIONS:
        detector = detector._replace(score_threshold=0.0)
        if detector.second:
            detector = detector._replace(second=detector.second._replace(score_threshold=0.0))
        for module in (network.rpn, network.roi_heads) if detector.second else (network,):
            module.score_thresh = 0.0
        found = network(list(pictures))
    if further := sorted(set(found[0]) - {"boxes", "scores", "labels"}):
        raise EngineryError(
            f"The detector also gives {', '.join(further)}, which the engine would lose.",
            "Let the factory make a detector that gives boxes, scores and labels alone.",
        )
    rows = torch.zeros(len(found), max(detector.detections, *(len(each["scores"]) for each in found)), 6)
    sides = torch.tensor(pictures.shape[2:]).repeat(2)
    for table, each in zip(rows, found):
        columns = (each["boxes"][:, [1, 0, 3, 2]] / sides, each["scores"][:, None], each["labels"][:, None])
        table[: len(each["scores"])] = torch.cat(columns, 1)
    counts = torch.tensor([[float(len(each["scores"]))] for each in found])
    outputs = (rows[..., :4], rows[..., 4], rows[..., 5], counts)
    return Reference(detector, pictures.numpy(), [each.numpy() for each in outputs])
