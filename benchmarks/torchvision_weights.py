"""Makes weights with which torchvision's models find something in photos, with no training.

    PYTHON benchmarks/torchvision_weights.py FOLDER PHOTOS NAME...

PYTHON has torchvision and timm. The trunks are timm's trained ones. The other layers are random, with batch
norm statistics from the photos, and last layers that are scaled until a few scores in each photo are high.
So the results depend on the photo and are stable, though they mean nothing.
"""

import argparse
import re
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision import models
from torchvision.transforms import functional

TRUNKS = {
    "mobilenet_v3_large": "mobilenetv3_large_100.ra_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
}
CLASSES = 6
SIDE = 320
# By the name of a last layer: the mean and the deviation that each of its channels is given.
SPREADS = {
    r"head\.classification_head\.module_list\.\d(\.1)?": (0, 2.5),
    r"head\.classification_head\.cls_logits": (-7, 1.6),
    r"head\.regression_head\.module_list\.\d(\.1)?": (0, 1),
    r"head\.regression_head\.bbox_reg": (0, 0.2),
    r"head\.regression_head\.bbox_ctrness": (1, 0.5),
    r"rpn\.head\.cls_logits": (-3, 2),
    r"rpn\.head\.bbox_pred": (0, 0.2),
    r"roi_heads\.box_predictor\.cls_score": (0, 2.5),
    r"roi_heads\.box_predictor\.bbox_pred": (0, 1),
    r"classifier\.(4|high_classifier)": (0, 3),
    r"classifier\.low_classifier": (0, 0.3),
}


def copy_trunk(network: torch.nn.Module, name: str) -> int:
    """Both libraries list the tensors in the same order. Returns how many were copied."""
    source = next((trunk for part, trunk in TRUNKS.items() if part in name), None)
    trained = timm.create_model(source, pretrained=True).state_dict().values() if source else ()
    copied = 0
    for own, tensor in zip(network.state_dict().values(), trained, strict=False):
        if own.numel() != tensor.numel():
            break
        own.copy_(tensor.reshape(own.shape))
        copied += 1
    return copied


def settle(network: torch.nn.Module, name: str, pictures: torch.Tensor) -> None:
    """One pass, in which each layer is adjusted to what reaches it before it is run."""
    done = set()

    def statistics(module, given):
        module.running_mean.copy_(given[0].mean((0, 2, 3)))
        module.running_var.copy_(given[0].var((0, 2, 3)) + given[0].var() / 10)

    def scaling(mean, deviation):
        def hook(module, given, result):
            if module not in done:  # a head that all levels share goes by the finest
                done.add(module)
                values = result.transpose(0, 1).flatten(1)
                gain = deviation / values.std(1)
                module.weight.mul_(gain.view(-1, *[1] * (module.weight.dim() - 1)))
                module.bias.copy_((module.bias - values.mean(1)) * gain + mean)
            return module.forward(*given)

        return hook

    for path, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(statistics)
        for pattern, (mean, deviation) in SPREADS.items():
            if re.fullmatch(pattern, path) and hasattr(module, "bias"):
                # FCOS predicts distances, and its score is a square root.
                fcos = {"bbox_reg": 2, "cls_logits": -8.5} if name.startswith("fcos") else {}
                module.register_forward_hook(scaling(fcos.get(path.rpartition(".")[2], mean), deviation))
    network(pictures)
    for path, bias in network.named_parameters():
        if (
            re.search(r"(classification_head\.module_list.*|cls_score)\.bias", path)
            and len(bias) <= 6 * CLASSES
        ):
            bias[::CLASSES] += 11 if name.startswith("ssd") else 7  # the background


def make(name: str, photos: list[Path]) -> torch.nn.Module:
    torch.manual_seed(0)
    if name in models.list_models(models):
        network = models.get_model(name)
        assert copy_trunk(network, name) == len(network.state_dict()), f"no trained weights fit {name}"
        return network
    detects = name in models.list_models(models.detection)
    size = {"min_size": SIDE, "max_size": SIDE} if detects and not name.startswith("ssd") else {}
    network = models.get_model(name, weights_backbone=None, num_classes=CLASSES, **size).eval()
    copy_trunk(network, name)
    images = [Image.open(photo).convert("RGB").resize((SIDE, SIDE)) for photo in photos]
    pictures = torch.stack([functional.to_tensor(image) for image in images])
    settle(network, name, pictures if detects else (pictures - 0.45) / 0.226)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("names", nargs="+")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    photos = sorted(arguments.photos.glob("*.jpg"))[-6:]
    with torch.no_grad():
        for name in arguments.names:
            torch.save(make(name, photos).state_dict(), arguments.folder / f"{name}.pth")


if __name__ == "__main__":
    main()
