"""The NMS node becomes the plugin that the release has, or plain operators.

    boxes, scores ─ clip, mask ─ plugin ─ clip, drop, pack ─ the four outputs

The plugins know only thresholds and a count. The operators around them keep the source's other rules.
They give no indices either, so the rows of masks and keypoints are found again from the boxes.
"""

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.findings import Repair
from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.further import append_further, find_rows
from converters.heads.nms.levels import shortlisted
from converters.heads.nms.node import NmsNode, inline_nms, replace_nms
from converters.heads.nms.rules import TOPK_LIMIT
from targets.catalogue.operators import operators_of
from targets.lowering.operators import nms_plugins as plugins
from targets.lowering.operators.nms_plugins import BATCHED, BATCHED_CANDIDATES, BATCHED_STATIC, EFFICIENT
from targets.platform import Platform

FLOAT = ir.DataType.FLOAT
_PLUGINS = {"efficient": (EFFICIENT,), "batched": (BATCHED, BATCHED_STATIC)}
_SCORES_A_DETECTION = 13
"""At a cut of 0.001, YOLOv5n's 300 best detections of a photo came from up to twelve times as many scores."""


def lower_nms(model: ir.Model, found: NmsNode, platform: Platform, choice: str) -> Repair:
    name = found.node.name or "nms"
    if plugin := _chosen(found, platform, choice):
        build = Builder(model.graph, "nms", before=found.node)
        boxes, scores, nms = shortlisted(build, found.boxes, found.scores, found.nms)
        found = found._replace(nms=nms, boxes=boxes, scores=scores)
        replace_nms(model, found, _around_plugin(build, plugin, found))
        model.opset_imports[plugins.DOMAIN] = 1
    else:
        inline_nms(model)
    detail = f"NMS as {plugin or 'plain operators'}"
    if found.nms.suppression == "none":
        detail = "the cut at the score as plain operators"
    elif found.nms.suppression == "rotated":
        detail = f"rotated {detail}, which looks at the best {candidate_count(found)} scores of an image"
    if plugin and (reach := _reach(plugin, found, platform)):
        scope = "an image" if plugin == EFFICIENT else "a class"
        detail += f", which looks at the best {reach} scores of {scope}"
    return Repair(name="lower_nms", detail=detail, nodes=(name,))


def _chosen(found: NmsNode, platform: Platform, choice: str) -> str | None:
    if found.nms.suppression != "greedy":
        return None  # a target's `nms` holds for all its models, and no plugin is meant for these
    wanted = (EFFICIENT, BATCHED, BATCHED_STATIC) if choice == "auto" else _PLUGINS.get(choice, ())
    obstacles = {plugin: _obstacle(plugin, found, platform) for plugin in wanted}
    usable = [plugin for plugin, obstacle in obstacles.items() if not obstacle]
    if choice not in _PLUGINS:
        needed = _SCORES_A_DETECTION * found.nms.max_detections
        return next((each for each in usable if (_reach(each, found, platform) or needed) >= needed), None)
    if usable:
        return usable[0]
    raise EngineryError(
        f"The target asks for `nms: {choice}`, but {' and '.join(map(str, obstacles.values()))}.",
        "Remove `nms`, so that a form that fits is chosen, or set `nms: plain`.",
    )


def _obstacle(plugin: str, found: NmsNode, platform: Platform) -> str | None:
    if plugin not in operators_of(platform):
        return f"{platform.title} has no {plugin}"
    if found.nms.class_agnostic and not (plugin == EFFICIENT and platform.at_least("8.6")):
        return f"{plugin} of {platform.title} cannot suppress across classes"
    if found.nms.score_threshold < 0:
        return f"{plugin} takes no negative score threshold"
    if plugin == BATCHED_STATIC and None in fixed_sizes(found.boxes):
        return f"{plugin} takes no dynamic batch"
    return None


def _reach(plugin: str, found: NmsNode, platform: Platform) -> int | None:
    """How many scores the plugin looks at, of the image or of a class. None if that is all of them."""
    anchors = fixed_sizes(found.scores)[1] or 0
    per_class = min(found.nms.candidates_per_class or anchors, anchors)
    if plugin != EFFICIENT:
        return BATCHED_CANDIDATES if per_class > BATCHED_CANDIDATES else None
    reach = plugins.efficient_candidates(platform.compute_capability)
    return reach if per_class * _class_count(found) > reach else None


def _class_count(found: NmsNode) -> int:
    return (fixed_sizes(found.scores)[2] or 0) - (found.nms.background_class is not None)


def candidate_count(found: NmsNode) -> int:
    return found.nms.candidate_count(fixed_sizes(found.scores)[1] or 0, _class_count(found))


def _around_plugin(build: Builder, plugin: str, found: NmsNode) -> list[ir.Value]:
    nms, anchors = found.nms, fixed_sizes(found.scores)[1] or 0
    caps_classes = nms.max_per_class and nms.max_per_class < nms.max_detections
    drops_later = caps_classes or (nms.drop_empty and nms.clip == "after")
    # Where boxes are dropped afterwards, the plugin must find enough to take their places.
    useful = candidate_count(found) if drops_later else 0
    if (one_class := _class_count(found) == 1) and nms.max_per_class:
        useful = min(useful, nms.max_per_class)
    asked = max(nms.max_detections, useful)
    per_class = min(nms.candidates_per_class or anchors, anchors)
    # BatchedNMS can limit a class's candidates itself, but to no fewer than it keeps in all.
    plugin_limits = plugin != EFFICIENT and per_class >= asked
    masks = per_class < min(anchors, TOPK_LIMIT) and not plugin_limits
    boxes, scores = _plugin_inputs(build, found, per_class if masks else None)
    considered = min(max(per_class, asked), BATCHED_CANDIDATES)
    if plugin != EFFICIENT and anchors < considered:
        boxes, scores = _padded(build, boxes, scores, considered)
    rules = nms.model_copy(update={"max_detections": asked, "candidates_per_class": considered})
    detections = plugins.call_plugin(build, plugin, boxes, scores, rules)
    rows = find_rows(build, boxes, scores, detections) if found.further else None
    return _as_outputs(build, detections, rows, found, asked if drops_later else None, one_class)


