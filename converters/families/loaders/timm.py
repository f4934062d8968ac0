"""This loader makes timm's networks, and reads their cards from timm's own configs."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping
from unittest import mock

from converters.errors import EngineryError, first_few, suggest
from converters.frontends.extras import require_extra

require_extra("timm", "timm", "huggingface_hub")

import timm
import timm.data
import torch

from converters.families.loaders.downloads import commit_of, split_name
from converters.families.loaders.model_files import HubFiles, ModelFiles
from converters.families.saved_folder import WEIGHTS, saved_config
from converters.pytorch.messages import Loaded, Model
from converters.pytorch.unpickling import load_file
from converters.pytorch.weights import load_weights, state_dicts

_FILTERS = {
    "nearest": "nearest",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    "lanczos": "lanczos",
    "box": "area",
}
_RESIZES = {"center": "crop", "squash": "squash"}
_AVERAGED = "state_dict_ema"

Maker = Callable[..., Any]
"""It makes the network, given keywords of `timm.create_model`."""


def find_commit(name: str, refresh: bool) -> str | None:
    model, revision = split_name(name)
    repo = _published(model).hf_hub_id
    return commit_of(repo, revision, refresh) if repo else None


def load(source: Model) -> Loaded:
    if not source.name:
        path = Path(source.path or "")
        return load_saved(source, ModelFiles(path)) if saved_config(path) else _load_training(source, path)
    name, revision = split_name(source.name)
    make = _maker(name, source.args)
    if source.weights:
        _registered(name)
        return _with_own_weights(source, make, _read(source, Path(source.weights)), Path(source.weights))
    published = _published(name)
    overlay: dict[str, Any] = {}
    files = HubFiles(published.hf_hub_id, revision) if published.hf_hub_id else None
    if files:
        file = files.weights(_weight_names(published.hf_hub_filename))
        is_foreign = file.suffix == ".npz"
        overlay = {"file": str(file), "custom_load": True} if is_foreign else _given(_state(source, file))
    loaded = _loaded(source, _pretrained(source, make, overlay), [], has_labels=True)
    return files.stamped(loaded) if files else loaded


def load_saved(source: Model, files: ModelFiles) -> Loaded:
    _registered(files.config()["architecture"])
    make = _maker(f"local-dir:{files.folder}", source.args)
    if source.weights:
        return _with_own_weights(source, make, _read(source, Path(source.weights)), Path(source.weights))
    network = _pretrained(source, make, _given(_state(source, files.weights())))
    return _loaded(source, network, [], has_labels=True)


def _load_training(source: Model, path: Path) -> Loaded:
    """A checkpoint of timm's train script holds that script's options."""
    checkpoint = load_file(path, "source.path", source.allow_pickle)
    options = vars(checkpoint["args"]) if hasattr(checkpoint.get("args"), "model") else {}
    if ":" in options.get("model", ":"):
        raise EngineryError(
            f"'{path.name}' does not name one of timm's own architectures.",
            f"Name the model that it was trained from: source: {{name: hf:REPO, weights: {path.name}}}.",
        )
    _registered(options["model"])
    stated = {
        "num_classes": options.get("num_classes"),
        "in_chans": options.get("in_chans") or (options.get("input_size") or [None])[0],
        "global_pool": options.get("gp"),
        "bn_eps": options.get("bn_eps"),
    }
    make = _maker(options["model"], {**stated, **(options.get("model_kwargs") or {}), **source.args})
    if source.weights:
        path = Path(source.weights)
        checkpoint = _read(source, path)
    return _with_own_weights(source, make, checkpoint, path)


def _registered(name: str) -> Any:
    """What timm has on record for the name, if anything."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = "A repo is named hf:REPO. " if "/" in name else ""
        cause = f"timm {timm.__version__} has no architecture '{architecture}'."
        raise EngineryError(cause, hint + suggest(architecture, timm.list_models(), 5))
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise EngineryError(f"timm has no weights named '{name}'.", suggest(name, tags)) from error


def _published(name: str) -> Any:
    published = _registered(name)
    if not (published and published.has_weights):
        raise EngineryError(f"timm has no trained weights for '{name}'.", "Name yours in source.weights.")
    return published


def _weight_names(stated: str | None) -> tuple[str, ...]:
    if not stated:
        return WEIGHTS
    if not stated.endswith(".bin"):
        return (stated,)
    safe = stated[: -len("bin")] + "safetensors"
    return safe.replace("pytorch_", ""), safe, stated


def _maker(name: str, args: Mapping[str, Any]) -> Maker:
    def make(**keywords: Any) -> Any:
        try:
            return timm.create_model(name, **{"exportable": True, **args, **keywords})
        except (TypeError, ValueError, RuntimeError, AssertionError, KeyError) as error:
            text = " ".join(str(error).split())[:600]
            raise EngineryError(
                f"timm cannot make the network: {type(error).__name__}: {text}",
                "Check source.args and the size in `inputs`, and that the weights are this architecture's.",
            ) from error

    return make


def _read(source: Model, file: Path) -> Any:
    return load_file(file, "source.weights", source.allow_pickle)


def _state(source: Model, file: Path) -> dict[str, Any]:
    """Published weights are bare, or under one of the keys that timm looks for."""
    checkpoint = _read(source, file)
    keys = [source.weights_key] if source.weights_key else [_AVERAGED, "model_ema", "state_dict", "model"]
    state = next((checkpoint[key] for key in keys if checkpoint.get(key) is not None), checkpoint)
    return dict(timm.models.clean_state_dict(state))


