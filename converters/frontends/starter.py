"""This module inspects a model, and writes the commented config that `enginery init` starts a user with."""

import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.frontends.choices import Choices, Starter
from converters.frontends.frontend import Description
from converters.frontends.sources import frontend_of
from converters.frontends.yaml_text import flow
from converters.graph.interface import BATCH, Input, Tensor
from converters.settings.preprocess import Preprocess
from converters.settings.source import Source

if TYPE_CHECKING:
    from converters.heads.recognition import Recognition
    from converters.settings.cleanup import Task

_PICTURE_SIDE = 224
_OTHER_SIZE = 64
_GENERIC_NAMES = ("deploy", "model", "config", "frozen", "frozen_inference_graph", "saved_model", "weights")
_LONGEST_NAME = 64
_LINE = 100

_OWN_PREPROCESS = "# It takes RGB pixels of 0..255 and normalises them itself, so it needs no `preprocess`."
_MORE_TARGETS = """\
  # `enginery targets` lists the boards and releases. A board that can't be reached gets a kit to run by hand.
  # orin: {board: jetson-orin-nano, release: jetpack-6.2, ssh: me@orin, bundles: [deepstream]}
"""


def starter_config(named: Path | str, config_folder: Path, choices: Choices | None = None) -> Starter:
    """`named` is a file or a published name. Paths are written relative to `config_folder`."""
    choices = choices or Choices()
    source = _source(named, choices)
    frontend = frontend_of(source.model_dump(mode="json"))
    if choices.weights and "weights" not in frontend.keys:
        raise EngineryError(f"--weights does not apply to a model of {frontend.name}.", "Leave it out.")
    model = frontend.describe(source)
    _check_size(model, choices.size, frontend.name == "onnx")
    found = _recognised(source, model, choices) if frontend.name == "onnx" else None
    card = _card(model._replace(card=found.card) if found else model, choices)
    if source.name and card.commit:  # the rest of the config is true of that commit
        source = source.model_copy(update={"name": f"{source.name.partition('@')[0]}@{card.commit}"})
    shapes, guessed = _shapes(model, card, choices.size)
    picture = next((each for each in model.inputs if each.layout), None)
    preprocess = card.preprocess or (picture.preprocess if picture else None)
    lines = [
        *_source_lines(source, config_folder),
        *_comment(found.head if found else ""),
        *([f"task: {card.task}"] if card.task else []),
        *_input_lines(model.inputs, shapes, guessed, model.states_inputs),
        *_output_lines(model.outputs, model.states_outputs),
        _batch_line(model.inputs, choices),
        *_comment(found.preprocess if found else ""),
        *(
            [_OWN_PREPROCESS]
            if model.normalises
            else _preprocess_lines(picture, preprocess, frontend.color, choices)
        ),
        *([f"detection: {flow(_stated(card.detection, 'score', 'iou', 'max'))}"] if card.detection else []),
        f"precision: {flow(choices.precisions)}  # any of fp32, fp16, int8 and fp8; the last two need data",
        *_data_lines(choices.data, config_folder),
        *_label_lines(card.labels),
    ]
    name = _model_name(source)
    body = "".join(f"    {line}\n" for line in lines)
    targets = "".join(f"  {flow(target)}: {flow(keys)}\n" for target, keys in choices.targets.items())
    targets += _MORE_TARGETS
    return Starter(
        f"# Paths are relative to this file.\nmodels:\n  {flow(name)}:\n{body}\ntargets:\n{targets}",
        " ".join([_summary(name, card, picture, shapes), *(found.doubts if found else ())]),
        guesses=("inputs",) * guessed + ("outputs",) * (not model.states_outputs),
        lacks_preprocess=bool(picture and not (preprocess or model.normalises or picture.dtype == "uint8")),
    )


def _source(named: Path | str, choices: Choices) -> Source:
    given: dict[str, Any] = {"weights": choices.weights, "python": choices.python}
    if isinstance(named, str):
        return Source(name=named, **given)
    found = frontend_of({"path": str(named)}).companions(named)._asdict()
    return Source(**found | {key: value for key, value in given.items() if value})


