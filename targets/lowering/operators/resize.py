"""These lowerings rewrite a Resize in a mode that the release lacks, or by a scale that gives no whole size.

Along each axis, every mode is a fixed linear map. ONNX Runtime is asked for that map by resizing an identity
matrix, so no mode is implemented a second time here. A map that only picks pixels becomes a Gather, or a
plain Resize if that picks the same ones; any other becomes a MatMul.

A dynamic axis has no fixed map. It is extended to a length that gives a whole size, resized, and cut back.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required, settings_of
from converters.graph.shapes import fixed_sizes, is_float
from targets.lowering.indices import counting, on_sizes, shape_of, sizes_of, swapped
from targets.lowering.rewrite import Results, Target, like, lowers
from targets.platform import Platform

_PLAIN = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_lowers = partial(lowers, "Resize", name="lower_resize")
_FINEST_SCALE = 64
"""The largest denominator of a scale on a dynamic axis, which is extended by up to that many pixels."""


def _linear_map(
    node: ir.Node, opset: int, old: int, new: int, scale: float | None, region: list[float]
) -> np.ndarray:
    """[old, new]: what each input pixel adds to each output pixel."""
    from converters.evaluate.runtime import Session

    basis = ir.val("basis", ir.DataType.FLOAT, [old, 1, 1, old])
    build = Builder(ir.Graph([basis], [], nodes=[], opset_imports={"": max(opset, 13)}), "probe")
    roi = np.array([0, 0, 0, region[0], 1, 1, 1, region[1]], np.float32)
    amount = (None, [old, 1, 1, new]) if scale is None else (np.array([1, 1, 1, scale], np.float32),)
    result = build.op("Resize", basis, roi, *amount, **settings_of(node, "axes", "extrapolation_value"))
    result.dtype = ir.DataType.FLOAT
    build.graph.outputs.append(result)
    identity = np.eye(old, dtype=np.float32).reshape(old, 1, 1, old)
    (resized,) = Session(ir.Model(build.graph, ir_version=9), threads=1).run({"basis": identity}).values()
    return resized.reshape(old, -1)


def _crops(node: ir.Node) -> bool:
    return node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"


def _maps(node: ir.Node, opset: int) -> dict[int, np.ndarray] | None:
    """The map of each axis that changes. None unless all of those have fixed sizes."""
    before, after = fixed_sizes(required(node)), fixed_sizes(node.outputs[0])
    by_sizes = input_of(node, 3) is not None
    scales, roi = constant_of(input_of(node, 2)), constant_of(input_of(node, 1))
    crops = _crops(node)
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not before or len(after) != len(before) or not stretches or (scales is None and not by_sizes):
        return None
    if crops and roi is None:
        return None
    maps, axes = {}, [axis % len(before) for axis in node.attributes.get_ints("axes") or range(len(before))]
    for index, axis in enumerate(axes):
        old, new = before[axis], after[axis]
        scale = None if by_sizes or scales is None else float(scales[index])
        region = roi[index :: len(axes)].tolist() if crops and roi is not None else [0.0, 1.0]
        # A dynamic batch is taken to pass through; the proof at both ends of its range confirms it.
        if old == new and (old or axis == 0 or scale == 1) and scale in (None, 1) and region == [0, 1]:
            continue
        if old is None or new is None:
            return None
        maps[axis] = _linear_map(node, opset, old, new, scale, region)
    return maps


def _picks(weights: np.ndarray) -> np.ndarray | None:
    index = weights.argmax(axis=0)
    return index if np.array_equal(weights, np.eye(len(weights))[:, index]) else None


def _repeats(weights: np.ndarray) -> bool:
    old, new = weights.shape
    return new % old == 0 and np.array_equal(weights, np.repeat(np.eye(old), new // old, axis=1))


def _along(build: Builder, x: ir.Value, rank: int, axis: int, weights: np.ndarray) -> ir.Value:
    if (index := _picks(weights)) is not None:
        return build.op("Gather", x, index, axis=axis)
    if axis == rank - 1:
        return build.op("MatMul", x, weights)
    swap = swapped(rank, axis)
    return build.op("Transpose", build.op("MatMul", build.op("Transpose", x, perm=swap), weights), perm=swap)


def resize_mode_refused(platform: Platform, node: ir.Node) -> str | None:
    """The combination of a Resize's modes that the parser refuses, if it does."""
    mode = node.attributes.get_string("mode", "nearest")
    transform = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    rounding = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    has_sizes = input_of(node, 3) is not None
    if platform.at_least("8.0"):
        taken = transform != "tf_half_pixel_for_nn" or rounding == "round_prefer_floor"
    elif mode == "nearest":
        corners = has_sizes and platform.at_least("7.1") and transform == "align_corners"
        taken = rounding == "floor" and (transform == "asymmetric" or corners)
    elif platform.at_least("7.1"):
        third = "align_corners" if has_sizes else "asymmetric"
        taken = transform in ("half_pixel", "pytorch_half_pixel", third)
    else:
        taken = transform == "asymmetric"
    return None if taken else f"{mode} with {transform}" + (f" and {rounding}" if mode == "nearest" else "")


