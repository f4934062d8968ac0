"""These are the rules by which NMS keeps and drops boxes."""

from typing import Literal

from pydantic import model_validator

from converters.records import Record

TOPK_LIMIT = 3840
"""The largest K of TensorRT's TopK, in every release."""

Role = Literal["classes", "mask_weights", "prototypes", "keypoints", "angles", "pixel_boxes"]
"""What an input of NMS after the boxes and the scores holds. All but the prototypes are [N,A,columns].

`classes` gives each row's class, where the scores have one column. `pixel_boxes` are the boxes in the units
in which their angles hold.
"""

_SCORES_A_ROTATED_BOX = 10
"""Ultralytics trains ten cells to find each object."""


class Nms(Record):
    """These rules define one NMS. Its rows past `num_detections` are all zeros, whatever the class offset."""

    score_threshold: float
    """Only scores above it are kept."""
    iou_threshold: float
    """A box is dropped when it overlaps a stronger, kept box by more than this."""
    max_detections: int
    """K of the outputs."""
    max_per_class: int | None = None
    """The most boxes of one class after suppression, as in TensorFlow."""
    candidates_per_class: int | None = None
    """The most boxes of one class before suppression: Caffe's `top_k`."""
    levels: tuple[int, ...] = ()
    """How many anchors each pyramid level has, if `candidates_per_level` is set."""
    candidates_per_level: int | None = None
    """The most scores of one level, over all classes, before suppression. All classes share the boxes."""
    class_offset: int = 0
    """Added to the index of a score's column to give the class id."""
    background_class: int | None = None
    """The column of the scores that is ignored."""
    class_agnostic: bool = False
    """Whether boxes of different classes suppress each other."""
    clip: Literal["before", "after"] | None = None
    """When boxes are clipped to 0..1: before or after suppression."""
    drop_empty: bool = False
    """Whether a box with no area, once clipped, is dropped, as in TensorFlow."""
    candidates: int | None = None
    """How many of an image's best scores plain NMS settles at once. Only its speed depends on it.
    Rotated NMS looks at no others."""
    suppression: Literal["greedy", "rotated", "none"] = "greedy"
    """`rotated` drops a box that overlaps any stronger one by ProbIoU, even one that is itself dropped, as
    Ultralytics does. `none` only sorts and cuts."""
    further: tuple[Role, ...] = ()
    """The inputs after the boxes and the scores."""
    classes: int | None = None
    """How many classes there are, where an input gives each row's and their number is known."""

    @model_validator(mode="after")
    def _limits_need_classes(self) -> "Nms":
        if self.class_agnostic and (self.max_per_class or self.candidates_per_class):
            raise ValueError("an NMS across classes has no limits for each class")
        return self

    def candidate_count(self, anchors: int, classes: int) -> int:
        """One pass is enough if no more scores than this pass the threshold, or if these fill the outputs."""
        usual = candidates_for(self.max_detections)
        if self.suppression == "rotated":
            usual = max(usual, _SCORES_A_ROTATED_BOX * self.max_detections)
        wanted = max(self.candidates or usual, self.max_detections)
        return min(wanted, TOPK_LIMIT, classes * min(anchors, self.candidates_per_class or anchors))


def candidates_for(detections: int) -> int:
    return min(max(1024, 4 * detections), TOPK_LIMIT)
