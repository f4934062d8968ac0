"""These settings say what cleanup may add to a graph, and what it must leave alone."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from converters.heads.table import DETECTORS
from converters.settings.base import Choice, InputPath, Many, Settings
from converters.settings.preprocess import Preprocess

Task = Literal["classify", "detect", "segment", "pose", "obb", "semantic", "raw"]


class Detection(Settings):
    """Appends box decoding and NMS to a raw detection head."""

    head: Choice[Literal[*DETECTORS]]  # type: ignore[valid-type]
    """The form of the model's raw outputs."""
    score: float = Field(0.25, ge=0, le=1)
    """Only scores above this are kept."""
    iou: float = Field(0.45, gt=0, le=1)
    """The overlap above which the weaker of two boxes of one class is dropped. `end_to_end` and `detr`
    ignore it."""
    max: int = Field(100, ge=1, le=3840)
    """The most detections that are kept for one image."""
    candidates: int | None = Field(None, ge=1, le=3840)
    """How many of the best scores `nms: plain` handles at a time. It affects only the speed. The default is 4
    × `max`, and at least 1024. Rotated NMS looks at no other scores, and its default is 10 × `max`."""
    class_agnostic: bool = False
    """Lets boxes of different classes suppress each other."""
    classes: PositiveInt | None = None
    """The number of classes, which must fit the head. Set it on a segmentation model, without
    `task: segment`, to get its boxes alone."""
    activation: Choice[Literal["none", "sigmoid", "softmax"]] = "none"
    """What turns the head's scores into probabilities, if the model gives logits."""
    boxes: Choice[Literal["xyxy", "yxyx", "xywh"]] | None = None
    """Whether the model gives a box as two corners, or as its centre and size. The default is `xyxy` for
    `boxes_scores` and for an `end_to_end` head without angles, and otherwise `xywh`."""
    units: Choice[Literal["pixels", "normalized"]] | None = None
    """Whether the model's boxes are in pixels or in shares of the picture. By default their values decide."""
    background: NonNegativeInt | Choice[Literal["none"]] | None = None
    """The number of the score column that means "no object", and is ignored. By default it is found for a
    `boxes_scores` or `detr` head whose scores add up to 1."""
    anchors: tuple[tuple[PositiveFloat, ...], ...] | None = None
    """The anchors of YOLOv5's feature maps: a row of widths and heights in pixels for each, finest first."""
    keypoints: tuple[PositiveInt, Annotated[int, Field(ge=2, le=3)]] | None = None
    """With `task: pose`: the number of keypoints, and whether each has 2 values (x, y) or 3 (and a
    confidence). Default: what the model states."""


class PluginOp(Settings):
    """An operator that one of your TensorRT plugins implements."""

    twin: InputPath | None = None
    """An ONNX file that computes the same from plain operators. Checks and calibration run it instead."""
    shapes: tuple[tuple[PositiveInt, ...], ...] | None = None
    """Each output's shape, without the batch. It is needed only if neither the model nor `twin` gives it."""


class CleanSettings(Settings):
    outputs: Many[str] | None = None
    """The tensors that the engine gives. By default they are the model's own outputs, without those that no
    input affects."""
    task: Choice[Task] | None = None
    """What the model does, which decides the engine's outputs. Without it and `detection`, they stay raw."""
    preprocess: Preprocess | None = None
    """How a picture becomes the model's input. What the model states fills the keys that are left out. For
    an ONNX file or a factory, that takes a `task`, unless `preprocess` is left out altogether."""
    detection: Detection | None = None
    """Appends box decoding and non-maximum suppression (NMS) to a detector's raw outputs. Default: with a
    `task`, the head that the model states."""
    plugin_ops: dict[str, PluginOp] = Field(default_factory=dict)
    """The operators that your own TensorRT plugins implement, by op type."""
