"""`task: semantic` turns a segmenter's output into `class_map` [N, H, W] and `class_scores` [N, C, h, w].

    scores ─ to NCHW ─┬─ Resize to the input's size ─ ArgMax ─ class_map
                      └─ Softmax, unless they are probabilities ─ class_scores

The scores are enlarged before the class is chosen, bilinearly and with unaligned corners, as transformers,
torchvision and MMSegmentation do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.editing import Builder, constant_of, required
from converters.graph.names import name_of
from converters.graph.operators import BROADCASTING, CONVOLUTIONS, QDQ, SOFTMAXES, UNARY, op
from converters.graph.shapes import fixed_sizes, is_float
from converters.heads import scores
from converters.predictor.class_maps import neighbours
from converters.predictor.outputs import CLASS_MAP, CLASS_SCORES
from converters.predictor.runner import Arrays, Outputs

Size = tuple[int, int]

INT32 = ir.DataType.INT32
_MOST_VALUES = 1 << 24
"""Of an enlarged tensor. Beyond that, the classes are enlarged a group at a time."""
_MOST_GROUPS = 16
_COARSEST_STRIDE = 64
_KEEPS_AXES = UNARY | BROADCASTING | SOFTMAXES | QDQ | {"Resize", "BatchNormalization", "Slice", "Pad"}


class Picture(NamedTuple):
    """This is the input whose pixels get a class."""

    value: ir.Value
    height_axis: int
    sizes: Sequence[Size]
    """Its height and width in each sample. The last is the largest."""
    largest_batch: int = 1

    @property
    def is_fixed(self) -> bool:
        return None not in fixed_sizes(self.value)[self.height_axis :][:2]


@dataclass(frozen=True)
class PixelClasses:
    """This is the output that holds each pixel's scores, or its class."""

    value: ir.Value
    picture: Picture
    axis: int | None
    """That of the classes. None if the output has just the batch, the height and the width."""
    classes: int
    """The length of that axis."""
    size: Size
    """Its height and width in the last sample."""
    chosen: bool = False
    """Whether it holds class ids."""
    probabilities: bool = False

    def __str__(self) -> str:
        kind = "probabilities" if self.probabilities else "logits"
        what = "class ids" if self.chosen else f"the {kind} of {max(self.classes, 2)} classes"
        return f"'{self.value.name}' read as {what} for {self.size[0]} x {self.size[1]} pixels"

    @classmethod
    def read(
        cls, outputs: Sequence[ir.Value], samples: Sequence[Outputs], picture: Picture, labels: int = 0
    ) -> "PixelClasses":
        """`labels` is how many classes the model says that it has. Raises `Unsupported` if none fits."""
        readings = (_reading(value, [each[name_of(value)] for each in samples], picture) for value in outputs)
        found = {each.value: each for each in readings if each}
        if not found:
            raise Unsupported("no output has scores or a class for each pixel, in the picture's proportions.")
        value = scores.main_scores({value: each.classes for value, each in found.items()}, labels)
        if value is None:
            raise Unsupported(f"each of {', '.join(map(name_of, found))} could hold the classes.")
        return found[value]

    @property
    def is_enlarged(self) -> bool:
        return self.size != self.picture.sizes[-1]

    def append(self, build: Builder) -> dict[str, ir.Value]:
        planes = build.as_type(self.value, scores.FLOAT)
        if self.axis is None:
            planes = build.along("Unsqueeze", planes, [1])
        elif self.axis == 3:
            planes = build.op("Transpose", planes, perm=[0, 3, 1, 2])
        if self.chosen:
            ids = self._append_resize(build, planes, "nearest")
            return {CLASS_MAP: build.cast(build.along("Squeeze", ids, [1]), INT32)}
        if self.classes == 1:
            planes = scores.append_two_classes(build, planes, self.probabilities)
        shares = build.op("Identity", planes) if self.probabilities else _append_softmax(build, planes)
        shares.dtype = scores.FLOAT
        return {CLASS_MAP: self._append_choice(build, planes), CLASS_SCORES: shares}

    def decode(self, name: str, arrays: Outputs, size: Size) -> Arrays:
        """What `append` computes for a picture of this size, in NumPy. `name` is the one that `value` had."""
        array = arrays[name].astype(np.float32)
        planes = array[:, None] if self.axis is None else np.moveaxis(array, self.axis, 1)
        if self.chosen:
            rows, columns = (
                np.arange(new) * old // new for old, new in zip(planes.shape[2:], size, strict=True)
            )
            return {CLASS_MAP: planes[:, 0, rows][:, :, columns].astype(np.int32)}
        planes = scores.two_classes(planes, self.probabilities) if self.classes == 1 else planes
        best, ids = np.full((len(planes), *size), -np.inf), np.zeros((len(planes), *size), np.int32)
        for number in range(planes.shape[1]):
            plane = _enlarged(planes[:, number], size)
            ids[plane > best], best = number, np.maximum(plane, best)
        return {CLASS_MAP: ids, CLASS_SCORES: planes if self.probabilities else scores.softmax(planes)}

    def _append_choice(self, build: Builder, planes: ir.Value) -> ir.Value:
        """With many classes, a running maximum over groups of them spares one huge tensor."""
        classes = max(self.classes, 2)
        pixels = self.picture.largest_batch * math.prod(self.picture.sizes[-1])
        step = (
            max(_MOST_VALUES // pixels, math.ceil(classes / _MOST_GROUPS), 2) if self.is_enlarged else classes
        )
        if step >= classes:
            return _append_best(build, self._append_resize(build, planes, "linear"))
        best = ids = None
        for first in range(0, classes, step):
            group = self._append_resize(build, build.slice(planes, 1, first, first + step), "linear")
            highest, own = build.along("ReduceMax", group, [1], keepdims=0), _append_best(build, group)
            if best is not None:
                own = build.op("Add", own, np.int32(first))
                own = build.op("Where", build.op("Greater", highest, best), own, ids)
                highest = build.op("Max", highest, best)
            best, ids = highest, own
        assert ids is not None
        ids.dtype = INT32
        return ids

    def _append_resize(self, build: Builder, planes: ir.Value, mode: str) -> ir.Value:
        picture, blank = self.picture, np.array([], np.float32) if build.opset < 13 else None
        # A dynamic model may keep the size of the samples, and round any other.
        if picture.is_fixed and not self.is_enlarged:
            return planes
        rule = {"coordinate_transformation_mode": "half_pixel"}
        if mode == "nearest":
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        factors = np.divide(picture.sizes[-1], self.size)
        if picture.is_fixed and not (factors % 1).any():
            return build.op(
                "Resize", planes, blank, np.array([1, 1, *factors], np.float32), mode=mode, **rule
            )
        size: ir.Value | Size = picture.sizes[-1]
        if not picture.is_fixed:
            size = build.slice(
                build.op("Shape", picture.value), 0, picture.height_axis, picture.height_axis + 2
            )
        sizes = build.op("Concat", build.slice(build.op("Shape", planes), 0, 0, 2), size, axis=0)
        return build.op("Resize", planes, blank, blank, sizes, mode=mode, **rule)


def scores_behind(output: ir.Value) -> ir.Value | None:
    """The scores of which a model's own class map is just the ArgMax."""
    node = output.producer()
    while node and op(node) in ("Cast", "Identity", "Squeeze", "Unsqueeze"):
        node = required(node).producer()
    if node is None or op(node) != "ArgMax" or len(fixed_sizes(required(node))) != 4:
        return None
    return required(node) if node.attributes.get_int("axis", 0) % 4 in (1, 3) else None


def _reading(value: ir.Value, samples: Sequence[np.ndarray], picture: Picture) -> PixelClasses | None:
    shape = samples[-1].shape
    axes: list[int | None] = [None] if len(shape) == 3 else [1, 3] if len(shape) == 4 else []

    def size_of(array: np.ndarray, axis: int | None) -> Size:
        height, width = (size for place, size in enumerate(array.shape) if place not in (0, axis))
        return height, width

    def fits(axis: int | None) -> bool:
        steady = axis is None or all(each.shape[axis] == shape[axis] for each in samples)
        sizes = (size_of(each, axis) for each in samples)
        return steady and all(map(_in_proportion, sizes, picture.sizes))

    axes = list(filter(fits, axes))
    if traced := _channel_axis(value) if len(shape) == 4 else None:
        axes = [axis for axis in axes if axis == traced]
    if len(axes) > 1:
        axes = [axis for axis in axes if size_of(samples[-1], axis) == picture.sizes[-1]]
    if len(axes) != 1:
        return None
    (axis,) = axes
    classes, size = 1 if axis is None else shape[axis], size_of(samples[-1], axis)
    if not is_float(value) or (classes == 1 and _was_whole(value)):
        is_sound = classes == 1 and all(each.min() >= 0 for each in samples)
        return PixelClasses(value, picture, axis, classes, size, chosen=True) if is_sound else None
    planes = [each[:, None] if axis is None else each for each in samples]
    probabilities = scores.are_probabilities(value, planes, axis or 1)
    return PixelClasses(value, picture, axis, classes, size, probabilities=probabilities)


def _in_proportion(size: Size, picture: Size) -> bool:
    """Within the pixel that a stride rounds away on each axis."""
    (rows, columns), (height, width) = size, picture
    is_fine_enough = rows * _COARSEST_STRIDE >= height and rows * columns > 1
    return is_fine_enough and abs(rows * width - columns * height) < height + width


def _channel_axis(value: ir.Value) -> int | None:
    """Where the last convolution's channels lie in the output, if only Transposes have moved them."""
    order, node = [0, 1, 2, 3], value.producer()
    while node and op(node) not in CONVOLUTIONS:
        if op(node) == "Transpose":
            perm = node.attributes.get_ints("perm") or (3, 2, 1, 0)
            if len(perm) != len(order):
                return None
            order = [perm[axis] for axis in order]
        elif op(node) not in _KEEPS_AXES:
            return None
        node = next((each.producer() for each in node.inputs if each and constant_of(each) is None), None)
    return order.index(1) if node else None


def _was_whole(value: ir.Value) -> bool:
    """Whether a float output was cast or rounded from class ids, or from a comparison."""
    node = value.producer()
    while node and op(node) in ("Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Resize"):
        source = required(node)
        if source.dtype is not None and not is_float(source):
            return True
        node = source.producer()
    return op(node) == "Round"


def _append_best(build: Builder, planes: ir.Value) -> ir.Value:
    return build.cast(build.op("ArgMax", planes, axis=1, keepdims=0), INT32)


def _append_softmax(build: Builder, planes: ir.Value) -> ir.Value:
    if build.opset >= 13:
        return build.op("Softmax", planes, axis=1)
    # An older Softmax takes all the axes from its own to the last as one.
    shares = build.op("Softmax", build.op("Transpose", planes, perm=[0, 2, 3, 1]), axis=3)
    return build.op("Transpose", shares, perm=[0, 3, 1, 2])


def _enlarged(plane: np.ndarray, size: Size) -> np.ndarray:
    if plane.shape[1:] == size:
        return plane
    top, bottom, down = neighbours(plane.shape[1], size[0])
    left, right, across = neighbours(plane.shape[2], size[1])
    tall = plane[:, top] * (1 - down[:, None]) + plane[:, bottom] * down[:, None]
    return np.asarray(tall[:, :, left] * (1 - across) + tall[:, :, right] * across)