def _plugin_inputs(build: Builder, found: NmsNode, per_class: int | None) -> tuple[ir.Value, ir.Value]:
    """The boxes, and the scores with a zero for each that the source's NMS would never look at."""
    nms, boxes, scores = found.nms, found.boxes, found.scores
    if nms.clip == "before":
        boxes = _clipped(build, boxes)
    if per_class:
        scores = _best_of_each_class(build, scores, per_class)
    if nms.drop_empty and nms.clip != "after":
        rank = len(fixed_sizes(found.boxes))
        filled = _has_area(build, boxes, rank - 1)
        filled = filled if rank == 4 else build.along("Unsqueeze", filled, [2])
        scores = build.op("Mul", scores, build.cast(filled, FLOAT))
    for value, source in ((boxes, found.boxes), (scores, found.scores)):
        value.dtype, value.shape = FLOAT, source.shape
    return boxes, scores


def _padded(build: Builder, boxes: ir.Value, scores: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
    """Adds anchors that score zero: BatchedNMS reads `topK` scores a class, even on into the next class's."""
    anchors, order = fixed_sizes(scores)[1] or 0, np.arange(count)
    more_boxes, repeated = (build.op("Gather", each, order % anchors, axis=1) for each in (boxes, scores))
    more_scores = build.op("Mul", repeated, (order < anchors).astype(np.float32)[None, :, None])
    for value, source in ((more_boxes, boxes), (more_scores, scores)):
        assert source.shape is not None
        batch, _, *rest = source.shape
        value.dtype, value.shape = FLOAT, ir.Shape([batch, count, *rest])
    return more_boxes, more_scores


def _clipped(build: Builder, boxes: ir.Value) -> ir.Value:
    return build.op("Min", build.op("Max", boxes, 0.0), 1.0)


def _has_area(build: Builder, boxes: ir.Value, axis: int) -> ir.Value:
    y1, x1, y2, x2 = (build.op("Gather", boxes, corner, axis=axis) for corner in range(4))
    return build.op("And", build.op("Greater", y2, y1), build.op("Greater", x2, x1))


def _best_of_each_class(build: Builder, scores: ir.Value, count: int) -> ir.Value:
    by_class = build.op("Transpose", scores, perm=[0, 2, 1])
    best = build.op("TopK", by_class, [count], axis=2, outputs=2)
    lowest = build.op("Transpose", build.slice(best, 2, count - 1, count), perm=[0, 2, 1])
    return build.op("Where", build.op("Less", scores, lowest), 0.0, scores)


def _as_outputs(
    build: Builder,
    detections: list[ir.Value],
    rows: ir.Value | None,
    found: NmsNode,
    surplus: int | None,
    one_class: bool,
) -> list[ir.Value]:
    """`surplus` is how many the plugin gave, if some of them are still to be dropped.

    The plugin's own count is not used: below a threshold of 0.007, EfficientNMS counts rejected scores too.
    """
    nms, (boxes, scores, classes) = found.nms, detections
    if nms.clip == "after":
        boxes = _clipped(build, boxes)
    real = build.op("Greater", scores, float(nms.score_threshold))
    if surplus:
        ranks = np.arange(surplus, 0, -1, dtype=np.float32)[None]
        # The cap counts empty boxes too, so it matters even where it is no lower than max_detections.
        if nms.max_per_class and nms.max_per_class < surplus:
            if one_class:
                ranks[:, nms.max_per_class :] = 0
            else:
                real = build.op("And", real, _within_class_cap(build, classes, surplus, nms.max_per_class))
        if nms.drop_empty:
            real = build.op("And", real, _has_area(build, boxes, 2))
        priority = build.op("Mul", build.cast(real, FLOAT), ranks)
        place, index = build.node("TopK", priority, [nms.max_detections], axis=1, outputs=2).outputs
        real = build.op("Greater", place, 0.5)
        corners = build.op("Expand", build.along("Unsqueeze", index, [2]), [1, 1, 4])
        boxes = build.op("GatherElements", boxes, corners, axis=1)
        scores, classes = (build.op("GatherElements", each, index, axis=1) for each in (scores, classes))
        rows = rows and build.op("GatherElements", rows, index, axis=1)
    if nms.class_offset:
        classes = build.op("Add", classes, float(nms.class_offset))
    shown = build.along("Unsqueeze", real, [2])
    return [
        build.op("Where", shown, boxes, 0.0),
        build.op("Where", real, scores, 0.0),
        build.op("Where", real, classes, 0.0),
        build.along("ReduceSum", build.cast(real, FLOAT), [1], keepdims=1),
        *(append_further(build, found.further, rows, shown, nms.max_detections) if rows else ()),
    ]


def _within_class_cap(build: Builder, classes: ir.Value, count: int, cap: int) -> ir.Value:
    order = np.arange(count, dtype=np.float32)
    ahead = build.op("Less", build.constant(order[None, None, :]), build.constant(order[None, :, None]))
    same = build.op("Equal", build.along("Unsqueeze", classes, [2]), build.along("Unsqueeze", classes, [1]))
    rank = build.along("ReduceSum", build.cast(build.op("And", ahead, same), FLOAT), [2], keepdims=0)
    return build.op("Less", rank, cap - 0.5)