def _interpolates_outer_axes(node: ir.Node) -> bool:
    """TensorRT does so only along the last three, or two for a cubic, which a picture in NHWC breaks."""
    inner = {"linear": 3, "cubic": 2}.get(node.attributes.get_string("mode", ""))
    before, after = fixed_sizes(required(node)), fixed_sizes(node.outputs[0])
    outer = zip(before[:-inner], after[:-inner], strict=False) if inner else ()
    return any(old and new and old != new for old, new in outer)


def _refused(target: Target, node: ir.Node) -> bool:
    if target.refuses_attribute(node) or resize_mode_refused(target.platform, node):
        return True
    dtype, rules = required(node).dtype, target.restrictions(node)
    if (dtype and any(dtype.name in each.refuses for each in rules)) or _interpolates_outer_axes(node):
        return True
    # TensorRT 7 parses the linear modes, but has only a switch for aligning corners to run them with.
    return not target.platform.at_least("8.0") and node.attributes.get_string("mode") == "linear"


def _keeps_aspect(target: Target, node: ir.Node) -> bool:
    return node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"


@_lowers(when=_keeps_aspect, detail="Resize's `keep_aspect_ratio_policy` as a scale")
def _by_one_scale(build: Builder, node: ir.Node, x: ir.Value, *, keep_aspect_ratio_policy: str) -> Results:
    """The policy rounds a size to the nearest and a scale rounds it down, so each axis is extended first."""
    before, wanted = fixed_sizes(x), constant_of(input_of(node, 3))
    axes = (
        [axis % len(before) for axis in node.attributes.get_ints("axes") or range(len(before))]
        if before
        else []
    )
    transform = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    needs_ends = node.attributes.get_int("antialias") or node.attributes.get_int("exclude_outside")
    sizes = [before[axis] or 0 for axis in axes]
    if (
        wanted is None
        or not sizes
        or not all(sizes)
        or needs_ends
        or transform not in ("half_pixel", "asymmetric")
    ):
        return None
    pick = min if keep_aspect_ratio_policy == "not_larger" else max
    scale = pick(new / old for new, old in zip(wanted.tolist(), sizes, strict=True))
    scales, spare = np.ones(len(before), np.float32), math.ceil(1 / scale) + 1
    scales[axes] = scale
    for axis, size in zip(axes, sizes, strict=True):
        x = build.op("Gather", x, np.arange(size + spare).clip(max=size - 1), axis=axis)
    resized = build.op("Resize", x, None, scales, **settings_of(node, "axes", "keep_aspect_ratio_policy"))
    return [build.op("Slice", resized, [0] * len(axes), [int(size * scale + 0.5) for size in sizes], axes)]


