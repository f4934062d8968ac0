"""This module holds the layers of a torchvision detector, without its selections. It keeps to Python 3.8."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional


class Layers(torch.nn.Module):
    """These are the detector's own modules, under its names, for pictures of one size."""

    def __init__(self, detector: Any, picture: Any) -> None:
        super().__init__()
        for name, child in detector.named_children():
            self.add_module(name, child)
        transform = detector.transform
        batch, _ = transform([picture])
        self.size = tuple(int(side) for side in batch.image_sizes[0])
        self.resizes = self.size != tuple(picture.shape[1:])
        self.bars = [int(whole) - side for whole, side in zip(batch.tensors.shape[2:], self.size)]
        self.mean = torch.tensor(transform.image_mean, dtype=torch.float32).view(1, -1, 1, 1)
        self.std = torch.tensor(transform.image_std, dtype=torch.float32).view(1, -1, 1, 1)

    def features(self: Any, images: Any) -> dict[str, Any]:
        images = (images - self.mean) / self.std
        if self.resizes:
            images = functional.interpolate(images, self.size, mode="bilinear", align_corners=False)
        if any(self.bars):
            images = functional.pad(images, [0, self.bars[1], 0, self.bars[0]])
        maps = self.backbone(images)
        return {"0": maps} if torch.is_tensor(maps) else maps


class OneStage(Layers):
    def forward(self: Any, images: Any) -> dict[str, Any]:
        return dict(self.head(list(self.features(images).values())))


class TwoStages(Layers):
    """The two stages stand side by side, since what joins them cannot be traced."""

    def forward(self: Any, images: Any, pooled_regions: Any) -> dict[str, Any]:
        maps, heads = self.features(images), self.roi_heads
        objectness, steps = self.rpn.head(list(maps.values()))
        logits, regression = heads.box_predictor(heads.box_head(pooled_regions))
        return {
            "objectness": objectness,
            "proposal_regression": steps,
            "features": self.pooled_from(maps),
            "cls_logits": logits,
            "bbox_regression": regression,
        }

    def pooled_from(self: Any, maps: dict[str, Any]) -> list[Any]:
        return [each for name, each in maps.items() if name in self.roi_heads.box_roi_pool.featmap_names]
