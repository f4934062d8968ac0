"""These records describe a torchvision detector to our process, so this module keeps to Python 3.8."""

from __future__ import annotations

from typing import Any, NamedTuple

POOLED = "pooled_regions"
"""The input of a second stage, until our RoIAlign is connected to it."""


class BoxCoder(NamedTuple):
    """This says how a head's four numbers move an anchor."""

    weights: tuple[float, ...]
    """What the steps in x, y, width and height are divided by."""
    largest_growth: float
    """The limit on the logarithm of the factor by which a side grows."""


class SecondStage(NamedTuple):
    """This says how Faster R-CNN chooses its proposals, and pools their features."""

    candidates: int
    """The most anchors of one level, before suppression."""
    proposals: int
    """The most of one image, after it."""
    score_threshold: float
    iou_threshold: float
    smallest_side: float
    maps: list[tuple[int, ...]]
    """The channels, height and width of each feature map that is pooled from."""
    scales: list[float]
    areas: list[float]
    """The least area of a proposal for each map after the first."""
    bins: tuple[int, ...]
    sampling_ratio: int
    coder: BoxCoder


class Detector(NamedTuple):
    """This is all that a detector does behind its layers. Lengths are in pixels of `size`."""

    kind: str
    """The name of torchvision's class."""
    size: tuple[int, ...]
    """The height and width of the picture once the model has resized it, without any padding."""
    anchors: Any
    """[A,4], as x1, y1, x2, y2."""
    levels: list[int]
    """How many anchors each pyramid level has."""
    coder: BoxCoder | None
    """None for FCOS, which predicts the distances to a box's sides, in units of the anchor's."""
    classes: int
    score_threshold: float
    iou_threshold: float
    detections: int
    candidates: int | None
    """The most scores before suppression: of a class for SSD, and otherwise of a level."""
    second: SecondStage | None


class Reference(NamedTuple):
    """This is a run of the detector's own forward()."""

    detector: Detector
    """With the thresholds that it ran under."""
    pictures: Any
    detections: list[Any]
    """The four standard outputs."""