@_lowers(when=_refused, detail="Resize in a form that the release has")
def _as_maps(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    if (maps := _maps(node, build.opset)) is None:
        return None
    if not is_float(x):
        picks = {axis: index for axis, weights in maps.items() if (index := _picks(weights)) is not None}
        for axis, index in picks.items():
            x = build.op("Gather", x, index, axis=axis)
        return [build.op("Identity", x)] if len(picks) == len(maps) else None
    rank = len(fixed_sizes(x))
    if all(map(_repeats, maps.values())):
        factors = [maps[axis].shape[1] / maps[axis].shape[0] if axis in maps else 1.0 for axis in range(rank)]
        return [build.op("Resize", x, np.array([], np.float32), np.array(factors, np.float32), **_PLAIN)]
    result = x
    for axis, weights in maps.items():
        result = _along(build, result, rank, axis, like(x, weights))
    if fill := _crops(node) and node.attributes.get_float("extrapolation_value"):
        for axis, weights in maps.items():
            is_inside = weights.any(axis=0).reshape(-1, *[1] * (rank - 1 - axis))
            result = build.op("Where", is_inside, result, like(x, fill))
    return [result]


def fractional_scales(node: ir.Node) -> dict[int, float]:
    """By axis, the scales that can give a size that is not whole.

    ONNX places the new pixels by the scale. NvInfer.h, up to 11.1, places them by the ratio of the two sizes.
    """
    scales, given = constant_of(input_of(node, 2)), node.attributes
    if scales is None or given.get_string("coordinate_transformation_mode") == "align_corners":
        return {}
    axes = given.get_ints("axes") or range(scales.size)
    return {axis: scale for axis, scale in zip(axes, scales.tolist(), strict=False) if scale % 1}


def is_whole(size: int, scale: float) -> bool:
    """Within the rounding of a float32 scale."""
    return abs(size * scale - round(size * scale)) < 1e-3


def _may_be_uneven(target: Target, node: ir.Node) -> bool:
    return bool(fractional_scales(node))


@_lowers(when=_may_be_uneven, detail="Resize to a size that is not whole")
def _uneven_as_maps(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    sizes = fixed_sizes(x)
    if not sizes or all(is_whole(sizes[axis] or 0, scale) for axis, scale in fractional_scales(node).items()):
        return None
    return _as_maps(build, node, x)


@_lowers(when=_may_be_uneven, detail="Resize to a size that is not whole")
def _extended(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Every mode reads past the end as the last pixel, so more copies of that pixel change nothing."""
    given, scales = node.attributes, constant_of(input_of(node, 2))
    transform = given.get_string("coordinate_transformation_mode", "half_pixel")
    sizes = sizes_of(build, x)
    if scales is None or len(scales) != len(sizes) or "axes" in given or given.get_int("exclude_outside"):
        return None
    ratios = [Fraction(float(scale)) for scale in scales]
    uneven = [axis for axis, ratio in enumerate(ratios) if ratio.denominator > 1]
    if transform not in ("asymmetric", "half_pixel", "pytorch_half_pixel") or given.get_int("antialias"):
        return None
    finest = max(ratio.denominator for ratio in ratios)
    if all(isinstance(sizes[axis], int) for axis in uneven) or finest > _FINEST_SCALE:
        return None
    whole, ends = [], []
    for axis, (size, ratio) in enumerate(zip(sizes, ratios, strict=True)):
        up, down = ratio.numerator, ratio.denominator
        if down == 1:
            whole.append(on_sizes(build, "Mul", size, up))
            continue
        blocks = build.op("Div", build.op("Add", size, down - 1), down)
        places = counting(build, build.op("Mul", blocks, down))
        last = build.op("Sub", size, 1)
        x = build.op("Gather", x, build.op("Where", build.op("Less", places, size), places, last), axis=axis)
        whole.append(build.op("Mul", blocks, up))
        ends.append(build.op("Div", build.op("Mul", size, up), down))
    blank = np.array([], np.float32) if build.opset < 13 else None
    resized = build.op("Resize", x, blank, blank, shape_of(build, whole), **settings_of(node))
    return [build.op("Slice", resized, [0] * len(uneven), shape_of(build, ends), uneven)]


def _names_axes(target: Target, node: ir.Node) -> bool:
    """Older opsets have no `axes`, and parsers that do read it fail beside a dynamic batch."""
    changes_meaning = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
    return "axes" in node.attributes and not changes_meaning and not _crops(node)


@_lowers(when=_names_axes, detail="Resize's `axes` written out")
def _on_all_axes(build: Builder, node: ir.Node, x: ir.Value, *, axes: Sequence[int]) -> Results:
    if not (rank := len(fixed_sizes(x))):
        return None
    order = list(range(rank))
    for place, axis in enumerate(axes):
        order[axis] = rank + place
    settings, ones = settings_of(node, "axes"), np.ones(rank, np.float32)
    if (sizes := input_of(node, 3)) is not None:
        whole = build.op("Gather", build.op("Concat", build.op("Shape", x), sizes, axis=0), order)
        return [build.op("Resize", x, None, None, whole, **settings)]
    if (scales := constant_of(node.inputs[2])) is not None:
        return [build.op("Resize", x, None, np.concatenate([ones, scales])[order], **settings)]
    whole = build.op("Gather", build.op("Concat", ones, node.inputs[2], axis=0), order)
    return [build.op("Resize", x, None, whole, **settings)]
