"""These records describe outputs, and how closely an engine must give them. They need no NumPy."""

from typing import NamedTuple, Optional

DETECTION_OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
MASKS, KEYPOINTS, ANGLES = "detection_masks", "detection_keypoints", "detection_angles"
EXTRA_OUTPUTS = (MASKS, KEYPOINTS, ANGLES)
"""A detector may have one of these too, row for row with its boxes."""
PROBABILITIES, CLASS_MAP, CLASS_SCORES = "probabilities", "class_map", "class_scores"


class Limits(NamedTuple):
    """The limits say how far the engine may be from the graph."""

    sqnr_db: float
    equal_share: float
    matched_share: float
    iou: float
    score: float


class Rows(NamedTuple):
    """These outputs together are a list of selected rows, followed by padding."""

    outputs: dict
    """Each one's shape for one image, as: the axes before that of the rows, the rows, and the axes after."""
    count: Optional[str]  # type: ignore[assignment]
