"""This module inspects a model, and writes the commented config that `enginery init` starts a user with."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.frontends.inputs import shown
from converters.frontends.sources import frontend_of
from converters.graph.interface import BATCH, Input, Tensor
from converters.settings.source import Source

_PICTURE_SIDE = 224
_OTHER_SIZE = 64
_GENERIC_NAMES = ("deploy", "model", "frozen", "frozen_inference_graph", "saved_model", "weights", "best")
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")

_OWN_PREPROCESS = "# It takes RGB pixels of 0..255 and normalises them itself, so it needs no `preprocess`."
_TARGETS = """\
targets:
  desktop: {tensorrt: rtx}  # builds with no GPU
  # `enginery targets` lists the boards and releases. A board that can't be reached gets a kit to run by hand.
  # orin: {board: jetson-orin-nano, release: jetpack-6.2, ssh: me@orin, bundles: [deepstream]}
"""


def starter_config(model_file: Path, config_folder: Path) -> str:
    """Paths are relative to `config_folder`. Whatever had to be guessed says so in a comment."""
    frontend = frontend_of({"path": str(model_file)})
    source = Source(**frontend.companions(model_file)._asdict())
    model = frontend.describe(source)
    lines = [
        *_source_lines(source, config_folder),
        *_input_lines(model.inputs, model.states_inputs),
        *_output_lines(model.outputs, model.states_outputs),
        _batch_line(model.inputs),
        *([_OWN_PREPROCESS] if model.normalises else _preprocess_lines(model.inputs, frontend.color)),
        "precision: [fp32]  # add fp16; int8 needs calibration data too",
        "# calibration: {data: images/}  # a few hundred typical samples: images, or .npy/.npz arrays",
    ]
    body = "".join(f"    {line}\n" for line in lines)
    return f"# Paths are relative to this file.\nmodels:\n  {_model_name(source.file)}:\n{body}\n{_TARGETS}"


def _text(value: str) -> str:
    """As a YAML scalar on one line, which also makes it safe in a comment."""
    if re.fullmatch(r"[A-Za-z_./][\w./-]*", value, re.ASCII) and value.lower() not in _YAML_WORDS:
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())


def _model_name(file: Path) -> str:
    stem = file.name.split(".")[0]
    name = file.parent.name if stem.lower() in _GENERIC_NAMES else stem
    return _text(re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-") or "model")


def _source_lines(source: Source, folder: Path) -> Iterator[str]:
    def relative(path: Path) -> str:
        text = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
        return _text(f"./{text}" if text.startswith("~") else text)

    yield "source:"
    yield f"  path: {relative(source.file)}"
    if source.factory:
        yield f"  factory: {_text(source.factory)}  # called with the keywords in `args`"
    if source.weights:
        yield f"  weights: {relative(source.weights)}"
    elif source.factory or source.file.suffix == ".prototxt":
        yield "  # weights: ...  # none were found beside it"


def _input_lines(inputs: Sequence[Input], stated: bool) -> Iterator[str]:
    open_inputs = [each for each in inputs if not stated or not each.shape or not _fixed(each.shape[1:])]
    yield from (f"# Input {_described(each)}" for each in inputs if each not in open_inputs)
    if not open_inputs:
        return
    yield "inputs:  # without the batch. The model doesn't state these sizes, so they are GUESSES"
    for each in open_inputs:
        dtype = "" if stated or each.dtype == "float32" else f", dtype: {each.dtype}"
        yield f"  {_text(each.name)}: {{shape: {shown(_guessed(each))}{dtype}}}"
    yield "# For a size that varies, write a name in the shape, and give its sizes:"
    yield "# axes: {length: {min: 8, opt: 64, max: 256}}"


def _fixed(shape: Sequence[int | str]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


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
    sizes = shown([dim if isinstance(dim, int) or dim.isidentifier() else "?" for dim in dims])
    return _text(tensor.name) + (f": {tensor.dtype} {sizes}" if dims else "")


def _output_lines(outputs: Sequence[Tensor], stated: bool) -> Iterator[str]:
    yield from (f"# Output {_described(each)}" for each in outputs)
    names = ", ".join(_text(each.name) for each in outputs)
    if not stated:
        yield f"outputs: [{names}]  # the model doesn't state its outputs, so this is a GUESS"
    elif outputs:
        yield f"# outputs: [{names}]  # fewer, or earlier tensors"


def _batch_line(inputs: Sequence[Input]) -> str:
    batch = next((each.shape[0] for each in inputs if each.shape and isinstance(each.shape[0], int)), 1)
    return f"batch: {batch}  # or a range: {{min: 1, opt: 4, max: 8}}"


def _preprocess_lines(inputs: Sequence[Input], usual_color: str) -> Iterator[str]:
    pictures = [each for each in inputs if each.layout]
    if not pictures:
        return
    if known := pictures[0].preprocess:
        color = f"color: {known.color}, " if known.color else ""
        mean = shown([f"{value:g}" for value in known.mean])
        yield f"preprocess: {{{color}mean: {mean}, std: {known.std[0]:g}}}  # from the data layer"
        return
    channels = pictures[0].shape[1 if pictures[0].layout == "nchw" else 3]
    color = "gray" if channels == 1 else usual_color
    yield "# As in training: (pixel - mean) / std on pixels of 0..255. Calibration and bundles rely on it."
    yield f"# preprocess: {{resize: stretch, color: {color}, mean: 0, std: 255}}"
