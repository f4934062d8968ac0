"""A model's own NonMaxSuppression, which cleanup spelled out, becomes the plugin that the release has.

    scores ─ TopK ─┬─ each box's rank, as its score ─ plugin ─ the ranks that are left ─ Gather ─ indices
    boxes ─ Gather ┘

The rest of the graph wants the indices of the boxes that are kept, and the plugins give none. So each box
carries its rank through the plugin, which also settles equal scores as TopK does. Each class goes in as an
image of its own, since ONNX limits the boxes of a class and the plugins those of an image.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from converters.findings import Check, Repair
from converters.graph.editing import Builder, replace_value
from converters.graph.interface import Suppression
from converters.graph.names import tensors_of
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.crowds import LOWEST, sort_keys
from converters.heads.nms.overlap import as_column, flags, top_k
from converters.heads.nms.rules import TOPK_LIMIT, Nms
from targets.catalogue.operators import operators_of
from targets.lowering.operators import nms_plugins as plugins
from targets.lowering.operators.nms_plugins import BATCHED, EFFICIENT
from targets.lowering.rewrite import drop_unused, keep_in_fp32
from targets.platform import Platform
from targets.tracing.annotation import annotate
from targets.tracing.sizes import Sizes

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
PREFIX = "own_nms"
_PLUGINS = {"auto": (EFFICIENT, BATCHED), "efficient": (EFFICIENT,), "batched": (BATCHED,)}
_BOXES_A_DETECTION = 12
"""At a cut of 0.001, YOLOv5n's 300 best detections of a photo came from up to twelve times as many scores."""
_STEP = 2.0**-13
"""Between the scores of two ranks. All of them then lie between a half and 1, and are exact in float32."""
_CUT = 0.25


def lower_own_nms(
    model: ir.Model,
    suppressions: Sequence[Suppression],
    platform: Platform,
    sizes: Sizes,
    choice: str,
    prove: Callable[[ir.Model], Check],
) -> list[Repair]:
    """Changes the model only if `prove` passes a copy in which the plugins' twins stand for them."""
    tensors = tensors_of(model)
    usable = (each for each in suppressions if tensors.keys() >= {*each.reads, *each.gives})
    chosen = [(each, plugin) for each in usable if (plugin := _chosen(each, platform, choice))]
    if not chosen:
        return []
    nodes, attempt = tuple(each.node for each, _ in chosen), model.clone()
    _rewrite(attempt, chosen, platform, sizes)
    if (proof := prove(plugins.twin_of(attempt, None))).status != "passed":
        detail = f"the model's NMS stays plain, since a plugin was not shown to give the same: {proof.detail}"
        return [Repair(name="lower_nms", detail=detail, nodes=nodes)]
    _rewrite(model, chosen, platform, sizes)
    repairs = []
    for each, plugin in chosen:
        reach = _reach(each, plugin, platform)
        limit = f", which looks at the best {reach} boxes of a class" if reach < each.anchors else ""
        repairs.append(
            Repair(name="lower_nms", detail=f"the model's NMS as {plugin}{limit}", nodes=(each.node,))
        )
    return repairs


def keep_own_nms_in_fp32(model: ir.Model) -> None:
    """After the other lowerings, whose new nodes take their names from those that they replace."""
    for node in model.graph:
        if (node.name or "").startswith(f"{PREFIX}/"):
            keep_in_fp32(node.outputs[0])


def _reach(nms: Suppression, plugin: str, platform: Platform) -> int:
    efficient = plugins.efficient_candidates(platform.compute_capability)
    return min(nms.anchors, TOPK_LIMIT, efficient if plugin == EFFICIENT else plugins.BATCHED_CANDIDATES)


def _chosen(nms: Suppression, platform: Platform, choice: str) -> str | None:
    # At a threshold of 0, EfficientNMS suppresses boxes that do not even touch.
    needed = min(nms.anchors, nms.kept * (_BOXES_A_DETECTION if choice == "auto" else 1))
    present = (plugin for plugin in _PLUGINS.get(choice, ()) if plugin in operators_of(platform))
    return next(
        (plugin for plugin in present if nms.iou > 0 and _reach(nms, plugin, platform) >= needed), None
    )


def _rewrite(
    model: ir.Model, chosen: Sequence[tuple[Suppression, str]], platform: Platform, sizes: Sizes
) -> None:
    annotate(model, sizes)
    graph, tensors = model.graph, tensors_of(model)
    for nms, plugin in chosen:
        old = [tensors[name] for name in nms.gives]
        first = next(node for node in graph if any(value in old for value in node.outputs))
        build, reach = Builder(graph, PREFIX, before=first), _reach(nms, plugin, platform)
        results = _around_plugin(build, [tensors[name] for name in nms.reads], nms, plugin, reach)
        for value, result in zip(old, results, strict=True):
            replace_value(value, build.op("Reshape", result, [size or -1 for size in fixed_sizes(value)]))
    model.opset_imports[plugins.DOMAIN] = 1
    drop_unused(model)


def _around_plugin(
    build: Builder, inputs: Sequence[ir.Value], nms: Suppression, plugin: str, reach: int
) -> tuple[ir.Value, ir.Value]:
    """For each image and class: the indices of the boxes that are kept, best first, and their number."""
    *ends, scores, passing = (
        build.op("Reshape", build.as_type(each, FLOAT), [-1, nms.anchors]) for each in inputs
    )
    keys = sort_keys(build, scores, build.op("Greater", passing, 0.5))
    best, order = top_k(build, keys, reach, axis=1)
    places = build.op("Reshape", order, [-1, nms.classes * reach])
    picked = (
        build.op("Reshape", build.op("GatherElements", end, places, axis=1), [-1, reach, 1]) for end in ends
    )
    boxes = build.op("Concat", *picked, axis=2)
    by_rank = 1 - _STEP * np.arange(reach, dtype=np.float32)[None]
    ranked = as_column(build, build.op("Mul", flags(build, "Greater", best, 1.5 * LOWEST), by_rank))
    for value, width in ((boxes, 4), (ranked, 1)):
        value.dtype, value.shape = FLOAT, ir.Shape([None, reach, width])
    rules = Nms(
        score_threshold=_CUT, iou_threshold=nms.iou, max_detections=nms.kept, candidates_per_class=reach
    )
    found = plugins.call_plugin(build, plugin, boxes, ranked, rules)[1]
    real = flags(build, "Greater", found, _CUT)
    ranks = build.op("Mul", build.op("Mul", build.op("Sub", 1.0, found), 1 / _STEP), real)
    picks = build.op("GatherElements", order, build.cast(ranks, INT64), axis=1)
    return picks, build.cast(build.along("ReduceSum", real, [1], keepdims=1), INT64)
