"""These settings say what cleanup may add to a graph, and what it must leave alone."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from converters.heads.table import DETECTORS
from converters.settings.base import Choice, InputPath, Many, Settings
from converters.settings.preprocess import Preprocess


class Detection(Settings):
    """Appends box decoding and NMS to a raw detection head."""

    head: Choice[Literal[*DETECTORS]]  # type: ignore[valid-type]
    """The form of the model's raw outputs."""
    score: float = Field(0.25, ge=0, le=1)
    """Only scores above this are kept."""
    iou: float = Field(0.45, gt=0, le=1)
    """The overlap above which the weaker of two boxes of one class is dropped."""
    max: int = Field(100, ge=1, le=3840)
    """The most detections an image."""
    candidates: int | None = Field(None, ge=1, le=3840)
    """Scores that plain NMS settles at once. It affects only the speed. Default: 4 × `max`, or 1024."""
    class_agnostic: bool = False
    """Lets boxes of different classes suppress each other."""
    classes: PositiveInt | None = None
    """The number of classes, which must fit the head. For a segmentation model it asks for boxes alone."""
    activation: Choice[Literal["none", "sigmoid", "softmax"]] = "none"
    """What turns the head's scores into probabilities, if the model gives logits."""
    boxes: Choice[Literal["xyxy", "yxyx", "xywh"]] | None = None
    """Corners, or centre and size. Default: `xywh` for YOLO, `xyxy` for `boxes_scores`."""
    units: Choice[Literal["pixels", "normalized"]] | None = None
    """What the boxes are measured in. Default: told from their values."""
    background: NonNegativeInt | Choice[Literal["none"]] | None = None
    """The score column to ignore. Default: for `boxes_scores` whose scores add up to 1, the background's."""
    anchors: tuple[tuple[PositiveFloat, ...], ...] | None = None
    """For YOLOv5 feature maps: a row of widths and heights in pixels for each map, finest map first."""


class PluginOp(Settings):
    """An operator that one of your TensorRT plugins implements."""

    twin: InputPath | None = None
    """An ONNX file that computes the same from plain operators. Checks and calibration run it instead."""
    shapes: tuple[tuple[PositiveInt, ...], ...] | None = None
    """Each output's shape, without the batch. Only where neither the model nor a twin says."""


class CleanSettings(Settings):
    outputs: Many[str] | None = None
    """Default: the model's own, without those that no input affects."""
    preprocess: Preprocess | None = None
    """How a picture becomes the model's input."""
    detection: Detection | None = None
    """Appends box decoding and NMS."""
    plugin_ops: dict[str, PluginOp] = Field(default_factory=dict)
    """Your own plugins' operators, by op type."""
