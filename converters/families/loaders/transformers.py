"""This loader makes the vision models of transformers, and reads their cards from their configs."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import inspect
import os
import re
from pathlib import Path
from typing import Any, Iterator, Mapping
from unittest import mock

from converters.errors import EngineryError, Unsupported, first_few, suggest
from converters.frontends.extras import require_extra

require_extra("transformers", "transformers", "PIL")

import huggingface_hub
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from converters.families.loaders.image_processor import Recipe, read_recipe
from converters.families.loaders.model_files import HubFiles, ModelFiles
from converters.families.saved_folder import PROCESSORS
from converters.pytorch.calling import parameters_of
from converters.pytorch.messages import Loaded, Model
from converters.pytorch.unpickling import load_file
from converters.pytorch.weights import usual_state

_INPUT = "pixel_values"
_TASKS = {
    "ForImageClassification": "classify",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "semantic",
}
_OUTPUTS = {"classify": ("logits",), "detect": ("logits", "pred_boxes"), "semantic": ("logits",)}
_SMALL_SIDE = 320


def load(source: Model) -> Loaded:
    return load_saved(source, ModelFiles(Path(source.path or "")))


def load_saved(source: Model, files: ModelFiles) -> Loaded:
    # Its assertions about tensors would look to the exporter like branches on their values.
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"
    stated = files.config()
    with _explaining(files.title):
        config, architecture = _architecture(source, files, stated)
        _require_pictures(architecture, files.title)
        processor, recipe = _recipe(source, files, config)
        weights = Path(source.weights) if source.weights else files.weights()
        state, warnings = usual_state(
            load_file(weights, "source.weights", source.allow_pickle), weights.name, source.weights_key
        )
        network = _filled(source, architecture, config, state, weights.name)
    task = next((task for name, task in _TASKS.items() if name in architecture.__name__), "raw")
    problem = config.problem_type if task == "classify" else None
    _adapt(network, _OUTPUTS.get(task), sigmoid=problem == "multi_label_classification")
    task = "raw" if problem == "regression" else task
    is_own = source.weights and (source.name or network.config.num_labels != config.num_labels)
    card: dict[str, Any] = {
        "task": task,
        "input": _INPUT,
        "shape": recipe.shape,
        "preprocess": recipe.preprocess or None,
        "labels": [] if is_own or task == "raw" else _labels(config),
    }
    if task == "detect":
        card["detection"] = _detection(network, processor, recipe.shape, files.title)
    elif len(card["labels"]) == 1:  # one score becomes two classes
        card["labels"] = [f"not {card['labels'][0]}", *card["labels"]]
    return Loaded(network, warnings + recipe.warnings, card)


@contextlib.contextmanager
def _explaining(title: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        # transformers names the library and its install command, over several lines.
        cause = f"'{title}' needs a library that is missing: {' '.join(str(error).split())[:400]}"
        raise EngineryError(cause, "Install it in the environment of source.python.") from error
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        text = " ".join(str(error).split())[:400]
        raise EngineryError(
            f"transformers {transformers.__version__} cannot load '{title}': {text}",
            "Check source.args, and name the environment that saved the model in source.python.",
        ) from error


def _origin(source: Model, files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """Where transformers reads the model. Only it knows which files a repo's own code consists of."""
    if source.trust_remote_code and isinstance(files, HubFiles):
        return files.title, {"revision": files.commit}
    return str(files.folder), {}