def _given(state: Mapping[str, Any]) -> dict[str, Any]:
    """The overlay with which timm takes these weights, and adapts them as it does its own."""
    return {"state_dict": state, "source": None}


def _pretrained(source: Model, make: Maker, overlay: dict[str, Any], **keywords: Any) -> Any:
    """The network with every tensor filled, at the size that `inputs` asks for."""

    def filled(**more: Any) -> Any:
        with _unfilled_tensors() as missing:
            network = make(pretrained=True, pretrained_cfg_overlay=overlay, **keywords, **more)
        if missing:
            raise EngineryError(
                f"The weights lack {first_few(missing, 4)}, which timm would fill with random numbers.",
                "Remove num_classes from source.args, or name such weights in source.weights.",
            )
        return network

    network = filled()
    if not _needs_resizing(network, source):
        return network
    resized = filled(img_size=source.size)
    resized.pretrained_cfg = network.pretrained_cfg
    return resized


def _needs_resizing(network: Any, source: Model) -> bool:
    """A transformer is built for one size. Only its position embeddings can be adapted to another."""
    config = network.pretrained_cfg
    is_fixed = config.get("fixed_input_size") and "img_size" not in source.args
    return bool(is_fixed and source.size and tuple(source.size) != tuple(config["input_size"][1:]))


@contextlib.contextmanager
def _unfilled_tensors() -> Iterator[list[str]]:
    """timm only logs the tensors that it leaves as they were initialised."""
    missing: list[str] = []
    original = torch.nn.Module.load_state_dict

    def noting(module: Any, *given: Any, **named: Any) -> Any:
        result = original(module, *given, **named)
        missing.extend(name for name in result.missing_keys if not name.endswith("num_batches_tracked"))
        return result

    with mock.patch.object(torch.nn.Module, "load_state_dict", noting):
        yield missing


def _with_own_weights(source: Model, make: Maker, checkpoint: Any, file: Path) -> Loaded:
    network, stated = make(), {}
    classes = _class_count(network, checkpoint)
    if classes and classes != network.num_classes and "num_classes" not in source.args:
        stated = {"num_classes": classes}
        network = make(**stated)
    # The train script picks its best checkpoint by the averaged weights, and timm loads those.
    key = source.weights_key or (_AVERAGED if _AVERAGED in dict(state_dicts(checkpoint)) else None)
    warnings = load_weights(network, checkpoint, file.name, key, source.ignore_weights)
    options = checkpoint.get("args") if isinstance(checkpoint, dict) else None
    if _needs_resizing(network, source):
        overlay = {**_given(network.state_dict()), "num_classes": network.num_classes, "label_offset": 0}
        network = _pretrained(source, make, overlay, **stated)
    return _loaded(source, network, warnings, False, vars(options) if hasattr(options, "crop_pct") else {})


def _class_count(network: Any, checkpoint: Any) -> int | None:
    classifier = network.pretrained_cfg.get("classifier") or ""
    name = f".{classifier if isinstance(classifier, str) else classifier[0]}.weight"
    tensors = (pair for _, state in state_dicts(checkpoint) for pair in state.items())
    return next((len(tensor) for key, tensor in tensors if f".{key}".endswith(name)), None)


def _loaded(
    source: Model,
    network: Any,
    warnings: list[str],
    has_labels: bool,
    options: Mapping[str, Any] | None = None,
) -> Loaded:
    """`options` are those of the train script. Nothing says which classes the user's own weights know."""
    data = timm.data.resolve_data_config(dict(options or {}), model=network)
    channels, *size = data["input_size"]
    if own := source.args.get("img_size"):
        size = [own, own] if isinstance(own, int) else own
    channels = source.args.get("in_chans") or (options or {}).get("in_chans") or channels
    classes = getattr(network, "num_classes", 0)
    preprocess = _preprocess(data, channels)
    if preprocess is None:
        warnings.append("timm's transform for this model has no form in `preprocess`, so write your own.")
    card = {
        "task": "classify" if classes else "raw",
        "shape": [channels, *size],
        "preprocess": preprocess,
        "labels": _labels(network.pretrained_cfg, classes) if classes and has_labels else [],
    }
    return Loaded(network, warnings, card)


def _preprocess(data: Mapping[str, Any], channels: int) -> dict[str, Any] | None:
    is_picture = channels in (1, 3) and len(data["mean"]) == len(data["std"]) == channels
    if not (is_picture and data["crop_mode"] in _RESIZES and data["interpolation"] in _FILTERS):
        return None
    if not 0 < data["crop_pct"] <= 1:
        return None
    resize = {"resize": _RESIZES[data["crop_mode"]], "crop_ratio": data["crop_pct"]}
    return {
        **({"resize": "stretch"} if resize == {"resize": "squash", "crop_ratio": 1} else resize),
        **({"crop_rounding": "torchvision"} if resize["resize"] == "crop" else {}),
        "filter": _FILTERS[data["interpolation"]],
        "color": "rgb" if channels == 3 else "gray",
        **{key: [round(255 * value, 4) for value in data[key]] for key in ("mean", "std")},
    }


def _labels(config: Mapping[str, Any], classes: int) -> list[str]:
    if names := config.get("label_names"):
        by_id = (
            {int(at): name for at, name in names.items()}
            if isinstance(names, dict)
            else dict(enumerate(names))
        )
        described = config.get("label_descriptions") or {}
        return [described.get(name, name) for name in (by_id.get(at, str(at)) for at in range(classes))]
    if subset := timm.data.infer_imagenet_subset({"num_classes": classes}):
        return list(timm.data.ImageNetInfo(subset).label_descriptions())
    return []
