"""The figures say what a model loses against FP32."""

from dataclasses import dataclass

FEWEST_HELD_OUT = 16
"""Figures of fewer samples give no verdict by default."""
SCORE_CUT = 0.001
"""mAP counts the objects above this score, whatever the engine's own cut is."""


@dataclass(frozen=True)
class Figures:
    samples: int
    sqnr_db: float | None
    """Of the worst output. For a model with NMS, of the boxes and scores that go into it."""
    logit_sqnr_db: float | None
    """The same before any final Softmax or Sigmoid, which hide some errors and magnify others."""
    agreement: float | None = None
    clear_agreement: float | None = None
    """Forgiving a sample whose two classes nearly tie in FP32."""
    top1: float | None = None
    top1_fp32: float | None = None
    labelled: int | None = None
    """How many samples the figures against labels count. None where the float model stands in for labels."""
    matched_detections: float | None = None
    detections: int | None = None
    map: float | None = None
    mask_map: float | None = None
    keypoint_map: float | None = None
    miou: float | None = None
    retained: float | None = None
    """The task's main metric over the float model's."""

    def as_dict(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in vars(self).items() if value is not None}