def _architecture(source: Model, files: ModelFiles, stated: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's config, and the class that saved it."""
    name = next(iter(stated.get("architectures") or ()), None)
    own_code = {key: code for key, code in (stated.get("auto_map") or {}).items() if key != "AutoConfig"}
    is_known = stated.get("model_type") in transformers.CONFIG_MAPPING and (
        not name or hasattr(transformers, name)
    )
    if not is_known and own_code and not source.trust_remote_code:
        raise EngineryError(
            f"'{files.title}' needs Python code of its own, and that can do anything on this machine.",
            "If you have read it and trust it, set source.trust_remote_code: true.",
        )
    if not (is_known or own_code):
        raise EngineryError(
            f"transformers {transformers.__version__} does not know the architecture of '{files.title}' "
            f"({name or stated.get('model_type') or 'none is stated'}).",
            "Name the environment that saved the model in source.python, or upgrade transformers.",
        )
    place, revision = _origin(source, files)
    with _own_backbone(stated):
        config, unused = transformers.AutoConfig.from_pretrained(
            place,
            trust_remote_code=source.trust_remote_code,
            return_unused_kwargs=True,
            **revision,
            **source.args,
        )
    for key in (key for key in source.args if key in unused):
        raise EngineryError(
            f"source.args: the model's config has no '{key}'.", suggest(key, config.to_dict())
        )
    if getattr(config, "use_pretrained_backbone", False) and getattr(config, "use_timm_backbone", False):
        config.use_pretrained_backbone = False  # its weights are among the model's
    if source.trust_remote_code and own_code:
        codes = [code for code in own_code.values() if str(code).endswith(f".{name}")]
        if code := next(iter(codes), None if is_known else own_code.get("AutoModel")):
            return config, get_class_from_dynamic_module(code, place, **revision)
    return config, getattr(transformers, name) if name else transformers.MODEL_MAPPING[type(config)]


def _own_backbone(stated: Mapping[str, Any]) -> Any:
    """transformers asks the hub whether a backbone's name is a repo, though the config says it is timm's."""
    if not stated.get("use_timm_backbone"):
        return contextlib.nullcontext()
    return mock.patch.object(huggingface_hub.HfApi, "repo_exists", return_value=False)


def _require_pictures(architecture: Any, title: str) -> None:
    parameters = parameters_of(architecture)
    others = [name for name, required in parameters.items() if required and name not in ("self", _INPUT)]
    takes_picture = _INPUT in parameters or architecture.main_input_name == "inputs"
    if not takes_picture or others or "input_ids" in parameters:
        takes = first_few(
            others or ["input_ids" if "input_ids" in parameters else architecture.main_input_name], 3
        )
        raise EngineryError(
            f"'{title}' is a {architecture.__name__}, which takes {takes}, and not one picture alone.",
            "Write a function that returns the network, and name it in source.factory with its `inputs`.",
        )


def _recipe(source: Model, files: ModelFiles, config: Any) -> tuple[Any, Recipe]:
    """Without a processor to read, the config's `inputs` and `preprocess` must say what it would."""
    processor, why = None, "has no preprocessor_config.json"
    if files.first_of(PROCESSORS[::-1]):
        place, revision = _origin(source, files)
        processor = transformers.AutoImageProcessor.from_pretrained(
            place, trust_remote_code=source.trust_remote_code, **revision
        )
        try:
            return processor, read_recipe(processor)
        except Unsupported as reason:
            why = f"has an image processor that `preprocess` cannot follow, since {reason}"
    if not source.size:
        raise EngineryError(
            f"'{files.title}' {why}.",
            (
                ""
                if processor
                else "Save its image processor beside it, with processor.save_pretrained(FOLDER). Or "
            )
            + f"{'Write' if processor else 'write'} `inputs` and `preprocess` in a config yourself.",
        )
    shape = (getattr(config, "num_channels", 3), *source.size)
    return processor, Recipe(
        shape, {}, [f"'{files.title}' {why}, so only the config's `preprocess` applies."]
    )


def _filled(source: Model, architecture: Any, config: Any, state: dict[str, Any], file: str) -> Any:
    """The network with every tensor from the file. transformers itself would only warn of the rest."""

    def attempt(config: Any, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        return architecture.from_pretrained(
            None,
            config=copy.deepcopy(config),
            state_dict=dict(state),
            dtype=torch.float32,
            attn_implementation="eager",  # a config may name a kernel to download
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **keywords,
        )

    network, found = attempt(config)
    # A head has one row for each class, and DETR's has one more.
    gains = {each[1][0] - each[2][0] for each in found["mismatched_keys"] if not isinstance(each, str)}
    if source.weights and len(gains) == 1 and config.num_labels + min(gains) > 0:
        config = copy.deepcopy(config)
        config.num_labels += gains.pop()
        network, found = attempt(config)
    lacks_pooler = found["missing_keys"] and all("pooler." in name for name in found["missing_keys"])
    if lacks_pooler and "add_pooling_layer" in inspect.signature(architecture).parameters:
        network, found = attempt(config, add_pooling_layer=False)
    buffers = {name.rpartition(".")[2] for name, _ in network.named_buffers()} | {"num_batches_tracked"}
    extra = [
        name
        for name in found["unexpected_keys"]
        if name.rpartition(".")[2] not in buffers - {"weight", "bias", "running_mean", "running_var"}
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in source.ignore_weights)
    ]
    kinds = {
        "of another shape": [each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]],
        "missing, which would be random": list(found["missing_keys"]),
        "with no place in it": extra,
    }
    if faults := [
        f"{len(names)} {what}: {first_few(sorted(names), 4)}" for what, names in kinds.items() if names
    ]:
        fix = "Name weights that were saved from this architecture, with its head."
        if len(faults) == 1 and extra:
            fix += " If the left-over tensors served only in training, list them in source.ignore_weights."
        cause = f"The weights in '{file}' do not fit a {architecture.__name__}. Tensors {'; '.join(faults)}."
        raise EngineryError(cause, fix)
    return network