def _check_size(model: Description, size: tuple[int, int] | None, is_final: bool) -> None:
    """`is_final` says that a size which the model states cannot be changed."""
    picture = next((each for each in model.inputs if each.layout), None)
    if not (size and picture):
        return
    typed = f"--size {size[0]}" if size[0] == size[1] else f"--size {size[0]},{size[1]}"
    own = picture.shape[2:] if picture.layout == "nchw" else picture.shape[1:3]
    is_other = any(isinstance(side, int) and side != asked for side, asked in zip(own, size, strict=True))
    if is_other and is_final and not model.normalises:
        raise EngineryError(
            f"{typed} does not fit the file, which fixes its input at height {own[0]} and width {own[1]}.",
            "Leave it out, or export the model again at that size, or with dynamic axes.",
        )
    stride = model.card.stride if model.card else 1
    if own != size and any(side % stride for side in size):
        nearest = dict.fromkeys(str(-(-side // stride) * stride) for side in size)
        cause = f"{typed} is not a multiple of the model's stride, {stride}."
        raise EngineryError(cause, f"Give --size {','.join(nearest)}.")


def _recognised(source: Source, model: Description, choices: Choices) -> "Recognition | None":
    """What can be found out of an ONNX file that takes pictures and states nothing of itself."""
    if (
        model.card
        or model.normalises
        or choices.task == "raw"
        or not any(each.layout for each in model.inputs)
    ):
        return None
    from converters.data.listing import listing
    from converters.heads.recognition import recognise

    entries = listing(choices.data, "train").entries if choices.data else []
    pictures = [entry.path for entry in entries if entry.is_image]
    return recognise(source.file, model, pictures, choices.size, cast("Task | None", choices.task))


def _comment(text: str) -> list[str]:
    """Line breaks are spaces here, so no name in the model can end the comment."""
    return textwrap.wrap(
        "".join(each if each.isprintable() else " " for each in text),
        _LINE,
        initial_indent="# ",
        subsequent_indent="# ",
    )


def _card(model: Description, choices: Choices) -> ModelCard:
    """What the model states, but for a task that the user chose."""
    card = model.card or ModelCard()
    if choices.task in (None, card.task):
        return card
    detection = None if choices.task in ("raw", "classify", "semantic") else card.detection
    return card.model_copy(update={"task": choices.task, "detection": detection})


def _model_name(source: Source) -> str:
    if source.name:
        name = _before_words(re.split("[:/]", source.name.partition("@")[0])[-1])
    else:
        stem = _before_words(source.file.name)
        name = source.file.parent.name if stem.lower() in _GENERIC_NAMES else stem
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:_LONGEST_NAME] or "model"


def _before_words(name: str) -> str:
    """Without suffixes and tags. A version stays, or net_1.0.onnx and net_1.4.onnx would share a folder."""
    return re.split(r"\.(?!v?\d)", name)[0]


def _summary(name: str, card: ModelCard, picture: Input | None, shapes: dict[str, list[int]]) -> str:
    parts = [f"task {card.task}" if card.task not in (None, "raw") else "raw outputs"]
    if card.detection:
        parts.append(f"head {card.detection.head}")
    if picture:
        shape = shapes.get(picture.name) or picture.shape[1:]
        height, width = shape[1:] if picture.layout == "nchw" else shape[:2]
        parts.append(f"height {height}, width {width}")
    if card.labels:
        parts.append(f"{len(card.labels)} named {'class' if len(card.labels) == 1 else 'classes'}")
    return f"{name}: {', '.join(parts)}."


def _relative(path: Path, folder: Path) -> str:
    """A path that shares only the root with the config stays absolute."""
    whole, start = path.parent.resolve() / path.name, folder.resolve()
    apart = os.path.commonpath([whole, start]) == whole.anchor
    text = str(whole) if apart else os.path.relpath(whole, start)
    return flow(f"./{text}" if text.startswith("~") else text)


def _source_lines(source: Source, folder: Path) -> Iterator[str]:
    yield "source:"
    yield f"  name: {flow(source.name)}" if source.name else f"  path: {_relative(source.file, folder)}"
    if source.factory:
        yield f"  factory: {flow(source.factory)}  # called with the keywords in `args`"
    if source.weights:
        yield f"  weights: {_relative(source.weights, folder)}"
    elif source.factory or (source.path and source.path.suffix == ".prototxt"):
        yield "  # weights: ...  # none were found beside it"
    if source.python:
        yield f"  python: {flow(source.python)}"


def _shapes(
    model: Description, card: ModelCard, size: tuple[int, int] | None
) -> tuple[dict[str, list[int]], bool]:
    """The shapes that the config must give, without the batch, and whether any is a guess."""
    pictures = [each for each in model.inputs if each.layout or not each.shape or len(each.shape) == 4]
    if size and not pictures:
        inputs = ", ".join(map(_described, model.inputs))
        raise EngineryError(f"--size is a picture's, but the model takes {inputs}.", "Leave it out.")
    shapes, guessed = {}, False
    for each in model.inputs:
        fixed = model.states_inputs and each.shape and all(isinstance(dim, int) for dim in each.shape[1:])
        sides = size or (card.shape and card.shape[1:])
        if sides and each in pictures[:1] and (size or not fixed):
            shape = _guessed(each)
            shapes[each.name] = [*sides, shape[2]] if each.layout == "nhwc" else [shape[0], *sides]
        elif not fixed:
            shapes[each.name], guessed = _guessed(each), True
    return shapes, guessed


def _input_lines(
    inputs: Sequence[Input], shapes: dict[str, list[int]], guessed: bool, stated: bool
) -> Iterator[str]:
    yield from (f"# Input {_described(each)}" for each in inputs if each.name not in shapes)
    if not shapes:
        return
    yield (
        "inputs:  # without the batch"
        + ". The model doesn't state these sizes, so they are GUESSES" * guessed
    )
    for each in (each for each in inputs if each.name in shapes):
        dtype = {} if stated or each.dtype == "float32" else {"dtype": each.dtype}
        yield f"  {flow(each.name)}: {flow({'shape': shapes[each.name]} | dtype)}"
    yield "# For a size that varies, write a name in the shape, and give its sizes:"
    yield "# axes: {length: {min: 8, opt: 64, max: 256}}"


def _guessed(spec: Input) -> list[int]:
    if not spec.shape:
        return [3, _PICTURE_SIDE, _PICTURE_SIDE]
    is_picture = len(spec.shape) == 4
    guess = _PICTURE_SIDE if is_picture else _OTHER_SIZE
    sizes = [dim if isinstance(dim, int) else guess for dim in spec.shape[1:]]
    if is_picture and not spec.layout and not isinstance(spec.shape[1], int):
        sizes[0] = 3
    return sizes


def _described(tensor: Tensor) -> str:
    dims = [BATCH if not at and isinstance(dim, str) else dim for at, dim in enumerate(tensor.shape)]
    sizes = ", ".join(str(dim) if isinstance(dim, int) or dim.isidentifier() else "?" for dim in dims)
    return flow(tensor.name) + (f": {tensor.dtype} [{sizes}]" if dims else "")


def _output_lines(outputs: Sequence[Tensor], stated: bool) -> Iterator[str]:
    yield from (f"# Output {_described(each)}" for each in outputs)
    names = flow([each.name for each in outputs])
    if not stated:
        yield f"outputs: {names}  # the model doesn't state its outputs, so this is a GUESS"
    elif outputs:
        yield f"# outputs: {names}  # fewer, or earlier tensors"


def _batch_line(inputs: Sequence[Input], choices: Choices) -> str:
    own = next((each.shape[0] for each in inputs if each.shape and isinstance(each.shape[0], int)), 1)
    return f"batch: {flow(choices.batch or own)}  # a number, or a range: {{min: 1, opt: 4, max: 8}}"


def _preprocess_lines(
    picture: Input | None, known: Preprocess | None, usual_color: str, choices: Choices
) -> Iterator[str]:
    if known:
        served = any("deepstream" in target.get("bundles", ()) for target in choices.targets.values())
        if served and (fed := known.for_nvinfer()) != known:
            yield f"# DeepStream cannot feed just what the model states: {flow(_stated(known, 'resize'))}"
            known = fed
        keys = _stated(known, "resize", "mean", "std")
        keys |= {key: keys[key][0] for key in ("mean", "std") if len(set(keys[key])) == 1}
        yield f"preprocess: {flow(keys)}"
    elif picture:
        color = "gray" if picture.shape[1 if picture.layout == "nchw" else 3] == 1 else usual_color
        yield "# As in training: (pixel - mean) / std on pixels of 0..255. All else relies on it."
        yield f"# preprocess: {{resize: stretch, color: {color}, mean: 0, std: 255}}"


def _stated(settings: Any, *always: str) -> dict[str, Any]:
    """The keys that the model set, and some that a user will want to see even at their defaults."""
    dumped: dict[str, Any] = settings.model_dump(mode="json", exclude_none=True)
    return {key: value for key, value in dumped.items() if key in settings.model_fields_set or key in always}


def _data_lines(data: Path | None, folder: Path) -> Iterator[str]:
    if data:
        yield f"calibration: {{data: {_relative(data, folder)}}}  # its training part"
        yield f"validation: {{data: {_relative(data, folder)}}}  # its validation part"
    else:
        yield "# calibration: {data: images/}  # a few hundred typical samples: images, or .npy/.npz arrays"


def _label_lines(labels: Sequence[str]) -> Iterator[str]:
    if not labels:
        return
    yield "labels: ["
    line = " "
    for label in map(flow, labels):
        if line.strip() and len(line) + len(label) > _LINE:
            yield line
            line = " "
        line += f" {label},"
    yield f"{line[:-1]}]"
