"""Small detectors with the endings that exporters give them. Run as a script, since it imports PyTorch."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.onnx import symbolic_helper

SIDE, CLASSES, OPSET = 32, 3, 13

library = torch.library.Library("vision", "DEF")
library.define("nms(Tensor boxes, Tensor scores, float iou) -> Tensor")
library.impl("nms", lambda boxes, scores, iou: scores.argsort(descending=True)[:3], "CPU")


@symbolic_helper.parse_args("v", "v", "f")
def nms_symbolic(g, boxes, scores, iou):
    """The nodes that torchvision writes."""
    from torch.onnx.symbolic_opset11 import select, squeeze

    def constant(value, dtype=torch.long):
        return g.op("Constant", value_t=torch.tensor([value], dtype=dtype))

    boxes, scores = (
        symbolic_helper._unsqueeze_helper(g, boxes, [0]),
        symbolic_helper._unsqueeze_helper(g, scores, [0, 1]),
    )
    rows = g.op("NonMaxSuppression", boxes, scores, constant(sys.maxsize), constant(iou, torch.float))
    return squeeze(g, select(g, rows, 1, constant(2)), 1)


@torch.jit.script
def batched_nms(boxes, scores, labels, iou: float):
    if boxes.numel() == 0:
        return torch.empty((0,), dtype=torch.int64)
    shift = labels.to(boxes) * (boxes.max() + 1)
    return torch.ops.vision.nms(boxes + shift[:, None], scores, iou)


class OnnxNms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, boxes, scores, most, iou, score):
        return torch.tensor([[0, 0, index] for index in range(30)])

    @staticmethod
    def symbolic(g, *inputs):
        return g.op("NonMaxSuppression", *inputs)


def onnx_nms(boxes, scores, most):
    return OnnxNms.apply(boxes, scores, torch.tensor([most]), torch.tensor([0.45]), torch.tensor([0.4]))


def plain(boxes, scores):
    best = scores[0].max(1).values
    keep = torch.ops.vision.nms(boxes[0], best, 0.5)
    return boxes[0][keep], best[keep]


def torchvision(boxes, scores):
    best, labels = scores[0].max(1)
    chosen = torch.where(best > 0.4)[0]
    boxes, best, labels = boxes[0][chosen], best[chosen], labels[chosen]
    large = torch.where(boxes[:, 2] - boxes[:, 0] >= 9)[0]
    boxes, best, labels = boxes[large], best[large], labels[large]
    keep = batched_nms(boxes, best, labels, 0.5)[:20]
    return boxes[keep], best[keep], labels[keep]


def yolov5(boxes, scores):
    rows, labels = (scores[0] > 0.4).nonzero().T
    found = torch.cat([boxes[0][rows], scores[0][rows, labels, None], labels[:, None].float()], 1)
    found = found[found[:, 4].argsort(descending=True)[:1000]]
    return found[torch.ops.vision.nms(found[:, :4] + found[:, 5:] * 7680, found[:, 4], 0.45)[:50]]


def yolov7(boxes, scores):
    best, labels = scores.max(2, keepdim=True)
    rows = onnx_nms(boxes + labels.float() * 640, best.transpose(1, 2).contiguous(), 25)
    image, box = rows[:, 0], rows[:, 2]
    columns = [image.unsqueeze(1).float(), boxes[image, box], labels[image, box].float(), best[image, box]]
    return torch.cat(columns, 1)


def ultralytics(boxes, scores):
    """It pads by itself, so its output has a fixed size."""
    out = torch.zeros(1, 30, 6)
    best, labels = scores[0].max(-1)
    mask = best > 0.4
    box, best, labels = boxes[0][mask], best[mask], labels[mask]
    shifted = box / SIDE + labels.view(labels.shape[0], 1).expand(labels.shape[0], 4) * 4
    keep = torch.ops.vision.nms(shifted, best, 0.45)[:30]
    found = torch.cat([box[keep], best[keep].view(-1, 1), labels[keep].view(-1, 1).float()], -1)
    out[0] = nn.functional.pad(found, (0, 0, 0, 30 - found.shape[0]))
    return out


def mmdeploy(boxes, scores):
    count = scores.shape[0]
    images = torch.arange(count).view(-1, 1)
    best = scores.max(-1).values.topk(50).indices
    boxes, scores = boxes[images, best], scores[images, best].permute(0, 2, 1)
    rows = onnx_nms(boxes, scores, 10)
    image, label, box = rows[:, 0], rows[:, 1], rows[:, 2]
    found = torch.cat([boxes[image, box], scores[image, label, box].unsqueeze(1)], 1)
    own = image == images
    found = found.unsqueeze(0).repeat(count, 1, 1).where(own.unsqueeze(-1), found.new_zeros(1))
    labels = label.unsqueeze(0).repeat(count, 1).where(own, label.new_ones(1) * -1)
    found = torch.cat([found, found.new_zeros((count, 1, 5))], 1)
    labels = torch.cat([labels, labels.new_zeros((count, 1))], 1)
    size, most = found.shape[1], torch.tensor(20)
    order = found[:, :, -1].topk(torch.where(most < size, most, size), dim=1).indices
    return found[images, order], labels[images, order]


def per_class(boxes, scores):
    found = []
    for label in range(CLASSES):
        mask = scores[0, :, label] > 0.4
        box, score = boxes[0][mask], scores[0, :, label][mask]
        keep = torch.ops.vision.nms(box, score, 0.5)[:8]
        found.append(torch.cat([box[keep], score[keep, None], torch.full_like(score[keep, None], label)], 1))
    return torch.cat(found)


ENDINGS = {
    each.__name__: each for each in (plain, torchvision, yolov5, yolov7, ultralytics, mmdeploy, per_class)
}


class Detector(nn.Module):
    """It sees nothing in values of -1..1, like a trained one in generated pictures, and much in larger."""

    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.ending, self.body, self.head = ending, nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 4 + CLASSES, 1)
        self.head.bias.data[4:] = -3
        steps = torch.arange(2.0, SIDE, 4)
        self.register_buffer("centres", torch.cartesian_prod(steps, steps))

    def forward(self, x):
        raw = self.head(self.body(x).relu()).flatten(2).transpose(1, 2).sigmoid()
        sides = 2 + raw[..., :4] * 10
        boxes = torch.cat([self.centres - sides[..., :2], self.centres + sides[..., 2:]], -1)
        return self.ending(boxes, raw[..., 4:])


if __name__ == "__main__":
    torch.onnx.register_custom_op_symbolic("vision::nms", nms_symbolic, OPSET)
    for name, ending in ENDINGS.items():
        dynamic = {"x": {0: "batch"}} if name in ("yolov7", "mmdeploy") else None
        path, picture = Path(sys.argv[1]) / f"{name}.onnx", torch.randn(1, 3, SIDE, SIDE) * 10
        options = {"input_names": ["x"], "dynamic_axes": dynamic, "opset_version": OPSET, "dynamo": False}
        torch.onnx.export(Detector(ending).eval(), (picture,), path, **options)