def _adapt(network: Any, outputs: tuple[str, ...] | None, sigmoid: bool) -> None:
    """Hooks keep the layers' names, which a wrapper would change."""

    def keep(_module: Any, _given: Any, result: Any) -> Any:
        if sigmoid:
            return {"scores": result["logits"].sigmoid()}
        return {name: result[name] for name in outputs or () if result.get(name) is not None}

    def interpolate(_module: Any, given: Any, named: dict[str, Any]) -> Any:
        picture = given[0] if given else next(iter(named.values()))
        own = getattr(network.config, "vision_config", network.config).image_size
        differs = [int(side) for side in picture.shape[2:]] != list(
            [own, own] if isinstance(own, int) else own
        )
        return given, {**named, "interpolate_pos_encoding": differs}

    network.config.return_dict = True
    if outputs:
        network.register_forward_hook(keep)
    if "interpolate_pos_encoding" in parameters_of(network) and hasattr(network.config, "image_size"):
        network.register_forward_pre_hook(interpolate, with_kwargs=True)


def _labels(config: Any) -> list[str]:
    """A class with no name goes by its id. transformers' own LABEL_0 and so on are no names."""
    names = config.id2label or {}
    if all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names.values()):
        return []
    return [str(names.get(at, at)) for at in range(config.num_labels)]


def _detection(network: Any, processor: Any, shape: tuple[int, int, int], title: str) -> dict[str, Any]:
    """A column more than there are classes means "no object", and softmax. The processor has the limits."""
    with torch.no_grad():
        try:
            result = network(torch.zeros(1, shape[0], *(min(side, _SMALL_SIDE) for side in shape[1:])))
        except (RuntimeError, ValueError):  # it takes only its own size
            result = network(torch.zeros(1, *shape))
    if set(result) != set(_OUTPUTS["detect"]) or result["pred_boxes"].shape[2:] != (4,):
        raise EngineryError(
            f"'{title}' does not give a box and class scores for each query, as DETR does.",
            "Write a function that returns the network, and name it in source.factory for its raw outputs.",
        )
    queries, columns = result["logits"].shape[1:]
    classes = network.config.num_labels
    head = {"head": "detr", "activation": "sigmoid", "background": "none", "max": queries, "score": 0.5}
    if columns == classes + 1:
        head.update(activation="softmax", background=classes)
    if decode := getattr(processor, "post_process_object_detection", None):
        defaults = {name: each.default for name, each in inspect.signature(decode).parameters.items()}
        head["score"] = defaults.get("threshold", head["score"])
        if head["activation"] == "sigmoid" and defaults.get("top_k"):
            head["max"] = min(defaults["top_k"], queries * columns)
    return head
