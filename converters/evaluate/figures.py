"""The figures say what a model loses against FP32."""

from dataclasses import dataclass

FEWEST_HELD_OUT = 16
"""Figures of fewer samples give no verdict by default."""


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
    """How many samples the two top-1 figures count."""
    matched_detections: float | None = None
    detections: int | None = None

    def as_dict(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in vars(self).items() if value is not None}
