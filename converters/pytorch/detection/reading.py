"""This module reads what a torchvision detector states. It runs in PyTorch's process, on Python 3.8."""

from __future__ import annotations

import sys
from typing import Any

from converters.errors import EngineryError
from converters.pytorch.detection.layers import Layers
from converters.pytorch.detection.messages import BoxCoder, Detector, SecondStage

_CLASSES = {"SSD": "ssd", "RetinaNet": "retinanet", "FCOS": "fcos", "GeneralizedRCNN": "generalized_rcnn"}


def kind_of(network: Any) -> str | None:
    """Which of torchvision's detectors this is, if any. It does not import torchvision to find out."""
    for kind, file in _CLASSES.items():
        module = sys.modules.get(f"torchvision.models.detection.{file}")
        if module and isinstance(network, getattr(module, kind)):
            return kind
    return None


def further_outputs(branch: str) -> EngineryError:
    """The refusal of a Faster R-CNN with a `mask` or a `keypoint` branch."""
    return EngineryError(
        f"The model is a {branch.title()} R-CNN, whose {branch}s Enginery cannot export.",
        "For its boxes alone, load its weights into the Faster R-CNN with the same backbone, and set "
        f"source.ignore_weights: [roi_heads.{branch}_*].",
    )


def card_of(network: Any) -> dict[str, Any]:
    """A detector normalises pixels of 0..1 itself. The shape is that of the widest picture that it makes."""
    transform = network.transform
    preprocess = {"color": "rgb", "std": 255, "filter": "bilinear", "antialias": False, "rounded": False}
    if transform.fixed_size:
        width, height = transform.fixed_size
    else:
        height, width = min(transform.min_size[-1], transform.max_size), transform.max_size
        preprocess.update(resize="letterbox", align="corner")
    layers = (each for each in network.backbone.modules() if hasattr(each, "in_channels"))
    channels = next((each.in_channels for each in layers), 3)
    if channels != 3:
        preprocess["color"] = "gray" if channels == 1 else None
    return {"task": "detect", "shape": (channels, height, width), "preprocess": preprocess}


def read_detector(network: Any, layers: Layers, picture: Any) -> Detector:
    """Anchors come from the model's own generator, so any that a user configured are kept."""
    kind = kind_of(network)
    batch, _ = network.transform([picture])
    named = layers.features(picture[None])
    maps = list(named.values())
    first = network.rpn if kind == "GeneralizedRCNN" else network
    counts = first.anchor_generator.num_anchors_per_location()
    shared = {
        "size": layers.size,
        "anchors": first.anchor_generator(batch, maps)[0].numpy(),
        "levels": [int(count * each.shape[2] * each.shape[3]) for count, each in zip(counts, maps)],
    }
    if first is network:
        return Detector(
            kind=str(kind),
            coder=None if kind == "FCOS" else _coder(network.box_coder),
            classes=network.head(maps)["cls_logits"].shape[2],
            candidates=network.topk_candidates,
            second=None,
            **_limits(network),
            **shared,
        )
    heads = network.roi_heads
    pool = heads.box_roi_pool
    pool.scales = pool.map_levels = None  # it keeps those of the first picture that it ever saw
    pooled = pool(named, [picture.new_zeros(1, 4)], [layers.size])
    return Detector(
        kind="FasterRCNN",
        coder=_coder(first.box_coder),
        classes=heads.box_predictor(heads.box_head(pooled))[0].shape[1],
        candidates=None,
        second=_second_stage(network, layers.pooled_from(named)),
        **_limits(heads),
        **shared,
    )


def _limits(module: Any) -> dict[str, Any]:
    return {
        "score_threshold": float(module.score_thresh),
        "iou_threshold": float(module.nms_thresh),
        "detections": int(module.detections_per_img),
    }


def _coder(coder: Any) -> BoxCoder:
    return BoxCoder(tuple(map(float, coder.weights)), float(coder.bbox_xform_clip))


def _second_stage(network: Any, maps: list[Any]) -> SecondStage:
    rpn, pool = network.rpn, network.roi_heads.box_roi_pool
    if pool.sampling_ratio < 1:
        raise EngineryError(
            "The model's RoIAlign takes more samples from larger boxes, so its shapes are not fixed.",
            "Give MultiScaleRoIAlign a sampling_ratio, such as 2.",
        )
    mapper = pool.map_levels
    finer = range(mapper.k_min + 1, mapper.k_max + 1) if len(maps) > 1 else ()
    return SecondStage(
        candidates=rpn.pre_nms_top_n(),
        proposals=rpn.post_nms_top_n(),
        score_threshold=float(rpn.score_thresh),
        iou_threshold=float(rpn.nms_thresh),
        smallest_side=float(rpn.min_size),
        maps=[tuple(each.shape[1:]) for each in maps],
        scales=list(pool.scales),
        areas=[(mapper.s0 * 2 ** (level - mapper.lvl0 - mapper.eps)) ** 2 for level in finer],
        bins=tuple(pool.output_size),
        sampling_ratio=pool.sampling_ratio,
        coder=_coder(network.roi_heads.box_coder),
    )
