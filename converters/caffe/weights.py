"""This module hands each layer its blobs, and notes every way in which the weights fail to fit."""

import math
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from converters.caffe.caffemodel import Blobs, layers_between
from converters.caffe.definition import LayerText
from converters.caffe.parameters import scalar
from converters.caffe.prototxt import Message
from converters.errors import EngineryError, first_few

_LEGACY_AXES = ("num", "channels", "height", "width")


class ForeignWeights(EngineryError):
    """The weights are not this network's, whichever converter reads them."""


class Weights:
    """These are the blobs of a .caffemodel and of the prototxt, and what has become of them."""

    def __init__(self, file: str | None, blobs: Blobs, layers: Sequence[LayerText]) -> None:
        self.file = file
        self.blobs = {layer.name: inline for layer in layers if (inline := _inline(layer))} | blobs
        self.faults: dict[LayerText, str] = {}
        self.filled: list[str] = []
        self.owners: dict[str, LayerText] = {}
        self.names = Counter(layer.name for layer in layers)
        self.permissive = {name for layer in layers if _is_permissive(layer) for name in _shared_names(layer)}
        # Layers that name a parameter share one array, so the last one that Caffe loads is what all see.
        by_name = {layer.name: layer for layer in layers}
        self.shared = {
            shared: blob
            for name, own in self.blobs.items()
            if name in by_name
            for shared, blob in zip(_shared_names(by_name[name]), own, strict=False)
            if shared
        }

    def take(self, layer: LayerText, index: int, shape: Sequence[int]) -> np.ndarray:
        """One blob. After a fault it gives ones, so that the other faults can be found too."""
        own = self.blobs.get(layer.name, [])
        name = dict(enumerate(_shared_names(layer))).get(index, "")
        if (shared := self.shared.get(name)) is not None and (
            shared.size == math.prod(shape) if name in self.permissive else _fits(shared, shape)
        ):
            return shared.reshape(shape)
        if own and self.owners.setdefault(layer.name, layer) is not layer:
            fault = "has the name of an earlier layer with weights"
        elif index < len(own):
            if _fits(own[index], shape):
                return own[index].reshape(shape)
            fault = f"needs a blob of shape {list(shape)}, but the file has {list(own[index].shape)}"
        elif not own and (fixed := _fixed_filling(layer, index, shape)) is not None:
            self.filled += [layer.name] if not index else []
            return fixed
        else:
            fault = f"needs more than the file's {len(own)} blobs" if own else "is not in the file"
        self.faults.setdefault(layer, fault)
        return np.broadcast_to(np.float32(1), shape)

    def finish(self, layer: LayerText, taken: int) -> None:
        stored = len(self.blobs.get(layer.name, ()))
        # An activation is often given its convolution's name.
        if taken < stored and (taken or self.names[layer.name] == 1):
            self.faults.setdefault(layer, f"uses {taken} of the file's {stored} blobs")

    @property
    def strangers(self) -> list[str]:
        """The layers that have weights in the file, and no place in the prototxt."""
        return [name for name in self.blobs if name not in self.names]

    def refuse_skipped(self, path: Path, ignored: Sequence[str]) -> None:
        """A VGG-19's weights fill a VGG-16 without a gap. A head for training feeds no other layer."""
        strangers = [name for name in self.strangers if not any(fnmatchcase(name, each) for each in ignored)]
        between = layers_between(path, self.owners) if strangers else ()
        if skipped := [name for name in strangers if name in between]:
            raise ForeignWeights(
                f"The weights in '{self.file}' belong to a deeper network: {', '.join(skipped[:8])} "
                "lay between layers of this prototxt, which lacks them.",
                "Use the prototxt that the weights were trained with. If those layers are left out on "
                "purpose, list them in source.ignore_weights.",
            )

    def require_fit(self) -> None:
        """Caffe itself runs a layer that it finds no weights for on random ones, without a word."""
        if not self.faults:
            return
        if self.file is None:
            raise EngineryError("source.weights is missing.", "Name the network's .caffemodel in it.")
        lines = [f"line {layer.line}: {layer} {fault}" for layer, fault in self.faults.items()]
        listed = first_few(lines, 8, "\n  ")
        unused = [name for name in self.blobs if name not in self.owners]
        fix = "Use the prototxt and the weights of one network, at the input size it was trained for."
        raise ForeignWeights(
            f"The weights in '{self.file}' belong to another network:\n  {listed}",
            fix + (f" The file also has weights for {', '.join(unused[:8])}." if unused else ""),
        )


def _fits(blob: np.ndarray, shape: Sequence[int]) -> bool:
    """Old files give every blob four axes. Where the ranks agree, a 1×7 kernel is not a 7×1."""
    if blob.ndim == len(shape):
        return blob.shape == tuple(shape)
    return blob.squeeze().shape == tuple(size for size in shape if size != 1)


def _is_permissive(layer: LayerText) -> bool:
    modes = layer.body.texts("blob_share_mode") + layer.body.block("param").texts("share_mode")
    return bool({"PERMISSIVE", "1"} & set(modes))


def _shared_names(layer: LayerText) -> list[str]:
    fields = layer.body.named("param")
    return [field.value if isinstance(field.value, str) else field.value.text("name") for field in fields]


def _inline(layer: LayerText) -> list[np.ndarray]:
    """Blobs that are written out in the prototxt."""
    arrays = []
    for blob in layer.body.blocks("blobs"):
        dims = blob.block("shape").texts("dim") or [blob.text(key, "1") for key in _LEGACY_AXES]
        has_shape = blob.named("shape", *_LEGACY_AXES)
        try:
            values = np.array([scalar(float, text) for text in blob.texts("data")], np.float32)
            arrays.append(values.reshape([int(dim) for dim in dims]) if has_shape else values)
        except ValueError as error:
            raise EngineryError(
                f"Line {layer.line} of the prototxt: {layer} has a faulty `blobs`: {error}.", "Correct it."
            ) from error
    return arrays


def _fixed_filling(layer: LayerText, index: int, shape: Sequence[int]) -> np.ndarray | None:
    """The blob of a layer that was never meant to learn: a bilinear kernel, or a frozen constant."""
    settings = layer.body.block(*(field.name for field in layer.body.fields if field.name.endswith("_param")))
    first = settings.block("weight_filler", "filler", "scale_filler")
    frozen = any(not spec.text("lr_mult", "1").strip("0.") for spec in layer.body.blocks("param")[:1])
    if not (first.text("type") == "bilinear" or (frozen and first.named("value"))):
        return None
    filler: Message = settings.block("bias_filler") if index else first
    if filler.text("type", "constant") == "constant":
        return np.full(shape, scalar(float, filler.text("value", "0")), np.float32)
    if filler.text("type") != "bilinear" or len(shape) != 4 or shape[2] != shape[3]:
        return None
    side = shape[3]
    ramp = 1 - np.abs(np.arange(side) - (side - 1) / 2) / math.ceil(side / 2)
    return np.broadcast_to(np.outer(ramp, ramp), shape).astype(np.float32)
