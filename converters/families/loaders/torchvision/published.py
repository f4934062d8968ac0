"""This module finds torchvision's published weights: by name, in PyTorch's cache, or by a download."""

from __future__ import annotations

import hashlib
import http.client
import inspect
from pathlib import Path
from typing import Any, Mapping
from unittest import mock
from urllib.parse import urlparse

import torch
import torchvision
from torchvision import models

from converters.errors import EngineryError, suggest
from converters.pytorch.detection.reading import further_outputs
from converters.pytorch.factory import explained


def architectures() -> list[str]:
    """Those that take one picture. The others are for video, optical flow or quantized CPU kernels."""
    if not hasattr(models, "list_models"):
        raise EngineryError(
            f"torchvision {torchvision.__version__} cannot find a model by its name.",
            "Use torchvision 0.14 or later, or name its function in source.module and source.factory.",
        )
    return [
        name for part in (models, models.segmentation, models.detection) for name in models.list_models(part)
    ]


def trained(name: str) -> dict[str, Any]:
    """An architecture's published weights, by name. Some of VGG's lack the classifier, and are left out."""
    members = models.get_model_weights(name).__members__
    return {key: weights for key, weights in members.items() if weights.meta["categories"]}


def resolve(typed: str) -> tuple[str, Any, bool]:
    """The architecture and the weights in `torchvision:NAME@WEIGHTS`, and whether the weights were named."""
    name, _, chosen = typed.partition(":")[2].partition("@")
    if (name := name.lower()) not in architectures():
        cause = f"torchvision has no classifier, segmenter or detector called '{name}'."
        raise EngineryError(cause, suggest(name, architectures(), 6))
    for branch in ("mask", "keypoint"):
        if name.startswith(f"{branch}rcnn"):
            raise further_outputs(branch)
    known = trained(name)
    if chosen and chosen.upper() not in known:
        raise EngineryError(f"torchvision's {name} has no weights called '{chosen}'.", suggest(chosen, known))
    return name, known[chosen.upper() or "DEFAULT"], bool(chosen)


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def identify(name: str, digest: str) -> Any:
    """The architecture's published weights that have this hash, if any."""
    return next(
        (each for each in trained(name).values() if digest.startswith(_stated_hash(each) or "none")), None
    )


def cached(weights: Any, name: str) -> Path:
    """The file in PyTorch's cache. Only a missing one needs the network."""
    file = Path(torch.hub.get_dir(), "checkpoints", _file_name(weights))
    if not file.is_file():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(weights.url, str(file), _stated_hash(weights), progress=False)
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise EngineryError(
                f"{weights!r} is not in PyTorch's cache, and downloading {weights.url} failed: {error}",
                f"Download it elsewhere, and put it in {file.parent} or give it as the weights: "
                f"`enginery build torchvision:{name} --weights {file.name}`.",
            ) from error
    elif not sha256(file).startswith(_stated_hash(weights) or ""):
        raise EngineryError(
            f"'{file}' is not {weights!r}: its SHA-256 does not start as its name says.",
            "Delete it, so that it is downloaded again. Weights of your own go in source.weights.",
        )
    return file


def network(name: str, weights: Any, file: Path, args: Mapping[str, Any]) -> Any:
    """torchvision's own function makes it, since that also sets what is not in the tensors."""
    safely = {"weights_only": True} if "weights_only" in inspect.signature(torch.load).parameters else {}
    # A few of the files are in a tar format that only the full unpickler reads. Their hash has been checked.
    with file.open("rb") as stream:
        is_tar = not stream.read(2).startswith((b"PK", b"\x80")) and _stated_hash(weights)
    state = torch.load(str(file), map_location="cpu", **dict.fromkeys(safely, not is_tar))
    with mock.patch.object(type(weights), "get_state_dict", return_value=state):
        return build(name, {**args, "weights": weights})


def build(name: str, args: Mapping[str, Any]) -> Any:
    """Without `weights_backbone=None`, segmenters and detectors would download a backbone."""
    builder = models.get_model_builder(name)
    unloaded = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    try:
        return builder(**{**args, **unloaded})
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise EngineryError(
            f"torchvision cannot make {name}: {explained(error)}",
            "Check source.args, which it is called with.",
        ) from error


def _file_name(weights: Any) -> str:
    return Path(urlparse(weights.url).path).name


def _stated_hash(weights: Any) -> str | None:
    found = torch.hub.HASH_REGEX.search(_file_name(weights))
    return found.group(1) if found else None
