"""torchvision's detectors around a backbone of a few channels, with limits so low that each of them bites."""

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

SIZE = {"min_size": 72, "max_size": 100}  # which torchvision pads to 96 × 128
SIDES = ((12,), (24,), (48,))


class Backbone(nn.Module):
    out_channels = 32

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            [nn.Conv2d(3, 32, 4, 4), nn.Conv2d(32, 32, 2, 2), nn.Conv2d(32, 32, 2, 2)]
        )

    def forward(self, x):
        maps = {}
        for level, stage in enumerate(self.stages):
            x = stage(x)
            # Without this, all cells of the padding would tie, and PyTorch's topk breaks ties in any order.
            position = torch.arange(x.shape[2])[:, None] * 0.37 + torch.arange(x.shape[3]) * 0.11
            x = maps[str(level)] = torch.sin(2 * x + position)
        return maps


def lively(network):
    """torchvision starts its heads near zero, where no score would pass."""
    for name, layer in network.named_modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
            layer.weight.data *= 0.3 if "bbox" in name else 1
    return network


def ssd(**given):
    backbone, anchors = Backbone(), DefaultBoxGenerator([[2]] * 3)
    backbone.out_channels = [32] * 3
    return lively(detection.ssd.SSD(backbone, anchors, (80, 64), 4, topk_candidates=12, **given))


def retinanet(**given):
    anchors = AnchorGenerator(SIDES, ((0.5, 2.0),) * 3)
    given = {"topk_candidates": 25, **SIZE, **given}
    return lively(detection.RetinaNet(Backbone(), 3, anchor_generator=anchors, **given))


def fcos():
    anchors = AnchorGenerator(SIDES, ((1.0,),) * 3)
    network = detection.FCOS(Backbone(), 3, anchor_generator=anchors, topk_candidates=25, **SIZE)
    lively(network).head.regression_head.bbox_reg.bias.data += 0.7
    return network


def faster_rcnn(kind=detection.FasterRCNN, sampling_ratio=2, **given):
    pool = MultiScaleRoIAlign(["0", "1", "2"], (3, 2), sampling_ratio, canonical_scale=40)
    limits = {"rpn_pre_nms_top_n_test": 110, "rpn_post_nms_top_n_test": 150, "rpn_score_thresh": 0.4}
    network = kind(
        Backbone(),
        rpn_anchor_generator=AnchorGenerator(SIDES, ((0.5, 2.0),) * 3),
        box_roi_pool=pool,
        box_head=TwoMLPHead(32 * 6, 24),
        box_predictor=FastRCNNPredictor(24, 91),
        **{"rpn_nms_thresh": 0.4, **limits, **SIZE, **given},
    )
    network.roi_heads.box_predictor = FastRCNNPredictor(24, 4)
    return lively(network)


def mask_rcnn():
    masks = detection.mask_rcnn.MaskRCNNPredictor(256, 8, 4)
    return faster_rcnn(detection.MaskRCNN, mask_predictor=masks)


def shifted_ssd():
    """Its own post-processing, as a subclass might have."""
    network = ssd()
    original = network.postprocess_detections
    network.postprocess_detections = lambda *given: [
        {**found, "labels": found["labels"] - 1} for found in original(*given)
    ]
    return network


def diverged():
    network = retinanet()
    network.head.classification_head.cls_logits.bias.data[:] = torch.nan
    return network
