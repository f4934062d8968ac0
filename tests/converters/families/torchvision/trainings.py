"""Saves torchvision's models as users come by them. The tests call these functions in PyTorch's process."""

import hashlib
from pathlib import Path
from unittest import mock

import torch
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from converters.families.loaders.torchvision import load
from converters.pytorch.messages import Model

BLANK = dict.fromkeys(Model._fields) | {"format": "family", "args": {}, "ignore_weights": []}


def as_if_downloaded(name, **args):
    """The network that torchvision makes around published weights, which here stay random."""
    with (
        mock.patch.object(models.WeightsEnum, "get_state_dict"),
        mock.patch("torch.nn.Module.load_state_dict"),
    ):
        return models.get_model(name, **args)


def save(name, file, args=None, last=None):
    """`last` is a layer to replace with one for three classes, as fine-tuning does."""
    network = as_if_downloaded(name, **args or {})
    if last:
        parent, _, key = last.rpartition(".")
        old = network.get_submodule(last)
        is_linear = isinstance(old, torch.nn.Linear)
        new = torch.nn.Linear(old.in_features, 3) if is_linear else torch.nn.Conv2d(old.in_channels, 3, 1)
        setattr(network.get_submodule(parent), key, new)
    for module in network.modules():
        if isinstance(module, FrozenBatchNorm2d):  # so small that the epsilon matters
            module.running_var.fill_(1e-4)
            module.weight.fill_(5e-3)
    torch.save({"epoch": 3, "model": network.state_dict()}, file)
    return network.eval()


def reloaded(name, file, args, last):
    """The largest difference between the layers' results before and after, and the loaded model's card."""
    original = save(name, file, args, last)
    loaded = load(Model(**BLANK | {"name": f"torchvision:{name}", "weights": str(file)}))
    picture = torch.rand(2, 3, 64, 64)

    def result(network):
        if not hasattr(network, "transform"):
            given = network(picture)
            return given["out"] if isinstance(given, dict) else given
        maps = list(network.backbone(picture).values())
        return network.head(maps)["cls_logits"] if hasattr(network, "head") else maps[0]

    with torch.no_grad():
        before, after = result(original), result(loaded.network.eval())
    assert torch.equal(*(next(each.parameters()) for each in (original, loaded.network)))
    return float((before - after).abs().max() / before.abs().max()), loaded.card


def write(**given):
    save(**given)


def publish(name, folder):
    """Points the default weights at a local file, which is named by its hash as torchvision's are."""
    file = Path(folder, "weights.pth")
    torch.save(models.get_model(name).state_dict(), file)
    file = file.rename(file.with_name(f"{name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth"))
    models.get_model_weights(name).DEFAULT.value.url = file.as_uri()
    return file, Path(torch.hub.get_dir(), "checkpoints", file.name)
