"""This module makes the form of a torchvision architecture that a user's own weights fit."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping
from unittest import mock

import torch
from torchvision import models
from torchvision.models.detection import ssdlite

from converters.errors import EngineryError
from converters.families.loaders.torchvision import published
from converters.pytorch.messages import Model
from converters.pytorch.weights import closest_state, load_weights, saved_sizes

_AUXILIARY = ("aux_classifier.", "AuxLogits.", "aux1.", "aux2.")
"""These heads serve only training, and often keep the class count of the weights that it started from."""
_WITHOUT_EPSILON = ("FasterRCNN_ResNet50_FPN_Weights.COCO_V1", "RetinaNet_ResNet50_FPN_Weights.COCO_V1")


def fitted(name: str, base: Any, checkpoint: Any, file: str, source: Model) -> tuple[Any, int, list[str]]:
    """The loaded network, its class count and any warnings. `base` are the weights that it started from."""
    ignored = [*source.ignore_weights, *(f"{prefix}*" for prefix in _AUXILIARY)]
    forms = _forms(name, base, source.args, checkpoint, source.weights_key)
    network, classes, state = min(forms, key=lambda form: _misfits(form[0], form[2]))
    try:
        notes = load_weights(network, checkpoint, file, source.weights_key, ignored)
    except EngineryError as error:
        if not _misfits(network, state) or (source.weights_key and not state):
            raise
        fix = (
            fitting_line(checkpoint, file, source.weights_key)
            or "A network that you changed in more than its class count needs source.factory. Tensors that "
            "served only in training go in source.ignore_weights."
        )
        raise EngineryError(error.cause, fix) from error
    if repr(base) in _WITHOUT_EPSILON:
        _drop_epsilon(network, state)
    return network, classes, notes


def fitting_line(checkpoint: Any, file: str, key: str | None = None) -> str:
    """The command for the architectures that these weights fit. It is empty if they fit none."""
    sizes, names = saved_sizes(checkpoint), []
    for name in published.architectures():
        base = models.get_model_weights(name).DEFAULT
        # Another class count changes only the last layers, and so rules most architectures out unbuilt.
        stated = base.meta["num_params"]
        if any(
            stated / 3 < size < 3 * stated and abs(size - stated) < max(stated / 5, 4e6) for size in sizes
        ):
            with contextlib.suppress(EngineryError), _without_memory(name):
                if any(
                    not _misfits(each, state) for each, _, state in _forms(name, base, {}, checkpoint, key)
                ):
                    names.append(name)
    if not names:
        return ""
    others = f" They also fit {', '.join(names[1:])}: name the one that was trained." if names[1:] else ""
    line = f"enginery build torchvision:{names[0]} --weights {file}"
    return f"They fit torchvision's {names[0]}, so run `{line}`.{others}"


def _without_memory(name: str) -> Any:
    """Shapes are all that is compared. These architectures compute with tensors while they are made."""
    computes = name.startswith(("regnet", "ssd"))
    return (
        torch.device("meta")
        if hasattr(torch.device, "__enter__") and not computes
        else contextlib.nullcontext()
    )


def _forms(
    name: str, base: Any, args: Mapping[str, Any], checkpoint: Any, key: str | None
) -> Iterator[tuple[Any, int, dict[str, Any]]]:
    """Each form with the class count of the weights, and those under its names, until one fits."""
    given = {**_implied(name, base), **args}
    for reduced in (False, True) if name.startswith(("mobilenet_v3", "ssdlite")) else (None,):
        classes = given.get("num_classes", len(base.meta["categories"]))
        network = _built(name, {"num_classes": classes, **given}, reduced)
        state = closest_state(network, checkpoint, key)
        if "num_classes" not in given and (saved := _class_count(network, state, classes)) != classes:
            network, classes = _built(name, {**given, "num_classes": saved}, reduced), saved
        yield network, classes, state
        if not _misfits(network, state):
            return


def _implied(name: str, base: Any) -> dict[str, Any]:
    """What torchvision sets when it loads published weights, and a training from them therefore had."""
    if name in ("googlenet", "inception_v3"):
        return {"transform_input": True, "aux_logits": False, "init_weights": False}
    return {"image_size": base.meta["min_size"][0]} if name.startswith("vit_") else {}


def _built(name: str, args: dict[str, Any], reduced_tail: bool | None) -> Any:
    if reduced_tail is None:
        return published.build(name, args)
    if not name.startswith("ssdlite"):
        return published.build(name, {"reduced_tail": reduced_tail, **args})

    def backbone(**given: Any) -> Any:
        return models.mobilenet_v3_large(**{**given, "reduced_tail": reduced_tail})

    # SSDLite has no argument for it: the tail is whole only where it downloads the backbone's weights.
    with mock.patch.object(ssdlite, "mobilenet_v3_large", backbone):
        return published.build(name, args)


def _class_count(network: Any, state: Mapping[str, Any], classes: int) -> int:
    """A last layer has so many rows for each class. The last bias of another length tells their number."""
    for name, own in reversed(list(network.state_dict().items())):
        saved = state.get(name)
        if not name.endswith("bias") or saved is None or saved.dim() != 1 or len(own) % classes:
            continue
        count, rest = divmod(len(saved), len(own) // classes)
        if count not in (0, classes) and not rest:
            return count
    return classes


def _misfits(network: Any, state: Mapping[str, Any]) -> int:
    """How many tensors are on one side only, or differ in shape."""
    own, saved = (
        {
            (name, tuple(tensor.shape))
            for name, tensor in tensors.items()
            if not name.startswith(_AUXILIARY) and not name.endswith("num_batches_tracked")
        }
        for tensors in (network.state_dict(), state)
    )
    return len(own ^ saved)


def _drop_epsilon(network: Any, state: Mapping[str, Any]) -> None:
    """A FrozenBatchNorm2d counts no batches. With these weights, torchvision sets its epsilon to zero."""
    frozen = [
        module
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.BatchNorm2d) and f"{name}.num_batches_tracked" not in state
    ]
    if all(module.running_var.min() > 0 for module in frozen):  # or it cannot have been trained so
        for module in frozen:
            module.eps = torch.finfo(torch.float32).tiny  # PyTorch's own layer refuses zero
