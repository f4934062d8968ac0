"""A detector's task says what the columns after its scores are: mask weights, keypoints or an angle."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.boxes import MANY_BOXES, SLACK, BoxForm, in_pixels
from converters.heads.nms.rules import Role
from converters.heads.picture import HEIGHT, ONE, WIDTH, Picture

TASKS = {"detect": "boxes", "segment": "masks", "pose": "keypoints", "obb": "angles"}
"""The tasks of detectors, and what each gives."""


@dataclass(frozen=True)
class Columns:
    """Plain detection has none."""

    roles: ClassVar[tuple[Role, ...]] = ()
    """The inputs of NMS that `append` and `decode` give, each with a row for every box."""

    width: int = 0
    prototypes: str | None = None
    """The output that mask weights refer to."""

    def __str__(self) -> str:
        return ""

    def append(self, picture: Picture, columns: ir.Value, corners: ir.Value, form: BoxForm) -> list[ir.Value]:
        return [columns]

    def decode(self, columns: np.ndarray, corners: np.ndarray, form: BoxForm) -> list[np.ndarray]:
        return [columns]

    def fault(self, columns: np.ndarray, scorelike: np.ndarray, boxes: np.ndarray, form: BoxForm) -> str:
        """Why these rows hold something else. `scorelike` flags the columns that are probabilities."""
        return ""


@dataclass(frozen=True)
class MaskWeights(Columns):
    roles = ("mask_weights",)

    def __str__(self) -> str:
        return f"{self.width} mask weights"

    def fault(self, columns: np.ndarray, scorelike: np.ndarray, boxes: np.ndarray, form: BoxForm) -> str:
        # One weight may well stay between 0 and 1 in a few pictures.
        return "they are all probabilities" if scorelike.all() else ""


@dataclass(frozen=True)
class Keypoints(Columns):
    """They are in the units of the boxes."""

    roles = ("keypoints",)

    values: int = 3

    def __str__(self) -> str:
        return f"{self.width // self.values} keypoints of {self.values} values"

    def append(self, picture: Picture, columns: ir.Value, corners: ir.Value, form: BoxForm) -> list[ir.Value]:
        build, count = picture.build, self.width // self.values
        if self.values == 2:
            index = np.repeat(np.arange(count), 3) * 2 + np.tile([0, 1, 0], count)
            placed = np.tile(np.array([1, 1, 0], np.float32), (1, 1, count))
            columns = build.op("Mul", build.op("Gather", columns, index, axis=2), placed)
            columns = build.op("Add", columns, 1 - placed)
        return [
            build.op("Div", columns, picture.sides([WIDTH, HEIGHT, ONE] * count)) if form.pixels else columns
        ]

    def decode(self, columns: np.ndarray, corners: np.ndarray, form: BoxForm) -> list[np.ndarray]:
        points = np.ones((*columns.shape[:2], self.width // self.values, 3))
        points[..., : self.values] = columns.reshape(*points.shape[:3], -1)
        points[..., :2] /= form.size[::-1] if form.pixels else 1
        return [points.reshape(*columns.shape[:2], -1)]

    def fault(self, columns: np.ndarray, scorelike: np.ndarray, boxes: np.ndarray, form: BoxForm) -> str:
        points = columns.reshape(len(columns), -1, self.values)
        if ((points[..., 2:] < -SLACK) | (points[..., 2:] > 1 + SLACK)).any():
            return "their confidences would not run from 0 to 1"
        places = points[..., :2]
        if form.pixels and ((places >= 0) & (places <= 1)).all(0).any():
            return "some would never leave the picture's edge"
        if not form.pixels and in_pixels(places.reshape(-1, 2)):
            return "they would be in pixels, and their boxes not"
        corners = form.corners(boxes)
        centres = (corners[:, [1, 0]] + corners[:, [3, 2]]) / 2
        if len(boxes) >= MANY_BOXES and (centres.std(0) > 0.15).all():
            shares = places / (form.size[::-1] if form.pixels else 1)
            slopes = ((shares - shares.mean(0)) * (centres - centres.mean(0))[:, None]).mean(0) / centres.var(
                0
            )
            if slopes.min() < 0.25:
                return "some would not move with their boxes"
        return ""


@dataclass(frozen=True)
class Angle(Columns):
    roles = ("angles", "pixel_boxes")

    def __str__(self) -> str:
        return "an angle"

    def append(self, picture: Picture, columns: ir.Value, corners: ir.Value, form: BoxForm) -> list[ir.Value]:
        return [columns, picture.build.op("Mul", corners, picture.sides([HEIGHT, WIDTH] * 2))]

    def decode(self, columns: np.ndarray, corners: np.ndarray, form: BoxForm) -> list[np.ndarray]:
        return [columns, corners * (form.size * 2)]

    def fault(self, columns: np.ndarray, scorelike: np.ndarray, boxes: np.ndarray, form: BoxForm) -> str:
        if scorelike.all():
            return "it is a probability"
        return "it is too large for radians" if np.quantile(np.abs(columns), 0.9) > 2 * math.pi else ""


def columns_for(
    task: str, keypoints: tuple[int, int] | None, prototypes: Mapping[str, tuple[int, ...]]
) -> Columns:
    """`prototypes` are the outputs that could be those of masks."""
    if task == "pose":
        if not keypoints:
            raise EngineryError(
                "The task is pose, but the model does not state the shape of its keypoints.",
                "Set detection.keypoints to their number and the values of each, such as [17, 3].",
            )
        return Keypoints(math.prod(keypoints), values=keypoints[1])
    if task == "segment":
        if len(prototypes) != 1:
            raise EngineryError(
                "The task is segment, which needs one output of mask prototypes [N, M, h, w] in the "
                f"picture's proportions, but the model has {len(prototypes)}.",
                "Name the table of boxes and the prototypes in `outputs`, or set `task: detect`.",
            )
        ((name, shape),) = prototypes.items()
        return MaskWeights(shape[0], name)
    return Angle(1) if task == "obb" else Columns()
